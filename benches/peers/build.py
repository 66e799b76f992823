"""Compile the peers of the allocator benchmark into a folder, unless they are up to date there.

Needs g++, PyTorch, and CUDA's headers: a toolkit's, or those of the wheels nvidia-cuda-runtime and
nvidia-cuda-crt. It needs no GPU, so it can run on another machine with the same PyTorch. It
prints the LD_LIBRARY_PATH that the programs need.
"""

import argparse
import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent


def package(name: str) -> list[Path]:
    """A package's folders. Importing PyTorch would take seconds."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def cuda_folders() -> list[Path]:
    """PyTorch's own runtime first."""
    nvcc = shutil.which("nvcc")
    toolkits = [Path(nvcc).resolve().parents[1]] if nvcc else []
    return [folder / "cu13" for folder in package("nvidia")] + toolkits


def roots(rmm: Path | None) -> list[Path]:
    if not package("torch"):
        sys.exit("the peers need PyTorch: run this with a Python that has it")
    wheels = [rmm.resolve() / name for name in ("librmm", "rapids_logger")] if rmm else []
    return [*package("torch"), *wheels, *cuda_folders()]


def inside(folders: list[Path], *names: str) -> list[Path]:
    return [root / name for root in folders for name in names if (root / name).is_dir()]


def fingerprint(name: str) -> str:
    """The times of files say nothing once they have been copied to another machine."""
    sources = [SOURCES / f"{name}.cpp", SOURCES / "harness.hpp"]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def build(into: Path, rmm: Path | None) -> None:
    libraries = {"torch": ["-lc10", "-lc10_cuda"]}
    if rmm:
        libraries["rmm"] = ["-lrmm", "-lrapids_logger"]
    into.mkdir(parents=True, exist_ok=True)
    flags = [f"-I{folder}" for folder in inside(roots(rmm), "include/rapids", "include")]
    flags += [f"-L{folder}" for folder in inside(roots(rmm), "lib", "lib64")]
    flags += ["-l:libcudart.so.13"]
    builds = {}
    for name in libraries:
        stamp = into / f"{name}.sha256"
        if not (stamp.exists() and stamp.read_text() == fingerprint(name)):
            source = str(SOURCES / f"{name}.cpp")
            command = ["g++", "-O2", "-s", "-std=c++20", "-pthread", source, "-o", str(into / name)]
            builds[name] = subprocess.Popen([*command, *flags, *libraries[name]])
    if any([process.wait() for process in builds.values()]):
        sys.exit("the peers did not compile")
    for name in builds:
        (into / f"{name}.sha256").write_text(fingerprint(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("into", type=Path)
    parser.add_argument("--rmm", type=Path, help="holds librmm and rapids_logger; adds RMM")
    arguments = parser.parse_args()
    build(arguments.into, arguments.rmm)
    print(":".join(map(str, inside(roots(arguments.rmm), "lib", "lib64"))))


if __name__ == "__main__":
    main()
