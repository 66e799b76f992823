"""A tight GPU memory allocator and a prefetcher for PyTorch and CuPy.

Call `tightfit.torch.install()` or `tightfit.cupy.install()` before the first allocation, or run an
unchanged script with `python -m tightfit script.py`. The variable `TIGHTFIT` holds the settings.
"""

from . import _native, _sites
from . import cupy as cupy
from . import torch as torch
from ._dlpack import DeviceArray
from ._errors import DeviceLostError, Error, OutOfMemoryError
from ._growable import GrowableTensor
from ._prefetch import prefetch
from ._residency import rebalance, set_cold, sleep, tag, wake

# Without `cupy` and `torch`, which would hide the libraries themselves.
__all__ = [
    "DeviceArray",
    "DeviceLostError",
    "Error",
    "GrowableTensor",
    "OutOfMemoryError",
    "check",
    "prefetch",
    "rebalance",
    "set_cold",
    "sleep",
    "stats",
    "tag",
    "trim",
    "wake",
]
__version__ = _native.VERSION

_sites.register()


def stats(device: int = 0, *, tag: str | None = None) -> dict[str, int]:
    """The figures of a GPU's pool, over all the libraries that use it, or those of one tag.

    `requested`, `in_use`, `reserved` and `host` are bytes, and also have a `peak_`. So are
    `pending`, `host_in_use` and `asleep`, without one. `allocations` and `live_allocations` are
    counts. The call starts CUDA, if nothing has.
    """
    return _native.stats(device, tag)


def trim() -> int:
    """Give the free memory of every pool back to its GPU, and return the bytes."""
    return _native.trim()


def check() -> None:
    """Wait for the GPUs that are in use, and check the guards of their live memory.

    Raises:
        tightfit.Error: If a guard is damaged, or `TIGHTFIT=guard` is not set.
    """
    _native.check()
