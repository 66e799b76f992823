"""The C ABI, from a C program that knows only the header."""

import ctypes
import subprocess
from pathlib import Path

import numpy
import pytest

import tightfit
from tightfit import _build, _native

CASES = {
    "blocks_are_aligned_counted_and_trimmed": "",
    "bad_calls_say_why": "",
    "running_out_is_told_apart_and_survived": ",limit=8MiB",
    "a_fraction_lowers_the_limit_and_never_lifts_it": ",limit=40GiB",
    "a_marked_block_waits_for_its_other_stream": "",
    "a_private_pool_keeps_its_memory": "",
    "extents_add_up_even_when_pages_have_moved": ",slack=0",
    "live_extents_leave_out_the_headroom_of_growing_blocks": ",preallocate=64MiB",
    "devices_have_pools_of_their_own": "",
    "threads_share_a_pool": "",
}


@pytest.fixture
def cases(tmp_path):
    source, library = Path(__file__).with_name("abi_cases.c"), tmp_path / "cases.so"
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["cc", *flags, "-I", _build.SOURCES, source, "-o", library], check=True)
    ctypes.CDLL(_native.__file__, ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(library)


def in_process(name, settings):
    return pytest.param(name, marks=pytest.mark.process(TIGHTFIT=f"backend=mock{settings}"))


@pytest.mark.parametrize("name", [in_process(*case) for case in CASES.items()])
def test_from_c(cases, name):
    case = cases[name]
    case.restype = ctypes.c_char_p
    assert case() is None
    _native.finish_on_mock()
    assert tightfit.stats()["live_allocations"] == 0


@pytest.mark.process
def test_a_lost_device_is_told_apart(cases):
    _native.fill_on_mock(0, 0, address=8, size=1, byte=0)
    with pytest.raises(tightfit.DeviceLostError, match="not mapped"):
        for array in tightfit.prefetch([numpy.ones(1)]):
            pytest.raises(tightfit.Error, _native.finish_on_mock)
            numpy.from_dlpack(array, device="cpu")
    case = cases.a_lost_device_fails_every_allocation
    case.restype = ctypes.c_char_p
    assert case() is None
