//! What the pool asks of the host's allocator. A program of its own, because it replaces that.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tightfit::backend::DeviceMemory;
use tightfit::{Runtime, mib, mock};

thread_local! {
    /// This thread's allocations so far, and its bytes now.
    static USED: Cell<(u64, i64)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        USED.set((USED.get().0 + 1, USED.get().1 + layout.size() as i64));
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        USED.set((USED.get().0, USED.get().1 - layout.size() as i64));
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn warm_operations_allocate_nothing_on_the_host() {
    let runtime = Runtime::builder(mock::Device::new()).build().unwrap();
    let stream = runtime.stream().unwrap();
    let step = || {
        let [a, b, c, d] = [(); 4].map(|()| stream.uninit::<u8>(mib(40) as usize).unwrap());
        drop((a, c));
        let moved = stream.allocate(mib(80)).unwrap();
        // SAFETY: the block is ours and unused.
        unsafe { runtime.free(moved) }.unwrap();
        drop((b, d));
    };
    (0..2).for_each(|_| step());
    let before = USED.get().0;
    (0..100).for_each(|_| step());
    assert_eq!((USED.get().0, runtime.stats().reserved), (before, mib(160)));
}

#[test]
fn metadata_is_at_most_128_bytes_a_block() {
    let runtime = Runtime::builder(mock::Device::new()).preallocate(mib(512)).build().unwrap();
    let stream = runtime.stream().unwrap();
    let (before, mut worst) = (USED.get().1, 0);
    for blocks in 1..=1_100_000 {
        stream.allocate(256).unwrap();
        if blocks >= 100 {
            worst = worst.max((USED.get().1 - before) / blocks);
        }
    }
    println!("at most {worst} bytes a block");
    assert!((64..=128).contains(&worst), "{worst}");
}

#[test]
fn graphs_that_come_and_go_leave_nothing_behind() {
    let gpu = mock::Device::new();
    let (queue, runtime) = (gpu.stream(), Runtime::builder(gpu.clone()).build().unwrap());
    let stream = runtime.adopt(queue.clone()).unwrap();
    let used_after = |graphs| {
        for _ in 0..graphs {
            queue.begin_capture().unwrap();
            drop((stream.uninit::<u8>(1 << 20).unwrap(), queue.end_capture().unwrap()));
            stream.synchronize().unwrap();
        }
        USED.get().1
    };
    assert_eq!(used_after(10), used_after(1000));
}

/// Checks that a request keeps as many bytes on the host, allocates there as often and calls the
/// device as often in a mean over 10,000 as over the first 1,250, give or take a logarithm. The two
/// counts are a power of two apart, so tables that double are equally full at both.
#[track_caller]
fn assert_costs_stay_level(gpu: &mock::Device, mut request: impl FnMut()) {
    let totals = || [USED.get().1, USED.get().0 as i64, gpu.usage().calls as i64];
    let start = totals();
    let [early, late] = [0..1250, 1250..10_000].map(|requests| {
        requests.clone().for_each(|_| request());
        let now = totals();
        [0, 1, 2].map(|i| (now[i] - start[i]) / requests.end)
    });
    let costs = format!("bytes, host allocations and calls a request: {early:?}, then {late:?}");
    println!("{costs}");
    assert!(early.iter().zip(late).all(|(early, late)| late <= early * 3 / 2), "{costs}");
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn streams_that_each_leave_a_buffer_behind_cost_the_same_each() {
    let gpu = mock::Device::new();
    let (runtime, mut kept) = (Runtime::builder(gpu.clone()).build().unwrap(), Vec::new());
    kept.reserve(10_000);
    assert_costs_stay_level(&gpu, || {
        let stream = runtime.stream().unwrap();
        kept.push(stream.zeros::<u8>(256).unwrap());
        stream.synchronize().unwrap();
    });
}

/// Has a new stream of the mock read `addr`, and waits for it.
fn read_on_new_stream(gpu: &mock::Device, addr: u64) -> mock::Stream {
    let stream = gpu.stream();
    stream.launch("read", move |memory| drop(memory.read::<u8>(addr, 16))).unwrap();
    stream.synchronize().unwrap();
    stream
}

#[test]
fn the_mocks_live_streams_cost_the_same_each() {
    let gpu = mock::Device::new();
    let (addr, mut kept) = (gpu.allocate(16).unwrap(), Vec::with_capacity(10_000));
    assert_costs_stay_level(&gpu, || kept.push(read_on_new_stream(&gpu, addr)));
}

#[test]
fn the_mock_keeps_nothing_of_streams_that_came_and_went() {
    let gpu = mock::Device::new();
    let addr = gpu.allocate(16).unwrap();
    // Destroyed streams that never finish must not stand in the way.
    let _holds = [(); 50].map(|()| gpu.stream().hold());
    let [early, late] = [1000, 9000].map(|streams| {
        (0..streams).for_each(|_| drop(read_on_new_stream(&gpu, addr)));
        USED.get().1
    });
    assert!(late - early < 9000, "9,000 streams left {} bytes", late - early);
}
