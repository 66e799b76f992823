//! Small blocks have pages of their own so that they pin no large one, yet all memory serves all sizes.

use tightfit::{Runtime, Stream, gib, kib, mib, mock};

use crate::rig::{Rig, free, on_both, start};

on_both!(
    memory_between_small_blocks_serves_a_large_request,
    a_preallocated_pool_serves_small_blocks_without_growing,
    small_and_large_blocks_take_over_each_others_memory,
);

/// Room for 6 GiB of temporaries of this size, each with a block of 1 MiB, and not for much more.
fn room_for_pairs(temporary: u64) -> u64 {
    gib(6) + gib(6) / temporary * mib(1) + mib(64)
}

/// Leaves 6 GiB free between blocks of 1 MiB, and asks for 5 GiB.
fn ask_between_small_blocks(runtime: &Runtime, stream: &Stream, temporary: u64) {
    let pairs = (0..gib(6) / temporary).map(|_| {
        let [temporary, _kept] = [temporary, mib(1)].map(|size| stream.allocate(size).unwrap());
        temporary
    });
    Vec::from_iter(pairs).into_iter().for_each(|addr| free(runtime, addr));
    if let Err(error) = stream.allocate(gib(5)) {
        panic!("with temporaries of {} MiB: {error}", temporary >> 20);
    }
    assert_eq!(runtime.audit(), Ok(()));
}

fn memory_between_small_blocks_serves_a_large_request(rig: &dyn Rig) {
    for temporary in [mib(3), mib(16), mib(128)] {
        let (runtime, stream) = start(rig.builder().limit(room_for_pairs(temporary)));
        ask_between_small_blocks(&runtime, &stream, temporary);
    }
}

/// The same beside 64 GiB of weights, where pages are large. `prepare` is given the room for the pairs.
fn ask_beside_weights(prepare: impl Fn(&Runtime, &Stream, u64)) {
    for temporary in [mib(128), mib(16), mib(3)] {
        let (gpu, room) = (mock::Device::new(), room_for_pairs(temporary));
        let (runtime, stream) = start(gpu.builder().limit(gib(64) + room));
        stream.allocate(gib(64)).unwrap();
        prepare(&runtime, &stream, room);
        ask_between_small_blocks(&runtime, &stream, temporary);
        runtime.allocations().iter().for_each(|block| free(&runtime, block.address));
        runtime.trim().unwrap();
        assert_eq!((gpu.usage().bytes, gpu.usage().address_bytes), (0, 0));
    }
}

#[test]
fn small_blocks_pin_no_page_of_a_large_pool() {
    ask_beside_weights(|_, _, _| ());
}

#[test]
fn small_blocks_pin_no_page_of_a_pool_that_has_been_at_its_limit() {
    ask_beside_weights(|runtime, stream, room| {
        free(runtime, stream.allocate(room).unwrap());
    });
}

fn a_preallocated_pool_serves_small_blocks_without_growing(rig: &dyn Rig) {
    for paged in [true, false] {
        let (runtime, stream) = start(rig.builder().virtual_memory(paged).preallocate(gib(1)));
        for size in [256, kib(4), mib(8), kib(100), mib(1)].repeat(100) {
            stream.allocate(size).unwrap();
        }
        assert_eq!((runtime.stats().reserved, runtime.stats().total_reserved), (gib(1), gib(1)));
    }
}

fn small_and_large_blocks_take_over_each_others_memory(rig: &dyn Rig) {
    for sizes in
        [[gib(1), kib(512), gib(1)], [kib(512), gib(1), kib(512)], [mib(1), mib(8), mib(1)]]
    {
        let (runtime, stream) = start(rig.builder().limit(gib(1)));
        for size in sizes {
            let blocks = Vec::from_iter((0..gib(1) / size).map(|_| stream.allocate(size).unwrap()));
            blocks.iter().for_each(|&addr| rig.fill(&stream, addr, size, 1));
            blocks.into_iter().for_each(|addr| free(&runtime, addr));
        }
        assert_eq!(runtime.audit(), Ok(()));
    }
}

#[test]
fn without_a_limit_sizes_that_take_turns_do_not_double_the_pool() {
    for sizes in [[gib(1), kib(512)], [kib(512), gib(1)]] {
        let (runtime, stream) = start(mock::Device::new().builder());
        for size in sizes.repeat(2) {
            let blocks = Vec::from_iter((0..gib(1) / size).map(|_| stream.allocate(size).unwrap()));
            blocks.into_iter().for_each(|addr| free(&runtime, addr));
        }
        assert!(runtime.stats().peak_reserved < gib(1) * 5 / 4, "{}", runtime.stats());
    }
}
