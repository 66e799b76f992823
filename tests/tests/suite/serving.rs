//! What a server needs besides memory: futures that never block, labels, counters and peer copies.

use std::pin::pin;
use std::sync::{Arc, Barrier, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tightfit::framework::Framework;
use tightfit::{
    Array, Buffer, Error, HostPools, Infeed, Outfeed, Region, RegionVisitor, Slack, Value, mib,
    mock,
};

use crate::rig::{Rig, holds, on_both, out_of_memory, start};

on_both!(
    a_push_lets_another_task_of_its_thread_free_memory,
    a_push_does_not_block_for_unfinished_frees,
    an_awaited_push_does_not_block_for_a_barrier,
    labels_travel_with_their_items,
    runtimes_on_one_gpu_copy_parts_of_buffers,
);

const MIB: usize = 1 << 20;

fn item(bytes: &[u8]) -> Value<Array<&[u8]>> {
    Array::from_slice(bytes, &[bytes.len()]).unwrap().into()
}

/// Runs `future` on this thread, and `other` as a second task once the first has had to wait.
fn beside<T>(future: impl Future<Output = T>, other: impl FnOnce()) -> T {
    let (mut future, mut other) = (pin!(future), Some(other));
    let outcome = pollster::block_on(std::future::poll_fn(|context| {
        let outcome = future.as_mut().poll(context);
        other.take_if(|_| outcome.is_pending()).into_iter().for_each(|other| other());
        outcome
    }));
    assert!(other.is_none(), "it never had to wait");
    outcome
}

fn a_push_lets_another_task_of_its_thread_free_memory(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(mib(4)).wait_for_memory(Duration::MAX));
    let (infeed, all, data) =
        (runtime.infeed().unwrap(), stream.zeros::<u8>(4 * MIB), vec![7; 2 * MIB]);
    beside(infeed.push(&item(&data)), || drop(all)).unwrap();
    let value = infeed.pop(&stream).wait().unwrap();
    assert!(value.arrays().all(|array| holds(&stream, array.bytes(), 7)));
    assert_eq!((infeed.len(), runtime.counters().failed_requests), (0, 0));
}

#[test]
fn an_awaited_push_gives_up_when_its_patience_ends() {
    let builder = mock::Device::new().builder().limit(mib(2));
    let (runtime, stream) = start(builder.wait_for_memory(Duration::from_millis(20)));
    let (_all, data) = (stream.allocate(mib(2)).unwrap(), vec![7; MIB]);
    out_of_memory(beside(runtime.infeed().unwrap().push(&item(&data)), || ()));
    assert_eq!(runtime.counters().failed_requests, 1);
}

fn a_push_does_not_block_for_unfinished_frees(rig: &dyn Rig) {
    let host = HostPools::builder().limit(mib(2));
    let (runtime, stream) = start(rig.builder().host_settings(host));
    let (infeed, data) = (runtime.infeed().unwrap(), vec![7; 2 * MIB]);
    let (mut target, pinned) = (stream.zeros(2 * MIB).unwrap(), stream.host_pool().copy_of(&data));
    let hold = rig.hold(&stream);
    drop(stream.start_write(&mut target, pinned.unwrap()).unwrap());
    beside(infeed.push(&item(&data)), || drop(hold)).unwrap();
}

#[test]
fn a_hook_inside_a_poll_may_block() {
    let (runtime, stream) = start(mock::Device::new().builder());
    let (infeed, own) = (runtime.infeed().unwrap(), stream.clone());
    infeed.before_pop(move || {
        assert_eq!(own.download(&own.zeros::<u8>(MIB).unwrap()).map(drop), Ok(()))
    });
    let polled = pin!(infeed.pop(&stream)).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(polled, Poll::Pending));
}

fn labels_travel_with_their_items(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let (infeed, outfeed) =
        (Infeed::labelled(&runtime).unwrap(), Outfeed::labelled(&runtime).unwrap());
    for len in [10, MIB] {
        let (data, shape) = (vec![3; len], item(&vec![0; len]).shape());
        infeed.push_labelled(&item(&data), String::from("first")).wait().unwrap();
        infeed.reserve(&shape).wait().unwrap().commit_labelled("second".into()).unwrap();
        let (mut value, label) = infeed.pop_labelled(&stream).wait().unwrap();
        outfeed.push_labelled(&value, label).wait().unwrap();
        assert_eq!(infeed.pop_into(&stream, &mut value).wait().unwrap(), "second");
        let (result, label) = outfeed.pop_labelled().wait().unwrap();
        assert!(label == "first" && result.arrays().all(|array| array.bytes() == data));
    }
}

#[test]
fn counters_are_kept_by_tag() {
    let gpu = mock::Device::new();
    let builder = gpu.builder().limit(mib(16)).overflow(mib(2)).on_report(|_| ());
    let (runtime, stream) = start(builder.slack(Slack::Bytes(0)));
    let (tag, calls) = (runtime.tag("kv").unwrap(), gpu.usage().calls);
    let on = stream.tagged(&tag).unwrap();
    let mut row = Vec::from_iter((0..4).map(|_| on.uninit::<u8>(4 * MIB).unwrap()));
    drop((row.remove(2), row.remove(0)));
    let (_moved, _on_host) = (on.allocate(mib(8)).unwrap(), stream.allocate(mib(2)).unwrap());
    out_of_memory(stream.allocate(mib(2)));
    let (own, all) = (tag.counters(), runtime.counters());
    assert_eq!((own.page_moves, own.failed_requests, own.reserved, own.host), (4, 0, mib(16), 0));
    assert_eq!(
        (all.page_moves, all.failed_requests, all.reserved, all.host),
        (4, 1, mib(16), mib(2))
    );
    assert!(0 < own.driver_calls && own.driver_calls < all.driver_calls);
    assert!(all.driver_calls <= gpu.usage().calls - calls && own.driver_time < all.driver_time);

    let (runtime, _) = start(gpu.builder().limit(mib(2)).wait_for_memory(Duration::from_millis(1)));
    let stream = runtime.stream().unwrap();
    stream.allocate(mib(2)).and_then(|_| stream.allocate(1)).unwrap_err();
    assert!(runtime.counters().waits > 0);
}

#[test]
fn counters_can_be_read_in_the_middle_of_a_growth() {
    struct Reader(std::sync::Mutex<Option<tightfit::Runtime>>, std::sync::mpsc::Sender<u64>);
    impl RegionVisitor for Reader {
        fn gained(&self, _: &Region) {
            let runtime = self.0.lock().unwrap().take();
            runtime.inspect(|runtime| self.1.send(runtime.counters().failed_requests).unwrap());
        }
        fn releasing(&self, _: &Region) {}
    }
    let ((runtime, stream), (sender, read)) =
        (start(mock::Device::new().builder()), std::sync::mpsc::channel());
    runtime.add_visitor(Reader(Some(runtime.clone()).into(), sender)).unwrap();
    stream.allocate(1).unwrap();
    assert_eq!(read.try_recv(), Ok(0));
}

#[test]
fn a_peer_copy_uses_the_host_only_without_peer_access() {
    for (access, seed) in [[true, true], [true, false], [false, true]].into_iter().zip(0..) {
        let gpus = access.map(|has| mock::Device::builder().peer_access(has).seed(seed).build());
        let [(_, near), (_, far)] = gpus.each_ref().map(|gpu| start(gpu.builder()));
        let (mut from, mut to) = (far.uninit::<u8>(MIB).unwrap(), near.zeros::<u8>(MIB).unwrap());
        far.fill_bytes(&mut from, 9).unwrap();
        to.as_view_mut().copy_from_peer(&near, from.as_view()).unwrap();
        far.fill_bytes(&mut from, 0).unwrap();
        let pinned: u64 = gpus.iter().map(|gpu| gpu.usage().pinned_bytes).sum();
        assert_eq!(pinned == 0, access == [true, true]);
        assert!(holds(&near, &to, 9) && gpus.iter().all(|gpu| gpu.check().is_ok()));
        gpus[1].lose();
        assert!(
            to.as_view_mut().copy_from_peer(&near, from.as_view()).unwrap_err().is_device_lost()
        );
        assert!(near.allocate(1).is_ok());
    }
}

fn runtimes_on_one_gpu_copy_parts_of_buffers(rig: &dyn Rig) {
    let [(_, near), (_, far)] = [(); 2].map(|()| start(rig.builder()));
    let (from, mut to) = (far.upload(&[1u8, 2, 3]).unwrap(), near.zeros::<u8>(3).unwrap());
    to.view_mut(..2).unwrap().copy_from_peer(&near, from.view(1..).unwrap()).unwrap();
    assert_eq!(near.download(&to).unwrap(), [2, 3, 0]);
    assert!(matches!(to.as_view_mut().copy_from(&near, from.as_view()), Err(Error::WrongRuntime)));
}

/// Every step of `busy` ends, but the next is always queued by then.
#[test]
fn an_awaited_push_gets_past_a_stream_that_is_always_busy() {
    let gpu = mock::Device::new();
    let victim = Arc::new(Mutex::new(None::<Buffer<u8>>));
    let spilled = victim.clone();
    let hook = move |_: &_| spilled.lock().unwrap().take().is_some();
    let (runtime, busy) = start(gpu.builder().limit(mib(8)).spill_hook(hook));
    let (idle, tag) = (runtime.stream().unwrap(), runtime.tag("weights").unwrap());
    // It pins a page of its own, so the live bytes leave room and the pages do not.
    *victim.lock().unwrap() = Some(idle.tagged(&tag).unwrap().uninit(256).unwrap());
    let _kept = busy.uninit::<u8>(256).unwrap();
    let (infeed, data) = (runtime.infeed().unwrap(), vec![7; 6 * MIB]);
    let value = item(&data);
    let mut push = pin!(infeed.push(&value));
    let mut holds = std::collections::VecDeque::new();
    for _ in 0..500 {
        holds.push_back(gpu.hold(&busy));
        drop(busy.zeros::<u8>(256).unwrap());
        if holds.len() > 1 {
            holds.pop_front();
        }
        if let Poll::Ready(done) = push.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return done.unwrap();
        }
    }
    panic!("it is still pending");
}

#[test]
fn a_short_copy_of_a_whole_buffer_is_direct_and_does_not_wait_for_its_stream() {
    // The capacity, the limit, and how much of it is reserved and free.
    for (capacity, limit, free, is_direct) in
        [(64, 64, 0, true), (64, 16, 14, true), (64, 2, 0, false), (2, 2, 0, false)]
    {
        let new = |capacity| mock::Device::builder().capacity(capacity).peer_access(true).build();
        let gpus = [new(mib(capacity)), new(mib(64))];
        let no_spill = |_: &_| panic!("the copy can do without the block");
        let builder = gpus[0].builder().limit(mib(limit)).overflow(mib(capacity - limit));
        let (runtime, near) = start(builder.spill_hook(no_spill));
        let (_, far) = start(gpus[1].builder());
        let (mut from, mut to) =
            (far.uninit::<u8>(2 * MIB).unwrap(), near.zeros::<u8>(2 * MIB).unwrap());
        drop(runtime.stream().unwrap().zeros::<u8>(free * MIB).unwrap());
        runtime.synchronize().unwrap();
        far.fill_bytes(&mut from, 9).unwrap();
        let hold = gpus[0].hold(&near);
        gpus[0].fill(&near, to.address(), mib(2), 1);
        near.copy_from_peer(&mut to, &from).unwrap();
        far.fill_bytes(&mut from, 0).and_then(|()| far.synchronize()).unwrap();
        assert_eq!(gpus.iter().all(|gpu| gpu.usage().pinned_bytes == 0), is_direct, "{limit}");
        drop(hold);
        assert!(holds(&near, &to, 9) && gpus.iter().all(|gpu| gpu.check().is_ok()));
        assert_eq!((runtime.stats().live_allocations, runtime.counters().failed_requests), (1, 0));
    }
}

fn an_awaited_push_does_not_block_for_a_barrier(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(mib(4)));
    // Another runtime's streams are unknown to this one.
    let (_, unknown) = start(rig.builder());
    let framework = Framework::new(runtime.clone());
    let on = framework.stream(rig.device().streams().unwrap().create().unwrap(), true).unwrap();
    let all = framework.allocate(&on, None, mib(4)).unwrap();
    // Pinning memory and loading a kernel may wait for the device, so both come before the hold.
    rig.fill(&unknown, all, mib(4), 0);
    drop(stream.host_pool().uninit::<u8>(2 * MIB).unwrap());
    let infeed = runtime.infeed().unwrap();
    let hold = rig.hold(&unknown);
    rig.fill(&unknown, all, mib(4), 1);
    // SAFETY: a framework's block goes to another stream only behind all work.
    unsafe { framework.free(all) }.unwrap();
    beside(infeed.push(&item(&vec![7; 2 * MIB])), || drop(hold)).unwrap();
    let value = infeed.pop(&stream).wait().unwrap();
    assert!(value.arrays().all(|array| holds(&stream, array.bytes(), 7)));
    assert_eq!(framework.figures().barriers, 1);
}

#[test]
fn an_awaited_push_does_not_block_for_a_rebalance() {
    /// Stops the first change of pages at the barrier, twice.
    struct Pause(Mutex<Option<Arc<Barrier>>>);
    impl RegionVisitor for Pause {
        fn gained(&self, _: &Region) {
            let barrier = self.0.lock().unwrap().take();
            barrier.inspect(|barrier| (0..2).for_each(|_| _ = barrier.wait()));
        }
        fn releasing(&self, _: &Region) {}
    }
    let builder = mock::Device::new().builder().limit(mib(4)).overflow(mib(4));
    let (runtime, stream) = start(builder.on_report(|_| ()));
    let (spike, infeed) = (stream.uninit::<u8>(4 * MIB), runtime.infeed().unwrap());
    infeed.push(&item(&vec![7; 2 * MIB])).wait().unwrap();
    let (value, outfeed) = (infeed.pop(&stream).wait().unwrap(), runtime.outfeed().unwrap());
    drop(spike);
    let barrier = Arc::new(Barrier::new(2));
    Framework::new(runtime.clone()).observe_regions(Pause(Some(barrier.clone()).into()));
    std::thread::scope(|scope| {
        // SAFETY: all work goes by way of buffers.
        scope.spawn(|| assert_eq!(unsafe { runtime.rebalance() }, Ok(mib(2))));
        barrier.wait();
        beside(outfeed.push(&value), || _ = barrier.wait()).unwrap();
    });
    assert!(
        outfeed.pop().wait().unwrap().arrays().all(|array| array.bytes()[..] == vec![7; 2 * MIB])
    );
}
