"""PyTorch's private pools, switches and pinned tensors, with tightfit as its allocator."""

import ctypes
import subprocess

import pytest
from test_torch import CYCLES, MIB, installed, raw

import tightfit

pytestmark = pytest.mark.gpu("torch")
OWN_ALLOCATOR = """
#include <stddef.h>
int cudaMalloc(void**, size_t), cudaFree(void*), segments;
void* take(size_t size) { void* start; return cudaMalloc(&start, size) ? 0 : (segments++, start); }
void give(void* start) { segments--, cudaFree(start); }
"""


def test_a_mem_pool_takes_its_segments_from_its_own_allocator(tmp_path):
    torch, library = installed(), str(tmp_path / "own.so")
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=OWN_ALLOCATOR, text=True, check=True)
    segments = ctypes.c_int.in_dll(ctypes.CDLL(library), "segments")
    source = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
    pool = torch.cuda.MemPool(source.allocator())
    with torch.cuda.use_mem_pool(pool):
        inside = raw(torch, 40 * MIB)
    outside = raw(torch, MIB)
    assert [(s["address"], s["total_size"]) for s in pool.snapshot()] == [
        (inside.data_ptr(), 40 * MIB)
    ]
    assert (segments.value, tightfit.stats()["in_use"]) == (1, outside.numel())
    assert torch.cuda.memory_allocated() == 41 * MIB
    del inside, pool
    assert segments.value == 0


@pytest.mark.gpu("torch", TIGHTFIT="limit=64MiB")
def test_a_mem_pool_may_serve_when_memory_runs_out():
    torch = installed()
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = raw(torch, 40 * MIB).data_ptr()
    assert raw(torch, 40 * MIB).data_ptr() == address


def test_a_mem_pool_may_keep_its_segments_whole():
    torch = installed()
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        kept = [raw(torch, 4 * MIB) for _ in range(2)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * len(kept)


def test_a_checkpoint_gives_a_storage_its_block_back():
    torch = installed()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = raw(torch, MIB)
    address, state = tensor.data_ptr(), torch._C._cuda_getCheckpointState(0, pool.id)
    # As a replayed graph's output is made.
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, MIB)
    del tensor
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool.id, set())
    torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool.id, {address})
    del storage
    assert torch.cuda.memory_allocated() == 0


def test_caching_can_be_turned_off():
    torch = installed()
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(False)
    uncached = raw(torch, MIB)
    torch.cuda.memory.caching_allocator_enable(True)
    assert uncached.data_ptr() and torch.cuda.memory_allocated() == 0
    assert raw(torch, MIB).data_ptr() and torch.cuda.max_memory_allocated() == MIB


def test_the_sanitizer_hears_of_each_block():
    torch, heard = installed(), []
    import torch.cuda._gpu_trace as trace

    torch._C._activate_gpu_trace()
    trace.register_callback_for_memory_allocation(heard.append)
    trace.register_callback_for_memory_deallocation(lambda address: heard.append(-address))
    address = raw(torch, MIB).data_ptr()
    assert heard == [address, -address]


def test_a_pinned_tensor_is_not_rounded_up_and_outlives_its_copy():
    torch = installed()
    torch.cuda.init()
    ones = torch.ones(65 * MIB, dtype=torch.uint8, pin_memory=True)
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 65 * MIB
    assert ones.is_pinned()
    torch.cuda._sleep(CYCLES)
    uploaded = ones.cuda(non_blocking=True)
    del ones
    zeros = torch.zeros(65 * MIB, dtype=torch.uint8, pin_memory=True)
    assert uploaded.min().item() == 1 and zeros.max().item() == 0
