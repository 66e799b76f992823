"""The versions of PyTorch that the C++ allocator is written for, and how each is compiled.

It imports nothing of the package, so that scripts can read it without the native module.
"""

import re

Release = tuple[int, int]

OLDEST: Release = (2, 8)
NEWEST: Release = (2, 16)
WITHOUT_ADAPTER = "use `tightfit run -- python ...`, which builds nothing and suits any PyTorch"
# They are loaded by the time that the result is, so it needs no path to them.
LIBRARIES = ("-lc10", "-lc10_cuda", "-ltorch_cpu")


def release(version: str) -> Release:
    """The major and minor number, or zeros if the version does not start with them."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def name(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def flags(release: Release, cxx11_abi: bool) -> list[str]:
    return [
        "-std=c++20" if release >= (2, 12) else "-std=c++17",
        *("-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(cxx11_abi)}",
        f"-DTIGHTFIT_TORCH={100 * release[0] + release[1]}",
    ]
