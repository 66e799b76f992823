"""tightfit as PyTorch's CUDA allocator."""

import ctypes
import threading
import warnings
from pathlib import Path

from . import _build, _native, _versions
from ._errors import Error

__all__ = ["install"]

_OLDEST, _NEWEST = _versions.name(_versions.OLDEST), _versions.name(_versions.NEWEST)
_NEEDED = f"PyTorch {_OLDEST} or later for CUDA"
_LATE = (
    "PyTorch has already started CUDA with its own allocator. Call tightfit.torch.install() "
    "before the first use of the GPU, or run the program with `python -m tightfit`"
)
_lock = threading.Lock()


def install() -> None:
    """Make tightfit PyTorch's CUDA allocator for the rest of the process.

    Call it before PyTorch first uses a GPU. It does not start CUDA, and a second call does nothing.
    The first call on a machine compiles a small library, and keeps it in `TIGHTFIT_CACHE`, by
    default `~/.cache/tightfit`. A PyTorch that is newer than tightfit knows is tried, with a
    `RuntimeWarning`.

    Raises:
        tightfit.Error: If it is too late, or PyTorch, the compiler or `TIGHTFIT` does not suit.
    """
    if _native.uses_mock():
        raise Error("PyTorch cannot use the mock's memory: remove backend=mock from TIGHTFIT")
    try:
        import torch
    except ModuleNotFoundError as error:
        raise Error(f"tightfit.torch needs {_NEEDED}: {error}") from error
    version = str(torch.__version__)
    release = _versions.release(version)
    if release < _versions.OLDEST or not torch.version.cuda:
        raise Error(
            f"tightfit needs {_NEEDED}, and this is {version}"
            f"{'' if torch.version.cuda else ' without CUDA'}. "
            f"Run `pip install 'torch>={_OLDEST}'`, or {_versions.WITHOUT_ADAPTER}"
        )
    with _lock:
        if torch.cuda.get_allocator_backend() == "tightfit":
            return
        if torch.cuda.is_initialized():
            raise Error(_LATE)
        if release > _versions.NEWEST:
            warnings.warn(
                f"tightfit is tested with PyTorch {_OLDEST} to {_NEWEST}, and this is {version}. "
                "It is used all the same; if it misbehaves, upgrade tightfit",
                RuntimeWarning,
                stacklevel=2,
            )
        abi = torch.compiled_with_cxx11_abi()
        folder = Path(torch.__file__).parent
        _load(_build.Torch(folder, version, torch.version.git_version, torch.version.cuda, abi))


def _load(torch: _build.Torch) -> None:
    path = _build.library(torch)
    # The allocator finds the C ABI among the global symbols.
    ctypes.CDLL(_native.__file__, ctypes.RTLD_GLOBAL)
    try:
        # PyDLL keeps the GIL, so that no other thread starts CUDA meanwhile.
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise Error(
            f"cannot load tightfit's allocator: {error}. Delete {path} and retry"
        ) from error
    if library.tightfit_torch_install() != 0:
        raise Error(_LATE)
