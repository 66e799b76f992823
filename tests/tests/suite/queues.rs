//! Infeed and outfeed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::time::Duration;

use tightfit::{
    Array, DeviceErrorKind, DeviceValue, Error, HostArray, HostValue, Infeed, Runtime, Shape,
    Stream, Value, mib, mock,
};

use crate::rig::{Rig, on_both, queue};

on_both!(
    two_runtimes_carry_tagged_items_without_mixing,
    several_producers_each_keep_their_order,
    the_consumers_stream_waits_and_its_thread_does_not,
    the_host_runs_only_so_far_ahead_with_small_items,
    a_warm_pipeline_takes_no_memory_from_the_driver,
);

fn start(rig: &dyn Rig) -> (Runtime, Stream, Infeed) {
    let runtime = rig.builder().build().unwrap();
    let (stream, infeed) = (runtime.compute_stream().unwrap(), runtime.infeed().unwrap());
    (runtime, stream, infeed)
}

fn item(values: &[u32]) -> Value<Array<&[u8]>> {
    Array::from_slice(values, &[values.len()]).unwrap().into()
}

/// An item large enough to be uploaded on the infeed's own stream.
fn large(value: u32) -> Vec<u32> {
    vec![value; 1 << 14]
}

fn on_host(value: &HostValue) -> Vec<u32> {
    value.arrays().next().unwrap().as_slice().unwrap().to_vec()
}

fn on_device(stream: &Stream, value: &DeviceValue) -> Vec<u32> {
    on_host(&stream.start_download_value(value).unwrap().wait().unwrap())
}

/// Passes all that comes from the infeed to the outfeed, and returns what comes out of that.
fn relay(runtime: &Runtime) -> Vec<Vec<u32>> {
    let (stream, infeed, outfeed) =
        (runtime.compute_stream().unwrap(), runtime.infeed().unwrap(), runtime.outfeed().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _closer = outfeed.close_on_drop();
            while let Ok(value) = infeed.pop(&stream).wait() {
                pollster::block_on(outfeed.push(&value)).unwrap();
            }
        });
        std::iter::from_fn(|| outfeed.pop().wait().ok()).map(|value| on_host(&value)).collect()
    })
}

fn two_runtimes_carry_tagged_items_without_mixing(rig: &dyn Rig) {
    let second = mock::Device::new();
    std::thread::scope(|scope| {
        for (tag, rig) in (0..).zip([rig, rig, &second]) {
            let (runtime, _, infeed) = start(rig);
            scope.spawn(move || {
                let _closer = infeed.close_on_drop();
                (0..1000).for_each(|i| infeed.push(&item(&[tag, i])).wait().unwrap());
            });
            scope.spawn(move || {
                assert!(relay(&runtime).into_iter().eq((0..1000).map(|i| vec![tag, i])))
            });
        }
    });
    assert_eq!(second.check(), Ok(()));
}

fn several_producers_each_keep_their_order(rig: &dyn Rig) {
    let ((runtime, _, infeed), shape) = (start(rig), Shape::of::<u32>(&[2]).unwrap().into());
    let produce = |tag| {
        for i in 0..100 {
            let mut slot = infeed.reserve(&shape).wait_timeout(Duration::MAX).unwrap();
            slot.arrays_mut()
                .for_each(|array| array.as_mut_slice::<u32>().unwrap().copy_from_slice(&[tag, i]));
            slot.commit().unwrap();
        }
    };
    let items = std::thread::scope(|scope| {
        let (consumer, _closer) = (scope.spawn(|| relay(&runtime)), infeed.close_on_drop());
        std::thread::scope(|producers| {
            (0..4).for_each(|tag| drop(producers.spawn(move || produce(tag))))
        });
        infeed.close();
        consumer.join().unwrap()
    });
    assert!(
        (0..4).all(|tag| items.iter().filter(|item| item[0] == tag).map(|item| item[1]).eq(0..100))
    );
}

fn the_consumers_stream_waits_and_its_thread_does_not(rig: &dyn Rig) {
    let (_, stream, infeed) = start(rig);
    let push = |value| infeed.push(&item(&large(value))).now();
    let (mut own, hold) =
        (stream.upload_value(&item(&large(0))).unwrap(), rig.hold(infeed.stream()));
    [1, 2].into_iter().for_each(|i| push(i).unwrap());
    let taken = infeed.pop(&stream).now().unwrap();
    infeed.pop_into(&stream, &mut own).now().unwrap();
    assert_eq!(stream.completion().unwrap().wait_timeout(Duration::from_millis(5)), Ok(false));
    // The device has not reached either item, so they still hold their room.
    assert_eq!(push(3), Err(Error::WouldBlock));
    drop(hold);
    assert!([taken, own].map(|value| on_device(&stream, &value)) == [1, 2].map(large));
    push(3).unwrap();
}

fn the_host_runs_only_so_far_ahead_with_small_items(rig: &dyn Rig) {
    let (_, stream, infeed) = start(rig);
    let pass = |i| infeed.push(&item(&[i])).now().and_then(|()| infeed.pop(&stream).now());
    // Pinning and growing may wait for the whole device, so they come first.
    drop((stream.host_pool().uninit::<u8>(256), stream.uninit::<u8>(1 << 20)));
    let hold = rig.hold(&stream);
    let taken: Vec<_> = (0..1000).map_while(|i| pass(i).ok()).collect();
    assert_eq!((taken.len(), pass(0).unwrap_err()), (256, Error::WouldBlock));
    drop(hold);
    infeed.push(&item(&[0])).wait().unwrap();
    assert!(taken.iter().map(|value| on_device(&stream, value)[0]).eq(0..256));
}

fn a_warm_pipeline_takes_no_memory_from_the_driver(rig: &dyn Rig) {
    let ((runtime, stream, infeed), batch) = (start(rig), vec![7; 1 << 20]);
    let outfeed = runtime.outfeed().unwrap();
    let acquisitions_after = |steps| {
        for _ in 0..steps {
            (0..2).for_each(|_| infeed.push(&item(&batch)).wait().unwrap());
            (0..2).for_each(|_| outfeed.push(&infeed.pop(&stream).wait().unwrap()).wait().unwrap());
            (0..2).for_each(|_| assert_eq!(outfeed.pop().wait().unwrap().size(), mib(4)));
        }
        runtime.device_usage().unwrap().acquisitions
    };
    assert_eq!(acquisitions_after(5), acquisitions_after(40));
}

#[test]
fn items_that_are_copied_out_wait_on_the_host_up_to_8_mib_and_16_mib_ahead() {
    let (runtime, stream, _) = start(&mock::Device::new());
    let (infeed, _hold) = (Infeed::for_copying_out(&runtime).unwrap(), queue(&stream).hold());
    let batch = vec![7; (1 << 21) + 1];
    let uploads_at_once = |len| {
        infeed.push(&item(&batch[..len])).now()?;
        let is_on_device = runtime.stats().in_use > 0;
        infeed.pop(&stream).now().map(|_| is_on_device)
    };
    assert_eq!(uploads_at_once(batch.len()), Ok(true));
    assert_eq!(Vec::from_iter((0..99).map_while(|_| uploads_at_once(1 << 21).ok())), [false; 2]);
}

#[test]
fn both_bounds_hold_in_every_form() {
    let (_, stream, infeed) = start(&mock::Device::new());
    let brief = Duration::from_millis(2);
    infeed.set_bounds(2, 12).unwrap();
    assert_eq!(infeed.pop(&stream).now().unwrap_err(), Error::WouldBlock);
    assert_eq!(infeed.pop(&stream).wait_timeout(brief).unwrap_err(), Error::TimedOut);
    assert!(matches!(
        infeed.push(&item(&[0; 4])).wait(),
        Err(Error::ItemTooLarge { size: 16, bound: 12, .. })
    ));
    infeed.push(&item(&[1, 1])).now().unwrap();
    assert_eq!(infeed.push(&item(&[2, 2])).wait_timeout(brief), Err(Error::TimedOut));
    infeed.push(&item(&[3])).now().unwrap();
    assert_eq!(infeed.push(&item(&[])).now(), Err(Error::WouldBlock));
    assert!(
        std::pin::pin!(infeed.push(&item(&[])))
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    assert!(matches!((infeed.len(), infeed.set_bounds(0, 1)), (2, Err(Error::BadSetting(_)))));
}

#[test]
fn a_closed_queue_drains_and_hands_back_a_late_slot() {
    let ((_, stream, infeed), shape) = (start(&mock::Device::new()), item(&[0]).shape());
    infeed.push(&item(&[1])).now().unwrap();
    let mut slot = infeed.reserve(&shape).now().unwrap();
    slot.arrays_mut().for_each(|array| array.bytes_mut().fill(0));
    infeed.close();
    let rejected = slot.commit().unwrap_err();
    assert_eq!(
        (rejected.error().clone(), on_host(&rejected.into_value().unwrap())),
        (Error::Closed, vec![0])
    );
    assert_eq!(infeed.push(&item(&[2])).wait(), Err(Error::Closed));
    assert_eq!(on_device(&stream, &infeed.pop(&stream).wait().unwrap()), [1]);
    assert_eq!(infeed.pop(&stream).wait().unwrap_err(), Error::Closed);
}

#[test]
fn a_wrong_shape_a_panic_or_a_close_wakes_the_consumer_with_an_error() {
    fn panic_holding<T>(_: T) {
        std::panic::resume_unwind(Box::new("on purpose"));
    }
    type Producer = fn(&Infeed);
    let cases: [(Producer, &str); 4] = [
        (
            |infeed| infeed.push(&item(&[1, 2])).wait().unwrap(),
            "expected the shape u32[1], but found u32[2]",
        ),
        (
            |infeed| panic_holding(infeed.reserve(&item(&[1]).shape()).wait()),
            "its other side panicked",
        ),
        (|infeed| panic_holding(infeed.close_on_drop()), "its other side panicked"),
        (Infeed::close, "the queue is closed"),
    ];
    for (producer, message) in cases {
        let (_, stream, infeed) = start(&mock::Device::new());
        let (mut own, other_side) = (stream.uninit_value(&item(&[0])).unwrap(), infeed.clone());
        let thread = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(5));
            producer(&other_side);
        });
        let error = infeed.pop_into(&stream, &mut own).wait().unwrap_err();
        assert!(error.to_string().ends_with(message), "{error}");
        assert_eq!(infeed.len(), usize::from(matches!(error, Error::ShapeMismatch { .. })));
        assert_eq!(thread.join().is_err(), error == Error::Abandoned);
    }
}

#[test]
fn a_hundred_failed_pushes_leave_the_capacity_as_it_was() {
    let gpu = mock::Device::new();
    let (runtime, stream, infeed) = start(&gpu);
    let (outfeed, value) = (runtime.outfeed().unwrap(), stream.upload_value(&item(&[1])).unwrap());
    for call in (0..3).cycle().take(100) {
        for push in [infeed.push(&item(&large(0))), outfeed.push(&value)] {
            // Some calls may fail without failing the push, so all fail from this one on.
            (call..20).for_each(|skip| gpu.inject(skip, DeviceErrorKind::Failed));
            assert!(matches!(push.now(), Err(Error::Device(_))));
            gpu.cancel_faults();
        }
        drop(infeed.reserve(&item(&[0]).shape()).now().unwrap());
    }
    let expected = [Ok(()), Ok(()), Err(Error::WouldBlock)];
    assert_eq!([(); 3].map(|()| infeed.push(&item(&[0])).now()), expected);
    assert_eq!([(); 3].map(|()| outfeed.push(&value).now()), expected);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn hooks_run_before_each_take_and_when_the_queue_empties() {
    let ((_, stream, infeed), emptied) = (start(&mock::Device::new()), Arc::new(AtomicU32::new(0)));
    let (count, feeder) = (emptied.clone(), infeed.clone());
    infeed.on_empty(move || _ = count.fetch_add(1, SeqCst));
    infeed.set_bounds(3, u64::MAX).unwrap();
    [1, 2].into_iter().for_each(|i| infeed.push(&item(&[i])).now().unwrap());
    assert_eq!(
        [(); 2].map(|()| (infeed.pop(&stream).now().is_ok(), emptied.load(SeqCst))),
        [(true, 0), (true, 1)]
    );
    infeed.before_pop(move || feeder.push(&item(&[9])).now().unwrap());
    assert_eq!(on_device(&stream, &infeed.pop(&stream).now().unwrap()), [9]);
    infeed.before_pop(|| ());
}

#[test]
fn the_outfeed_delivers_what_was_pushed_into_the_callers_memory() {
    let (runtime, stream, _) = start(&mock::Device::new());
    let (outfeed, hold) = (runtime.outfeed().unwrap(), queue(&stream).hold());
    let mut value = stream.upload_value(&item(&[1, 2])).unwrap();
    outfeed.push(&value).now().unwrap();
    stream.write_value(&mut value, &item(&[3, 4])).unwrap();
    let mut mine = [0u32; 2];
    let mut receive = |dims: &[usize], timeout| {
        outfeed
            .pop_into(&mut Array::from_mut_slice(&mut mine, dims).unwrap().into())
            .wait_timeout(timeout)
    };
    assert_eq!(receive(&[2], Duration::from_millis(2)), Err(Error::TimedOut));
    drop(hold);
    assert!(matches!(receive(&[1, 2], Duration::MAX), Err(Error::ShapeMismatch { .. })));
    assert_eq!((receive(&[2], Duration::MAX), mine), (Ok(()), [1, 2]));
}

#[test]
fn a_slot_whose_value_was_replaced_is_refused() {
    let ((_, stream, infeed), shape) = (start(&mock::Device::new()), item(&[0]).shape());
    infeed.set_bounds(1, 4).unwrap();
    let mut slot = infeed.reserve(&shape).now().unwrap();
    *slot = HostArray::uninit(stream.host_pool(), Shape::of::<u32>(&[2]).unwrap()).unwrap().into();
    assert!(matches!(slot.commit().unwrap_err().error(), Error::ShapeMismatch { .. }));
    assert_eq!(infeed.push(&item(&[1])).now(), Ok(()));
}

#[test]
fn the_jobs_of_a_rayon_pool_can_push() {
    let ((_, stream, infeed), batch) = (start(&mock::Device::new()), vec![1; 1 << 20]);
    let pool = rayon_core::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let patience = Duration::from_secs(60);
    let push = || infeed.push(&item(&batch)).wait_timeout(patience).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| pool.scope(|jobs| (0..16).for_each(|_| jobs.spawn(|_| push()))));
        for _ in 0..16 {
            assert!(
                on_device(&stream, &infeed.pop(&stream).wait_timeout(patience).unwrap()) == batch
            );
        }
    });
}
