"""Device arrays for any library that speaks DLPack."""

import operator
from typing import final

from . import _native

_HOST = (1, 0)
# Each type's DLDataTypeCode and bits.
TYPES = {
    "bool": (6, 8),
    "bfloat16": (4, 16),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
}


@final
class DeviceArray:
    """A row-major array on a GPU, from `prefetch`. Pass it to a library's `from_dlpack`.

    Its memory is reused once it and all its borrowers are gone, behind the work on every stream
    that a borrower named. Those streams must exist until then.
    """

    __module__ = "tightfit"
    __slots__ = ("_dtype", "_memory", "_shape")

    def __init__(self, memory: _native.Memory, shape: tuple[int, ...], dtype: str) -> None:
        self._memory, self._shape, self._dtype = memory, shape, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Its dimensions, outermost first."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of its elements' type, such as `float32`."""
        return self._dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        layout = (self._shape, *TYPES[self._dtype], bool(max_version and max_version[0] >= 1))
        if dl_device == _HOST and copy is not False:
            return self._memory.download(layout)
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                "a DeviceArray can be shared on its own GPU, or copied to the host, "
                f"and the request was for dl_device={dl_device}, copy={copy}"
            )
        handle = 1 if stream is None else operator.index(stream)
        if handle < -1:
            raise ValueError(f"{handle} is not a CUDA stream: pass a handle, None, or -1")
        return self._memory.lend(layout, None if handle == -1 else handle)

    def __repr__(self) -> str:
        return f"tightfit.DeviceArray(shape={self._shape}, dtype={self._dtype})"
