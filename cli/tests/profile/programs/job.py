"""Allocates through ctypes, which releases the GIL. The tests find lines by their `@` marks."""

import ctypes
import threading
from collections.abc import Iterator

import package

context = package.open_gpu()


def layers() -> Iterator[None]:
    while True:
        yield package.allocate(8)  # @generator


def größe() -> None:
    assert package.cuda.cuCtxSetCurrent(context) == 0
    package.allocate(4)  # @thread


list(zip(range(3), layers(), strict=False))  # @caller
thread = threading.Thread(target=größe)
thread.start()
thread.join()
# Each of these gets the address that the one before had.
for blank in range(3):
    exec(compile("\n" * blank + "package.allocate(1)", "tab\t/cell<b>&.py", "exec"))
for number in range(8):
    exec(compile("package.allocate(1)", f"made{number}.py", "exec"))
# This call keeps the GIL.
block = ctypes.byref(ctypes.c_uint64())
assert ctypes.PyDLL("libcuda.so.1").cuMemAlloc_v2(block, ctypes.c_size_t(2 << 20)) == 0  # @held
