"""`prefetch` on the mock, whose race detector sees a missing wait."""

import collections
import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import types

import numpy as np
import pytest

import tightfit
from tightfit import _native, _prefetch

PATIENCE = 60
# Copied by one thread, copied by several, and uploaded early.
SIZES = [16, 700_001, 9 << 20]
each_size = pytest.mark.parametrize("size", SIZES)


@pytest.fixture(autouse=True)
def leaves_nothing_behind(request):
    yield
    gc.collect()
    for thread in producers():
        thread.join(PATIENCE)
    assert not producers()
    if "lost_device" not in request.node.name:
        _native.finish_on_mock()
    assert tightfit.stats()["live_allocations"] == 0


def producers():
    return [thread for thread in threading.enumerate() if thread.name == "tightfit-prefetch"]


def on_host(array):
    return np.from_dlpack(array, device="cpu")


def noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def endless(size):
    return itertools.repeat(noise(0, size))


def test_a_batch_keeps_its_structure():
    Pair = collections.namedtuple("Pair", "left right")
    ordered = collections.OrderedDict(z=np.ones(2), a=None)
    encoding = collections.UserDict(ids=np.arange(3))
    batch = {"x": [np.float32(2), (np.eye(2),)], "pair": Pair(ordered, encoding), "names": ["a", 1]}
    (got,) = tightfit.prefetch([batch])
    assert list(got) == ["x", "pair", "names"] and got["names"] == ["a", 1]
    assert got["x"][0] == 2 and type(got["x"][1]) is tuple
    assert on_host(got["x"][1][0]).tolist() == [[1, 0], [0, 1]]
    assert type(got["pair"].left) is collections.OrderedDict
    assert list(got["pair"].left) == ["z", "a"]
    assert on_host(got["pair"].right["ids"]).tolist() == [0, 1, 2]
    assert type(encoding["ids"]) is np.ndarray and type(ordered["z"]) is np.ndarray


GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = [
    *(GRID.astype(name) for name in ["bool", "uint8", "int16", "float16", "float64", "complex64"]),
    GRID.T,
    GRID[::-1, :, ::2],
    GRID.astype(">f4"),
    np.broadcast_to(GRID[0, 0], (5, 4)),
    np.frombuffer(b"read only", np.uint8),
    np.array(7),
    np.zeros((0, 3)),
]


@pytest.mark.parametrize("ballast", [0, 1 << 20])
def test_arrays_of_any_type_and_layout_arrive(ballast):
    ((*got, _),) = tightfit.prefetch([[*ARRAYS, noise(0, ballast)]])
    for array, sent in zip(got, ARRAYS, strict=True):
        assert (array.shape, array.dtype) == (sent.shape, sent.dtype.name)
        np.testing.assert_array_equal(on_host(array), sent.astype(sent.dtype.name), strict=True)


def test_a_batch_may_hold_no_array():
    assert list(tightfit.prefetch([(), None, {"step": 1}])) == [(), None, {"step": 1}]


def test_cpu_tensors_arrive():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    sent = [grid, grid.T, grid[1], grid.clone().requires_grad_(), (grid * 1j).conj(), grid[:0]]
    (got,) = tightfit.prefetch([sent])
    assert [on_host(array).tolist() for array in got] == [tensor.tolist() for tensor in sent]
    for odd in [grid.to_sparse(), grid.to("meta")]:
        with pytest.raises(TypeError, match="prefetch takes"):
            next(tightfit.prefetch([odd]))


@pytest.mark.parametrize("how", ["set_", "data"])
def test_a_real_tensor_keeps_its_old_storage_until_it_is_copied(how):
    torch = pytest.importorskip("torch")
    from torch.multiprocessing.reductions import StorageWeakRef

    tensor, new = torch.ones(8), torch.zeros(16)
    old = StorageWeakRef(tensor.untyped_storage())

    class Swapper(dict):
        def items(self):
            tensor.set_(new) if how == "set_" else setattr(tensor, "data", new)
            assert not old.expired()
            return super().items()

    ((got, _),) = tightfit.prefetch([(tensor, Swapper())])
    assert (on_host(got).tolist(), tensor.tolist()) == ([1] * 8, [0] * 16)


class Storage:
    """Bytes that are overwritten when their last owner goes, as freed memory may be."""

    def __init__(self, values):
        self.values = values

    def __del__(self):
        self.values[:] = 0xEE


class Tensor:
    """What `prefetch` asks of a tensor. `on_use` runs before each answer, as another thread may."""

    def __init__(self, storage, on_use=lambda: None):
        self.storage, self.on_use = storage, on_use

    def __getattr__(self, name):
        self.on_use()
        storage, values = self.storage, self.storage.values
        methods = {"data_ptr": values.ctypes.data, "numel": values.size, "is_contiguous": True}
        methods |= {"is_conj": False, "is_neg": False}
        methods |= {"detach": Tensor(storage), "untyped_storage": storage}
        if name in methods:
            answer = methods[name]
            return lambda: answer
        plain = {"is_cpu": True, "layout": "strided", "is_quantized": False, "is_nested": False}
        return plain[name] if name in plain else getattr(values, name)


@pytest.mark.parametrize("uses_before", range(20))
def test_a_tensor_whose_storage_is_swapped_arrives_whole(monkeypatch, uses_before):
    torch = types.SimpleNamespace(Tensor=Tensor, strided="strided")
    monkeypatch.setitem(sys.modules, "torch", torch)
    old, new, uses = np.full(8, 1, np.uint8), np.full(16, 2, np.uint8), itertools.count()

    def swap():
        if first.storage.values is old:
            first.storage = Storage(new)

    first = Tensor(Storage(old), lambda: next(uses) == uses_before and swap())
    # At the latest, the swap comes when the first is taken apart but its bytes are not yet copied.
    second = Tensor(Storage(np.zeros(1, np.uint8)), swap)
    ((got, _),) = tightfit.prefetch([(first, second)])
    assert on_host(got).tolist() in ([1] * 8, [2] * 16) and (old == 0xEE).all()


def test_sizes_may_vary_and_the_source_may_reuse_its_array():
    def source():
        shared = np.empty(max(SIZES), np.uint8)
        for index, size in enumerate(SIZES * 3):
            shared[:] = index
            yield shared[:size]

    got = [on_host(array) for array in list(tightfit.prefetch(source(), depth=3))]
    assert [(len(a), a.min(), a.max()) for a in got] == [(s, i, i) for i, s in enumerate(SIZES * 3)]


class Library:
    """Allocates on its current stream and has the arrays filled, as PyTorch and CuPy do."""

    device = 0
    stream = 0

    def dtype_named(self, name):
        return name

    def pop(self, feed, slots):
        arrays = [_native.Memory(0, slot.size, self.stream, None) for slot in slots]
        targets = [(array.address, slot.size) for array, slot in zip(arrays, slots, strict=True)]
        feed.pop_into(self.stream, targets)
        return arrays


@each_size
def test_a_librarys_array_is_ready_on_the_stream_that_is_current(size):
    library = Library()
    batches = _prefetch.start((noise(seed, size) for seed in range(12)), 2, library)
    for seed, array in enumerate(batches):
        _native.expect_on_mock(0, library.stream, array.address, noise(seed, size).tobytes())
        library.stream = [0, 0x100, 0x200][seed % 3]
    assert seed == 11


def address_in(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_uint64.from_address(tensor).value


@each_size
def test_a_dlpack_array_is_ready_on_each_borrowers_stream_and_outlasts_its_work(size):
    for seed, array in enumerate(tightfit.prefetch(noise(seed, size) for seed in range(12))):
        for named, used in [(0x100, 0x100), (None, 0), (0x200, 0x200)]:
            address = address_in(array.__dlpack__(stream=named))
            _native.expect_on_mock(0, used, address, noise(seed, size).tobytes())
    assert seed == 11


@each_size
def test_a_copy_to_the_host_has_a_borrowers_writes(size):
    (array,) = tightfit.prefetch([noise(0, size)])
    _native.fill_on_mock(0, 0x100, address_in(array.__dlpack__(stream=0x100)), size, 7)
    assert (on_host(array) == 7).all()


@pytest.mark.process(TIGHTFIT="backend=mock,sites")
def test_a_signals_handler_may_allocate_without_the_gil_while_the_loop_waits():
    library, statuses, handled = ctypes.CDLL(_native.__file__), [], threading.Event()
    stream, address = ctypes.c_void_p(), ctypes.c_uint64()
    library.tightfit_stream_open(0, ctypes.c_size_t(0), ctypes.byref(stream))

    def allocate(*_):
        size, out = ctypes.c_uint64(1024), ctypes.byref(address)
        statuses.append(library.tightfit_allocate(stream, size, out))
        statuses.append(library.tightfit_free(address))
        handled.set()

    def source():
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        yield handled.wait(PATIENCE)

    signal.signal(signal.SIGUSR1, allocate)
    assert (list(tightfit.prefetch(source())), statuses) == ([True], [0, 0])


def test_a_capsule_keeps_the_memory_and_bad_requests_are_refused():
    (array,) = tightfit.prefetch([noise(0, 8)])
    for request in [{"copy": True}, {"dl_device": (2, 5)}, {"dl_device": (1, 0), "copy": False}]:
        with pytest.raises(BufferError):
            array.__dlpack__(**request)
    capsules = [array.__dlpack__(stream=-1), array.__dlpack__(max_version=(1, 2))]
    assert '"dltensor_versioned"' in repr(capsules[1])
    # With no stream the host has waited, so any may read. The free waits only for those named.
    _native.expect_on_mock(0, 0x300, address_in(capsules[0]), noise(0, 8).tobytes())
    array.__dlpack__(stream=0x300)
    del array
    assert tightfit.stats()["live_allocations"] == 1
    _native.expect_on_mock(0, 0, address_in(capsules[0]), noise(0, 8).tobytes())


@each_size
@pytest.mark.parametrize("depth", [1, 3])
def test_it_reads_ahead_by_itself_but_no_further_than_depth(size, depth):
    asked, read, most_ahead = [0], threading.Semaphore(0), []

    def source():
        for count in range(1, 9):
            most_ahead.append(count - asked[0])
            read.release()
            yield noise(0, size)

    batches = tightfit.prefetch(source(), depth)
    assert all(read.acquire(timeout=PATIENCE) for _ in range(depth))
    for asked[0] in range(1, 9):
        next(batches)
    assert next(batches, None) is None and max(most_ahead) == depth


@each_size
def test_the_sources_exception_comes_after_its_batches(size):
    def source():
        yield from [noise(0, size)] * 3
        raise KeyError("no such shard")

    batches, count = tightfit.prefetch(source(), depth=8), 0
    with pytest.raises(KeyError, match="no such shard") as caught:
        for _ in batches:
            count += 1
    assert count == 3 and caught.traceback[-1].name == "source"
    assert next(batches, None) is None


@each_size
def test_a_break_stops_the_source(size):
    closed = threading.Event()

    def source():
        try:
            yield from endless(size)
        finally:
            closed.set()

    for _ in tightfit.prefetch(source()):
        break
    assert closed.wait(PATIENCE)


def test_dropping_it_unread_stops_the_source():
    tightfit.prefetch(endless(1 << 20))
    for thread in producers():
        thread.join(PATIENCE)
    assert not producers()


def test_waiting_lets_other_threads_run_and_ctrl_c_ends_it():
    resume = threading.Event()

    def stuck():
        resume.wait()
        yield from endless(16)

    batches = tightfit.prefetch(stuck())
    # A shell starts its background jobs with this signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            next(batches)
    finally:
        signal.signal(signal.SIGINT, inherited)
        resume.set()
    assert next(batches, None) is None


@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        ({1, 2}, "a set"),
        (np.array(["text"]), "str128"),
        (np.array([None]), "object"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
    ],
)
def test_what_cannot_go_to_a_gpu_is_named(leaf, words):
    with pytest.raises(TypeError, match=words):
        list(tightfit.prefetch([{"x": [leaf]}]))


def test_bad_arguments_fail_at_the_call():
    for error, words, arguments, options in [
        (ValueError, "at least 1", ([], 0), {}),
        (TypeError, "integer", ([], 1.5), {}),
        (TypeError, "not iterable", (5,), {}),
        (ValueError, "'jax'", ([],), {"to": "jax"}),
        (tightfit.Error, "mock", ([],), {"to": "torch"}),
        (tightfit.Error, "7", ([],), {"device": 7}),
    ]:
        with pytest.raises(error, match=words):
            tightfit.prefetch(*arguments, **options)


def test_each_device_has_its_own_feed():
    (array,) = tightfit.prefetch([noise(1, 1 << 20)], device=1)
    assert array.__dlpack_device__()[1] == 1 and tightfit.stats(1)["requested"] == 1 << 20
    np.testing.assert_array_equal(on_host(array), noise(1, 1 << 20))


@pytest.mark.process(TIGHTFIT="backend=mock,limit=8MiB")
def test_a_long_run_fits_a_small_limit_and_a_larger_batch_does_not():
    batches = tightfit.prefetch([*[noise(0, 1 << 20)] * 100, noise(0, 9 << 20)])
    assert sum(1 for _ in itertools.islice(batches, 100)) == 100
    with pytest.raises(tightfit.OutOfMemoryError, match="can never fit"):
        next(batches)


def test_an_exception_after_the_close_is_not_kept():
    class LateError(Exception):
        pass

    started, closed = threading.Event(), threading.Event()

    def source():
        started.set()
        closed.wait(PATIENCE)
        raise LateError
        yield

    batches = tightfit.prefetch(source())
    assert started.wait(PATIENCE)
    batches.close()
    closed.set()
    for thread in producers():
        thread.join(PATIENCE)
    gc.collect()
    assert not [kept for kept in gc.get_objects() if type(kept) is LateError]


@pytest.mark.process
def test_a_lost_device_ends_the_loop_with_its_error():
    batches = tightfit.prefetch(endless(1 << 20))
    _native.fill_on_mock(0, 0, address=8, size=1, byte=0)
    with pytest.raises(tightfit.DeviceLostError):
        collections.deque(itertools.islice(batches, 1000), maxlen=0)


@pytest.mark.parametrize("source", ["itertools.repeat(batch)", "iter(threading.Event().wait, 0)"])
def test_a_program_may_end_or_fork_in_the_middle(python, source):
    program = f"""if True:
        import itertools, os, signal, sys, threading, numpy, tightfit
        batch = numpy.ones(9 << 20, "u1")
        batches = tightfit.prefetch(itertools.chain([batch], {source}))
        kept = next(batches)
        if os.fork() == 0:
            signal.alarm({PATIENCE})
            try:
                next(batches)
            except tightfit.Error:
                sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = python("-W", "ignore", "-c", program)
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\n", "")
