"""CuPy, one pool for two libraries, `prefetch` into each, and guards around real kernels."""

import gc
import sys
import weakref

import numpy as np
import pytest

import tightfit

pytestmark = pytest.mark.gpu("torch", "cupy")
MIB = 1 << 20
SIZES = [4096, MIB, 12 * MIB]
CYCLES = 20_000_000


def installed():
    import cupy
    import torch

    tightfit.torch.install()
    tightfit.cupy.install()
    return torch, cupy


@pytest.mark.gpu("torch", "cupy", TIGHTFIT="limit=1GiB")
def test_what_one_library_frees_the_other_uses():
    torch, cupy = installed()
    tensor = torch.ones(800 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="the pool is full"):
        cupy.empty(800 * MIB, "u1")
    del tensor
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.full(800 * MIB, 2, "u1")
        assert array[-3:].tolist() == [2, 2, 2]
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(800 * MIB, dtype=torch.uint8, device="cuda")
    del array
    assert torch.zeros(800 * MIB, dtype=torch.uint8, device="cuda").max().item() == 0
    assert cupy.get_default_memory_pool().total_bytes() == cupy.empty(0).data.ptr == 0


def test_cupys_pinned_memory_is_ours():
    _, cupy = installed()
    import cupyx

    host = cupyx.empty_pinned(MIB, "i4")
    assert cupy.cuda.pinned_memory.is_memory_pinned(host.ctypes.data)
    assert type(cupy.cuda.alloc_pinned_memory(8).mem).__name__ == "PinnedMemory"
    host[:] = np.arange(MIB)
    (cupy.asarray(host) + cupy.asarray(np.ones(MIB, "i4"))).get(out=host)
    np.testing.assert_array_equal(host, np.arange(1, MIB + 1))
    assert cupy.get_default_pinned_memory_pool().n_free_blocks() == 0


@pytest.mark.gpu("torch", "cupy", TIGHTFIT="limit=256MiB")
def test_streams_may_be_destroyed_with_work_under_way():
    torch, cupy = installed()
    totals = torch.zeros(40, device="cuda")
    torch.cuda.synchronize()
    for index in range(40):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            own = torch.full((20 * MIB,), float(index), device="cuda")
            other = cupy.full(20 * MIB, index, "f4")
            torch.cuda._sleep(CYCLES // 4)
            totals[index] = own.max() + torch.from_dlpack(other).min()
        del own, other, stream
    torch.cuda.empty_cache()
    assert totals.tolist() == list(range(0, 80, 2))


def test_a_stream_may_be_destroyed_after_a_graph_was_captured_on_it():
    torch, cupy = installed()
    total = torch.zeros(1, device="cuda")
    for _ in range(3):
        stream, graph = cupy.cuda.Stream(non_blocking=True), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(stream.ptr)):
            total += torch.ones(MIB, device="cuda").max()
        graph.replay()
        torch.cuda.synchronize()
        del graph, stream
        torch.cuda.empty_cache()
    assert total.item() == 3


def test_prefetch_refuses_a_capturing_stream_and_lets_go_of_it():
    torch, cupy = installed()
    batches = tightfit.prefetch([np.ones(4)], to="cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(tightfit.Error, match="before the capture"):
            next(batches)
        stream.end_capture()
    gone = weakref.ref(stream)
    del stream, batches
    gc.collect()
    assert gone() is None
    torch.cuda.empty_cache()
    assert cupy.ones(4).sum().item() == 4


def test_prefetch_refuses_a_spoiled_capture_and_lets_go_of_its_stream():
    _, cupy = installed()
    batches = tightfit.prefetch([np.ones(4)], to="cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for refused, words in [
            (stream.synchronize, "StreamCaptureUnsupported"),
            (batches.__next__, "invalidated"),
            (stream.end_capture, "StreamCaptureInvalidated"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                refused()
    gone = weakref.ref(stream)
    del stream, batches, refused
    gc.collect()
    assert gone() is None
    tightfit.trim()
    assert cupy.ones(4).sum().item() == 4


def test_a_stream_is_let_go_when_its_arrays_lived_within_a_capture():
    _, cupy = installed()
    total = cupy.zeros(4)
    total += cupy.ones(4)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        total += cupy.ones(4)
        graph = stream.end_capture()
        graph.launch(stream)
        stream.synchronize()
    gone = weakref.ref(stream)
    del graph, stream
    gc.collect()
    assert gone() is None
    tightfit.trim()
    assert total.sum().item() == 8


def test_a_cupy_graph_keeps_its_temporaries():
    _, cupy = installed()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(MIB, "f4")
        (source + 1) * 2
        stream.begin_capture()
        result = (source + 1) * 2
        graph = stream.end_capture()
        tightfit.trim()
        sentinels = [cupy.full(MIB, 9, "f4") for _ in range(8)]
        source.fill(4)
        graph.launch(stream)
        assert (result.get() == 10).all() and all((s.get() == 9).all() for s in sentinels)


def numbered(size):
    shared = np.empty(size // 4, "i4")
    for index in range(20):
        shared[:] = index
        yield {"x": shared, "index": index}


@pytest.mark.parametrize("is_installed", [False, True])
def test_prefetch_orders_tensors_for_a_slow_stream(is_installed):
    import torch

    if is_installed:
        tightfit.torch.install()
    for size in SIZES:
        for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
            with torch.cuda.stream(stream):
                seen = []
                for batch in tightfit.prefetch(numbered(size)):
                    at_once = batch["x"].min()
                    torch.cuda._sleep(CYCLES // 10)
                    seen.append(torch.stack([at_once, batch["x"].max()]))
                assert torch.stack(seen).tolist() == [[index] * 2 for index in range(20)]
    sent = [torch.randn(3, 5).to(dtype).T for dtype in [torch.bfloat16, torch.bool, torch.cfloat]]
    (got,) = tightfit.prefetch([sent])
    assert all(a.is_cuda and torch.equal(a.cpu(), b) for a, b in zip(got, sent, strict=True))


@pytest.mark.parametrize("to", ["cupy", "dlpack"])
def test_prefetch_orders_cupy_and_dlpack_arrays_for_a_slow_stream(to):
    torch, cupy = installed()
    stream = torch.cuda.Stream()
    for size in SIZES:
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            seen = []
            for batch in tightfit.prefetch(numbered(size), to=to):
                array = batch["x"] if to == "cupy" else cupy.from_dlpack(batch["x"])
                at_once = torch.from_dlpack(array).min()
                torch.cuda._sleep(CYCLES // 10)
                seen.append(torch.stack([at_once, torch.from_dlpack(batch["x"]).max()]))
            assert isinstance(array, cupy.ndarray) and array.nbytes == size
            assert torch.stack(seen).tolist() == [[index] * 2 for index in range(20)]


@pytest.mark.gpu("jax", XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_takes_dlpack_arrays():
    import jax

    seen = [jax.numpy.from_dlpack(batch["x"]).max() for batch in tightfit.prefetch(numbered(MIB))]
    assert [int(value) for value in seen] == list(range(20))


@pytest.mark.gpu("torch", "cupy", TIGHTFIT="guard")
def test_a_cupy_kernel_that_overruns_by_one_element_is_reported_with_the_line():
    torch, cupy = installed()
    source = 'extern "C" __global__ void fill(float* x) { x[threadIdx.x] = 1; }'
    fill = cupy.RawKernel(source, "fill")
    tensor, tensor_line = torch.zeros(100, device="cuda"), sys._getframe().f_lineno
    array, array_line = cupy.zeros(100, "f4"), sys._getframe().f_lineno
    for address, line in [(tensor.data_ptr(), tensor_line), (array.data.ptr, array_line)]:
        fill((1,), (100,), (np.uint64(address),))
        fill((1,), (101,), (np.uint64(address),))
        with pytest.raises(tightfit.Error, match=f"test_sharing.py:{line} "):
            tightfit.check()
        cupy.cuda.runtime.memset(address + 400, 0xCD, 4)
    tightfit.check()
