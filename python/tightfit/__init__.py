"""A tight GPU memory allocator and a prefetcher for PyTorch and CuPy.

Call `tightfit.torch.install()` or `tightfit.cupy.install()` before the first allocation, or run an
unchanged script with `python -m tightfit script.py`. The variable `TIGHTFIT` holds the settings.
"""

from . import _native, _sites
from . import cupy as cupy
from . import torch as torch
from ._dlpack import DeviceArray
from ._errors import DeviceLostError, Error, OutOfMemoryError
from ._prefetch import prefetch

# Without `cupy` and `torch`, which would hide the libraries themselves.
__all__ = [
    "DeviceArray",
    "DeviceLostError",
    "Error",
    "OutOfMemoryError",
    "check",
    "prefetch",
    "stats",
    "trim",
]
__version__ = _native.VERSION

_sites.register()


def stats(device: int = 0) -> dict[str, int]:
    """The figures of a GPU's pool, over all the libraries that use it.

    `requested`, `in_use`, `pending` and `reserved` are bytes, and all but `pending` also have a
    `peak_`. `allocations` and `live_allocations` are counts. The call starts CUDA, if nothing has.
    """
    return _native.stats(device)


def trim() -> int:
    """Give the free memory of every pool back to its GPU, and return the bytes."""
    return _native.trim()


def check() -> None:
    """Wait for the GPUs that are in use, and check the guards of their live memory.

    Raises:
        tightfit.Error: If a guard is damaged, or `TIGHTFIT=guard` is not set.
    """
    _native.check()
