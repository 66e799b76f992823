"""Tags, sleep, overflow and growth, on the mock. gpu/test_residency_torch.py has PyTorch."""

import concurrent.futures

import pytest

import tightfit
from tightfit import _native

MIB = 1 << 20


def filled(size, byte):
    memory = _native.Memory(0, size, 0, None)
    _native.fill_on_mock(0, 0, memory.address, size, byte)
    return memory


def contents(memory, size):
    return set(_native.read_on_mock(0, memory.address, size))


@pytest.mark.process(TIGHTFIT="backend=mock")
def test_the_innermost_tag_of_this_thread_counts():
    with tightfit.tag("outer"):
        with tightfit.tag("inner"), concurrent.futures.ThreadPoolExecutor() as other:
            _held = [filled(1024, 0), other.submit(filled, 512, 0).result()]
        _held.append(filled(2048, 0))
    _held.append(filled(4096, 0))
    in_use = [tightfit.stats(tag=tag)["in_use"] for tag in ("inner", "outer", None)]
    assert in_use == [1024, 2048, 7680]


@pytest.mark.process(TIGHTFIT="backend=mock,limit=16MiB")
def test_tags_sleep_and_wake_apart():
    with tightfit.tag("kv"):
        cache = filled(8 * MIB, 1)
    with tightfit.tag("weights"):
        weights = filled(8 * MIB, 2)
    tightfit.sleep("kv", keep=False)
    tightfit.sleep("weights")
    figures = tightfit.stats()
    assert (figures["reserved"], figures["asleep"], figures["host"]) == (0, 16 * MIB, 8 * MIB)
    with pytest.raises(tightfit.Error, match="kv is asleep"), tightfit.tag("kv"):
        filled(1, 0)
    other = filled(8 * MIB, 3)
    with pytest.raises(tightfit.OutOfMemoryError):
        tightfit.wake()
    tightfit.wake("weights")
    del other
    tightfit.wake("kv")
    assert (contents(cache, 8 * MIB), contents(weights, 8 * MIB)) == ({0}, {2})
    _native.finish_on_mock()


def test_a_misspelt_tag_is_an_error_and_an_empty_one_is_not():
    with tightfit.tag("empty"):
        pass
    tightfit.sleep("empty")
    with pytest.raises(tightfit.Error, match=r"no tag 'emtpy'; the tags are \['empty'\]"):
        tightfit.sleep("emtpy")
    with pytest.raises(tightfit.Error, match="cannot name a tag"), tightfit.tag("a b"):
        pass


OVERFLOW = """if True:
    import tightfit
    def block(mebibytes): return tightfit._native.Memory(0, mebibytes << 20, 0, None)
    with tightfit.tag("moments"): cold = block(12)
    hot = block(10)
    tightfit.set_cold("moments")
    tightfit.rebalance()
    print(tightfit.stats()["host_in_use"] >> 20, tightfit.stats(tag="moments")["host_in_use"] >> 20)
"""


def test_an_overflow_warns_once_with_its_line_and_cold_memory_takes_its_place(python):
    run = python("-c", OVERFLOW, TIGHTFIT="backend=mock,limit=16MiB,overflow=32MiB")
    assert (run.stdout, run.stderr.count("tightfit: ")) == ("8 8\n", 1)
    assert "6 MiB of the 10 MiB requested at <string>:3 in block" in run.stderr


@pytest.mark.process(TIGHTFIT="backend=mock")
def test_growable_memory_keeps_what_is_lent():
    memory = _native.Memory.growable(0, 64 * MIB, 0, None)
    address = memory.address
    memory.resize(8 * MIB)
    capsule = memory.lend(((6 * MIB,), 1, 8, True), 0)
    memory.resize(MIB)
    tightfit.trim()
    assert (memory.address, tightfit.stats()["reserved"]) == (address, 6 * MIB)
    del capsule
    memory.resize(MIB)
    tightfit.trim()
    assert tightfit.stats()["reserved"] == 2 * MIB
