"""Builds the C++ allocator against the installed torch, once for each torch and each tightfit."""

import contextlib
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import _versions
from ._errors import Error
from ._sites import folders_of

SOURCES = Path(__file__).parent / "csrc"


@dataclass(frozen=True)
class Torch:
    """What the result depends on."""

    folder: Path
    version: str
    commit: str
    cuda: str
    cxx11_abi: bool

    @property
    def flags(self) -> list[str]:
        return _versions.flags(_versions.release(self.version), self.cxx11_abi)


def library(torch: Torch) -> Path:
    """The built library. Of processes that ask at once, one builds it and the others wait."""
    path = _cache() / f"torch-{_key(torch)}.so"
    if path.exists():
        return path
    try:
        _make(torch, path)
    except Error as error:
        raise Error(f"{str(error).rstrip()}\nOr {_versions.WITHOUT_ADAPTER}") from error.__cause__
    return path


def _make(torch: Torch, path: Path) -> None:
    command = [*_compiler(), *torch.flags]
    for folder in [torch.folder / "include", *_cuda_headers(torch.cuda)]:
        command += ["-isystem", str(folder)]
    command += [str(SOURCES / "allocator.cpp"), f"-L{torch.folder / 'lib'}", *_versions.LIBRARIES]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            # On a file system without locks each process builds, and the rename keeps that safe.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile(command, path, _advice(torch))
    except OSError as error:
        raise Error(
            f"cannot build tightfit's allocator in {path.parent}: {error}. "
            "Set TIGHTFIT_CACHE to a folder that you can write to"
        ) from error


def _advice(torch: Torch) -> str:
    """The likeliest cure for a failed build."""
    if _versions.release(torch.version) > _versions.NEWEST:
        newest = _versions.name(_versions.NEWEST)
        return (
            f"PyTorch {torch.version} may have changed the allocator's interface. "
            f"Upgrade tightfit, or run `pip install 'torch=={newest}.*'`"
        )
    needed = "C++17 compiler, such as g++ 9"
    if "-std=c++20" in torch.flags:
        needed = "C++20 compiler, such as g++ 11"
    return f"It needs a {needed} or later, which CXX can name"


def _compile(command: list[str], path: Path, advice: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        fresh = Path(scratch, path.name)
        done = subprocess.run(
            [*command, "-o", str(fresh)], capture_output=True, text=True, errors="replace"
        )
        if done.returncode != 0 or not fresh.exists():
            raise Error(
                f"tightfit's allocator did not compile. {advice}.\n"
                f"{shlex.join(command)}\n{done.stderr[-4000:]}"
            )
        fresh.replace(path)


def _cache() -> Path:
    if own := os.environ.get("TIGHTFIT_CACHE"):
        return Path(own).absolute()
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(shared, "tightfit").absolute()


def _key(torch: Torch) -> str:
    # Machines and containers of several kinds may share a home folder.
    system = (platform.machine(), platform.libc_ver(), torch.flags)
    digest = hashlib.sha256(repr((torch.version, torch.commit, torch.cuda, system)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        # Either a path, which may hold spaces, or a command such as `ccache g++`.
        command = [chosen] if shutil.which(chosen) else chosen.split()
        if not shutil.which(command[0]):
            raise Error(f"CXX is {chosen!r}, which was not found: name a C++ compiler, or unset it")
        return command
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise Error(
        "tightfit builds a small allocator for your PyTorch once, and found no C++ compiler. "
        "Install g++, or name a compiler in CXX"
    )


def _cuda_headers(cuda: str) -> list[Path]:
    """Torch's own headers of CUDA first. They lack `crt`, which a toolkit or Triton has."""
    major = cuda.partition(".")[0]
    parts = (f"cu{major}", "cuda_runtime", "cuda_nvcc")
    wheels = [Path(root, part) for root in folders_of("nvidia") for part in parts]
    toolkits = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    triton = [Path(root, "backends", "nvidia") for root in folders_of("triton")]
    folders = [root / "include" for root in [*wheels, *toolkits, Path("/usr/local/cuda"), *triton]]
    packages = "nvidia-cuda-runtime nvidia-cuda-crt"
    if major == "12":
        packages = "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not (holders := [folder for folder in folders if (folder / header).exists()]):
            raise Error(
                f"tightfit needs the header {header} of CUDA {major} to build its allocator. "
                f"Set CUDA_HOME to a toolkit, or run `pip install {packages}`"
            )
        found.append(holders[0])
    return found
