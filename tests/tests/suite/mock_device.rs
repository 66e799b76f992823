//! The mock catches what it claims to. Most other tests rest on that.

use std::sync::{Arc, mpsc};
use std::thread::ThreadId;

use tightfit::backend::{DeviceEvent, DeviceMemory, DeviceStream, VirtualMemory};
use tightfit::{DeviceErrorKind, mib, mock};

use crate::rig::eventually;

const PAGE: u64 = mib(2);

fn writer(stream: &mock::Stream, name: &str, addr: u64, byte: u8) {
    stream.launch(name, move |memory| memory.fill(addr, 16, [byte; 4])).unwrap();
}

fn violation(gpu: &mock::Device) -> String {
    gpu.check().unwrap_err().to_string()
}

#[test]
fn a_race_names_both_operations_even_if_they_ran_in_order() {
    let gpu = mock::Device::new();
    let (addr, a, b) = (gpu.allocate(PAGE).unwrap(), gpu.stream(), gpu.stream());
    writer(&a, "producer", addr, 1);
    b.launch("consumer", move |memory| drop(memory.read::<u8>(addr + 15, 1))).unwrap();
    assert!(a.step() && b.step());
    let report = violation(&gpu);
    assert!(report.contains("`producer`") && report.contains("`consumer`"), "{report}");
    assert_eq!(a.synchronize().unwrap_err().kind(), DeviceErrorKind::Lost);
}

#[test]
fn a_wait_or_the_host_orders_two_streams() {
    let gpu = mock::Device::new();
    let (addr, a, b) = (gpu.allocate(PAGE).unwrap(), gpu.stream(), gpu.stream());
    writer(&a, "first", addr, 1);
    writer(&b, "neighbour", addr + 16, 2);
    b.wait(&*a.record().unwrap()).unwrap();
    writer(&b, "second", addr, 2);
    b.synchronize().unwrap();
    writer(&a, "third", addr, 3);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn the_seed_chooses_the_order() {
    let order = |seed| {
        let gpu = mock::Device::builder().seed(seed).build();
        let (log, ran) = mpsc::channel();
        for (id, stream) in [gpu.stream(), gpu.stream()].iter().enumerate().cycle().take(40) {
            let log = log.clone();
            stream.launch("log", move |_| log.send(id).unwrap()).unwrap();
        }
        assert_eq!(ran.try_iter().count(), 0, "work runs late");
        gpu.check().unwrap();
        ran.try_iter().collect::<Vec<_>>()
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

#[test]
fn a_held_stream_does_not_run() {
    let gpu = mock::Device::new();
    let stream = gpu.stream();
    let hold = stream.hold();
    let event = stream.record().unwrap();
    assert!((0..100).all(|_| !event.is_complete().unwrap()) && !stream.step());
    drop(hold);
    assert_eq!((event.synchronize(), event.is_complete()), (Ok(()), Ok(true)));
}

#[test]
fn releasing_memory_under_work_is_caught_whether_or_not_it_ran() {
    for (has_run, expected) in [(false, "not mapped"), (true, "nothing has waited")] {
        let gpu = mock::Device::new();
        let (addr, stream) = (gpu.allocate(PAGE).unwrap(), gpu.stream());
        writer(&stream, "late", addr, 1);
        assert!(!has_run || stream.step());
        // SAFETY: it is not, but the memory is simulated.
        assert_eq!(unsafe { gpu.release(addr, PAGE) }.is_err(), has_run);
        assert!(violation(&gpu).contains(expected));
    }
}

#[test]
fn an_overrun_is_caught_even_where_the_next_region_begins() {
    for size in [1001, PAGE] {
        let gpu = mock::Device::new();
        let ([addr, next], stream) = ([(); 2].map(|()| gpu.allocate(size).unwrap()), gpu.stream());
        assert_eq!(next, addr + PAGE);
        writer(&stream, "exact", addr + size - 16, 1);
        assert_eq!(gpu.check(), Ok(()));
        writer(&stream, "long", addr + size - 12, 1);
        let report = violation(&gpu);
        assert!(report.contains("`long`") && report.contains("4 bytes past the end"), "{report}");
    }
}

#[test]
fn packed_regions_lie_back_to_back_and_whole_granules_stay_aligned() {
    let gpu = mock::Device::builder().pack_regions(true).build();
    let [a, b, c, whole] = [1000, 3000, 5000, PAGE].map(|size| gpu.allocate(size).unwrap());
    assert_eq!([b - a, c - b, whole % PAGE], [1024, 3072, 0]);
    // SAFETY: the region is whole and unused.
    unsafe { gpu.release(b, 3000) }.unwrap();
    assert_eq!([2900, 1].map(|size| gpu.allocate(size).unwrap()), [b, whole + PAGE]);
    assert_eq!(gpu.reserve(PAGE), Ok(whole + 2 * PAGE));
    writer(&gpu.stream(), "long", a + 990, 1);
    assert!(violation(&gpu).contains("6 bytes past the end"));
}

#[test]
fn it_refuses_what_cuda_refuses() {
    let gpu = mock::Device::new();
    let (range, page) = (gpu.reserve(4 * PAGE).unwrap(), gpu.create_page(2 * PAGE).unwrap());
    // SAFETY: the memory is simulated, and every wrong call is refused.
    unsafe {
        gpu.map(range, 2 * PAGE, page).unwrap();
        let refusals = [
            gpu.create_page(PAGE + 256).map(drop),
            gpu.map(range + 2 * PAGE, PAGE, page),
            gpu.map(range + PAGE, 2 * PAGE, page),
            gpu.map(range + 3 * PAGE, 2 * PAGE, page),
            gpu.unmap(range, PAGE),
            gpu.unreserve(range, 4 * PAGE),
            gpu.release_page(page, 2 * PAGE),
        ];
        assert_eq!(
            refusals.map(|refusal| refusal.unwrap_err().kind()),
            [DeviceErrorKind::Failed; 7]
        );
    }
    assert!(violation(&gpu).contains("granularity"));
}

#[test]
fn an_injected_fault_fails_one_call_and_is_no_misuse() {
    let gpu = mock::Device::new();
    let allocate = || gpu.allocate(PAGE).map(drop).map_err(|error| error.kind());
    gpu.inject(1, DeviceErrorKind::OutOfMemory);
    gpu.inject(3, DeviceErrorKind::Lost);
    assert_eq!([(); 3].map(|()| allocate()), [Ok(()), Err(DeviceErrorKind::OutOfMemory), Ok(())]);
    assert_eq!((gpu.cancel_faults(), allocate(), gpu.usage().bytes), (1, Ok(()), 3 * PAGE));
    gpu.inject(0, DeviceErrorKind::Lost);
    assert_eq!([(); 2].map(|()| allocate()), [Err(DeviceErrorKind::Lost); 2]);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn a_query_during_a_capture_spoils_it() {
    let gpu = mock::Device::new();
    let stream = gpu.stream();
    stream.begin_capture().unwrap();
    assert!(stream.synchronize().is_err() && stream.end_capture().is_err());
    assert!(violation(&gpu).contains("captured event"));
}

#[test]
fn a_graph_cannot_be_launched_into_a_capture_and_is_none_the_worse() {
    let gpu = mock::Device::new();
    let (stream, (log, ran)) = (gpu.stream(), mpsc::channel());
    stream.begin_capture().unwrap();
    stream.launch("log", move |_| log.send(()).unwrap()).unwrap();
    let graph = stream.end_capture().unwrap();
    stream.begin_capture().unwrap();
    assert!(graph.launch().is_err() && stream.end_capture().is_err());
    graph.launch().unwrap();
    assert!(violation(&gpu).contains("the launch of a graph"));
    assert_eq!(ran.try_iter().count(), 1);
}

#[test]
fn only_the_stream_that_began_a_capture_ends_it() {
    let gpu = mock::Device::new();
    let (origin, branch) = (gpu.stream(), gpu.stream());
    origin.begin_capture().unwrap();
    branch.wait(&*origin.record().unwrap()).unwrap();
    origin.wait(&*branch.record().unwrap()).unwrap();
    assert!(branch.end_capture().is_err());
    assert!(violation(&gpu).ends_with("stream 2 only joined the capture: end it on stream 1"));
    origin.end_capture().unwrap();
    assert_eq!(branch.capture(), Ok(None));
}

#[test]
fn patterns_survive_unaligned_copies_and_a_panic_is_a_fault() {
    let gpu = mock::Device::new();
    let (addr, stream) = (gpu.allocate(PAGE).unwrap(), gpu.stream());
    let kernel = move |memory: &mut mock::Memory<'_>| {
        memory.fill(addr + 1, 100, [1, 2, 3, 4]);
        memory.write(addr + 4, &[9u8]);
        memory.copy(addr + 200, addr + 2, 6);
        assert_eq!(memory.read::<u8>(addr + 200, 7), [2, 3, 9, 1, 2, 3, 0xA5]);
        assert!(
            memory.is_filled(addr + 6, 90, [2, 3, 4, 1])
                && !memory.is_filled(addr + 1, 8, [1, 2, 3, 4])
        );
    };
    stream.launch("patterns", kernel).unwrap();
    assert_eq!(gpu.check(), Ok(()));
    stream.launch("broken", |_| panic!("on purpose")).unwrap();
    let report = violation(&gpu);
    assert!(report.contains("`broken`") && report.ends_with("panicked: on purpose"), "{report}");
}

#[test]
fn a_write_races_with_any_one_of_many_readers() {
    for unordered in 0..40 {
        let gpu = mock::Device::new();
        let (addr, last) = (gpu.allocate(PAGE).unwrap(), gpu.stream());
        for (index, reader) in [(); 40].map(|()| gpu.stream()).iter().enumerate() {
            reader.launch("reader", move |memory| drop(memory.read::<u8>(addr, 64))).unwrap();
            assert!(reader.step());
            if index != unordered {
                last.wait(&*reader.record().unwrap()).unwrap();
            }
        }
        writer(&last, "writer", addr + 16, 1);
        let reader = format!("`reader` (operation 1 of stream {})", unordered + 2);
        assert!(violation(&gpu).contains(&reader), "{reader}");
    }
}

#[test]
fn a_new_stream_follows_a_destroyed_one_only_if_the_host_waited() {
    for has_waited in [false, true] {
        let gpu = mock::Device::new();
        let (addr, old) = (gpu.allocate(PAGE).unwrap(), gpu.stream());
        writer(&old, "old", addr, 1);
        assert!(old.step() && (!has_waited || old.synchronize().is_ok()));
        let handle = old.id();
        drop(old);
        let new = gpu.stream();
        writer(&new, "new", addr, 2);
        assert_eq!((new.id(), gpu.check().is_ok()), (handle, has_waited));
        if has_waited {
            writer(&gpu.stream(), "other", addr, 3);
        }
        assert!(violation(&gpu).contains("`new` (operation 1 of stream 2)"));
    }
}

#[test]
fn work_that_is_queued_before_its_mapping_is_caught_unless_it_was_held() {
    for is_held in [false, true] {
        let gpu = mock::Device::new();
        let (range, page) = (gpu.reserve(PAGE).unwrap(), gpu.create_page(PAGE).unwrap());
        let stream = gpu.stream();
        let hold = is_held.then(|| stream.hold());
        writer(&stream, "early", range, 1);
        // SAFETY: the page is live, and the range is reserved and empty.
        unsafe { gpu.map(range, PAGE, page) }.unwrap();
        drop(hold);
        let is_caught = gpu.check().is_err_and(|why| why.to_string().contains("only after"));
        assert_eq!((gpu.check().is_ok(), is_caught), (is_held, !is_held));
    }
}

#[test]
fn another_thread_may_map_and_unmap_while_streams_run() {
    let gpu = &mock::Device::new();
    let (range, stream) = (gpu.reserve(200 * PAGE).unwrap(), gpu.stream());
    let (mapped, to_use) = mpsc::sync_channel(4);
    let (used, to_unmap) = mpsc::channel::<(u64, u64, Arc<dyn DeviceEvent>)>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for addr in (0..200).map(|index| range + index * PAGE) {
                let page = gpu.create_page(PAGE).unwrap();
                // SAFETY: the page is live, and this part of the range is empty.
                unsafe { gpu.map(addr, PAGE, page) }.unwrap();
                mapped.send((addr, page)).unwrap();
            }
        });
        scope.spawn(move || {
            for (addr, page, done) in to_unmap {
                done.synchronize().unwrap();
                // SAFETY: the only work on the page is done.
                unsafe { gpu.unmap(addr, PAGE).and_then(|()| gpu.release_page(page, PAGE)) }
                    .unwrap();
            }
        });
        for (addr, page) in to_use {
            writer(&stream, "user", addr, 1);
            used.send((addr, page, stream.record().unwrap())).unwrap();
        }
        drop(used);
    });
    assert_eq!((gpu.check(), gpu.usage().bytes), (Ok(()), 0));
}

#[test]
fn a_waiter_drops_the_kernels_that_it_ran_before_it_sleeps() {
    struct Owned(mpsc::Sender<ThreadId>);

    impl Drop for Owned {
        fn drop(&mut self) {
            self.0.send(std::thread::current().id()).unwrap();
        }
    }

    let (stream, (sender, dropped_on)) = (mock::Device::new().stream(), mpsc::channel());
    let owned = Owned(sender);
    stream.launch("owner", move |_| _ = std::hint::black_box(&owned)).unwrap();
    let hold = stream.hold();
    let waiter = std::thread::spawn(move || stream.synchronize());
    let mut thread = None;
    eventually(|| {
        thread = dropped_on.try_recv().ok();
        thread.is_some()
    });
    assert_eq!(thread, Some(waiter.thread().id()));
    drop(hold);
    assert_eq!(waiter.join().unwrap(), Ok(()));
}
