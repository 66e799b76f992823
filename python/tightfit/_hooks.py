"""Installs tightfit in PyTorch and CuPy when the program imports them.

Importing them any earlier would change the program: it may first set variables that they read.
"""

import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import cupy, torch
from ._errors import Error

_INSTALLERS = {"torch": torch.install, "cupy": cupy.install}


def activate() -> None:
    """Watch the imports of this process, and of those that `multiprocessing` starts from it."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    for name in _INSTALLERS:
        if sys.modules.get(name):
            _install(name)
    sys.meta_path.insert(0, _Finder())

    # A spawned child unpickles this before it imports the script, and ignores unknown keys.
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_with_hooks(name: str) -> dict[str, Any]:
        return {**prepare(name), "tightfit": _Activation()}

    multiprocessing.spawn.get_preparation_data = prepare_with_hooks


class _Activation:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return activate, ()


class _Finder(MetaPathFinder):
    """Lets the other finders find a library, and adds a step to its loader."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _INSTALLERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _install(name)

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _install(name: str) -> None:
    # A build of PyTorch for the CPU alone has no GPU memory to manage.
    if name == "torch" and not ((build := sys.modules[name].version).cuda or build.hip):
        return
    try:
        _INSTALLERS[name]()
    except Error as error:
        # Not an Exception, which a library that merely tries the import might swallow.
        raise SystemExit(f"tightfit: {error}") from None
