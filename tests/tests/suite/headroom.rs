//! Blocks that grow by allocate, copy and free get headroom, which saves driver calls and costs the
//! program no memory that it asks for.

use tightfit::{Buffer, ExtentState, Runtime, RuntimeBuilder, Stream, kib, mib, mock};

use crate::rig::{Rig, free, holds, on_both, start};

on_both!(
    blocks_that_keep_growing_stop_calling_the_driver,
    no_figure_shows_headroom,
    headroom_is_taken_back_before_a_request_fails,
    a_growing_cache_keeps_its_contents_under_a_tight_limit,
);

const BLOCKS: u8 = 16;
const LIMIT: u64 = mib(64);

/// Replaces each buffer by a longer one that is filled with its index.
fn grow(stream: &Stream, cache: &mut [Buffer<u8>], by: usize) {
    for (byte, buffer) in (0..).zip(cache) {
        let mut longer = stream.uninit(buffer.len() + by).unwrap();
        stream.fill_bytes(&mut longer, byte).unwrap();
        *buffer = longer;
    }
}

fn is_intact(stream: &Stream, cache: &[Buffer<u8>]) -> bool {
    (0..).zip(cache).all(|(byte, buffer)| holds(stream, buffer, byte))
}

/// The most that a live block takes up beyond what it counts as.
fn most_padding(runtime: &Runtime) -> u64 {
    let live = runtime.extents().into_iter().filter(|extent| extent.state == ExtentState::Live);
    live.map(|e| e.size - runtime.allocation(e.address).unwrap().allocated_size).fold(0, u64::max)
}

/// Buffers of about 2 MiB that have grown until some have headroom.
fn cache_with_headroom(runtime: &Runtime, stream: &Stream) -> Vec<Buffer<u8>> {
    let mut cache = Vec::from_iter((0..BLOCKS).map(|_| stream.uninit(2 << 20).unwrap()));
    let has_some = (0..100).any(|_| {
        grow(stream, &mut cache, 1000);
        most_padding(runtime) > kib(8)
    });
    assert!(has_some, "no block got headroom");
    grow(stream, &mut cache, 1000);
    cache
}

fn blocks_that_keep_growing_stop_calling_the_driver(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let mut cache = [(); 64].map(|()| stream.allocate(mib(16)).unwrap());
    let [_, calls] = [1..101, 101..201].map(|steps| {
        let before = runtime.device_usage().unwrap().calls;
        for size in steps.map(|step| mib(16) + step * kib(1)) {
            for block in &mut cache {
                free(&runtime, std::mem::replace(block, stream.allocate(size).unwrap()));
            }
        }
        runtime.device_usage().unwrap().calls - before
    });
    assert!(calls <= 64, "{calls} calls for 6,400 allocations");
    let stats = runtime.stats();
    assert!(stats.peak_reserved <= stats.peak_requested * 110 / 100, "{stats}");
}

fn no_figure_shows_headroom(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().preallocate(LIMIT));
    let cache = cache_with_headroom(&runtime, &stream);
    let (size, count) = (cache[0].size(), u64::from(BLOCKS));
    let rounded = size.next_multiple_of(256);
    for facts in cache.iter().map(|b| b.allocation().unwrap()).chain(runtime.allocations()) {
        assert_eq!((facts.requested_size, facts.allocated_size), (size, rounded));
    }
    let stats = runtime.stats();
    assert_eq!((stats.requested, stats.in_use), (count * size, count * rounded));
    assert_eq!(stats.largest_allocation, rounded);
    assert!(stats.peak_in_use <= (count + 1) * rounded);

    // Nor while a block waits for another stream.
    let reader = runtime.stream().unwrap();
    let hold = rig.hold(&reader);
    cache.iter().for_each(|buffer| _ = buffer.address_for_read(&reader).unwrap());
    drop(cache);
    assert_eq!((runtime.stats().in_use, runtime.stats().pending), (0, count * rounded));
    drop(hold);
    runtime.trim().unwrap();
    assert_eq!((runtime.stats().pending, runtime.stats().reserved), (0, 0));
}

/// Fills a preallocated pool around a cache with headroom. Returns what is then in use, and the most
/// padding that is left.
fn fill_around_a_cache(builder: RuntimeBuilder, is_sharded: bool) -> (u64, u64) {
    let (runtime, stream) = start(builder.limit(LIMIT));
    let asker = runtime.stream().unwrap();
    is_sharded.then(|| runtime.give_shard(&stream));
    let (cache, mut fillers) = (cache_with_headroom(&runtime, &stream), Vec::new());
    for size in [1 << 20, 16 << 10, 256] {
        fillers.extend(std::iter::from_fn(|| asker.uninit::<u8>(size).ok()));
    }
    fillers.iter_mut().for_each(|filler| asker.fill_bytes(filler, 0xff).unwrap());
    asker.synchronize().unwrap();
    assert!(is_intact(&stream, &cache));
    assert_eq!(runtime.audit(), Ok(()));
    (runtime.stats().in_use, most_padding(&runtime))
}

fn headroom_is_taken_back_before_a_request_fails(rig: &dyn Rig) {
    for paged in [true, false] {
        let builder = rig.builder().virtual_memory(paged).preallocate(LIMIT);
        assert_eq!(fill_around_a_cache(builder, false), (LIMIT, 0));
    }
    assert_eq!(fill_around_a_cache(rig.builder(), true), (LIMIT, 0));
}

#[test]
fn guarded_blocks_keep_no_headroom_from_a_request_that_fails() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder().guard(true).preallocate(LIMIT).limit(LIMIT));
    let mut cache = Vec::from_iter((0..BLOCKS).map(|_| stream.uninit(2 << 20).unwrap()));
    let guard = most_padding(&runtime);
    (0..20).for_each(|_| grow(&stream, &mut cache, 1024));
    while stream.allocate(kib(64)).is_ok() {}
    assert_eq!((most_padding(&runtime), runtime.check_all()), (guard, Ok(())));
}

fn a_growing_cache_keeps_its_contents_under_a_tight_limit(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(LIMIT));
    let mut cache = cache_with_headroom(&runtime, &stream);
    for step in 1.. {
        grow(&stream, &mut cache, 8 << 10);
        assert!(step % 64 != 0 || is_intact(&stream, &cache));
        if runtime.stats().in_use > LIMIT * 3 / 4 {
            break;
        }
    }
    assert!(is_intact(&stream, &cache));
    assert_eq!(runtime.audit(), Ok(()));
}
