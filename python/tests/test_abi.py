"""The wheel is libtightfit too. capi/tests has the C API's own tests, and test_c10.py the rest."""

import ctypes
import re

import numpy
import pytest

import tightfit
from tightfit import _build, _native

DEVICE_LOST = 2


@pytest.fixture
def library():
    library = ctypes.CDLL(_native.__file__)
    library.tightfit_last_error.restype = ctypes.c_char_p
    return library


def allocate(library, size):
    """The status, and the block."""
    stream, block = ctypes.c_void_p(), ctypes.c_void_p()
    assert library.tightfit_stream_open(0, None, ctypes.byref(stream)) == 0
    return library.tightfit_allocate(stream, ctypes.c_size_t(size), ctypes.byref(block)), block


@pytest.mark.parametrize("header", ["tightfit.h", "framework.h"])
def test_it_has_every_function_of_its_headers(library, header):
    names = re.findall(r"^\w[\w *]* (tightfit_\w+)\(", (_build.SOURCES / header).read_text(), re.M)
    assert len(names) > 15 and [name for name in names if not hasattr(library, name)] == []


@pytest.mark.process
def test_c_and_python_share_a_pool(library):
    status, block = allocate(library, 1)
    assert (status, tightfit.stats()["in_use"]) == (0, 512)
    assert (library.tightfit_free(block), tightfit.stats()["in_use"]) == (0, 0)


@pytest.mark.process
def test_a_lost_device_is_told_apart(library):
    _native.fill_on_mock(0, 0, address=8, size=1, byte=0)
    with pytest.raises(tightfit.DeviceLostError, match="not mapped"):
        for array in tightfit.prefetch([numpy.ones(1)]):
            pytest.raises(tightfit.Error, _native.finish_on_mock)
            numpy.from_dlpack(array, device="cpu")
    assert allocate(library, 1)[0] == DEVICE_LOST and b"lost" in library.tightfit_last_error()
