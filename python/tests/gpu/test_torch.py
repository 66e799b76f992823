"""PyTorch's own features, with tightfit as its allocator."""

import gc
import pickle
import time

import pytest

import tightfit

pytestmark = pytest.mark.gpu("torch")
MIB = 1 << 20
# Long enough that the host gets far ahead of the stream that sleeps.
CYCLES = 300_000_000


def installed():
    import torch

    tightfit.torch.install()
    tightfit.torch.install()
    assert not torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "tightfit"
    return torch


def raw(torch, size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def small_model(torch):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)]
    return torch.nn.Sequential(*layers).cuda()


def test_a_late_install_is_refused():
    import torch

    raw(torch, 1)
    with pytest.raises(tightfit.Error, match="already started"):
        tightfit.torch.install()


def test_statistics_and_their_resets():
    cuda = (torch := installed()).cuda
    small, large, empty = raw(torch, 100), raw(torch, 64 * MIB), raw(torch, 0)
    assert small.data_ptr() % 512 == large.data_ptr() % 512 == empty.data_ptr() == 0
    assert cuda.memory_allocated() == 64 * MIB + 512 == tightfit.stats()["in_use"]
    assert torch.accelerator.memory_allocated() == 64 * MIB + 512
    del large
    stats = cuda.memory_stats()
    assert stats["requested_bytes.all.peak"] == 64 * MIB + 100
    assert stats["allocation.small_pool.current"] == stats["allocation.large_pool.freed"] == 1
    assert cuda.max_memory_reserved() == cuda.memory_reserved() == 66 * MIB
    cuda.empty_cache()
    assert cuda.memory_reserved() == 2 * MIB
    assert cuda.memory_stats()["reserved_bytes.all.freed"] == 64 * MIB
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == (512, 2 * MIB)
    assert not any(
        v for k, v in cuda.memory_stats().items() if k.endswith((".allocated", ".freed"))
    )
    assert "Requested memory" in cuda.memory_summary()
    cuda.caching_allocator_delete(address := cuda.caching_allocator_alloc(8))
    with pytest.raises(RuntimeError, match="not a live allocation"):
        cuda.caching_allocator_delete(address)


def test_running_out_under_a_fraction_is_caught_and_survived():
    cuda = (torch := installed()).cuda
    fraction, seen = 257 * MIB / cuda.mem_get_info()[1], []
    cuda.set_per_process_memory_fraction(fraction)
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: seen.append(size))
    held = raw(torch, 200 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory.*the pool is full"):
        raw(torch, 100 * MIB)
    assert seen == [100 * MIB] and cuda.memory_stats()["num_ooms"] == 1
    del held
    assert raw(torch, 250 * MIB).numel() and cuda.get_per_process_memory_fraction() == fraction
    cuda.set_per_process_memory_fraction(1.0)
    assert raw(torch, 500 * MIB).numel()


@pytest.mark.gpu("torch", PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.01")
def test_pytorchs_own_setting_of_the_fraction_applies():
    torch = installed()
    with pytest.raises(torch.OutOfMemoryError, match="can never fit"):
        raw(torch, torch.cuda.mem_get_info()[1] // 50)


def test_record_stream_keeps_a_tensor_for_the_other_stream():
    torch = installed()
    side, sums = torch.cuda.Stream(), []
    # The first round loads the kernels, which waits for the device.
    for is_recorded in [True, True, False]:
        ones = torch.ones(MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            total = ones.sum()
        if is_recorded:
            ones.record_stream(side)
        del ones
        zeros = [torch.zeros(MIB, device="cuda") for _ in range(8)]
        side.synchronize()
        sums.append(total.item())
        del zeros
    assert sums[1] == MIB and sums[2] == 0


def test_cudnn_benchmark_works_within_a_limit():
    torch = installed()
    torch.cuda.set_per_process_memory_fraction(400 * MIB / torch.cuda.mem_get_info()[1])
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    convolve, images = torch.nn.Conv2d(32, 32, 5), torch.randn(16, 32, 64, 64)
    expected = convolve(images)
    got = convolve.cuda()(images.cuda())
    got.sum().backward()
    torch.testing.assert_close(got.cpu(), expected, atol=1e-3, rtol=1e-3)
    assert torch.cuda.max_memory_reserved() <= 400 * MIB


def check_graphs_that_share_a_pool():
    torch = installed()
    source, side = torch.zeros(16 * MIB, device="cuda"), torch.cuda.Stream()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        doubled = ((source + 1) * 2)[:4].clone()
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.graph(second, pool=first.pool()):
        shifted = source + 5
        side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tripled = shifted[:4] * 3
        shifted.record_stream(side)
        del shifted
        main.wait_stream(side)
    assert torch.cuda.memory_reserved() < reserved + 64 * MIB
    torch.cuda.empty_cache()
    sentinels = [torch.full((16 * MIB,), 9.0, device="cuda") for _ in range(4)]
    for value in [1, 2]:
        source.fill_(value)
        first.replay()
        assert doubled.tolist() == [(value + 1) * 2] * 4
        second.replay()
        assert tripled.tolist() == [(value + 5) * 3] * 4
    assert all((sentinel == 9).all() for sentinel in sentinels)
    del first, second, doubled, tripled, sentinels, source
    return torch


def test_graphs_share_a_pool_and_give_it_back():
    torch = check_graphs_that_share_a_pool()
    gc.collect()
    # The driver says on a thread of its own that a graph is gone. The generator keeps one page.
    deadline = time.monotonic() + 10
    while torch.cuda.memory_reserved() > 20 * MIB and time.monotonic() < deadline:
        torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 20 * MIB


@pytest.mark.gpu("torch", TIGHTFIT="guard,poison")
def test_graphs_raise_no_false_alarm():
    check_graphs_that_share_a_pool()
    tightfit.check()


def test_graphed_training_matches_eager():
    torch = installed()
    eager, graphed, x = small_model(torch), small_model(torch), torch.randn(32, 64, device="cuda")
    graphed = torch.cuda.make_graphed_callables(graphed, (x.clone(),))
    for model in [eager, graphed]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(graphed.parameters()), list(eager.parameters()))


def test_a_mem_pool_keeps_its_memory_apart():
    torch = installed()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        address = raw(torch, 4 * MIB).data_ptr()
    assert raw(torch, 4 * MIB).data_ptr() != address
    assert [(s["address"], s["total_size"]) for s in pool.snapshot()] == [(address, 4 * MIB)]
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_a_pool_records_for_one_user_at_a_time():
    torch = installed()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        users = pool.use_count()
        with pytest.raises(RuntimeError, match="already recording"), torch.cuda.use_mem_pool(pool):
            pass
        assert pool.use_count() == users


@pytest.mark.gpu("torch", "triton", TORCHINDUCTOR_COMPILE_THREADS="1")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_compile_works(mode):
    torch = installed()
    compiled = torch.compile(lambda x: x.sin().sum(), mode=mode)
    for _ in range(4):
        x = torch.randn(4096, device="cuda", requires_grad=True)
        compiled(x).backward()
        torch.testing.assert_close(x.grad, x.cos())


def test_a_snapshot_has_the_layout_the_history_and_the_lines(tmp_path):
    torch = installed()
    torch.cuda.memory._record_memory_history(stacks="python")
    kept, freed = raw(torch, 1000), raw(torch, 8 * MIB).data_ptr()
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot")
    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    assert sum(block["size"] for block in blocks) == torch.cuda.memory_reserved()
    (live,) = [block for block in blocks if block["state"] == "active_allocated"]
    assert (live["address"], live["requested_size"]) == (kept.data_ptr(), 1000)
    assert live["frames"][0]["name"] == "raw"
    first, *events = [event for event in snapshot["device_traces"][0] if event["addr"] == freed]
    assert first["action"] == "segment_map"
    assert [event["action"] for event in events] == ["alloc", "free_requested", "free_completed"]
    assert events[0]["size"] == 8 * MIB and events[0]["time_us"] <= events[2]["time_us"]
    assert "total_allocated" in torch.cuda._memory_viz.segsum(snapshot)


def test_the_profiler_sees_allocations():
    torch = installed()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = raw(torch, MIB)
    assert max(event.device_memory_usage for event in profile.events()) == kept.numel()


def test_data_loader_workers_may_fork_after_cuda_has_started():
    torch = installed()
    total = torch.zeros((), device="cuda")
    loader = torch.utils.data.DataLoader(range(64), 8, num_workers=2, pin_memory=True)
    for batch in loader:
        total += batch.cuda(non_blocking=True).sum()
    for batch in tightfit.prefetch(loader):
        total += batch.sum()
    assert total.item() == 2 * sum(range(64))


def train(torch):
    model, x = small_model(torch), torch.randn(32, 64, device="cuda")
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for batch in tightfit.prefetch([x.cpu(), x.cpu().repeat(64, 1)] * 5):
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(settings, marks=pytest.mark.gpu("torch", TIGHTFIT=settings))
        for settings in [
            "guard,poison",
            "allocator=region",
            "allocator=cuda-malloc",
            "allocator=cuda-malloc-async",
        ]
    ],
)
def test_training_works_under(settings):
    torch = installed()
    with torch.cuda.stream(torch.cuda.Stream()):
        losses = train(torch)
    assert 0 < losses[-1] < losses[0] / 2
    live = sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot())
    assert live >= torch.cuda.memory_allocated() > 0
