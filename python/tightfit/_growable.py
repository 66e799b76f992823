"""A tensor that grows in place."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, final

from . import _native
from ._dlpack import DeviceArray

if TYPE_CHECKING:
    import torch


@final
class GrowableTensor:
    """A PyTorch tensor whose first dimension grows and shrinks without a copy.

    It takes addresses for `max_shape` now, and memory from the pool only as it grows. It starts
    with no rows. Its address never changes, so earlier tensors and captured graphs stay valid.
    """

    __module__ = "tightfit"

    def __init__(
        self,
        max_shape: Sequence[int],
        dtype: "torch.dtype | None" = None,
        device: "torch.device | str | int" = "cuda",
    ) -> None:
        import torch

        sizes = [operator.index(size) for size in max_shape]
        if not sizes or min(sizes) < 1:
            raise ValueError(f"max_shape needs one or more sizes from 1 up, and is {sizes}")
        self._max_rows, self._row, self._rows = sizes[0], tuple(sizes[1:]), 0
        self._dtype = dtype or torch.get_default_dtype()
        self._row_bytes = math.prod(self._row) * self._dtype.itemsize
        stream = torch.cuda.current_stream(device)
        self._device, size = stream.device, self._max_rows * self._row_bytes
        self._memory = _native.Memory.growable(self._device.index, size, stream.cuda_stream, stream)

    def __len__(self) -> int:
        return self._rows

    @property
    def tensor(self) -> "torch.Tensor":
        """Its rows as they are now, for work on the current stream. They keep their memory for as
        long as this tensor or a view of it lives, also after a shrink."""
        import torch

        if not self._rows:
            return torch.empty(0, *self._row, dtype=self._dtype, device=self._device)
        with torch.cuda.device(self._device):
            raw = torch.from_dlpack(DeviceArray(self._memory, (self._size(self._rows),), "uint8"))
        return raw.view(self._dtype).view(self._rows, *self._row)

    def _size(self, rows: int) -> int:
        return int(rows * self._row_bytes)

    def resize(self, rows: int) -> None:
        """Change the number of rows. New ones hold whatever their memory held before.

        Raises:
            tightfit.OutOfMemoryError: If there is no room. Nothing has changed.
            ValueError: If that is more than `max_shape` has.
        """
        if not 0 <= operator.index(rows) <= self._max_rows:
            raise ValueError(f"cannot have {rows} rows: it was made for at most {self._max_rows}")
        self._memory.resize(self._size(rows))
        self._rows = rows

    def extend(self, rows: "torch.Tensor") -> "torch.Tensor":
        """Append a copy of `rows`, and return the whole `tensor`. It fails as `resize` does."""
        if rows.dim() == 0 or tuple(rows.shape[1:]) != self._row:
            raise ValueError(f"a row has the shape {self._row}, so {tuple(rows.shape)} is no rows")
        start = self._rows
        self.resize(start + len(rows))
        whole = self.tensor
        whole[start:] = rows
        return whole

    def __repr__(self) -> str:
        return f"tightfit.GrowableTensor(shape={(self._rows, *self._row)}, dtype={self._dtype})"
