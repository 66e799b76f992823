"""tightfit as CuPy's allocator of device and pinned memory."""

import contextlib
import gc
import threading
from collections.abc import Callable

from . import _native
from ._errors import Error, OutOfMemoryError

__all__ = ["install"]

# Those on which CuPy has allocated.
_devices: list[int] = []
_lock = threading.Lock()


def install() -> None:
    """Serve CuPy's allocations from now on, from the pool that PyTorch and `prefetch` use too.

    Arrays that exist already keep their memory. It does not start CUDA.

    Raises:
        tightfit.Error: If CuPy is missing, or it or `TIGHTFIT` does not suit.
    """
    if _native.uses_mock():
        raise Error("CuPy cannot use the mock's memory: remove backend=mock from TIGHTFIT")
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise Error(f"tightfit.cupy needs CuPy for CUDA: {error}") from error
    cuda = cupy.cuda
    if cuda.runtime.is_hip:
        raise Error("tightfit needs CuPy for CUDA, and this one is for ROCm")

    def out_of_memory(device: int, size: int, why: str) -> MemoryError:
        # CuPy's own class and no subclass, so that a worker process can pickle it for its parent.
        in_use = _native.stats(device, None)["in_use"]
        error: MemoryError = cuda.memory.OutOfMemoryError(size, in_use)
        error.args = (why,)
        return error

    def allocate(size: int) -> object:
        device = cuda.runtime.getDevice()
        if device not in _devices:
            _allow_peers(device, cuda.runtime.deviceCanAccessPeer)
        stream = cuda.get_current_stream(device)
        try:
            memory = _allocate(device, size, stream.ptr, stream)
        except OutOfMemoryError as error:
            raise out_of_memory(device, size, str(error)) from None
        return cuda.MemoryPointer(cuda.UnownedMemory(memory.address, size, memory, device), 0)

    def allocate_pinned(size: int) -> object:
        return cuda.PinnedMemoryPointer(_native.PinnedMemory(cuda.runtime.getDevice(), size), 0)

    cuda.set_allocator(allocate)
    cuda.set_pinned_memory_allocator(allocate_pinned)


def _allow_peers(device: int, can_access: Callable[[int, int], int]) -> None:
    """CuPy enables peer access without a word to its allocator, and pages need a grant besides."""
    with _lock:
        if device in _devices:
            return
        for other in _devices:
            for owner, reader in [(device, other), (other, device)]:
                # A program that never reads across GPUs must not fail over this.
                with contextlib.suppress(Error):
                    if can_access(reader, owner):
                        _native.allow_peer(owner, reader)
        _devices.append(device)


def _allocate(device: int, size: int, handle: int, stream: object) -> _native.Memory:
    try:
        return _native.Memory(device, size, handle, stream)
    except OutOfMemoryError:
        # Programs count on this: CuPy's own pool frees arrays in reference cycles before it fails.
        gc.collect()
        return _native.Memory(device, size, handle, stream)
