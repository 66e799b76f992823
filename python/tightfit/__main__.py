"""Runs an unchanged program with tightfit as the allocator of PyTorch and CuPy."""

import importlib.util
import os
import runpy
import sys

from . import _hooks, _native
from ._errors import Error

_USAGE = """\
usage: python -m tightfit SCRIPT [ARGUMENT...]
       python -m tightfit -m MODULE [ARGUMENT...]

Runs the program with tightfit as the allocator of PyTorch and CuPy.
The variable TIGHTFIT holds the settings, such as TIGHTFIT=limit=6GiB,guard."""


def _is_importable(module: str) -> bool:
    """Looks only for the outermost package, as looking inside it would run its code too early."""
    package = module.partition(".")[0]
    return bool(package) and (package in sys.modules or bool(importlib.util.find_spec(package)))


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    is_module = arguments[:1] == ["-m"]
    program = arguments[is_module:]
    if not program or program[0].startswith("-"):
        print(_USAGE, file=sys.stderr)
        return 2
    try:
        if not (_is_importable if is_module else os.path.exists)(program[0]):
            raise Error(f"there is no {'module' if is_module else 'script'} {program[0]!r}")
        # Only to read TIGHTFIT, so that a bad setting fails before the program starts.
        _native.uses_mock()
    except Error as error:
        print(f"tightfit: {error}", file=sys.stderr)
        return 2

    _hooks.activate()
    sys.argv = program
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        # Python 3.10 has only the flag that implies the other.
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
