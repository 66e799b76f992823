"""The C++ allocator under each version of PyTorch's c10, on the mock and on a GPU.

scripts/torch_versions.py builds an archive for each version, and lists them in TORCH_ARCHIVES.
"""

import os
import re
import tarfile
from pathlib import Path

import pytest
from conftest import has_gpu

DRIVER = Path(__file__).with_name("c10") / "driver.py"
ARCHIVES = [Path(path) for path in os.environ.get("TORCH_ARCHIVES", "").split(os.pathsep) if path]
CASES = [
    "blocks_keep_their_bytes_and_are_freed",
    "a_recorded_stream_finishes_before_its_block_is_reused",
    "so_does_an_external_stream",
    "a_private_pool_keeps_its_memory_until_it_is_released",
    "statistics_follow_blocks_and_empty_cache",
    "running_out_throws_pytorchs_error_and_is_survived",
    "a_snapshot_has_segments_and_history",
    "methods_that_differ_by_version_answer_or_refuse",
    "a_child_that_starts_cuda_itself_frees_its_blocks",
    "a_child_forked_after_the_start_touches_no_lock",
]
UNBUILT = pytest.param(None, marks=pytest.mark.skip(reason="needs scripts/torch_versions.py"))


@pytest.fixture(
    scope="module",
    params=ARCHIVES or [UNBUILT],
    ids=lambda archive: archive and archive.name.removesuffix(".tar.gz"),
)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c10")
    with tarfile.open(request.param) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(params=["mock", "cuda"])
def run(request, python, folder):
    """Runs a case with 64 MiB, checks that it passes, and returns its standard error."""
    if request.param == "cuda" and not (request.config.getoption("--gpu") or has_gpu()):
        pytest.skip("needs a CUDA GPU")

    def run(case, **variables):
        done = python(
            DRIVER, folder, case, TIGHTFIT=f"backend={request.param},limit=64MiB", **variables
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("case", CASES)
def test_through_c10(run, case):
    assert run(case) == ""


@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_a_graph_replays_into_its_pool(run):
    assert run("a_graph_replays_into_its_pool") == ""


def is_the_notice(text):
    return text.count("\n") == 1 and text.startswith("tightfit serves PyTorch's CUDA memory")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_chosen_backend_is_overruled_in_one_line(run, backend, when):
    settings = f"backend:{backend},pinned_num_register_threads:2"
    said = run(f"settings_are_read_{when}_the_start", PYTORCH_CUDA_ALLOC_CONF=settings)
    # PyTorch warns of any second option beside that backend, whoever serves it.
    said = re.sub(r".*Warning: backend:cudaMallocAsync ignores.*\n", "", said)
    assert is_the_notice(said), said


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_backend_may_be_chosen_for_all_accelerators(run, backend):
    said = run(CASES[0], PYTORCH_ALLOC_CONF=f"backend:{backend}")
    assert is_the_notice(said), said


def test_a_backend_may_be_chosen_after_the_install(run):
    assert is_the_notice(run("settings_are_made_after_the_install"))


def test_other_settings_get_no_line(run):
    settings = "pinned_num_register_threads:2"
    assert run("settings_are_read_after_the_start", PYTORCH_CUDA_ALLOC_CONF=settings) == ""
