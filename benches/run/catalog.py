"""The programs that check.py runs, and how those in C++ are compiled."""

import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from child import Child, tool

SOURCES = Path(__file__).resolve().parent / "programs"
PLANTED = SOURCES.parent / "profile/planted.cu"
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Program:
    name: str
    title: str
    command: Command
    variables: Mapping[str, str] = field(default_factory=dict)
    # The same program with the crate linked in, which then needs no `tightfit run`.
    linked: Path | None = None
    # The most time that it may take with tightfit, as a share of its time without.
    most_time: float = 1.02
    is_only_timed: bool = False


@cache
def folders(kind: str) -> list[Path]:
    """The toolkit's `lib` or `include`, and then those of pip's CUDA packages."""
    toolkit = Path(tool("nvcc")).resolve().parent.parent
    own = [path for entry in sys.path for path in Path(entry).glob(f"nvidia/*/{kind}")]
    return [*toolkit.glob(f"targets/*/{kind}"), *toolkit.glob(f"{kind}*"), *sorted(own)]


def native_variables() -> dict[str, str]:
    paths = [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders("lib"))]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}


def library(name: str, header: str) -> list[str]:
    """The options for a library. pip's packages have no link without a version."""
    found = [path for folder in folders("lib") for path in sorted(folder.glob(f"lib{name}.so.*"))]
    headers = [folder for folder in folders("include") if (folder / header).exists()]
    if not found or not headers:
        raise RuntimeError(f"neither the toolkit nor pip has lib{name} with {header}")
    # After the toolkit's, since pip's folder may have another version of the runtime's headers.
    options = [f"-Xcompiler=-idirafter,{headers[0]}", f"-Xlinker={found[0]}"]
    return [*options, f"-Xlinker=-rpath,{found[0].parent}"]


def options_for(name: str) -> Command:
    per_thread = ["-cudart=shared", "-default-stream=per-thread"]
    match name:
        case "thrust":
            return [SOURCES / "thrust.cu", "-arch=native", "-DKEY_COUNT=1000000"]
        case "thrust-large":
            return [SOURCES / "thrust.cu", "-arch=native", "-DKEY_COUNT=50000000", *per_thread]
        case "cublas":
            macro = "-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1"
            blas = library("cublas", "cublas_v2.h")
            return [SOURCES / "cublas.cpp", "-cudart=shared", macro, *blas]
        case "cudnn":
            return [SOURCES / "cudnn.cpp", *library("cudnn", "cudnn.h")]
        case "pair-driver":
            return [SOURCES / "pairs.cpp", "-DTHROUGH_DRIVER", "-lcuda"]
        case "pair-runtime":
            return [SOURCES / "pairs.cpp"]
        case _:
            return [PLANTED, "-arch=native", "-g", "-lineinfo"]


def compile_all(
    names: Sequence[str], folder: Path, threads: Executor, until: float
) -> dict[Path, Future[None]]:
    def build(name: str) -> None:
        command = [tool("nvcc"), "-std=c++17", "-O2", *options_for(name), "-o", folder / name]
        Child(*command, until=until, variables=native_variables()).finish()

    return {folder / name: threads.submit(build, name) for name in names}


def python(job: str, *arguments: str) -> Command:
    return [sys.executable, SOURCES / "frameworks.py", job, *arguments]


# Tuning by the clock would choose other kernels, with other results, in each process.
JAX = {"JAX_PLATFORMS": "cuda", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}


def programs(kit: Path, folder: Path) -> list[Program]:
    """Those in C++ are to be compiled into `folder`."""
    native = native_variables()

    def compiled(name: str, title: str, most_time: float = 1.02) -> Program:
        is_pair = name.startswith("pair")
        return Program(name, title, [folder / name], native, None, most_time, is_pair)

    def torch(name: str, setting: str) -> Program:
        variables = {"PYTORCH_CUDA_ALLOC_CONF": setting}
        return Program(name, f"PyTorch, `{setting}`", python("training"), variables)

    def rust(name: str, prefix: str) -> list[Program]:
        without, linked = kit / f"{prefix}without_pool", kit / f"{prefix}with_pool"
        return [
            Program(name, name, [without], native),
            Program(f"{name}-linked", f"{name}, with the one line", [without], native, linked),
        ]

    # JAX's own pool stops at a share of the limit, and so would never overflow.
    growing = {**JAX, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "2"}
    platform = {**JAX, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    return [
        compiled("thrust", "Thrust loop, static runtime", 0.5),
        compiled("thrust-large", "Thrust, shared runtime, per-thread stream"),
        compiled("cublas", "cuBLAS, shared runtime, per-thread streams"),
        compiled("cudnn", "cuDNN, static runtime"),
        Program("jax", "JAX, its own pool", python("layers"), growing),
        Program("jax-platform", "JAX, `platform`", python("layers"), platform),
        Program("numba", "numba loop", python("allocating"), most_time=0.5),
        Program("cupy", "CuPy", python("sorting")),
        torch("torch", "backend:native"),
        torch("torch-expandable", "expandable_segments:True"),
        torch("torch-async", "backend:cudaMallocAsync"),
        *rust("cudarc", "bin/"),
        *(rust("candle", "candle/candle_") if (kit / "candle").is_dir() else []),
        compiled("pair-driver", "10,000 pairs of `cuMemAllocAsync`", 0.25),
        compiled("pair-runtime", "10,000 pairs of `cudaMallocAsync`", 0.25),
    ]
