"""Runs one of cases.cpp in a fresh process: driver.py FOLDER CASE.

FOLDER holds one version's libraries. Python is here only because the native module needs it.
"""

import ctypes
import sys
from pathlib import Path

from tightfit import _native

folder, name = Path(sys.argv[1]), sys.argv[2]


def load(library):
    return ctypes.CDLL(folder / f"{library}.so", ctypes.RTLD_GLOBAL)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
def fill(stream, address, size, byte):
    return agrees(_native.fill_on_mock, 0, stream, address, size, byte)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
def read(to, address, size):
    return agrees(lambda: ctypes.memmove(to, _native.read_on_mock(0, address, size), size))


@ctypes.CFUNCTYPE(ctypes.c_bool)
def finish():
    return agrees(_native.finish_on_mock)


def agrees(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return False
    return True


if _native.uses_mock():
    stand_in = load("stand_in")
    for hook, function in {"fill": fill, "read": read, "finish": finish}.items():
        slot = ctypes.c_void_p.in_dll(stand_in, f"{hook}_on_mock")
        slot.value = ctypes.cast(function, ctypes.c_void_p).value
for library in ["cudart", "libc10", "libc10_cuda", "libtorch_cpu"]:
    load(library)
ctypes.CDLL(_native.__file__, ctypes.RTLD_GLOBAL)
assert ctypes.CDLL(folder / "allocator.so").tightfit_torch_install() == 0
sys.exit(ctypes.CDLL(folder / "cases.so")[name]())
