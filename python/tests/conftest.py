"""The tests run on the mock, except those marked `gpu`.

An allocator and its settings last as long as the process. So a test marked `process` or `gpu` runs
in one of its own, with the marker's keywords as variables, and passes only if that exits cleanly
and the runtime has reported nothing.
"""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest

IN_CHILD = "TIGHTFIT_TEST_CHILD"
# Deadlines only turn a hang into a failure.
PATIENCE = 150

if IN_CHILD not in os.environ:
    os.environ["TIGHTFIT"] = "backend=mock"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail the GPU tests if they cannot run")


def pytest_configure(config):
    config.addinivalue_line("markers", "process(**variables): runs in a process of its own")
    config.addinivalue_line("markers", "gpu(*libraries, **variables): the same, on a real GPU")
    config.addinivalue_line("markers", "fills_gpu: no other test can run beside it")


@functools.cache
def has_gpu():
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if not marker or IN_CHILD in os.environ or item.config.getoption("--gpu"):
        return
    if not has_gpu():
        pytest.skip("needs a CUDA GPU")
    if missing := [name for name in marker.args if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    gpu = pyfuncitem.get_closest_marker("gpu")
    marker = gpu or pyfuncitem.get_closest_marker("process")
    if not marker or IN_CHILD in os.environ:
        return None
    variables = {**os.environ, IN_CHILD: "1", **({"TIGHTFIT": ""} if gpu else {}), **marker.kwargs}
    # Other plugins might import a library before the test does.
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    child = run_python("-m", "pytest", "-qs", "-p", "pytest_timeout", test, env=variables)
    if child.returncode != 0 or "1 passed" not in child.stdout or "tightfit: " in child.stderr:
        pytest.fail(
            f"exit status {child.returncode}\n{child.stdout}\n{child.stderr}", pytrace=False
        )
    return True


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


@pytest.fixture
def python():
    """Runs Python with these arguments, and with the keywords as further variables."""
    return lambda *arguments, **variables: run_python(*arguments, env={**os.environ, **variables})
