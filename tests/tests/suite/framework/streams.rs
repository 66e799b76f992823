//! Who may have a freed block, and which streams may be touched.

use super::*;

/// Runs `blocked`, and ends the hold once that has asked the device to synchronize or to finish.
fn while_held<T>(torch: &Torch, hold: mock::Hold, blocked: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let calls = torch.gpu.usage().calls;
        scope.spawn(move || {
            eventually(|| torch.gpu.usage().calls > calls);
            std::thread::sleep(std::time::Duration::from_millis(20));
            drop(hold);
        });
        blocked()
    })
}

#[test]
fn a_block_that_an_unknown_stream_reads_goes_to_no_third_stream() {
    for limit in [SIZE, 2 * SIZE] {
        let torch = Torch::new(|builder| builder.limit(limit));
        let (a, b, third) = (torch.stream(true), torch.gpu.stream(), torch.stream(true));
        let x = torch.full(&a, None, SIZE, 1);
        wait(&b, &a.0);
        let hold = b.hold();
        expect(&b, x, SIZE, 1);
        torch.free(x);
        a.0.synchronize().unwrap();
        // With no other room, it waits for the whole device first, as PyTorch's own allocator does.
        let y = while_held(&torch, hold, || torch.full(&third, None, SIZE, 2));
        wait(&a.0, &b);
        let figures = torch.framework.figures();
        let expected = if limit == SIZE { (true, 1, 1) } else { (false, 0, 0) };
        assert_eq!((y == x, figures.retries, figures.barriers), expected);
        torch.finish();
    }
}

#[test]
fn nor_are_its_moved_pages_unmapped_when_their_view_grows_stale() {
    let torch = Torch::new(|builder| builder.slack(Slack::Bytes(0)).page_size(SIZE));
    let (a, b) = (torch.stream(true), torch.gpu.stream());
    let [left, _, right] = [(); 3].map(|()| torch.full(&a, None, SIZE, 0));
    [left, right].into_iter().for_each(|addr| torch.free(addr));
    let x = torch.full(&a, None, 2 * SIZE, 1);
    assert_eq!(torch.framework.moved_from(x), [left..left + SIZE, right..right + SIZE]);
    wait(&b, &a.0);
    let hold = b.hold();
    expect(&b, x, 2 * SIZE, 1);
    torch.free(x);
    for _ in 0..2 {
        a.0.synchronize().unwrap();
        torch.framework.stop_moves().unwrap();
    }
    drop(hold);
    torch.finish();
    let addresses = torch.gpu.usage().address_bytes;
    torch.runtime.trim().unwrap();
    assert_eq!(torch.gpu.usage().address_bytes, addresses - 2 * SIZE);
}

#[test]
fn old_views_do_not_pile_up_without_a_barrier() {
    const PAGE: u64 = 4096;
    let gpu = mock::Device::builder().granularity(PAGE).build();
    let runtime = Runtime::builder(gpu.clone()).limit(200 * PAGE).page_size(PAGE).build().unwrap();
    let torch = Torch { gpu, framework: Framework::new(runtime.clone()), runtime };
    let (a, mut random) = (torch.stream(true), fastrand::Rng::with_seed(1));
    let allocate = |pages| torch.framework.allocate(&a.1, None, pages * PAGE).unwrap();
    let mut live: Vec<u64> = (0..200).map(|_| allocate(1)).collect();
    let (before, mut most) = (torch.gpu.usage().address_bytes, 0);
    for _ in 0..12_000 {
        (0..3).for_each(|_| torch.free(live.swap_remove(random.usize(..live.len()))));
        torch.free(allocate(3));
        live.extend([1; 3].map(allocate));
        most = most.max(torch.gpu.usage().address_bytes - before);
    }
    let views = most / (3 * PAGE);
    assert!((1000..5000).contains(&views) && torch.framework.figures().barriers <= 3, "{views}");
    torch.finish();
}

#[test]
fn a_graphs_output_outlives_its_pool_for_the_stream_that_replayed_it() {
    for kind in KINDS {
        let torch = Torch::new(|builder| builder.allocator(kind));
        let (capturing, replaying) = (torch.stream(true), torch.gpu.stream());
        let pool = torch.runtime.private_pool().unwrap();
        capturing.0.begin_capture().unwrap();
        let output = torch.full(&capturing, Some(&pool), SIZE, 1);
        let graph = capturing.0.end_capture().unwrap();
        graph.launch().unwrap();
        wait(&replaying, &capturing.0);
        let hold = replaying.hold();
        expect(&replaying, output, SIZE, 1);
        capturing.0.synchronize().unwrap();
        drop((graph, pool));
        torch.free(output);
        for stream in [&capturing, &torch.stream(true), &capturing] {
            torch.free(torch.full(stream, None, SIZE, 2));
            stream.0.synchronize().unwrap();
        }
        drop(hold);
        torch.runtime.trim().unwrap();
        assert_eq!(torch.runtime.stats().reserved, 0, "{kind}");
        torch.finish();
    }
}

#[test]
fn an_external_stream_may_go_after_a_free_in_anothers_capture_and_even_before_a_free() {
    let torch = Torch::new(|builder| builder.limit(2 * SIZE));
    let (own, external) = (torch.stream(true), torch.stream(false));
    let [early, late] = [1, 2].map(|byte| torch.full(&external, None, SIZE, byte));
    external.0.begin_capture().unwrap();
    torch.free(early);
    drop(external.0.end_capture().unwrap());
    assert_destroyed(&torch, external);
    torch.free(late);
    torch.full(&own, None, 2 * SIZE, 3);
    torch.finish();
}

#[test]
fn a_recorded_external_stream_is_awaited_and_then_let_go() {
    for is_capturing in [false, true] {
        let torch = Torch::new(|builder| builder.limit(SIZE));
        let (own, external) = (torch.stream(true), torch.stream(false));
        let x = torch.full(&own, None, SIZE, 1);
        (0..2).for_each(|_| torch.framework.record_stream(x, &external.1).unwrap());
        wait(&external.0, &own.0);
        let hold = external.0.hold();
        expect(&external.0, x, SIZE, 1);
        if is_capturing {
            external.0.begin_capture().unwrap();
        }
        torch.free(x);
        if is_capturing {
            drop(external.0.end_capture().unwrap());
            torch.framework.after_capture();
        }
        assert_destroyed(&torch, external);
        assert_eq!(torch.full(&own, None, SIZE, 2), x);
        torch.finish();
        drop(hold);
        torch.finish();
    }
}

#[test]
fn poison_on_an_external_stream_comes_behind_its_work() {
    let torch = Torch::new(|builder| builder.poison(true).guard(true));
    let external = torch.stream(false);
    let x = torch.full(&external, None, SIZE, 1);
    expect(&external.0, x, SIZE, 1);
    torch.free(x);
    assert_destroyed(&torch, external);
    assert_eq!(torch.runtime.check_all(), Ok(()));
    torch.finish();
}

#[test]
fn a_stream_of_another_gpu_holds_its_block_back_and_stalls_nobody() {
    let (torch, other) = (Torch::new(|builder| builder.limit(2 * SIZE)), Torch::new(|b| b));
    let (own, theirs) = (torch.stream(true), other.stream(true));
    let x = torch.full(&own, None, SIZE, 1);
    let hold = theirs.0.hold();
    torch.framework.record_stream(x, &theirs.1).unwrap();
    torch.free(x);
    assert_ne!(torch.full(&own, None, SIZE, 2), x);
    own.0.synchronize().unwrap();
    assert_eq!(torch.runtime.stats().pending, SIZE);
    assert_eq!(while_held(&torch, hold, || torch.full(&own, None, SIZE, 3)), x);
    torch.finish();
    other.finish();
}

#[test]
fn a_thousand_graphs_and_pools_leave_reserved_memory_level() {
    let torch = Torch::new(|builder| builder);
    let (stream, mut random) = (torch.stream(true), fastrand::Rng::with_seed(0));
    torch.full(&stream, None, 1000, 0);
    for round in 0..1000 {
        // PyTorch does this before a capture, and at the end of a MemPool.
        torch.runtime.trim().unwrap();
        assert_eq!(torch.runtime.stats().reserved, SIZE);
        let (pool, is_graph) = (torch.runtime.private_pool().unwrap(), round % 2 == 0);
        is_graph.then(|| stream.0.begin_capture().unwrap());
        let blocks = [(); 3].map(|()| torch.full(&stream, Some(&pool), random.u64(1..mib(64)), 1));
        is_graph.then(|| stream.0.end_capture().unwrap().launch().unwrap());
        stream.0.synchronize().unwrap();
        blocks.into_iter().for_each(|addr| torch.free(addr));
        torch.gpu.check().unwrap();
    }
    torch.finish();
}

#[test]
fn no_barrier_spoils_a_capture() {
    let torch = Torch::new(|builder| builder.limit(SIZE));
    let (a, capturing) = (torch.stream(true), torch.stream(true));
    torch.free(torch.full(&a, None, SIZE, 1));
    let pool = torch.runtime.private_pool().unwrap();
    capturing.0.begin_capture().unwrap();
    assert_eq!(torch.runtime.trim(), Ok(0));
    assert_eq!(out_of_memory(torch.framework.allocate(&capturing.1, Some(&pool), SIZE)).held, SIZE);
    capturing.0.end_capture().unwrap();
    assert_eq!(torch.runtime.trim(), Ok(SIZE));
    torch.finish();
}

/// Each block is also read by a stream that nobody records, and its own stream waits only afterwards.
#[test]
fn random_programs_that_rely_on_pytorchs_promise_have_no_race() {
    for seed in 0..20 {
        let paged = seed % 2 == 0;
        let torch = Torch::new(|builder| builder.limit(mib(96)).virtual_memory(paged));
        let (streams, reader) =
            ([true, true, false].map(|is| torch.stream(is)), torch.gpu.stream());
        let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
        for step in 0..400 {
            let (on, size) = (random.usize(..3), random.u64(1..mib(8)));
            if live.len() < 5 && random.bool() {
                wait(&streams[on].0, &reader);
                live.push((on, torch.full(&streams[on], None, size, step as u8), size, step as u8));
            } else if let Some(index) = random.choice(0..live.len()) {
                let (home, addr, size, byte) = live.swap_remove(index);
                let is_recorded = random.bool();
                let user = if is_recorded { &streams[on].0 } else { &reader };
                wait(user, &streams[home].0);
                expect(user, addr, size, byte);
                is_recorded.then(|| torch.framework.record_stream(addr, &streams[on].1).unwrap());
                torch.free(addr);
            }
        }
        torch.finish();
    }
}
