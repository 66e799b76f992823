//! A job that does not fit finishes, with no more on the host than it lacks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tightfit::backend::DeviceMemory;
use tightfit::framework::Framework;
use tightfit::{
    AllocatorKind, Buffer, Error, OutOfMemoryKind, Region, RegionVisitor, Report, Runtime, Stream,
    gib, mib, mock,
};

use crate::rig::{Reports, Rig, eventually, free, holds, on_both, out_of_memory, queue, start};

on_both!(
    a_rare_large_step_overflows_and_the_next_does_not,
    only_the_missing_part_of_a_block_is_on_the_host,
    a_graph_and_small_blocks_work_on_the_host,
    the_advised_overflow_serves_the_request,
    rebalance_brings_live_pages_home,
    rebalance_swaps_hot_pages_for_cold_ones,
);

const MIB: usize = 1 << 20;

fn filled(stream: &Stream, mebibytes: usize, byte: u8) -> Buffer<u8> {
    let mut buffer = stream.uninit(mebibytes * MIB).unwrap();
    stream.fill_bytes(&mut buffer, byte).unwrap();
    buffer
}

fn quiet(rig: &dyn Rig, limit: u64, overflow: u64) -> (Runtime, Stream) {
    start(rig.builder().limit(mib(limit)).overflow(mib(overflow)).on_report(|_| ()))
}

fn a_rare_large_step_overflows_and_the_next_does_not(rig: &dyn Rig) {
    let reports = Reports::default();
    let (runtime, stream) = start(reports.attach(rig.builder()).limit(gib(8)).overflow(gib(4)));
    for step in 0..300 {
        let count = if step % 100 == 50 { 18 } else { 14 };
        let blocks = Vec::from_iter((0..count).map(|_| stream.allocate(mib(512)).unwrap()));
        assert_eq!(runtime.stats().host_in_use, mib(512) * (count.max(16) - 16));
        // The last one lies on the host in a large step.
        let (last, mut output) = (blocks[blocks.len() - 1], stream.zeros::<f32>(4).unwrap());
        rig.fill(&stream, last, mib(512), 0x40);
        rig.double(&stream, output.address_for_write(&stream).unwrap(), last + mib(511), 4);
        assert_eq!(stream.download(&output).unwrap(), [2.0 * f32::from_bits(0x4040_4040); 4]);
        blocks.into_iter().for_each(|addr| free(&runtime, addr));
        // Its small page would otherwise push a part of the next large step out too.
        drop(output);
        runtime.trim().unwrap();
    }
    let stats = runtime.stats();
    assert!(stats.peak_reserved == gib(8) && stats.peak_host <= gib(1) + mib(2), "{stats}");
    let [Report::Overflow(warning)] = &reports.take()[..] else { panic!("not one warning") };
    assert_eq!((warning.requested, warning.host), (mib(512), mib(512)));
    assert!(warning.to_string().contains(file!()), "{warning}");
}

fn only_the_missing_part_of_a_block_is_on_the_host(rig: &dyn Rig) {
    let (runtime, stream) = quiet(rig, 64, 64);
    let (first, bytes) =
        (filled(&stream, 40, 1), Vec::from_iter((0..30 * MIB).map(|i| (i / 999) as u8)));
    for _ in 0..3 {
        let split = stream.upload(&bytes).unwrap();
        let stats = runtime.stats();
        assert_eq!((stats.reserved, stats.host, stats.host_in_use), (mib(64), mib(6), mib(6)));
        assert!(stream.download(&split).unwrap() == bytes);
    }
    let _fits = filled(&stream, 24, 2);
    assert_eq!((runtime.stats().host_in_use, runtime.stats().host), (0, mib(6)));
    assert!(holds(&stream, &first, 1));
    runtime.trim().unwrap();
    assert_eq!((runtime.stats().host, runtime.audit()), (0, Ok(())));
}

fn a_graph_and_small_blocks_work_on_the_host(rig: &dyn Rig) {
    let (runtime, stream) = quiet(rig, 8, 32);
    let (_all, mut output) = (filled(&stream, 8, 1), filled(&stream, 3, 0));
    let launch =
        rig.capture(&stream, &mut || stream.copy(&mut output, &filled(&stream, 3, 7)).unwrap());
    let small = stream.upload(&[1u8, 2, 3]).unwrap();
    launch();
    assert!(holds(&stream, &output, 7) && stream.download(&small).unwrap() == [1, 2, 3]);
    assert_eq!(runtime.stats().reserved, mib(8));
}

fn the_advised_overflow_serves_the_request(rig: &dyn Rig) {
    for request in [100, mib(9) + 300, mib(200)] {
        let attempt = |overflow| {
            let builder = rig.builder().limit(mib(64)).overflow(overflow).on_report(|_| ());
            let (_, stream) = start(builder);
            let _held = filled(&stream, if request < mib(1) { 64 } else { 61 }, 1);
            stream.allocate(request)
        };
        let failure = out_of_memory(attempt(0));
        let needed = failure.overflow_needed.unwrap();
        assert!(failure.to_string().contains(&format!("set overflow={}MiB", needed >> 20)));
        assert!(attempt(needed).is_ok());
        assert_eq!(out_of_memory(attempt(needed - mib(2))).overflow_needed, Some(needed));
    }
}

fn rebalance_brings_live_pages_home(rig: &dyn Rig) {
    let (runtime, stream) = quiet(rig, 64, 64);
    let bytes = Vec::from_iter((0..21 * MIB).map(|i| (i / 777) as u8));
    let (spike, split) = (filled(&stream, 54, 1), stream.upload(&bytes).unwrap());
    let mut whole = filled(&stream, 5, 0);
    let launch = rig.capture(&stream, &mut || stream.fill_bytes(&mut whole, 9).unwrap());
    // SAFETY: no other thread has the runtime.
    let rebalance = || unsafe { runtime.rebalance() }.unwrap();
    assert_eq!(rebalance(), 0);
    drop(spike);
    assert!(rebalance() >= mib(16));
    assert_eq!((runtime.stats().host_in_use, runtime.audit()), (0, Ok(())));
    launch();
    assert!(stream.download(&split).unwrap() == bytes && holds(&stream, &whole, 9));
    drop((split, launch));
    assert_eq!((filled(&stream, 50, 1).len(), runtime.stats().host_in_use), (50 * MIB, 0));
}

fn rebalance_swaps_hot_pages_for_cold_ones(rig: &dyn Rig) {
    let (runtime, stream) = quiet(rig, 64, 32);
    let cold = runtime.tag("moments").unwrap();
    let moments = filled(&stream.tagged(&cold).unwrap(), 40, 1);
    let hot = filled(&stream, 44, 2);
    cold.set_cold(true);
    // SAFETY: no other thread has the runtime.
    let rebalance = || unsafe { runtime.rebalance() }.unwrap();
    rebalance();
    let on_host = || (runtime.stats().host_in_use, cold.stats().host_in_use);
    assert_eq!(on_host(), (mib(22), mib(22)));
    assert!(holds(&stream, &moments, 1) && holds(&stream, &hot, 2));

    // The room stays free for the next step, and new cold blocks do not take it.
    drop(hot);
    let more = filled(&stream.tagged(&cold).unwrap(), 4, 3);
    assert!(rebalance() <= mib(2) && on_host().1 > mib(24));
    runtime.trim().unwrap();
    rebalance();
    assert_eq!((on_host(), runtime.audit()), ((0, 0), Ok(())));
    assert!(holds(&stream, &moments, 1) && holds(&stream, &more, 3));
}

#[test]
fn what_rules_overflow_out_is_named() {
    let (gpu, old) = (mock::Device::new(), mock::Device::builder().host_pages(false).build());
    for (builder, words) in [
        (old.builder().overflow(gib(1)), "this device or driver does not have"),
        (gpu.builder().overflow(gib(1)).virtual_memory(false), "with virtual memory"),
        (gpu.builder().overflow(gib(1)).allocator(AllocatorKind::Region), "best-fit"),
        (gpu.builder().overflow(100), "holds nothing"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(matches!(error, Error::Unsupported(_) | Error::BadSetting(_)));
        assert!(error.to_string().contains(words), "{error}");
    }
    let (_, stream) = start(old.builder().limit(mib(2)));
    assert_eq!(out_of_memory(stream.allocate(mib(4))).overflow_needed, None);
}

#[test]
fn a_host_that_is_short_keeps_its_last_memory() {
    let gpu = mock::Device::builder().host_capacity(gib(1)).build();
    let (runtime, stream) = quiet(&gpu, 64, 4096);
    let held = Vec::from_iter(std::iter::from_fn(|| stream.allocate(mib(64)).ok()));
    let failure = out_of_memory(stream.allocate(mib(64)));
    assert!(failure.to_string().contains("free some host memory"), "{failure}");
    assert_eq!((held.len(), gpu.usage().host_page_bytes), (13, mib(768)));
    assert_eq!(out_of_memory(stream.allocate(gib(5))).kind, OutOfMemoryKind::NeverFits);
    assert_eq!(runtime.audit(), Ok(()));
}

#[test]
fn a_full_device_keeps_a_margin_for_the_driver() {
    let gpu = mock::Device::builder().capacity(gib(16)).build();
    gpu.allocate(gib(15)).unwrap();
    let (runtime, stream) = start(gpu.builder().overflow(gib(1)).on_report(|_| ()));
    stream.allocate(gib(1)).unwrap();
    assert_eq!((runtime.stats().reserved, runtime.stats().host), (mib(960), mib(64)));
}

#[test]
fn other_streams_and_tags_free_pages_come_before_the_host() {
    let gpu = mock::Device::new();
    let (runtime, stream) = quiet(&gpu, 64, 64);
    drop(filled(&stream, 100, 1));
    for other in [runtime.stream().unwrap(), stream.tagged(&runtime.tag("t").unwrap()).unwrap()] {
        drop(filled(&other, 40, 1));
        let _large = filled(&stream, 70, 2);
        assert_eq!(runtime.stats().host_in_use, mib(6));
    }
    assert_eq!(gpu.check(), Ok(()));
}

/// A model whose layers keep three blocks each. Only the middle one is touched just twice.
struct Training {
    gpu: mock::Device,
    runtime: Runtime,
    stream: Stream,
    /// The most that was on the host during the last step.
    on_host: u64,
}

impl Training {
    const KEPT: [(u64, u64); 3] = [(mib(48), 12), (mib(40), 1), (mib(56), 6)];

    fn new(limit: u64, overflow: u64) -> Self {
        let gpu = mock::Device::new();
        let (runtime, stream) =
            start(gpu.builder().limit(limit).overflow(overflow).on_report(|_| ()));
        stream.allocate(gib(1)).unwrap();
        Self { gpu, runtime, stream, on_host: 0 }
    }

    fn touch(&self, addr: u64, size: u64, times: u64) {
        let work = move |memory: &mut mock::Memory<'_>| {
            (0..times).for_each(|_| memory.fill(addr, size, [1; 4]));
        };
        queue(&self.stream).launch("touch", work).unwrap();
    }

    fn block(&mut self, size: u64, times: u64) -> u64 {
        let addr = self.stream.allocate(size).unwrap();
        self.touch(addr, size, times);
        self.on_host = self.on_host.max(self.runtime.stats().host_in_use);
        addr
    }

    fn step(&mut self, layers: usize) -> Duration {
        let (start, mut kept) = (self.gpu.busy_time(), Vec::new());
        self.on_host = 0;
        for _ in 0..layers {
            let scratch = self.block(mib(100), 20);
            kept.extend(Self::KEPT.map(|(size, times)| (self.block(size, times), size, times)));
            free(&self.runtime, scratch);
        }
        for (addr, size, times) in kept.into_iter().rev() {
            let gradient = self.block(mib(30), 10);
            self.touch(addr, size, times);
            [gradient, addr].into_iter().for_each(|addr| free(&self.runtime, addr));
        }
        self.stream.synchronize().unwrap();
        Duration::from_micros((self.gpu.busy_time() - start).as_micros() as u64)
    }
}

#[test]
fn a_job_that_repeats_learns_which_blocks_cost_least_on_the_host() {
    let mut roomy = Training::new(gib(64), 0);
    let (base, peak) = (roomy.step(24), roomy.runtime.stats().peak_in_use);
    for percent in [2, 10] {
        let short = peak * percent / 100;
        let mut job = Training::new(peak - short, gib(4));
        let times = Vec::from_iter((0..40).map(|_| job.step(24)));
        // The mock's bus moves 50 bytes a nanosecond.
        let allowed = short + peak / 50;
        let best = base + Duration::from_nanos(2 * allowed / 50);
        assert!(times[39] <= best && times[0] > best, "{times:?}, {best:?}");
        assert!((short..=allowed).contains(&job.on_host));

        // Nor does a job that has settled call the driver, or wait for the device.
        let calls = job.gpu.usage().acquisitions;
        assert_eq!((job.step(24), job.gpu.usage().acquisitions), (times[39], calls));

        // A step that fits is told apart by its sizes, and after it the lesson is not lost.
        job.step(12);
        job.step(12);
        assert_eq!(job.on_host, 0);
        assert_eq!((0..6).map(|_| job.step(24)).last(), Some(times[39]));
        assert_eq!((job.runtime.audit(), job.gpu.check()), (Ok(()), Ok(())));
    }
}

#[test]
fn with_enough_memory_overflow_changes_nothing() {
    let run = |overflow| {
        let mut job = Training::new(gib(6), overflow);
        (job.step(24), job.step(24), job.runtime.stats())
    };
    assert_eq!(run(gib(4)), run(0));
}

fn cold(runtime: &Runtime, stream: &Stream) -> Stream {
    let tag = runtime.tag("cold").unwrap();
    tag.set_cold(true);
    stream.tagged(&tag).unwrap()
}

#[test]
fn a_cold_request_that_can_never_fit_takes_nothing() {
    let (runtime, stream) = quiet(&mock::Device::new(), 64, 64);
    for size in [gib(1), 1 << 62, u64::MAX - mib(64), u64::MAX] {
        let failure = out_of_memory(cold(&runtime, &stream).allocate(size));
        assert_eq!((failure.kind, runtime.stats().reserved), (OutOfMemoryKind::NeverFits, 0));
    }
}

#[test]
fn registered_pages_do_not_change_sides() {
    let (runtime, stream) = quiet(&mock::Device::new(), 32, 64);
    Framework::new(runtime.clone()).stop_moves().unwrap();
    cold(&runtime, &stream).allocate(mib(24)).and_then(|_| stream.allocate(mib(24))).unwrap();
    // SAFETY: nothing is queued.
    assert_eq!(unsafe { runtime.rebalance() }, Ok(0));
}

#[test]
fn an_observer_may_drop_a_guarded_buffer_during_a_rebalance() {
    struct Dropper(Mutex<Option<Buffer<u8>>>);
    impl RegionVisitor for Dropper {
        fn gained(&self, _: &Region) {
            self.0.lock().unwrap().take();
        }
        fn releasing(&self, _: &Region) {}
    }
    let builder = mock::Device::new().builder().limit(mib(32)).overflow(mib(32));
    let (runtime, stream) = start(builder.guard(true).on_report(|_| ()));
    let (own, first, _second) =
        (filled(&stream, 1, 0), filled(&stream, 28, 0), filled(&stream, 8, 0));
    drop(first);
    Framework::new(runtime.clone()).observe_regions(Dropper(Some(own).into()));
    // SAFETY: nothing is queued by address.
    assert!(unsafe { runtime.rebalance() }.unwrap() > 0 && runtime.stats().live_allocations == 1);
}

#[test]
fn busy_threads_do_not_starve_a_rebalance() {
    let (runtime, stream) = quiet(&mock::Device::new(), 8, 64);
    let (_blocks, reads) = (filled(&stream, 16, 0), AtomicU32::new(0));
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let own = runtime.stream().unwrap();
                let (from, mut to) = (filled(&own, 2, 1), filled(&own, 2, 0));
                while !has_ended.load(Relaxed) {
                    own.copy(&mut to, &from).and_then(|()| own.download(&to)).unwrap();
                    reads.fetch_add(1, Relaxed);
                }
            });
        }
        eventually(|| reads.load(Relaxed) > 32);
        // SAFETY: nothing is queued by address.
        let moved = unsafe { runtime.rebalance() };
        has_ended.store(true, Relaxed);
        assert!(moved.is_ok());
    });
}

#[test]
fn a_checkpoint_is_restored_after_a_rebalance() {
    let gpu = mock::Device::new();
    let runtime = quiet(&gpu, 32, 64).0;
    let framework = Framework::new(runtime.clone());
    let on = framework.stream(Arc::new(gpu.stream()), true).unwrap();
    let pool = runtime.private_pool().unwrap();
    let _held = framework.allocate(&on, None, mib(28)).unwrap();
    let block = framework.allocate(&on, Some(&pool), mib(8)).unwrap();
    let checkpoint = framework.checkpoint(&pool);
    // SAFETY: nothing is queued.
    unsafe {
        framework.free(block).and_then(|()| framework.restore(&pool, &checkpoint)).unwrap();
        assert_eq!(runtime.rebalance(), Ok(mib(4)));
        framework.free(block).unwrap();
    }
    framework.restore(&pool, &checkpoint).unwrap();
}

#[test]
fn an_unbounded_cap_leaves_addresses_for_the_rest() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder().limit(mib(8)).overflow(u64::MAX).on_report(|_| ()));
    for name in 0..48 {
        let on = stream.tagged(&runtime.tag(&name.to_string()).unwrap()).unwrap();
        on.allocate(mib(16)).unwrap_or_else(|error| panic!("tag {name}: {error}"));
    }
}
