"""Importing, installing, building and `python -m tightfit`, with neither a GPU nor PyTorch."""

import concurrent.futures
import gc
import os
import pickle
import sys
import types
import warnings

import pytest

import tightfit
from tightfit import _build, _native

REAL = {"TIGHTFIT": ""}


def test_importing_loads_no_library_and_no_driver(python):
    program = """if True:
        import sys, tightfit
        tightfit.torch.install, tightfit.cupy.install
        has_driver = "libcuda" in open("/proc/self/maps").read()
        print({"torch", "cupy", "numpy"} & set(sys.modules), has_driver)
    """
    assert python("-c", program, **REAL).stdout == "set() False\n"


@pytest.mark.process(TIGHTFIT="", CUDA_VISIBLE_DEVICES="")
def test_without_a_gpu_the_error_says_so():
    with pytest.raises(tightfit.Error, match="no usable device"):
        tightfit.prefetch([], to="dlpack")


@pytest.mark.process(TIGHTFIT="limt=1GiB")
def test_a_bad_setting_fails_the_install():
    for install in [tightfit.torch.install, tightfit.cupy.install]:
        with pytest.raises(tightfit.Error, match="limit"):
            install()


def test_a_real_library_cannot_have_the_mocks_memory():
    for install in [tightfit.torch.install, tightfit.cupy.install]:
        with pytest.raises(tightfit.Error, match="backend=mock"):
            install()


def torch_like(version, cuda, has_started=False):
    state = types.SimpleNamespace(get_allocator_backend=str, is_initialized=lambda: has_started)
    build = types.SimpleNamespace(cuda=cuda)
    return types.SimpleNamespace(__version__=version, version=build, cuda=state)


@pytest.mark.process(**REAL)
def test_an_unsuitable_torch_is_told_what_to_do(monkeypatch):
    for torch, words in [
        (None, "needs PyTorch 2.8 or later"),
        (torch_like("2.7.1", "12.6"), r"2\.8 or later .* this is 2\.7\.1\. Run `pip install"),
        (torch_like("2.7.1", "12.6"), "or use `tightfit run -- python"),
        (torch_like("unknown", "12.6"), "this is unknown"),
        (torch_like("2.11.0+cpu", None), "without CUDA"),
        (torch_like("2.11.0", "13.0", has_started=True), "before the first use of the GPU"),
    ]:
        monkeypatch.setitem(sys.modules, "torch", torch)
        with pytest.raises(tightfit.Error, match=words):
            tightfit.torch.install()


@pytest.mark.process(**REAL)
def test_only_a_newer_torch_is_tried_with_a_warning_and_only_with_one(monkeypatch):
    loaded = []
    monkeypatch.setattr(tightfit.torch, "_load", loaded.append)
    expected = {"2.8.0+cu128": 0, "2.10.0": 0, "2.16.1": 0, "2.17.0.dev1": 1, "3.0.0a0": 1}
    for version, count in expected.items():
        torch = torch_like(version, "13.0")
        torch.__file__, torch.version.git_version, torch.compiled_with_cxx11_abi = "", "", bool
        torch.cuda.get_allocator_backend = lambda: "tightfit" if loaded else "native"
        monkeypatch.setitem(sys.modules, "torch", torch)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tightfit.torch.install()
            tightfit.torch.install()
        assert loaded.pop().version == version and not loaded
        assert [version in str(warning.message) for warning in caught] == [True] * count


@pytest.fixture
def workshop(tmp_path, monkeypatch):
    """A folder with an awkward name, CUDA's headers, and a slow compiler that logs its runs."""
    folder = tmp_path / "it's $(a) folder"
    (folder / "include/crt").mkdir(parents=True)
    for header in ["cuda_runtime_api.h", "crt/host_defines.h"]:
        (folder / "include" / header).touch()
    compiler = folder / "c++"
    compiler.write_text(
        '#!/bin/sh\nfor output; do :; done\necho run >> "$0.log"\n'
        'echo half > "$output"; sleep 0.3; echo whole > "$output"\n'
        '[ -z "$BROKEN" ] || { echo "$BROKEN" >&2; exit 1; }\n'
    )
    compiler.chmod(0o755)
    for name, value in {
        "CXX": compiler,
        "CUDA_HOME": folder,
        "TIGHTFIT_CACHE": folder / "c",
    }.items():
        monkeypatch.setenv(name, str(value))
    return folder


def build(folder, version="2.11.0"):
    return _build.library(_build.Torch(folder, version, "commit", "13.0", True))


def test_ranks_that_start_together_share_one_build(workshop):
    with concurrent.futures.ThreadPoolExecutor(8) as ranks:
        assert set(ranks.map(lambda _: build(workshop).read_text(), range(8))) == {"whole\n"}
    assert (workshop / "c++.log").read_text() == "run\n"
    assert build(workshop, "2.11.1") != build(workshop)


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(workshop, monkeypatch):
    monkeypatch.setenv("BROKEN", "unknown option")
    with pytest.raises(tightfit.Error, match="unknown option"):
        build(workshop)
    assert [path.suffix for path in (workshop / "c").iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("version", "words"),
    [("2.11.0", r"C\+\+17"), ("2.12.0", r"C\+\+20"), ("2.99.0", "Upgrade tightfit")],
)
def test_a_failed_build_gives_the_advice_for_its_version(workshop, monkeypatch, version, words):
    monkeypatch.setenv("BROKEN", "no such method")
    with pytest.raises(tightfit.Error, match=f"(?s){words}.*`tightfit run"):
        build(workshop, version)


def test_a_missing_compiler_or_cache_is_named_and_a_cached_build_needs_neither(
    workshop, monkeypatch
):
    built = build(workshop)
    for variables, words in [
        ({"CXX": "no-such-compiler"}, "CXX is 'no-such-compiler'"),
        ({"CXX": "", "PATH": ""}, "Install g"),
    ]:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            with pytest.raises(tightfit.Error, match=words):
                build(workshop, "2.11.2")
            assert build(workshop) == built
    monkeypatch.setenv("TIGHTFIT_CACHE", str(workshop / "c++" / "below a file"))
    with pytest.raises(tightfit.Error, match="Set TIGHTFIT_CACHE"):
        build(workshop)


class CuPyOutOfMemoryError(MemoryError):
    """As CuPy's, it is made from figures and pickled as them."""

    def __init__(self, size, total):
        super().__init__(f"{size} bytes, with {total} so far")
        self.figures = (size, total)

    def __reduce__(self):
        return type(self), self.figures


@pytest.mark.process(TIGHTFIT="backend=mock,limit=8MiB")
def test_cupy_collects_cycles_before_it_raises_its_own_error(monkeypatch):
    allocators, names = [], types.SimpleNamespace
    cuda = names(
        runtime=names(is_hip=False, getDevice=lambda: 0, deviceCanAccessPeer=None),
        memory=names(OutOfMemoryError=CuPyOutOfMemoryError),
        get_current_stream=lambda device: names(ptr=0),
        UnownedMemory=lambda address, size, owner, device: owner,
        MemoryPointer=lambda memory, offset: memory,
        set_allocator=allocators.append,
        set_pinned_memory_allocator=allocators.append,
    )
    monkeypatch.setitem(sys.modules, "cupy", names(cuda=cuda))
    monkeypatch.setattr(_native, "uses_mock", lambda: False)
    tightfit.cupy.install()
    allocate, size = allocators[0], 6 << 20
    gc.disable()
    cycle = [allocate(size)]
    cycle.append(cycle)
    del cycle
    _held = allocate(size)
    with pytest.raises(CuPyOutOfMemoryError, match="the pool is full") as caught:
        allocate(size)
    assert pickle.loads(pickle.dumps(caught.value)).figures == (size, size)


CUPY = """if True:
    import os, types
    setting, installed = os.environ.get("SET_BY_SCRIPT"), []
    cuda = types.SimpleNamespace(
        runtime=types.SimpleNamespace(is_hip=False),
        set_allocator=installed.append,
        set_pinned_memory_allocator=installed.append,
    )
"""
SCRIPT = """if True:
    import multiprocessing, os, sys
    os.environ["SET_BY_SCRIPT"] = "first"
    import cupy

    def report():
        print(cupy.setting, len(cupy.installed), sys.argv[1:], flush=True)

    if __name__ == "__main__":
        report()
        child = multiprocessing.get_context("spawn").Process(target=report)
        child.start()
        child.join()
        sys.exit(5)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_and_its_children_get_the_allocator_as_they_import(python, tmp_path, as_module):
    (tmp_path / "cupy.py").write_text(CUPY)
    (tmp_path / "train.py").write_text(SCRIPT)
    program = ["-m", "train"] if as_module else [tmp_path / "train.py"]
    path = os.pathsep.join([str(tmp_path)] * as_module + sys.path)
    done = python("-m", "tightfit", *program, "-h", "a b", PYTHONPATH=path, **REAL)
    assert (done.returncode, done.stdout, done.stderr) == (5, "first 2 ['-h', 'a b']\n" * 2, "")


def test_a_failed_install_cannot_be_swallowed_by_the_script(python, tmp_path):
    (tmp_path / "cupy.py").write_text(CUPY.replace("is_hip=False", "is_hip=True"))
    (tmp_path / "train.py").write_text("try:\n import cupy\nexcept Exception:\n print('went on')")
    done = python("-m", "tightfit", tmp_path / "train.py", **REAL)
    assert (done.returncode, done.stdout) == (1, "") and "ROCm" in done.stderr


def test_a_bad_command_line_is_explained(python):
    for arguments, settings, words in [
        ([], "", "usage"),
        (["-m"], "", "usage"),
        (["absent.py"], "", "no script 'absent.py'"),
        (["-m", "absent.train"], "", "no module 'absent.train'"),
        (["-m", ".train"], "", "no module '.train'"),
        ([__file__], "gaurd", "guard"),
    ]:
        done = python("-m", "tightfit", *arguments, TIGHTFIT=settings)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.process(TIGHTFIT="backend=mock,guard")
def test_a_report_names_the_python_line():
    memory, line = _native.Memory(0, 100, 0, None), sys._getframe().f_lineno
    tightfit.check()
    _native.fill_on_mock(0, 0, memory.address, size=101, byte=0)
    with pytest.raises(tightfit.Error, match=f"test_package.py:{line} in test_a_report"):
        tightfit.check()
    _native.fill_on_mock(0, 0, memory.address + 100, size=1, byte=0xCD)
