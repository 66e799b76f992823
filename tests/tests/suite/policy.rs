//! Where blocks go, when the pool grows, and when pages move instead.

use tightfit::{Error, Runtime, Slack, Stream, gib, mib, mock};

use crate::rig::{Rig, eventually, free, queue, start};

/// Leaves `count` holes of 40 MiB, between live blocks of the same size.
fn make_holes(runtime: &Runtime, stream: &Stream, count: usize) {
    let blocks: Vec<u64> = (0..2 * count).map(|_| stream.allocate(mib(40)).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|addr| free(runtime, addr));
}

#[test]
fn the_smallest_hole_wins_and_then_the_lowest() {
    let (runtime, stream) = start(mock::Device::new().builder());
    // These sizes share one bin.
    let holes = [768, 256, 512, 256, 0].map(|extra| {
        let hole = stream.allocate(mib(1) + extra).unwrap();
        stream.allocate(mib(1)).unwrap();
        hole
    });
    holes.iter().rev().for_each(|&addr| free(&runtime, addr));
    let taken = [256, 256, 256, 1, 0].map(|extra| stream.allocate(mib(1) + extra).unwrap());
    assert_eq!(taken, [1, 3, 2, 0, 4].map(|i| holes[i]));
}

#[test]
fn growth_adds_only_what_is_missing() {
    let (runtime, stream) = start(mock::Device::new().builder());
    assert_eq!(runtime.device_usage().unwrap().address_bytes, 0);
    let first = stream.allocate(gib(1)).unwrap();
    free(&runtime, first);
    assert_eq!(stream.allocate(gib(1) + mib(100)), Ok(first));
    assert_eq!(runtime.stats().reserved, gib(1) + mib(100));
}

#[test]
fn pages_grow_with_the_pool_and_shrink_with_its_limit() {
    let builder = || mock::Device::new().builder();
    let capacity = builder().build().unwrap().device_info().capacity;
    for (builder, later_limit, size, page) in [
        (builder(), None, 3, 256),
        (builder(), Some(capacity), 3, 256),
        (builder().limit(gib(4)), None, 4, 2),
        (builder().limit(gib(64)), None, 4, 16),
        (builder(), Some(gib(4)), 4, 2),
        (builder().page_size(mib(20)), None, 15, 20),
    ] {
        let (runtime, stream) = start(builder);
        later_limit.inspect(|&limit| runtime.set_limit(limit).unwrap());
        let addr = stream.allocate(gib(size)).unwrap();
        assert_eq!(runtime.describe(addr).unwrap().size, mib(page), "{size} GiB");
    }
}

#[test]
fn slack_decides_between_growing_and_moving() {
    // The peak is 400 MiB, and serving 120 MiB without a move takes 520.
    for (slack, reserved) in [
        (Slack::default(), 400),
        (Slack::Bytes(mib(119)), 400),
        (Slack::Bytes(mib(120)), 520),
        (Slack::Percent(29.0), 400),
        (Slack::Percent(30.0), 520),
        (Slack::Unlimited, 520),
    ] {
        let (runtime, stream) = start(mock::Device::new().builder().slack(slack));
        make_holes(&runtime, &stream, 5);
        stream.allocate(mib(120)).unwrap();
        assert_eq!(runtime.stats().reserved, mib(reserved), "{slack:?}");
    }
}

#[test]
fn a_move_grows_by_what_the_free_pages_lack() {
    let (runtime, stream) = start(mock::Device::new().builder());
    make_holes(&runtime, &stream, 5);
    stream.allocate(mib(300)).unwrap();
    assert_eq!((runtime.stats().in_use, runtime.stats().reserved), (mib(500), mib(500)));
}

#[test]
fn pages_move_without_a_host_wait_and_move_again_for_free() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder());
    let hold = queue(&stream).hold();
    let buffers: Vec<_> = (0..10).map(|_| stream.zeros::<u8>(40 << 20).unwrap()).collect();
    let _kept: Vec<_> = buffers.into_iter().skip(1).step_by(2).collect();
    drop(stream.zeros::<u8>(200 << 20).unwrap());
    let calls = gpu.usage().calls;
    for size in [200, 90, 170] {
        free(&runtime, stream.allocate(mib(size)).unwrap());
    }
    assert_eq!((gpu.usage().calls, runtime.stats().reserved), (calls, mib(400)));
    drop(hold);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn old_views_are_unmapped_so_addresses_do_not_run_out() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder().limit(mib(512)));
    let (mut rng, mut most) = (fastrand::Rng::with_seed(0), 0);
    let mut blocks: Vec<_> = (0..256).map(|_| stream.zeros::<u8>(2 << 20).unwrap()).collect();
    for _ in 0..3000 {
        (0..4).for_each(|_| drop(blocks.swap_remove(rng.usize(..blocks.len()))));
        drop(stream.zeros::<u8>(8 << 20).unwrap());
        blocks.extend((0..4).map(|_| stream.zeros::<u8>(2 << 20).unwrap()));
        stream.synchronize().unwrap();
        most = most.max(gpu.usage().address_bytes);
    }
    // Without eviction, the views would come to 23 GiB.
    assert!((gib(5)..gib(7)).contains(&most), "{most}");
    assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())));
}

#[test]
fn a_retired_view_stays_mapped_until_its_work_is_done() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder());
    make_holes(&runtime, &stream, 2);
    let (hold, reserved) = (queue(&stream).hold(), runtime.stats().reserved);
    drop(stream.zeros::<u8>(80 << 20).unwrap());
    assert_eq!(runtime.stats().reserved, reserved);
    // This retires every empty view, without waiting.
    runtime.add_visitor(crate::visitors::Nic::default()).unwrap();
    drop(hold);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn a_device_with_few_addresses_is_still_filled() {
    let gpu = mock::Device::builder().capacity(mib(400)).address_capacity(mib(500)).build();
    let (runtime, stream) = start(gpu.builder());
    make_holes(&runtime, &stream, 5);
    stream.allocate(mib(80)).unwrap();
    assert!(matches!(stream.allocate(mib(80)), Err(Error::Device(_) | Error::OutOfMemory(_))));
    assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())));
}

#[test]
fn a_preallocated_region_is_placed_like_one_heap() {
    let gpu = mock::Device::builder().virtual_memory(false).build();
    let (runtime, stream) = start(gpu.builder().preallocate(gib(1)).limit(gib(1)));
    let (calls, first) = (gpu.usage().calls, stream.allocate(mib(100)).unwrap());
    free(&runtime, first);
    for size in [mib(300), gib(1)] {
        assert_eq!(stream.allocate(size), Ok(first));
        free(&runtime, first);
    }
    assert_eq!(gpu.usage().calls, calls);
}

#[test]
fn streams_share_finished_frees_but_do_not_wait_to_save_memory() {
    let gpu = mock::Device::new();
    let (runtime, a) = start(gpu.builder());
    let b = runtime.stream().unwrap();
    let hold = queue(&a).hold();
    let addr = a.zeros::<u8>(64 << 20).unwrap().address();
    let second = b.zeros::<u8>(64 << 20).unwrap();
    b.synchronize().unwrap();
    assert_ne!(second.address(), addr);
    drop(hold);
    a.synchronize().unwrap();
    assert_eq!(b.allocate(mib(64)), Ok(addr));
}

#[test]
fn a_prefetch_loop_whose_host_runs_ahead_stays_small() {
    let gpu = mock::Device::new();
    let (runtime, loader) = start(gpu.builder());
    let compute = runtime.stream().unwrap();
    let mut sum = compute.zeros::<u8>(32 << 20).unwrap();
    let mut holds = std::collections::VecDeque::new();
    for _ in 0..500 {
        // The device is always three batches behind the host.
        holds.push_back(queue(&compute).hold());
        compute.copy(&mut sum, &loader.zeros(32 << 20).unwrap()).unwrap();
        holds.drain(..holds.len().saturating_sub(3)).for_each(drop);
        gpu.check().unwrap();
    }
    assert!(runtime.stats().peak_reserved <= 6 * mib(32), "{}", runtime.stats());
}

#[test]
fn a_reader_waits_once_for_each_write() {
    let gpu = mock::Device::new();
    let (runtime, a) = start(gpu.builder());
    let (b, mut buffer) = (runtime.stream().unwrap(), a.uninit::<u8>(1).unwrap());
    for _ in 0..2 {
        a.fill_bytes(&mut buffer, 0).unwrap();
        let calls = [(); 2].map(|()| {
            let before = gpu.usage().calls;
            buffer.address_for_read(&b).unwrap();
            gpu.usage().calls - before
        });
        assert!(calls[0] > 1 && calls[1] == 1, "the second only looks for a capture: {calls:?}");
    }
}

#[test]
fn dropping_a_busy_runtime_does_not_wait_and_releases_later() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder());
    let hold = queue(&stream).hold();
    drop((stream.zeros::<u8>(1).unwrap(), stream, runtime));
    assert_eq!(gpu.usage().bytes, mib(2));
    drop(hold);
    eventually(|| (gpu.usage().bytes, gpu.usage().address_bytes) == (0, 0));
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn bad_settings_and_strangers_are_refused() {
    let gpu = mock::Device::new();
    for builder in [
        gpu.builder().limit(mib(1)),
        gpu.builder().slack(Slack::Percent(f64::NAN)),
        gpu.builder().limit(mib(4)).preallocate(mib(6)),
        mock::Device::builder().granularity(300).build().builder(),
    ] {
        assert!(matches!(builder.build(), Err(Error::BadSetting(_))));
    }
    let ((runtime, stream), (other, _)) = (start(gpu.builder()), start(gpu.builder()));
    assert_eq!(runtime.adopt(mock::Device::new().stream()), Err(Error::WrongRuntime));
    assert_eq!(runtime.adopt(queue(&stream).clone()), Ok(stream.clone()));
    assert_eq!(other.private_pool().unwrap().allocate(&stream, 1), Err(Error::WrongRuntime));
    let error = stream.write(&mut stream.zeros(2).unwrap(), &[1, 2, 3]).unwrap_err();
    assert_eq!(error.to_string(), "cannot copy 3 elements into room for 2");
}

#[test]
fn the_largest_granularity_serves_a_request() {
    let gpu = mock::Device::builder().capacity(1 << 56).granularity(1 << 56);
    let (runtime, stream) = start(gpu.address_capacity(1 << 60).build().builder());
    assert_eq!((stream.allocate(1).err(), runtime.stats().reserved), (None, 1 << 56));
}

#[test]
fn old_frees_serve_another_stream_while_the_device_lags() {
    let gpu = mock::Device::new();
    let (runtime, first) = start(gpu.builder());
    let second = runtime.stream().unwrap();
    drop(second.uninit::<u8>(mib(4) as usize));
    let _kept = second.uninit::<u8>(mib(4) as usize).unwrap();
    drop(first.uninit::<u8>(mib(256) as usize));
    // A miss, and then work that has nothing to do with the large block.
    let mut small = first.uninit::<u8>(256).unwrap();
    let (before, _hold) = (runtime.stats().reserved, gpu.hold(&first));
    first.fill_bytes(&mut small, 1).unwrap();
    let _large = second.uninit::<u8>(mib(256) as usize).unwrap();
    assert_eq!(runtime.stats().reserved, before);
}

#[test]
fn a_large_request_leaves_the_memory_that_any_stream_may_have() {
    let (runtime, first) = start(mock::Device::new().builder());
    let second = runtime.stream().unwrap();
    let own = first.allocate(mib(160)).unwrap();
    let [_wall, theirs] = [mib(4), mib(128)].map(|size| second.allocate(size).unwrap());
    free(&runtime, theirs);
    second.synchronize().unwrap();
    // Its miss collects what the second stream has freed.
    first.allocate(256).unwrap();
    free(&runtime, own);
    assert_eq!(first.allocate(mib(128)), Ok(own));
}
