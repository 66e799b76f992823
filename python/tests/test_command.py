"""The `tightfit` command that the wheel installs."""

import importlib.metadata
import signal

import pytest


@pytest.fixture
def command(python, tmp_path):
    """Runs it as pip's script does."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="tightfit")
    start = f"import sys, {script.module}; sys.exit({script.module}.{script.attr}())"
    return lambda *arguments: python("-c", start, *arguments, TIGHTFIT="", TIGHTFIT_CACHE=tmp_path)


def test_run_brings_its_library(command, tmp_path):
    script = "printenv TIGHTFIT; cat /proc/self/maps; exit 7"
    done = command("run", "--limit", "1GiB", "--", "sh", "-c", script)
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout.startswith(f"limit={1 << 30}\n")
    assert f"{tmp_path}/libtightfit_preload-" in done.stdout


@pytest.mark.parametrize("has_report", [False, True])
@pytest.mark.parametrize("ending", [signal.SIGPIPE, signal.SIGXFSZ])
def test_a_signal_that_python_ignores_ends_the_program(command, tmp_path, has_report, ending):
    report = ["--report", tmp_path / "page.html"] * has_report
    done = command("run", *report, "--", "sh", "-c", f"ulimit -c 0; kill -{ending.value} $$")
    assert done.returncode == -ending
