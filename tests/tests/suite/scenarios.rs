//! Failures that users of other GPU allocators have reported, cut down to small cases.

use std::time::Duration;

use tightfit::{Error, OutOfMemoryKind, Runtime, gib, mib, mock};

use crate::rig::{Rig, free, on_both, out_of_memory, queue};

on_both!(
    small_blocks_do_not_pin_a_large_hole,
    ever_larger_requests_fit_the_limit,
    a_checkerboard_is_joined_or_called_fragmented,
    a_full_pool_serves_from_a_held_streams_free,
    never_fits_and_full_are_told_apart,
    extreme_sizes_are_errors_and_zero_is_empty,
    alignments_up_to_2_mib_hold,
    trim_returns_what_another_thread_dropped,
    a_loop_with_syncs_grows_the_pool_once,
    a_held_reader_sees_the_original_bytes,
    a_raw_block_waits_for_the_stream_that_marked_it,
    a_destroyed_streams_block_is_not_reused_early,
    sizes_up_to_1023_are_counted_exactly,
);

/// Runs `case` with virtual memory and without.
fn in_both_modes(rig: &dyn Rig, limit: u64, case: impl Fn(&Runtime, bool)) {
    for paged in [true, false] {
        let runtime = rig.builder().limit(limit).virtual_memory(paged).build().unwrap();
        case(&runtime, paged);
        runtime.synchronize().unwrap();
    }
}

fn small_blocks_do_not_pin_a_large_hole(rig: &dyn Rig) {
    let runtime = rig.builder().limit(gib(16)).build().unwrap();
    let stream = runtime.stream().unwrap();
    free(&runtime, stream.allocate(gib(11)).unwrap());
    (0..30).for_each(|_| _ = stream.allocate(mib(16)).unwrap());
    stream.allocate(gib(11)).unwrap();
    assert!(runtime.stats().peak_reserved < gib(12));
}

fn ever_larger_requests_fit_the_limit(rig: &dyn Rig) {
    in_both_modes(rig, gib(1), |runtime, _| {
        let stream = runtime.stream().unwrap();
        for size in [mib(512), mib(768), gib(1)] {
            drop(stream.zeros::<u8>(size as usize).unwrap());
        }
        assert_eq!(runtime.stats().peak_reserved, gib(1));
    });
}

fn a_checkerboard_is_joined_or_called_fragmented(rig: &dyn Rig) {
    for paged in [true, false] {
        let builder = rig.builder().limit(gib(1)).virtual_memory(paged);
        let runtime = builder.preallocate(if paged { 0 } else { gib(1) }).build().unwrap();
        let stream = runtime.stream().unwrap();
        let blocks: Vec<u64> = (0..512).map(|_| stream.allocate(mib(2)).unwrap()).collect();
        blocks.iter().step_by(2).for_each(|&addr| free(&runtime, addr));
        let result = stream.zeros::<u8>(mib(256) as usize);
        if paged {
            result.unwrap();
        } else {
            let report = out_of_memory(result);
            let figures = (report.kind, report.free, report.largest_free_block);
            assert_eq!(figures, (OutOfMemoryKind::Fragmented, mib(512), mib(2)));
            assert!(
                report
                    .to_string()
                    .contains("fragmented: 512 MiB of 1 GiB free, largest block 2 MiB")
            );
        }
        runtime.synchronize().unwrap();
    }
}

fn a_full_pool_serves_from_a_held_streams_free(rig: &dyn Rig) {
    in_both_modes(rig, mib(512), |runtime, _| {
        let [a, b] = [(); 2].map(|()| runtime.stream().unwrap());
        let [_kept, mut used] = [(); 2].map(|()| a.zeros::<u8>(mib(256) as usize).unwrap());
        let hold = rig.hold(&b);
        b.fill_bytes(&mut used, 1).unwrap();
        drop(used);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                std::thread::sleep(Duration::from_millis(50));
                drop(hold);
            });
            let fresh = a.zeros::<u8>(mib(256) as usize).unwrap();
            b.synchronize().unwrap();
            assert_eq!(a.download(&fresh).unwrap().last(), Some(&0));
        });
    });
}

fn never_fits_and_full_are_told_apart(rig: &dyn Rig) {
    in_both_modes(rig, mib(64), |runtime, _| {
        let stream = runtime.stream().unwrap();
        let block = stream.allocate(mib(40)).unwrap();
        assert_eq!(out_of_memory(stream.allocate(mib(64) + 1)).kind, OutOfMemoryKind::NeverFits);
        let full = out_of_memory(stream.allocate(mib(30)));
        assert_eq!(
            (full.kind, full.requested, full.in_use),
            (OutOfMemoryKind::Full, mib(30), mib(40))
        );
        assert_eq!((full.ceiling, full.free), (mib(64), mib(24)));
        free(runtime, block);
        stream.allocate(mib(30)).unwrap();
    });
}

fn extreme_sizes_are_errors_and_zero_is_empty(rig: &dyn Rig) {
    let runtime = rig.builder().build().unwrap();
    let stream = runtime.stream().unwrap();
    for size in [u64::MAX, u64::MAX - 255, u64::MAX - mib(2), 1 << 63, (1 << 56) + 1, 1 << 56] {
        assert_eq!(out_of_memory(stream.allocate(size)).kind, OutOfMemoryKind::NeverFits);
        assert_eq!(out_of_memory(stream.allocate_aligned(size, mib(2))).requested, size);
    }
    assert_eq!(
        stream.zeros::<u64>(usize::MAX / 4).unwrap_err(),
        Error::SizeOverflow(usize::MAX / 4)
    );
    let empty = stream.zeros::<f32>(0).unwrap();
    assert!(empty.is_empty() && stream.download(&empty).unwrap().is_empty());
    assert_eq!(stream.download(&stream.upload(&[(); 3]).unwrap()).unwrap().len(), 3);
    free(&runtime, stream.allocate(0).unwrap());
    assert_eq!((runtime.stats().allocations, runtime.stats().reserved), (0, 0));
}

fn alignments_up_to_2_mib_hold(rig: &dyn Rig) {
    in_both_modes(rig, gib(1), |runtime, _| {
        let stream = runtime.stream().unwrap();
        for align in (0..=21).map(|power| 1 << power).cycle().take(66) {
            assert_eq!(stream.allocate_aligned(align + 300, align).unwrap() % align.max(256), 0);
        }
        for align in [0, 3, 768, mib(4)] {
            assert_eq!(stream.allocate_aligned(1, align), Err(Error::BadAlignment(align)));
        }
        assert_eq!(runtime.audit(), Ok(()));
    });
}

fn trim_returns_what_another_thread_dropped(rig: &dyn Rig) {
    let [runtime, other] = [(); 2].map(|()| rig.builder().build().unwrap());
    let (stream, other_stream) = (runtime.stream().unwrap(), other.stream().unwrap());
    let bystander = other_stream.upload(&[1, 2, 3]).unwrap();
    let before = other.stats();
    let buffer = stream.zeros::<u8>(gib(4) as usize).unwrap();
    std::thread::spawn(move || drop(buffer)).join().unwrap();
    stream.synchronize().unwrap();
    assert_eq!((runtime.trim(), runtime.stats().reserved), (Ok(gib(4)), 0));
    assert_eq!((other.stats(), other_stream.download(&bystander)), (before, Ok(vec![1, 2, 3])));
    assert_eq!(stream.download(&bystander), Err(Error::WrongRuntime));
}

fn a_loop_with_syncs_grows_the_pool_once(rig: &dyn Rig) {
    in_both_modes(rig, gib(1), |runtime, _| {
        let stream = runtime.stream().unwrap();
        let calls = || runtime.device_usage().unwrap().calls;
        for round in 0..1000 {
            let before = calls();
            free(runtime, stream.allocate(mib(64)).unwrap());
            assert_eq!(calls() > before, round == 0);
            stream.synchronize().unwrap();
        }
        assert_eq!(runtime.stats().peak_reserved, mib(64));
    });
}

fn a_held_reader_sees_the_original_bytes(rig: &dyn Rig) {
    in_both_modes(rig, gib(1), |runtime, _| {
        let [a, b] = [(); 2].map(|()| runtime.stream().unwrap());
        let (original, mut copy) = (a.upload(&[7u8; 4096]).unwrap(), b.zeros(4096).unwrap());
        let hold = rig.hold(&b);
        b.copy(&mut copy, &original).unwrap();
        drop(original);
        assert_eq!(runtime.stats().pending, 4096);
        let _overwriter = a.zeros::<u8>(4096).unwrap();
        a.synchronize().unwrap();
        drop(hold);
        assert_eq!(b.download(&copy).unwrap(), [7; 4096]);
    });
}

fn a_raw_block_waits_for_the_stream_that_marked_it(rig: &dyn Rig) {
    let runtime = rig.builder().build().unwrap();
    let [a, b] = [(); 2].map(|()| runtime.stream().unwrap());
    let (addr, hold) = (a.allocate(mib(64)).unwrap(), rig.hold(&b));
    b.mark_use(addr).unwrap();
    rig.fill(&b, addr, mib(64), 1);
    free(&runtime, addr);
    assert_ne!(a.allocate(mib(64)).unwrap(), addr);
    drop(hold);
    b.synchronize().unwrap();
    assert_eq!(a.allocate(mib(64)).unwrap(), addr);
    assert_eq!((runtime.stats().pending, runtime.stats().peak_pending), (0, mib(64)));
}

fn a_destroyed_streams_block_is_not_reused_early(rig: &dyn Rig) {
    let runtime = rig.builder().build().unwrap();
    let [_keeps_cudarc_from_syncing, a] = [(); 2].map(|()| runtime.stream().unwrap());
    let hold = rig.hold(&a);
    let addr = a.zeros::<u8>(mib(64) as usize).unwrap().address();
    drop(a);
    let b = runtime.stream().unwrap();
    assert_ne!(b.allocate(mib(64)).unwrap(), addr);
    drop(hold);
    runtime.synchronize().unwrap();
    assert_eq!(b.allocate(mib(64)).unwrap(), addr);
}

#[test]
fn a_streams_handle_is_reused_only_after_its_frees_are_done() {
    use tightfit::backend::DeviceStream;
    let gpu = mock::Device::new();
    let runtime = gpu.builder().build().unwrap();
    let a = runtime.adopt(gpu.stream()).unwrap();
    let (handle, hold) = (queue(&a).id(), queue(&a).hold());
    drop((a.zeros::<u8>(1).unwrap(), a));
    let b = runtime.adopt(gpu.stream()).unwrap();
    assert_ne!(queue(&b).id(), handle);
    drop(hold);
    runtime.trim().unwrap();
    assert_eq!(gpu.stream().id(), handle);
}

fn sizes_up_to_1023_are_counted_exactly(rig: &dyn Rig) {
    in_both_modes(rig, gib(1), |runtime, _| {
        let stream = runtime.stream().unwrap();
        let mut blocks: Vec<(u64, u64)> =
            (1..1024).map(|size| (stream.allocate(size).unwrap(), size)).collect();
        for &(addr, size) in &blocks {
            let found = runtime.allocation(addr).unwrap();
            assert_eq!(
                (found.id, found.requested_size, found.allocated_size),
                (size, size, size.next_multiple_of(256))
            );
        }
        blocks.sort_unstable();
        assert!(blocks.is_sorted_by(|low, high| low.0 + low.1 <= high.0));
        let stats = runtime.stats();
        assert_eq!(
            (stats.allocations, stats.in_use, stats.largest_allocation),
            (1023, 654_336, 1024)
        );
        assert_eq!((stats.requested, stats.largest_free_block), (523_776, mib(2) - 654_336));
        assert_eq!(stats.limit, Some(gib(1)));

        blocks.iter().for_each(|&(addr, _)| free(runtime, addr));
        assert_eq!(
            (runtime.stats().peak_in_use, runtime.stats().peak_live_allocations),
            (654_336, 1023)
        );
        runtime.reset_peaks();
        let stats = runtime.stats();
        assert_eq!((stats.peak_in_use, stats.peak_requested, stats.largest_allocation), (0, 0, 0));
        assert_eq!((stats.peak_live_allocations, stats.peak_reserved), (0, mib(2)));
    });
}
