//! Every interleaving, within a bound on preemptions, of small programs on the real pool and the
//! mock. Run with `RUSTFLAGS="--cfg loom" cargo test --release -p tightfit-conformance --test loom`.
#![cfg(loom)]

use std::task::{Context, Waker};
use std::time::Duration;

use loom::thread::{self, JoinHandle};
use tightfit::backend::DeviceMemory;
use tightfit::framework::Framework;
use tightfit::{
    Array, Buffer, Contents, Error, Infeed, Region, RegionVisitor, Registry, Runtime,
    RuntimeBuilder, Shape, Slack, Stream, mock,
};

const PAGE: usize = 4096;

/// loom's own stacks are too small for the pool.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

const PREEMPTIONS: usize = 3;

fn explore(run: impl Fn() + Copy + Send + Sync + 'static) {
    explore_within(PREEMPTIONS, run);
}

fn explore_within(preemptions: usize, run: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(preemptions));
    model.max_branches = 10_000;
    model.check(move || spawn(run).join().unwrap());
}

type Configure = fn(RuntimeBuilder) -> RuntimeBuilder;

/// Runs `case` on a pool of `pages` pages with two streams, and checks that the books balance after it.
fn on_pool(pages: u64, configure: Configure, case: impl FnOnce(Stream, Stream)) {
    let gpu = mock::Device::builder().granularity(PAGE as u64).build();
    let builder = Runtime::builder(gpu.clone()).limit(pages * PAGE as u64).slack(Slack::Bytes(0));
    let runtime = configure(builder).build().unwrap();
    case(runtime.stream().unwrap(), runtime.stream().unwrap());
    assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())));
    runtime.trim().unwrap();
    assert_eq!((gpu.usage().bytes, gpu.usage().address_bytes), (0, 0));
}

fn model(pages: u64, configure: Configure, case: fn(Stream, Stream)) {
    explore(move || on_pool(pages, configure, case));
}

/// A buffer with a write queued on it, so that the mock sees any reuse that is not ordered.
fn written(stream: &Stream, pages: usize) -> Buffer<u8> {
    stream.zeros(pages * PAGE).unwrap()
}

#[test]
fn allocation_against_free() {
    model(
        2,
        |builder| builder,
        |a, _| {
            let old = written(&a, 1);
            let freer = spawn(move || drop(old));
            let new = written(&a, 1);
            freer.join().unwrap();
            assert_eq!(a.runtime().stats().in_use, new.size());
        },
    );
}

#[test]
fn growth_against_growth() {
    model(
        2,
        |builder| builder,
        |a, b| {
            let other = spawn(move || written(&b, 1));
            let (first, second) = (written(&a, 1), other.join().unwrap());
            assert_ne!(first.address(), second.address());
        },
    );
}

#[test]
fn growth_to_the_limit_against_a_request_that_fits_beside_it() {
    model(
        1,
        |builder| builder,
        |a, _| {
            let twin = a.clone();
            let other = spawn(move || twin.uninit::<u8>(256).unwrap());
            let (first, second) = (a.uninit::<u8>(256).unwrap(), other.join().unwrap());
            assert_ne!(first.address(), second.address());
        },
    );
}

#[test]
fn allocation_against_trim() {
    model(
        1,
        |builder| builder,
        |a, _| {
            drop(written(&a, 1));
            let runtime = a.runtime();
            let trimmer = spawn(move || runtime.trim().unwrap());
            let _new = written(&a, 1);
            trimmer.join().unwrap();
        },
    );
}

#[test]
fn a_page_move_against_trim() {
    model(
        3,
        |builder| builder,
        |a, _| {
            let [left, _middle, right] = [(); 3].map(|()| written(&a, 1));
            drop((left, right));
            let runtime = a.runtime();
            let trimmer = spawn(move || runtime.trim().unwrap());
            drop(written(&a, 2));
            trimmer.join().unwrap();
        },
    );
}

#[test]
fn reuse_across_streams() {
    model(
        2,
        |builder| builder,
        |a, b| {
            drop(written(&a, 1));
            let other = spawn(move || drop(written(&b, 1)));
            drop(written(&a, 1));
            other.join().unwrap();
        },
    );
}

#[test]
fn reuse_of_a_block_that_two_streams_used() {
    model(
        2,
        |builder| builder,
        |a, b| {
            let mut shared = written(&a, 1);
            let user = spawn(move || b.fill_bytes(&mut shared, 1).unwrap());
            drop(written(&a, 1));
            drop(written(&a, 1));
            user.join().unwrap();
        },
    );
}

#[test]
fn two_threads_read_on_one_stream() {
    model(
        3,
        |builder| builder,
        |a, b| {
            let source = std::sync::Arc::new(written(&a, 1));
            let readers = [(); 2].map(|()| (b.clone(), source.clone(), written(&b, 1)));
            let threads =
                readers.map(|(b, source, mut to)| spawn(move || b.copy(&mut to, &source).unwrap()));
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        },
    );
}

#[test]
fn a_free_wakes_a_starved_thread() {
    model(
        1,
        |builder| builder.wait_for_memory(Duration::MAX),
        |a, b| {
            let hog = written(&a, 1);
            let freer = spawn(move || drop(hog));
            drop(written(&b, 1));
            freer.join().unwrap();
        },
    );
}

/// Like `model`, for a case that gives a stream a shard. A miss then takes so many locks that the bound
/// is lower, unless `LOOM_MAX_PREEMPTIONS` sets it.
fn shard_model(pages: u64, configure: Configure, case: fn(Stream, Stream)) {
    explore_within(PREEMPTIONS - 1, move || {
        on_pool(pages, configure, |a, b| {
            let runtime = a.runtime();
            case(a, b);
            // A thread remembers the shard of its last free, and all runs share one real thread. This
            // free is in the first shard, so that each run starts like the one before.
            drop(runtime.stream().unwrap().uninit::<u8>(1).unwrap());
        });
    });
}

#[test]
fn a_move_to_a_shard_against_an_allocation_and_a_free() {
    shard_model(
        4,
        |builder| builder,
        |a, _| {
            let (old, twin) = (written(&a, 1), a.clone());
            let mover = spawn(move || {
                twin.runtime().give_shard(&twin);
                twin.uninit::<u8>(PAGE).unwrap()
            });
            drop(old);
            let (own, theirs) = (written(&a, 1), mover.join().unwrap());
            assert_ne!(own.address(), theirs.address());
            assert_eq!(a.runtime().stats().in_use, 2 * PAGE as u64);
        },
    );
}

#[test]
fn a_miss_that_empties_another_shard_against_its_allocation() {
    shard_model(
        2,
        |builder| builder,
        |a, b| {
            a.runtime().give_shard(&b);
            drop(written(&b, 2));
            let other = spawn(move || written(&b, 1));
            let (own, theirs) = (written(&a, 1), other.join().unwrap());
            assert_ne!(own.address(), theirs.address());
        },
    );
}

#[test]
fn an_allocation_in_a_shard_against_the_closing_of_lanes() {
    shard_model(
        1,
        |builder| builder,
        |a, b| {
            let runtime = a.runtime();
            runtime.give_shard(&b);
            let closer = spawn(move || runtime.trim().unwrap());
            let block = b.uninit::<u8>(PAGE).unwrap();
            closer.join().unwrap();
            assert_eq!(block.allocation().unwrap().stream, b.id());
        },
    );
}

#[test]
fn a_free_in_another_shard_wakes_a_starved_thread() {
    shard_model(
        1,
        |builder| builder.wait_for_memory(Duration::MAX),
        |a, b| {
            a.runtime().give_shard(&b);
            let hog = written(&b, 1);
            let freer = spawn(move || drop(hog));
            drop(written(&a, 1));
            freer.join().unwrap();
        },
    );
}

#[test]
fn a_barrier_against_a_frameworks_work_and_free() {
    explore_within(PREEMPTIONS - 1, || {
        let gpu = mock::Device::builder().granularity(PAGE as u64).build();
        let runtime = Runtime::builder(gpu.clone()).page_size(PAGE as u64).build().unwrap();
        let (framework, reader) = (Framework::new(runtime.clone()), gpu.stream());
        let own = framework.stream(std::sync::Arc::new(gpu.stream()), true).unwrap();
        let [first, second] =
            [(); 2].map(|()| framework.allocate(&own, None, PAGE as u64).unwrap());
        // SAFETY: both are the model's, and PyTorch's rules allow the read that is not recorded.
        let free = |addr| unsafe { framework.free(addr) }.unwrap();
        free(first);
        let trimmer = spawn(move || runtime.trim().unwrap());
        reader.launch("read", move |memory| drop(memory.read::<u8>(second, 1))).unwrap();
        free(second);
        trimmer.join().unwrap();
        assert_eq!(gpu.check(), Ok(()));
    });
}

fn push(infeed: &Infeed, byte: u8) -> tightfit::Result<()> {
    infeed.push(&Array::from_slice(&[byte], &[]).unwrap().into()).wait()
}

/// A queue of one item, and a stream, on a device without streams: only the queue's own waits are in
/// play, and no thread of the runtime.
fn queue_model(case: fn(Infeed, Stream)) {
    explore(move || {
        let gpu = mock::Device::builder()
            .granularity(PAGE as u64)
            .streams(false)
            .pinned_memory(false)
            .build();
        let runtime = Runtime::builder(gpu).preallocate(PAGE as u64).build().unwrap();
        let infeed = runtime.infeed().unwrap();
        infeed.set_bounds(1, u64::MAX).unwrap();
        case(infeed, runtime.compute_stream().unwrap());
    });
}

fn pop(infeed: &Infeed, stream: &Stream) -> tightfit::Result<u8> {
    let array = infeed.pop(stream).wait()?.into_arrays().next().unwrap();
    Ok(stream.download(array.bytes())?[0])
}

#[test]
fn a_full_and_an_empty_queue_lose_no_wake_up() {
    queue_model(|infeed, stream| {
        let other_side = infeed.clone();
        let producer = spawn(move || [1, 2].map(|byte| push(&other_side, byte)));
        assert_eq!([(); 2].map(|()| pop(&infeed, &stream)), [Ok(1), Ok(2)]);
        assert_eq!(producer.join().unwrap(), [Ok(()), Ok(())]);
    });
}

#[test]
fn a_close_lets_through_exactly_what_was_pushed() {
    queue_model(|infeed, stream| {
        let (pusher, closer) = (infeed.clone(), infeed.clone());
        let (producer, closer) = (spawn(move || push(&pusher, 1)), spawn(move || closer.close()));
        assert_eq!(pop(&infeed, &stream).map(drop), producer.join().unwrap());
        closer.join().unwrap();
    });
}

#[test]
fn a_close_wakes_a_producer_at_a_full_queue() {
    queue_model(|infeed, _| {
        push(&infeed, 1).unwrap();
        let other_side = infeed.clone();
        let producer = spawn(move || push(&other_side, 2));
        infeed.close();
        assert_eq!(producer.join().unwrap(), Err(Error::Closed));
    });
}

#[test]
fn a_cancelled_slot_or_future_passes_its_turn_on() {
    queue_model(|infeed, stream| {
        let (other_side, shape) = (infeed.clone(), Shape::of::<u8>(&[]).unwrap().into());
        let slot = infeed.reserve(&shape).now().unwrap();
        let producer = spawn(move || push(&other_side, 2));
        assert!(
            std::pin::pin!(infeed.reserve(&shape))
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        drop(slot);
        assert_eq!((pop(&infeed, &stream), producer.join().unwrap()), (Ok(2), Ok(())));
    });
}

/// The watcher may still be at work when `case` ends, so nothing is checked after it.
fn completion_model(case: fn(mock::Device, Stream)) {
    explore(move || {
        let gpu = mock::Device::new();
        // loom has no threads to spare for the callbacks.
        let runtime = Runtime::builder(gpu.clone()).callback_executor(|job| job()).build().unwrap();
        case(gpu, runtime.stream().unwrap());
    });
}

#[test]
fn a_task_is_woken_by_completion_or_by_a_loss() {
    completion_model(|gpu, stream| {
        stream.backend::<mock::Stream>().unwrap().launch("work", |_| ()).unwrap();
        let transfers = [(); 2].map(|()| stream.completion().unwrap());
        let saboteur = spawn(move || gpu.lose());
        for outcome in transfers.map(loom::future::block_on) {
            assert!(outcome.err().is_none_or(|error| error.is_device_lost()));
        }
        saboteur.join().unwrap();
    });
}

#[test]
fn every_callback_runs_once() {
    completion_model(|_, stream| {
        let (sender, received) = loom::sync::mpsc::channel();
        for (id, sender) in [(1, sender.clone()), (2, sender)] {
            stream
                .completion()
                .unwrap()
                .on_complete(move |outcome| sender.send((id, outcome)).unwrap());
        }
        assert_eq!([(); 2].map(|()| received.recv().unwrap()), [(1, Ok(())), (2, Ok(()))]);
    });
}

#[test]
fn typed_state_is_made_once() {
    completion_model(|_, stream| {
        let runtime = stream.runtime();
        let twin = runtime.clone();
        let other = spawn(move || twin.state(|| Ok::<_, ()>(1u8)));
        assert_eq!(runtime.state(|| Ok::<_, ()>(2u8)), other.join().unwrap());
    });
}

#[test]
fn the_registry_makes_a_runtime_once() {
    explore(|| {
        let registry = Registry::builder().build(vec![mock::Device::new()]).unwrap();
        let registry = std::sync::Arc::new(registry);
        let twin = registry.clone();
        let tag =
            |registry: &Registry, tag| registry.runtime(0).unwrap().state(|| Ok::<u8, ()>(tag));
        let other = spawn(move || tag(&twin, 1));
        assert_eq!(tag(&registry, 2), other.join().unwrap());
    });
}

#[test]
fn a_visitor_that_races_with_first_use_hears_of_the_region_once() {
    use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
    struct Count(std::sync::Arc<AtomicI32>);
    impl RegionVisitor for Count {
        fn gained(&self, _: &Region) {
            self.0.fetch_add(1, SeqCst);
        }
        fn releasing(&self, _: &Region) {
            self.0.fetch_sub(1, SeqCst);
        }
    }
    explore(|| {
        let registry = Registry::builder().build(vec![mock::Device::new()]).unwrap();
        let (registry, count) = (std::sync::Arc::new(registry), std::sync::Arc::default());
        let (twin, visitor) = (registry.clone(), Count(std::sync::Arc::clone(&count)));
        let other = spawn(move || twin.add_device_visitor(0, visitor).unwrap());
        registry.runtime(0).unwrap().stream().unwrap().allocate(1).unwrap();
        other.join().unwrap();
        assert_eq!(count.load(SeqCst), 1);
    });
}

#[test]
fn a_check_against_a_free_and_a_reuse() {
    model(
        2,
        |builder| builder.guard(true).on_report(|_| std::process::abort()),
        |a, _| {
            let (old, runtime) = (a.zeros::<u8>(100).unwrap(), a.runtime());
            let addr = old.address();
            let checker = spawn(move || runtime.check(addr));
            drop(old);
            let _new = a.zeros::<u8>(1000).unwrap();
            assert!(!matches!(checker.join().unwrap(), Err(Error::Damaged(_))));
        },
    );
}

#[test]
fn a_lease_within_a_capture_against_a_collection() {
    explore(|| {
        let gpu = mock::Device::builder().granularity(PAGE as u64).build();
        let runtime = Runtime::builder(gpu.clone()).build().unwrap();
        let (own, theirs) = (runtime.stream().unwrap(), gpu.stream());
        drop(written(&runtime.lease(theirs.clone()).unwrap(), 1));
        theirs.begin_capture().unwrap();
        let (twin, lent) = (runtime.clone(), theirs.clone());
        let lessee = spawn(move || twin.lease(lent).unwrap().end().unwrap());
        drop(written(&own, 1));
        lessee.join().unwrap();
        theirs.end_capture().unwrap();
        assert_eq!((runtime.synchronize(), gpu.check()), (Ok(()), Ok(())));
    });
}

/// Runs `work` on a tagged stream while the tag sleeps and wakes. The mock reports work on absent pages.
fn against_a_sleep(configure: Configure, work: fn(&Stream, Buffer<u8>) -> tightfit::Result<()>) {
    explore_within(2, move || {
        on_pool(4, configure, |a, _| {
            let tag = a.runtime().tag("t").unwrap();
            let on = a.tagged(&tag).unwrap();
            let buffer = written(&on, 1);
            let worker = spawn(move || work(&on, buffer));
            // SAFETY: all work goes by way of buffers.
            unsafe { tag.sleep(Contents::Keep) }.unwrap();
            assert!(matches!(worker.join().unwrap(), Ok(()) | Err(Error::Asleep { .. })));
            assert_eq!(tag.stats().reserved, 0);
            tag.wake().unwrap();
        });
    });
}

#[test]
fn a_use_against_a_sleep() {
    against_a_sleep(|builder| builder, |on, mut buffer| on.fill_bytes(&mut buffer, 1));
}

#[test]
fn growth_against_a_sleep() {
    against_a_sleep(|builder| builder, |on, _held| on.zeros::<u8>(PAGE).map(drop));
}

#[test]
fn a_poisoning_free_against_a_sleep() {
    against_a_sleep(|builder| builder.poison(true), |_, _dropped| Ok(()));
}

#[test]
fn a_write_against_a_rebalance() {
    explore(|| {
        let configure: Configure = |builder| builder.overflow(PAGE as u64).on_report(|_| ());
        on_pool(1, configure, |a, _| {
            let (first, mut second, runtime) = (written(&a, 1), written(&a, 1), a.runtime());
            drop(first);
            let writer = spawn(move || {
                a.fill_bytes(&mut second, 7).and_then(|()| a.synchronize()).map(|()| second)
            });
            // SAFETY: all work goes by way of buffers.
            assert_eq!(unsafe { runtime.rebalance() }, Ok(PAGE as u64));
            let (second, mut bytes) = (writer.join().unwrap().unwrap(), [0]);
            runtime.synchronize().unwrap();
            let gpu = runtime.backend::<mock::Device>().unwrap();
            // SAFETY: the buffer is live and idle.
            unsafe { gpu.read(second.address(), &mut bytes) }.unwrap();
            assert_eq!(bytes, [7]);
        });
    });
}

#[test]
fn a_regrowth_against_a_trim() {
    explore_within(2, || {
        on_pool(
            2,
            |builder| builder,
            |a, _| {
                let (mut cache, runtime) = (a.growable::<u8>(2 * PAGE).unwrap(), a.runtime());
                cache.resize(2 * PAGE).and_then(|()| a.fill_bytes(&mut cache, 1)).unwrap();
                cache.resize(PAGE).unwrap();
                let trimmer = spawn(move || runtime.trim().unwrap());
                cache.resize(2 * PAGE).and_then(|()| a.fill_bytes(&mut cache, 2)).unwrap();
                trimmer.join().unwrap();
            },
        );
    });
}
