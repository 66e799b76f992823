//! What is tried before an allocation fails.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tightfit::{AllocatorKind, Buffer, OutOfMemoryKind, RuntimeBuilder, Stream, gib, mib, mock};

use crate::rig::{Rig, free, on_both, out_of_memory, queue, start};

on_both!(the_spill_hook_is_called_until_there_is_room, a_waiting_thread_gets_what_another_frees);

fn the_spill_hook_is_called_until_there_is_room(rig: &dyn Rig) {
    let cache: Arc<Mutex<Vec<Buffer<u8>>>> = Arc::default();
    let spilled = Arc::downgrade(&cache);
    let builder = rig.builder().limit(mib(16)).spill_hook(move |report| {
        assert_eq!(report.kind, OutOfMemoryKind::Full);
        spilled.upgrade().is_some_and(|cache| cache.lock().unwrap().pop().is_some())
    });
    let stream = builder.build().unwrap().stream().unwrap();
    *cache.lock().unwrap() = (0..8).map(|_| stream.zeros(2 << 20).unwrap()).collect();
    stream.allocate(mib(6)).unwrap();
    assert_eq!(cache.lock().unwrap().len(), 5);
    assert_eq!(out_of_memory(stream.allocate(mib(17))).kind, OutOfMemoryKind::NeverFits);
    assert_eq!(cache.lock().unwrap().len(), 5);
    assert_eq!(out_of_memory(stream.allocate(mib(12))).in_use, mib(6));
}

#[test]
fn a_hook_that_frees_nothing_or_allocates_does_not_loop() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    static STREAM: OnceLock<Stream> = OnceLock::new();
    let builder = mock::Device::new().builder().limit(mib(2)).spill_hook(|_| {
        CALLS.fetch_add(1, SeqCst);
        out_of_memory(STREAM.get().unwrap().allocate(mib(2)));
        // Its own scratch memory, made and freed, is no progress.
        drop(STREAM.get().unwrap().uninit::<u8>(1).unwrap());
        true
    });
    let stream = STREAM.get_or_init(|| builder.build().unwrap().stream().unwrap());
    stream.allocate(mib(1)).unwrap();
    out_of_memory(stream.allocate(mib(2)));
    assert_eq!(CALLS.load(SeqCst), 8);
}

fn a_waiting_thread_gets_what_another_frees(rig: &dyn Rig) {
    let (starved, is_starved) = std::sync::mpsc::channel();
    let builder = rig.builder().limit(mib(8)).wait_for_memory(Duration::MAX);
    let runtime = builder.spill_hook(move |_| starved.send(()).is_err()).build().unwrap();
    let hog = runtime.stream().unwrap().zeros::<u8>(8 << 20).unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| runtime.stream().unwrap().zeros::<u8>(8 << 20));
        is_starved.recv().unwrap();
        drop(hog);
        assert_eq!(waiter.join().unwrap().unwrap().len(), 8 << 20);
    });
}

#[test]
fn a_wait_for_memory_times_out() {
    let builder =
        mock::Device::new().builder().limit(mib(2)).wait_for_memory(Duration::from_millis(20));
    let stream = builder.build().unwrap().stream().unwrap();
    stream.allocate(1).unwrap();
    assert_eq!(out_of_memory(stream.allocate(mib(2))).kind, OutOfMemoryKind::Full);
}

#[test]
fn borrowing_makes_the_device_wait_and_not_the_host() {
    let gpu = mock::Device::new();
    let runtime = gpu.builder().limit(mib(64)).build().unwrap();
    let [a, b, c] = [(); 3].map(|()| runtime.stream().unwrap());
    let holds = [&a, &b].map(|stream| queue(stream).hold());
    drop([&a, &b].map(|stream| stream.zeros::<u8>(32 << 20).unwrap()));
    let whole = c.zeros::<u8>(64 << 20).unwrap();
    drop(holds);
    assert_eq!((whole.len(), gpu.check()), (64 << 20, Ok(())));
}

#[test]
fn a_hopeless_request_does_not_wait_for_a_held_stream() {
    let runtime = mock::Device::new().builder().limit(mib(64)).build().unwrap();
    let [a, b] = [(); 2].map(|()| runtime.stream().unwrap());
    let (_hold, _live) = (queue(&b).hold(), a.allocate(mib(40)).unwrap());
    drop(b.zeros::<u8>(8 << 20).unwrap());
    assert_eq!(out_of_memory(a.allocate(mib(32))).free, mib(24));
}

#[test]
fn a_device_that_others_have_filled_acts_like_a_limit() {
    for paged in [true, false] {
        let gpu = mock::Device::builder().capacity(mib(1024)).virtual_memory(paged).build();
        let [runtime, neighbour] =
            [(); 2].map(|()| gpu.builder().slack(tightfit::Slack::Unlimited).build().unwrap());
        neighbour.stream().unwrap().allocate(mib(824)).unwrap();
        let stream = runtime.stream().unwrap();
        let blocks = [(); 5].map(|()| stream.allocate(mib(40)).unwrap());
        [0, 2, 4].into_iter().for_each(|i| free(&runtime, blocks[i]));
        stream.allocate(mib(120)).unwrap();
        let report = out_of_memory(stream.allocate(mib(100)));
        assert_eq!((report.kind, report.ceiling), (OutOfMemoryKind::Full, mib(200)));
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_real_device_is_filled_to_its_last_pages() {
    let runtime = crate::rig::Cuda::new().builder().build().unwrap();
    let stream = runtime.stream().unwrap();
    let blocks: Vec<u64> = std::iter::from_fn(|| stream.allocate(mib(500)).ok()).collect();
    let report = out_of_memory(stream.allocate(mib(500)));
    assert_eq!(report.kind, OutOfMemoryKind::Full);
    assert!(report.in_use > runtime.device_info().capacity / 2);
    blocks.iter().step_by(2).take(4).for_each(|&addr| free(&runtime, addr));
    stream.allocate(mib(1800)).unwrap();
}

#[test]
fn memory_that_is_borrowed_under_a_waiting_thread_is_found_again() {
    let runtime = mock::Device::new().builder().limit(mib(32)).build().unwrap();
    let ([a, b, c], pool) =
        ([(); 3].map(|()| runtime.stream().unwrap()), runtime.private_pool().unwrap());
    let hold = queue(&a).hold();
    drop(a.zeros::<u8>(32 << 20).unwrap());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.allocate(&b, mib(2)));
        std::thread::sleep(Duration::from_millis(50));
        c.allocate(256).unwrap();
        drop(hold);
        assert_eq!(waiter.join().unwrap().map(drop), Ok(()));
    });
}

#[test]
fn so_is_a_guarded_block_that_another_thread_hands_to_the_pool() {
    let runtime = mock::Device::new().builder().limit(mib(32)).guard(true).build().unwrap();
    let ([owner, reader, busy, starved], pool) =
        ([(); 4].map(|()| runtime.stream().unwrap()), runtime.private_pool().unwrap());
    let (large, small) = (owner.allocate(mib(24)).unwrap(), busy.allocate(mib(2)).unwrap());
    let [reading, working] = [&reader, &busy].map(|stream| queue(stream).hold());
    reader.mark_use(large).unwrap();
    [large, small].into_iter().for_each(|addr| free(&runtime, addr));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.allocate(&starved, mib(16)));
        std::thread::sleep(Duration::from_millis(50));
        drop(reading);
        reader.synchronize().unwrap();
        drop(working);
        assert_eq!(waiter.join().unwrap().map(drop), Ok(()));
    });
}

#[test]
fn an_aligned_region_takes_no_padding_unless_it_must() {
    let stream = mock::Device::new()
        .builder()
        .virtual_memory(false)
        .limit(mib(8))
        .build()
        .unwrap()
        .stream()
        .unwrap();
    assert_eq!(stream.allocate_aligned(mib(8), 512).unwrap() % 512, 0);
}

/// The error and the explanation, once every other MiB of 64 is free and a request for 8 fails.
fn texts_of_a_checkerboard(builder: RuntimeBuilder) -> [String; 2] {
    let (runtime, stream) = start(builder);
    let blocks: Vec<u64> = (0..64).map(|_| stream.allocate(mib(1)).unwrap()).collect();
    blocks.iter().step_by(2).for_each(|&addr| free(&runtime, addr));
    let report = out_of_memory(stream.allocate(mib(8)));
    assert_eq!(report.kind, OutOfMemoryKind::Fragmented);
    [report.to_string(), runtime.explain_failure(&report).to_string()]
}

#[test]
fn advice_on_fragmentation_names_only_what_is_not_in_force() {
    let limited = || mock::Device::new().builder().limit(mib(64));
    let small = |paged| mock::Device::builder().capacity(mib(64)).virtual_memory(paged).build();
    for (builder, expected) in [
        (limited(), &["limit"][..]),
        (limited().page_size(mib(16)), &["page size", "limit"]),
        (limited().virtual_memory(false), &["virtual memory", "limit"]),
        (limited().allocator(AllocatorKind::Region), &["best-fit", "limit"]),
        (small(true).builder().limit(gib(1)), &[]),
        (small(false).builder(), &[]),
    ] {
        for text in texts_of_a_checkerboard(builder) {
            let advice = text.split("\n\n").next().unwrap();
            let mut named = vec!["best-fit", "virtual memory", "page size", "limit", "can join"];
            named.retain(|remedy| advice.contains(remedy));
            assert_eq!(named, expected, "{text}");
        }
    }
}

#[test]
fn a_higher_limit_is_advised_only_where_the_limit_is_in_the_way() {
    for (limit, neighbour, request, is_advised) in
        [(32, 0, 8, true), (64, 0, 40, false), (48, 32, 8, false)]
    {
        let gpu = mock::Device::builder().capacity(mib(64)).build();
        let (_other, theirs) = start(gpu.builder());
        theirs.allocate(mib(neighbour)).unwrap();
        let (_runtime, stream) = start(gpu.builder().limit(mib(limit)));
        stream.allocate(mib(30)).unwrap();
        let text = out_of_memory(stream.allocate(mib(request)));
        assert_eq!(text.to_string().contains("raise the limit"), is_advised, "{text}");
        let text = out_of_memory(stream.allocate(mib(65))).to_string();
        assert!(!text.contains("raise the limit"), "no limit gives more than the device: {text}");
    }
}

#[test]
fn full_says_what_the_free_memory_is_too_little_for() {
    for (guard, request, words) in [
        (false, mib(40), "full: 30 MiB of 64 MiB in use, and the 34 MiB free cannot hold 40 MiB."),
        (true, mib(34), "the 34 MiB free cannot hold 34 MiB once blocks are padded."),
    ] {
        let (_runtime, stream) = start(mock::Device::new().builder().limit(mib(64)).guard(guard));
        stream.allocate(mib(30)).unwrap();
        let text = out_of_memory(stream.allocate(request)).to_string();
        assert!(text.contains(words), "{text}");
    }
}
