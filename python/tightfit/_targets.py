"""The kinds of array that `prefetch` delivers.

A tensor or a CuPy array is allocated by its own library and then filled. So it is an ordinary one,
for which `record_stream`, `resize_` and the library's statistics work as they do for any other.
"""

from collections.abc import Sequence
from typing import Protocol

from . import _dlpack, _native
from ._batches import Slot
from ._errors import Error


class Target(Protocol):
    device: int

    def dtype_named(self, name: str) -> object:
        """The library's type of this name, or None."""

    def pop(self, feed: _native.Feed, slots: list[Slot]) -> Sequence[object]:
        """The next batch's arrays, ready for work on the calling thread's current stream."""


class Torch:
    def __init__(self, device: int | None) -> None:
        import torch

        self._torch = torch
        self.device: int = torch.cuda.current_device() if device is None else device
        self._place = torch.device("cuda", self.device)

    def dtype_named(self, name: str) -> object:
        dtype = getattr(self._torch, name, None)
        return dtype if isinstance(dtype, self._torch.dtype) else None

    def pop(self, feed: _native.Feed, slots: list[Slot]) -> Sequence[object]:
        torch = self._torch
        # By keyword, the size is parsed in half the time.
        tensors = [torch.empty(size=s.shape, dtype=s.dtype, device=self._place) for s in slots]
        # torch.cuda.current_stream takes longer than all the rest of a small batch.
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        feed.pop_into(stream, [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors])
        return tensors


class CuPy:
    def __init__(self, device: int | None) -> None:
        import cupy

        self._cupy = cupy
        self.device: int = cupy.cuda.runtime.getDevice() if device is None else device

    def dtype_named(self, name: str) -> object:
        try:
            return self._cupy.dtype(name) if name in _dlpack.TYPES else None
        except TypeError:
            return None

    def pop(self, feed: _native.Feed, slots: list[Slot]) -> Sequence[object]:
        cupy = self._cupy
        with cupy.cuda.Device(self.device):
            stream = cupy.cuda.get_current_stream()
            # The runtime would refuse too, but cannot let go of a stream whose capture is spoiled.
            if stream.ptr and stream.is_capturing():
                raise Error("a graph cannot capture prefetch: take the batch before the capture")
            arrays = [cupy.empty(slot.shape, slot.dtype) for slot in slots]
        feed.pop_into(stream.ptr, [(array.data.ptr, array.nbytes) for array in arrays])
        return arrays


class DLPack:
    def __init__(self, device: int | None) -> None:
        self.device = device or 0

    def dtype_named(self, name: str) -> object:
        return name if name in _dlpack.TYPES else None

    def pop(self, feed: _native.Feed, slots: list[Slot]) -> Sequence[object]:
        pairs = zip(feed.pop_memory(), slots, strict=True)
        return [_dlpack.DeviceArray(memory, slot.shape, str(slot.dtype)) for memory, slot in pairs]
