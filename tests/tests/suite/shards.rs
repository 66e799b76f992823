//! Streams with shards of their own still make one pool: one set of figures, one limit, and all free
//! memory within reach of every request.

use std::collections::HashSet;
use std::sync::mpsc;
use std::time::Duration;

use tightfit::backend::DeviceStream;
use tightfit::{
    Buffer, Error, OutOfMemoryKind, Runtime, RuntimeBuilder, Stream, gib, kib, mib, mock,
};

use crate::rig::{Rig, eventually, free, holds, on_both, out_of_memory, queue};

on_both!(
    any_thread_frees_any_shards_block,
    a_raw_block_waits_for_a_user_in_another_shard,
    a_buffer_waits_for_a_reader_in_another_shard,
    a_block_outlives_the_move_of_its_stream,
    statistics_add_up,
    ids_stay_unique,
    the_limit_holds_over_all_shards,
    free_pages_of_other_shards_serve_a_request,
    holes_in_other_shards_pages_serve_a_request,
    another_shards_free_is_not_reused_before_its_work_is_done,
    a_free_in_another_shard_wakes_a_waiting_thread,
    a_trim_empties_every_shard,
    threads_pass_buffers_round_under_a_limit,
);

/// A runtime and its streams. The first stays in the first shard, and each other has its own.
fn sharded<const N: usize>(builder: RuntimeBuilder) -> (Runtime, [Stream; N]) {
    let runtime = builder.build().unwrap();
    let streams = [(); N].map(|()| runtime.stream().unwrap());
    streams[1..].iter().for_each(|stream| runtime.give_shard(stream));
    (runtime, streams)
}

fn filled(stream: &Stream, size: u64, byte: u8) -> tightfit::Result<Buffer<u8>> {
    let mut buffer = stream.uninit(size as usize)?;
    stream.fill_bytes(&mut buffer, byte).map(|()| buffer)
}

/// Without this, the other tests could pass on one shard.
#[test]
fn shards_do_not_share_a_page_while_memory_is_plentiful() {
    let (runtime, streams) = sharded::<3>(mock::Device::new().builder());
    let pages = streams.map(|stream| runtime.describe(stream.allocate(256).unwrap()).unwrap());
    assert!(pages[0] != pages[1] && pages[1] != pages[2] && pages[0] != pages[2]);
}

fn any_thread_frees_any_shards_block(rig: &dyn Rig) {
    let (runtime, streams) = sharded::<3>(rig.builder());
    let blocks = [1, 2, 0, 2, 1, 0].map(|i| streams[i].allocate(mib(3)).unwrap());
    std::thread::scope(|scope| {
        for half in blocks.chunks(3) {
            scope.spawn(|| half.iter().for_each(|&addr| free(&runtime, addr)));
        }
    });
    assert_eq!((runtime.stats().in_use, runtime.audit()), (0, Ok(())));
    for addr in blocks {
        // SAFETY: nothing has been allocated since, so the address names no block.
        assert_eq!(unsafe { runtime.free(addr) }, Err(Error::UnknownAddress(addr)));
        assert_eq!(streams[1].mark_use(addr), Err(Error::UnknownAddress(addr)));
    }
}

fn a_raw_block_waits_for_a_user_in_another_shard(rig: &dyn Rig) {
    for (owner, user) in [(0, 1), (1, 0), (1, 2)] {
        let (runtime, streams) = sharded::<3>(rig.builder());
        let (owner, user) = (&streams[owner], &streams[user]);
        let [addr, spare] = [(); 2].map(|()| owner.allocate(mib(4)).unwrap());
        free(&runtime, spare);
        user.wait_for(owner).and_then(|()| user.mark_use(addr)).unwrap();
        let hold = rig.hold(user);
        rig.fill(user, addr, mib(4), 1);
        free(&runtime, addr);
        assert_eq!(runtime.stats().pending, mib(4));
        let next = filled(owner, mib(4), 2).unwrap();
        assert_ne!(next.address(), addr);
        drop(hold);
        runtime.trim().unwrap();
        assert!(holds(owner, &next, 2));
        assert_eq!(runtime.stats().pending, 0);
    }
}

fn a_buffer_waits_for_a_reader_in_another_shard(rig: &dyn Rig) {
    for (owner, reader) in [(0, 1), (1, 0), (1, 2)] {
        let (_runtime, streams) = sharded::<3>(rig.builder());
        let (owner, reader) = (&streams[owner], &streams[reader]);
        let mut copy = filled(reader, mib(4), 0).unwrap();
        let [source, spare] = [1, 0].map(|byte| filled(owner, mib(4), byte).unwrap());
        let hold = rig.hold(reader);
        reader.copy(&mut copy, &source).unwrap();
        drop((spare, source));
        let next = filled(owner, mib(4), 2).unwrap();
        owner.synchronize().unwrap();
        drop(hold);
        assert!(holds(owner, &copy, 1) && holds(reader, &next, 2));
    }
}

fn a_block_outlives_the_move_of_its_stream(rig: &dyn Rig) {
    let (runtime, [stream]) = sharded(rig.builder());
    let (before, raw) = (filled(&stream, mib(3), 1).unwrap(), stream.allocate(100).unwrap());
    let facts = runtime.allocations();
    runtime.give_shard(&stream);
    assert_eq!(runtime.allocations(), facts);
    let after = filled(&stream, mib(3), 2).unwrap();
    assert!(holds(&stream, &before, 1) && holds(&stream, &after, 2));
    free(&runtime, raw);
    drop((before, after));
    runtime.trim().unwrap();
    assert_eq!((runtime.stats().reserved, runtime.audit()), (0, Ok(())));
}

fn statistics_add_up(rig: &dyn Rig) {
    let (runtime, streams) = sharded::<3>(rig.builder());
    let sizes = [1000, mib(5) + 1, mib(3)];
    let blocks = [0, 1, 2].map(|i| streams[i].allocate(sizes[i]).unwrap());
    let (requested, in_use) = (mib(8) + 1001, mib(8) + 1280);
    let stats = runtime.stats();
    assert_eq!((stats.allocations, stats.live_allocations), (3, 3));
    assert_eq!((stats.requested, stats.in_use), (requested, in_use));
    assert_eq!(stats.largest_allocation, mib(5) + 256);
    assert_eq!(stats.reserved, runtime.device_usage().unwrap().bytes);
    assert_eq!(stats.reserved, runtime.extents().iter().map(|extent| extent.size).sum::<u64>());
    assert_eq!(runtime.allocations().len(), 3);
    for i in 0..3 {
        let facts = runtime.allocation(blocks[i]).unwrap();
        assert_eq!((facts.requested_size, facts.stream), (sizes[i], streams[i].id()));
    }

    free(&runtime, blocks[1]);
    let stats = runtime.stats();
    assert_eq!((stats.allocations, stats.live_allocations, stats.peak_live_allocations), (3, 2, 3));
    assert_eq!((stats.peak_requested, stats.peak_in_use), (requested, in_use));
    assert!(stats.largest_free_block > mib(5));
    runtime.reset_peaks();
    let stats = runtime.stats();
    assert_eq!((stats.in_use, stats.peak_in_use), (mib(3) + 1024, mib(3) + 1024));
}

fn ids_stay_unique(rig: &dyn Rig) {
    let (runtime, streams) = sharded::<4>(rig.builder());
    let (mut rng, mut ids) = (fastrand::Rng::with_seed(0), HashSet::new());
    for _ in 0..20_000 {
        let addr = streams[rng.usize(..4)].allocate(256).unwrap();
        assert!(ids.insert(runtime.allocation(addr).unwrap().id));
        free(&runtime, addr);
    }
}

fn the_limit_holds_over_all_shards(rig: &dyn Rig) {
    let (runtime, streams) = sharded::<4>(rig.builder().limit(mib(64)));
    std::thread::scope(|scope| {
        for stream in &streams {
            scope.spawn(|| while stream.allocate(mib(2)).is_ok() {});
        }
    });
    for stream in &streams {
        let report = out_of_memory(stream.allocate(1));
        assert_eq!((report.kind, report.in_use), (OutOfMemoryKind::Full, mib(64)));
    }
    assert_eq!((runtime.device_usage().unwrap().peak_bytes, runtime.audit()), (mib(64), Ok(())));
}

fn free_pages_of_other_shards_serve_a_request(rig: &dyn Rig) {
    for (paged, asker) in [true, false].into_iter().flat_map(|p| (0..4).map(move |i| (p, i))) {
        let (runtime, streams) = sharded::<4>(rig.builder().limit(mib(96)).virtual_memory(paged));
        let others = streams.iter().filter(|stream| **stream != streams[asker]);
        drop(Vec::from_iter(others.map(|stream| filled(stream, mib(32), 1).unwrap())));
        drop(filled(&streams[asker], mib(96), 2).unwrap());
        assert_eq!((runtime.stats().peak_reserved, runtime.audit()), (mib(96), Ok(())));
    }
}

fn holes_in_other_shards_pages_serve_a_request(rig: &dyn Rig) {
    for (owner, asker) in [(0, 1), (1, 0), (1, 2)] {
        let (runtime, streams) = sharded::<3>(rig.builder().limit(mib(8)));
        let (owner, asker) = (&streams[owner], &streams[asker]);
        let blocks = Vec::from_iter((0..16).map(|_| filled(owner, kib(512), 1).unwrap()));
        let kept = Vec::from_iter(blocks.into_iter().step_by(2));
        let guests = Vec::from_iter((0..8).map(|_| filled(asker, kib(512), 2).unwrap()));
        assert_eq!(out_of_memory(asker.allocate(1)).in_use, mib(8));
        assert!(kept.iter().all(|buffer| holds(owner, buffer, 1)));
        assert!(guests.iter().all(|buffer| holds(asker, buffer, 2)));
        drop((kept, guests));
        runtime.trim().unwrap();
        assert_eq!((runtime.stats().reserved, runtime.audit()), (0, Ok(())));
    }
}

fn another_shards_free_is_not_reused_before_its_work_is_done(rig: &dyn Rig) {
    let (_runtime, [_, owner, asker]) = sharded(rig.builder().limit(mib(16)));
    let mut old = filled(&owner, mib(16), 0).unwrap();
    let hold = rig.hold(&owner);
    owner.fill_bytes(&mut old, 1).unwrap();
    drop(old);
    let new = std::thread::scope(|scope| {
        let new = scope.spawn(|| filled(&asker, mib(16), 2).unwrap());
        std::thread::sleep(Duration::from_millis(10));
        drop(hold);
        new.join().unwrap()
    });
    owner.synchronize().unwrap();
    assert!(holds(&asker, &new, 2));
}

fn a_free_in_another_shard_wakes_a_waiting_thread(rig: &dyn Rig) {
    for (owner, asker) in [(0, 1), (1, 0), (1, 2)] {
        let (starved, is_starved) = mpsc::channel();
        let builder = rig.builder().limit(mib(8)).wait_for_memory(Duration::from_secs(20));
        let (_runtime, streams) =
            sharded::<3>(builder.spill_hook(move |_| starved.send(()).is_err()));
        let hog = filled(&streams[owner], mib(8), 1).unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| filled(&streams[asker], mib(8), 2));
            is_starved.recv().unwrap();
            drop(hog);
            assert_eq!(waiter.join().unwrap().map(drop), Ok(()));
        });
    }
}

fn a_trim_empties_every_shard(rig: &dyn Rig) {
    // More streams than there are shards.
    let (runtime, streams) = sharded::<40>(rig.builder());
    for _ in 0..2 {
        drop(streams.each_ref().map(|s| [100, mib(3)].map(|size| filled(s, size, 1).unwrap())));
        let reserved = runtime.stats().reserved;
        assert_eq!(runtime.trim(), Ok(reserved));
        let usage = runtime.device_usage().unwrap();
        assert_eq!((usage.bytes, usage.address_bytes, runtime.audit()), (0, 0, Ok(())));
    }
}

fn threads_pass_buffers_round_under_a_limit(rig: &dyn Rig) {
    // At most four buffers are live, and the shards together would keep more than the limit.
    let (runtime, streams) = sharded::<3>(rig.builder().limit(mib(16)));
    let shelf = std::sync::Mutex::new((filled(&streams[0], 1, 0).unwrap(), 0));
    std::thread::scope(|scope| {
        for (seed, stream) in (0..).zip(&streams) {
            let (runtime, shelf, mut rng) = (&runtime, &shelf, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for round in 0..100 {
                    let byte = rng.u8(..);
                    let own = (filled(stream, rng.u64(1..mib(1)), byte).unwrap(), byte);
                    let (theirs, byte) = std::mem::replace(&mut *shelf.lock().unwrap(), own);
                    assert!(holds(stream, &theirs, byte));
                    (round % 16 == 0).then(|| runtime.trim().unwrap());
                }
            });
        }
    });
    assert_eq!((runtime.stats().live_allocations, runtime.audit()), (1, Ok(())));
}

#[test]
fn another_shards_idle_memory_comes_before_a_wait_for_a_busy_stream() {
    let gpu = mock::Device::new();
    let (runtime, [asker, idle]) = sharded(gpu.builder().limit(mib(32)));
    let busy = runtime.stream().unwrap();
    let hold = queue(&busy).hold();
    drop([&idle, &busy].map(|stream| filled(stream, mib(16), 1).unwrap()));
    idle.synchronize().unwrap();
    std::thread::scope(|scope| {
        // Dropped by a failure too, which lets the thread end.
        let _hold = hold;
        let served = scope.spawn(|| filled(&asker, mib(16), 2).and_then(|_| asker.synchronize()));
        eventually(|| served.is_finished());
        assert_eq!(served.join().unwrap(), Ok(()));
    });
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn a_dropped_runtime_releases_every_shard_once_its_work_is_done() {
    let gpu = mock::Device::new();
    let (runtime, streams) = sharded::<3>(gpu.builder());
    let hold = queue(&streams[2]).hold();
    for stream in &streams {
        gpu.fill(stream, stream.allocate(mib(4)).unwrap(), mib(4), 1);
    }
    drop((streams, runtime));
    assert!(gpu.usage().bytes >= mib(4));
    drop(hold);
    eventually(|| (gpu.usage().bytes, gpu.usage().address_bytes) == (0, 0));
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn a_trim_lets_go_of_a_moved_stream_without_handles() {
    let gpu = mock::Device::new();
    let (runtime, [_first, moved]) = sharded(gpu.builder());
    let (id, hold) = (moved.id(), queue(&moved).hold());
    drop((filled(&moved, mib(4), 1).unwrap(), moved));
    assert_ne!(runtime.stream().unwrap().id(), id, "its free is not done");
    drop(hold);
    runtime.trim().unwrap();
    assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())));
    assert!(runtime.adopted(id).is_none());
}

#[test]
fn moved_streams_that_come_and_go_do_not_pile_up() {
    let gpu = mock::Device::new();
    let runtime = gpu.builder().build().unwrap();
    let ids = HashSet::<u64>::from_iter((0..1000).map(|_| {
        let stream = runtime.stream().unwrap();
        runtime.give_shard(&stream);
        drop(filled(&stream, 100, 1).unwrap());
        stream.synchronize().unwrap();
        stream.id()
    }));
    let known = ids.iter().filter(|&&id| runtime.adopted(id).is_some()).count();
    assert!(known < 200, "{known} of 1,000 streams are still held");
    assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())));
}

#[test]
fn a_moved_stream_can_be_adopted_again_at_any_stage_of_being_let_go() {
    for (trims, leaves_a_block) in (0..3).flat_map(|trims| [(trims, false), (trims, true)]) {
        let gpu = mock::Device::new();
        let (runtime, theirs) = (gpu.builder().build().unwrap(), gpu.stream());
        let mut left = Vec::new();
        for byte in 0..3 {
            let stream = runtime.adopt(theirs.clone()).unwrap();
            runtime.give_shard(&stream);
            let buffer = filled(&stream, mib(4), byte).unwrap();
            assert!(holds(&stream, &buffer, byte));
            assert_eq!(buffer.allocation().unwrap().stream, theirs.id());
            left.extend(leaves_a_block.then(|| stream.allocate(100).unwrap()));
            drop((buffer, stream));
            (0..trims).for_each(|_| _ = runtime.trim().unwrap());
        }
        left.into_iter().for_each(|addr| free(&runtime, addr));
        runtime.trim().unwrap();
        assert_eq!((gpu.usage().bytes, gpu.check(), runtime.audit()), (0, Ok(()), Ok(())));
    }
}

#[test]
fn an_idle_moved_stream_keeps_its_place_while_others_come_and_go() {
    let gpu = mock::Device::new();
    let (runtime, [_, idle]) = sharded(gpu.builder());
    for _ in 0..40 {
        runtime.trim().unwrap();
        let other = runtime.stream().unwrap();
        runtime.give_shard(&other);
        for stream in [&idle, &other] {
            assert_eq!(filled(stream, 100, 1).unwrap().allocation().unwrap().stream, stream.id());
        }
    }
    assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())));
}

#[test]
fn a_preallocated_pool_keeps_its_memory_when_a_stream_moves() {
    for paged in [true, false] {
        let gpu = mock::Device::builder().virtual_memory(paged).build();
        let (runtime, streams) = sharded::<2>(gpu.builder().preallocate(mib(1024)));
        streams.iter().for_each(|stream| _ = stream.allocate(mib(4)).unwrap());
        let stats = runtime.stats();
        assert_eq!((stats.reserved, stats.total_reserved), (mib(1024), mib(1024)));
    }
}

#[test]
fn a_loss_reaches_every_shard_and_its_waiters() {
    let (gpu, (starved, is_starved)) = (mock::Device::new(), mpsc::channel());
    let builder = gpu.builder().limit(mib(12)).wait_for_memory(Duration::from_secs(20));
    let (runtime, streams) = sharded::<3>(builder.spill_hook(move |_| starved.send(()).is_err()));
    // Each shard has a hole that it could hand out without asking the device.
    let kept = streams.each_ref().map(|stream| filled(stream, mib(3), 1).unwrap());
    let late = runtime.stream().unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| streams[1].allocate(mib(8)));
        is_starved.recv().unwrap();
        gpu.lose();
        assert!(streams[2].synchronize().unwrap_err().is_device_lost());
        assert!(waiter.join().unwrap().unwrap_err().is_device_lost());
    });
    drop(kept);
    runtime.give_shard(&late);
    for stream in streams.iter().chain([&late]) {
        assert!(stream.allocate(1).unwrap_err().is_device_lost());
    }
    assert_eq!((runtime.stats().in_use, runtime.audit()), (0, Ok(())));
}

/// Were it to wait for the held stream, this would never end.
#[test]
fn finished_memory_of_another_shard_is_taken_without_a_wait() {
    let (runtime, [first, moved]) = sharded(mock::Device::new().builder().limit(mib(256)));
    let asker = runtime.stream().unwrap();
    runtime.give_shard(&asker);
    let small = moved.allocate(mib(2)).unwrap();
    free(&runtime, first.allocate(mib(250)).unwrap());
    runtime.synchronize().unwrap();
    let _hold = queue(&moved).hold();
    free(&runtime, small);
    assert_eq!(asker.allocate(mib(100)).err(), None);
}

#[test]
fn a_stream_reuses_its_own_free_at_once_after_memory_ran_short() {
    let gpu = mock::Device::new();
    let (runtime, [first, moved]) = sharded(gpu.builder().limit(mib(64)));
    let all = Vec::from_iter((0..64).map(|_| moved.allocate(mib(1)).unwrap()));
    all.iter().step_by(2).for_each(|&addr| free(&runtime, addr));
    first.allocate(mib(1)).unwrap();
    let (_hold, calls) = (queue(&moved).hold(), gpu.usage().calls);
    (0..100).for_each(|_| free(&runtime, moved.allocate(mib(1)).unwrap()));
    assert_eq!(gpu.usage().calls, calls);
}

#[test]
fn a_shard_that_gets_no_addresses_uses_those_of_another() {
    let gpu = mock::Device::builder().capacity(gib(1)).address_capacity(gib(4)).build();
    let (runtime, stream) = crate::rig::start(gpu.builder());
    stream.allocate(mib(8)).unwrap();
    runtime.give_shard(&stream);
    assert_eq!(stream.allocate(mib(8)).err(), None);
}
