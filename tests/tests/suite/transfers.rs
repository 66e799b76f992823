//! Copies, their completion, shaped values and typed state.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::time::Duration;

use tightfit::{
    Array, DeviceArray, DeviceErrorKind, ElementType, Error, HostArray, HostPools, Runtime, Shape,
    Stream, Value, mock,
};

use crate::rig::{Rig, on_both, queue};

on_both!(
    streams_whose_kernels_read_a_long_lived_buffer_are_let_go,
    an_abandoned_upload_reuses_nothing_early,
    a_slice_may_change_as_soon_as_its_upload_returns,
    large_slices_round_trip_in_pieces,
    a_transfer_completes_in_every_way,
    a_callback_may_allocate_free_and_synchronize,
    nested_values_round_trip,
    a_kept_host_copy_is_read_without_the_device_until_a_write,
    buffers_cross_to_another_runtime,
);

fn start(rig: &dyn Rig) -> (Runtime, Stream) {
    let runtime = rig.builder().build().unwrap();
    let stream = runtime.compute_stream().unwrap();
    (runtime, stream)
}

fn an_abandoned_upload_reuses_nothing_early(rig: &dyn Rig) {
    const LEN: usize = 64 << 20;
    for forget in [false, true] {
        let (runtime, stream) = start(rig);
        let (pool, mut target) = (stream.host_pool(), stream.uninit::<u8>(LEN).unwrap());
        let [mut host, spare] = [(); 2].map(|()| pool.uninit::<u8>(LEN).unwrap());
        host.fill(1);
        let hold = rig.hold(&stream);
        let mut transfer = stream.start_write(&mut target, host).unwrap();
        assert!(
            std::pin::Pin::new(&mut transfer)
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        drop(spare);
        if forget {
            std::mem::forget(transfer)
        } else {
            drop(transfer)
        }
        pool.uninit::<u8>(LEN).unwrap().fill(2);
        drop(hold);
        assert!(runtime.download_stream().unwrap().download(&target).unwrap() == vec![1; LEN]);
    }
}

fn a_slice_may_change_as_soon_as_its_upload_returns(rig: &dyn Rig) {
    let (_, stream) = start(rig);
    drop(stream.host_pool().uninit::<u8>(1 << 20).unwrap());
    let (mut host, hold) = (vec![1.0f32; 10_000], rig.hold(&stream));
    let first = stream.upload(&host).unwrap();
    host.fill(2.0);
    let second = stream.upload(&host).unwrap();
    drop((host, hold));
    assert!(
        [first, second].map(|buffer| stream.download(&buffer).unwrap())
            == [[1.0; 10_000], [2.0; 10_000]]
    );
}

fn large_slices_round_trip_in_pieces(rig: &dyn Rig) {
    let values: Vec<u32> = (0..43_000_001).collect();
    for pinning in [true, false] {
        let runtime =
            rig.builder().host_settings(HostPools::builder().pinning(pinning)).build().unwrap();
        let buffer = runtime.upload_stream().unwrap().upload(&values).unwrap();
        assert!(runtime.download_stream().unwrap().download(&buffer).unwrap() == values);
    }
}

fn above_2_gib(rig: &dyn Rig) {
    let (_, stream) = start(rig);
    let mut values = vec![0u64; (1 << 28) + 3];
    let marks = [0, 1 << 27, 1 << 28, (1 << 28) + 2];
    marks.into_iter().for_each(|at| values[at] = at as u64 + 1);
    let value =
        stream.upload_value(&Array::from_slice(&values, &[values.len()]).unwrap().into()).unwrap();
    let back = stream.start_download_value(&value).unwrap().wait().unwrap();
    assert!(back.arrays().next().unwrap().as_slice::<u64>().unwrap() == values);
}

#[test]
#[ignore = "needs several GB; scripts/long.sh runs it"]
fn an_array_above_2_gib_round_trips_on_the_mock() {
    above_2_gib(&mock::Device::new());
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn an_array_above_2_gib_round_trips_on_cuda() {
    above_2_gib(&crate::rig::Cuda::new());
}

fn a_transfer_completes_in_every_way(rig: &dyn Rig) {
    let (_, stream) = start(rig);
    let (buffer, hold) = (stream.upload(&[7u16; 9]).unwrap(), rig.hold(&stream));
    let [polled, timed, awaited, called] =
        [(); 4].map(|()| stream.start_download(&buffer).unwrap());
    let (sender, received) = mpsc::channel();
    called.on_complete(move |result| sender.send(result).unwrap());
    assert_eq!(
        (polled.is_done(), timed.wait_timeout(Duration::from_millis(5))),
        (Ok(false), Ok(false))
    );
    assert!(received.try_recv().is_err());
    let task = std::thread::spawn(move || pollster::block_on(awaited));
    drop(hold);
    assert_eq!((timed.wait_timeout(Duration::MAX), polled.is_done()), (Ok(true), Ok(true)));
    for result in [polled.wait(), timed.wait(), task.join().unwrap(), received.recv().unwrap()] {
        assert_eq!(result.unwrap()[..], [7; 9]);
    }
}

fn a_callback_may_allocate_free_and_synchronize(rig: &dyn Rig) {
    let ((runtime, stream), (sender, received)) = (start(rig), mpsc::channel());
    stream
        .completion()
        .unwrap()
        .on_complete(|_| std::panic::resume_unwind(Box::new("must not stop the next")));
    stream.completion().unwrap().on_complete(move |outcome| {
        let stream = runtime.stream().unwrap();
        let download = stream.start_download(&stream.zeros::<u8>(1 << 20).unwrap()).unwrap();
        let results = (
            outcome,
            pollster::block_on(download).map(drop),
            runtime.synchronize(),
            runtime.trim().map(drop),
        );
        sender.send(results).unwrap();
    });
    assert_eq!(received.recv().unwrap(), (Ok(()), Ok(()), Ok(()), Ok(())));
}

#[test]
fn callbacks_go_to_the_users_executor() {
    let (jobs, executor) = mpsc::channel();
    let runtime = mock::Device::new()
        .builder()
        .callback_executor(move |job| jobs.send(job).unwrap())
        .build()
        .unwrap();
    let (sender, ran_on) = mpsc::channel();
    runtime
        .stream()
        .unwrap()
        .completion()
        .unwrap()
        .on_complete(move |_| sender.send(std::thread::current().id()).unwrap());
    executor.recv().unwrap()();
    assert_eq!(ran_on.try_recv(), Ok(std::thread::current().id()));
}

#[test]
fn a_refused_copy_hands_its_host_buffer_back() {
    let gpu = mock::Device::new();
    let (_, stream) = start(&gpu);
    let (mut target, mut host) =
        (stream.zeros::<u8>(3).unwrap(), stream.host_pool().copy_of(&[1, 2, 3]).unwrap());
    host =
        stream.start_write(&mut stream.zeros(2).unwrap(), host).unwrap_err().into_value().unwrap();
    for call in 0..3 {
        gpu.inject(call, DeviceErrorKind::Failed);
        host = stream.start_write(&mut target, host).unwrap_err().into_value().unwrap();
        host[0] += 1;
    }
    stream.start_write(&mut target, host).unwrap().wait().unwrap();
    assert_eq!((stream.download(&target), gpu.check()), (Ok(vec![4, 2, 3]), Ok(())));
}

#[test]
fn a_reader_waits_for_the_write_and_not_for_what_came_after() {
    let (runtime, compute) = start(&mock::Device::new());
    let upload = runtime.upload_stream().unwrap();
    let (buffer, _later_work) = (upload.upload(&[5u8]).unwrap(), queue(&upload).hold());
    assert_eq!(compute.download(&buffer), Ok(vec![5]));
}

#[test]
fn a_device_has_four_streams_or_one() {
    for (single, distinct) in [(false, 6), (true, 1)] {
        let runtime = mock::Device::new().builder().single_stream(single).build().unwrap();
        let feeds = [
            runtime.infeed().unwrap().stream().clone(),
            runtime.outfeed().unwrap().stream().clone(),
        ];
        let own = [
            Runtime::compute_stream,
            Runtime::upload_stream,
            Runtime::download_stream,
            Runtime::copy_stream,
        ];
        assert!(own.iter().all(|get| get(&runtime) == get(&runtime)));
        let all: Vec<Stream> = own.iter().map(|get| get(&runtime).unwrap()).chain(feeds).collect();
        assert_eq!((0..6).filter(|&i| !all[..i].contains(&all[i])).count(), distinct);
    }
}

fn nested_values_round_trip(rig: &dyn Rig) {
    let flatten = |shape: &Shape| Shape::new(shape.element(), &[shape.count()]).unwrap();
    let stream = rig.builder().device_shape(flatten).build().unwrap().stream().unwrap();
    let (matrix, half) =
        ([1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], Shape::new(ElementType::Bf16, &[]).unwrap());
    let value = Value::Tuple(vec![
        Array::from_slice(&matrix, &[2, 3]).unwrap().into(),
        Value::tuple([
            Array::from_slice::<i64>(&[], &[4, 0]).unwrap(),
            Array::from_bytes(&[8, 9], half).unwrap(),
        ]),
        Value::Tuple(vec![]),
    ]);
    let (uploaded, mut copy) =
        (stream.upload_value(&value).unwrap(), stream.uninit_value(&value).unwrap());
    assert_eq!(uploaded.arrays().next().unwrap().device_shape().to_string(), "f32[6]");
    stream.copy_value(&mut copy, &uploaded).unwrap();
    let back = stream.start_download_value(&copy).unwrap().wait().unwrap();
    assert_eq!(back.shape().to_string(), "(f32[2, 3], (i64[4, 0], bf16[]), ())");
    assert!(back.arrays().map(Array::bytes).eq(value.arrays().map(Array::bytes)));
    let first = copy.into_arrays().next().unwrap().into_buffer::<f32>().unwrap();
    assert_eq!(stream.download(&first).unwrap(), matrix);
}

#[test]
fn a_mismatch_shows_both_shapes() {
    let (_, stream) = start(&mock::Device::new());
    let message = |error: Error| {
        error.to_string().replace("expected the shape ", "").replace(", but found ", " / ")
    };
    let array = |dims: &[usize]| Array::from_slice(&[0u8; 6], dims);
    let mut target = stream.upload_value(&array(&[2, 3]).unwrap().into()).unwrap();
    assert_eq!(message(array(&[4]).unwrap_err()), "u8[4] / u8[6]");
    assert_eq!(message(array(&[6]).unwrap().as_slice::<i8>().unwrap_err()), "u8[6] / i8[6]");
    assert_eq!(
        message(stream.write_value(&mut target, &array(&[3, 2]).unwrap().into()).unwrap_err()),
        "u8[2, 3] / u8[3, 2]"
    );
    assert_eq!(
        message(stream.write_value(&mut target, &Value::tuple(array(&[2, 3]))).unwrap_err()),
        "u8[2, 3] / (u8[2, 3],)"
    );
    assert_eq!(
        message(DeviceArray::from_buffer(stream.zeros::<f32>(5).unwrap(), &[2, 2]).unwrap_err()),
        "f32[2, 2] / f32[5]"
    );
    let lossy = mock::Device::new()
        .builder()
        .device_shape(|_| Shape::of::<u8>(&[5]).unwrap())
        .build()
        .unwrap();
    assert_eq!(
        message(lossy.stream().unwrap().uninit_value(&target).unwrap_err()),
        "u8[2, 3] / u8[5]"
    );
    for dims in [&[usize::MAX, 2][..], &[1; 17]] {
        assert!(matches!(Shape::of::<u8>(dims), Err(Error::BadShape(_))));
    }
}

fn a_kept_host_copy_is_read_without_the_device_until_a_write(rig: &dyn Rig) {
    let (runtime, stream) = start(rig);
    let host =
        HostArray::from_buffer(stream.host_pool().copy_of(&[1u8, 2]).unwrap(), &[2]).unwrap();
    let (mut value, mut back) = (stream.upload_and_keep(host.into()).unwrap(), [0u8; 2]);
    let mut read = |value: &_| {
        let calls = runtime.device_usage().unwrap().calls;
        stream
            .read_value(&mut Array::from_mut_slice(&mut back, &[2]).unwrap().into(), value)
            .unwrap();
        (back, runtime.device_usage().unwrap().calls == calls)
    };
    assert_eq!(read(&value), ([1, 2], true));
    let array = value.arrays_mut().next().unwrap();
    assert_eq!(array.host_copy().unwrap().bytes(), [1, 2]);
    rig.fill(&stream, array.address_for_write(&stream).unwrap(), 1, 9);
    assert_eq!(read(&value), ([9, 2], false));
}

fn buffers_cross_to_another_runtime(rig: &dyn Rig) {
    let other = mock::Device::new();
    let ((_, here), (_, twin), (_, there)) = (start(rig), start(rig), start(&other));
    let values: Vec<u32> = (0..9_000_001).collect();
    let mut buffer = here.upload(&values).unwrap();
    for stream in [&twin, &there, &here] {
        let mut next = stream.uninit(values.len()).unwrap();
        stream.runtime().copy_stream().unwrap().copy_from_peer(&mut next, &buffer).unwrap();
        buffer = next;
    }
    assert!(here.download(&buffer).unwrap() == values);
    assert_eq!(other.check(), Ok(()));
}

#[test]
fn a_peers_loss_does_not_poison_this_runtime() {
    let [healthy, doomed] = [(); 2].map(|()| mock::Device::new());
    let ((_, here), (_runtime, there)) = (start(&healthy), start(&doomed));
    let [mut mine, mut theirs] = [&here, &there].map(|stream| stream.upload(&[1u8]).unwrap());
    here.copy_from_peer(&mut mine, &theirs).unwrap();
    doomed.lose();
    assert!(here.copy_from_peer(&mut mine, &theirs).unwrap_err().is_device_lost());
    assert!(there.copy_from_peer(&mut theirs, &mine).unwrap_err().is_device_lost());
    assert_eq!(here.download(&here.upload(&[2u8]).unwrap()), Ok(vec![2]));
}

#[test]
fn typed_state_is_made_once_and_dropped_with_the_runtime() {
    let (gpu, made) = (mock::Device::new(), AtomicU32::new(0));
    let (runtime, stream) = start(&gpu);
    assert_eq!(runtime.state::<u8, _>(|| Err("not yet")), Err("not yet"));
    assert_eq!(runtime.state(|| Ok::<_, ()>(3u8)), Ok(Arc::new(3)));
    let get = || runtime.state(|| (made.fetch_add(1, SeqCst), stream.zeros::<u8>(1)).1).unwrap();
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(get))));
    let state = Arc::downgrade(&get());
    runtime.infeed().unwrap().push(&Array::from_slice(&[1u8], &[1]).unwrap().into()).now().unwrap();
    runtime.synchronize().unwrap();
    drop((runtime, stream));
    assert_eq!((made.into_inner(), state.strong_count()), (1, 0));
    assert_eq!((gpu.usage().bytes, gpu.usage().pinned_bytes), (0, 0));
}

#[test]
fn streams_that_only_read_a_long_lived_buffer_are_let_go() {
    for is_synchronized in [true, false] {
        let gpu = mock::Device::new();
        let runtime = gpu.builder().build().unwrap();
        let weights = runtime.stream().unwrap().upload(&[7u8; 256]).unwrap();
        let serve = |_| {
            let stream = runtime.stream().unwrap();
            let mut reply = stream.uninit(256).unwrap();
            stream.copy(&mut reply, &weights).unwrap();
            if is_synchronized {
                stream.synchronize().unwrap();
            } else {
                // The work ends without the runtime's hearing of it.
                stream.backend::<mock::Stream>().unwrap().synchronize().unwrap();
            }
            stream.id()
        };
        let ids: std::collections::BTreeSet<u64> = (0..300).map(serve).collect();
        let kept = ids.iter().filter(|&&id| runtime.adopted(id).is_some()).count();
        assert!(kept <= 24, "{kept} streams are kept");
        assert_eq!(gpu.check(), Ok(()));
    }
}

fn streams_whose_kernels_read_a_long_lived_buffer_are_let_go(rig: &dyn Rig) {
    let runtime = rig.builder().build().unwrap();
    let weights = runtime.stream().unwrap().upload(&[7f32; 64]).unwrap();
    let serve = |_| {
        let stream = runtime.stream().unwrap();
        let mut reply = stream.uninit::<f32>(64).unwrap();
        let to = reply.address_for_write(&stream).unwrap();
        rig.double(&stream, to, weights.address_for_read(&stream).unwrap(), 64);
        assert_eq!(stream.download(&reply).unwrap(), [14.0; 64]);
        stream.id()
    };
    let ids: std::collections::BTreeSet<u64> = (0..300).map(serve).collect();
    let kept = ids.iter().filter(|&&id| runtime.adopted(id).is_some()).count();
    assert!(kept <= 32, "{kept} streams are kept");
}

#[test]
fn a_read_costs_no_more_driver_calls_among_many_unfinished_readers() {
    let gpu = mock::Device::new();
    let runtime = gpu.builder().build().unwrap();
    let writer = runtime.stream().unwrap();
    let (hold, weights) = (gpu.hold(&writer), writer.zeros::<u8>(256).unwrap());
    let streams: Vec<_> = (0..300).map(|_| runtime.stream().unwrap()).collect();
    let mut replies: Vec<_> = streams.iter().map(|stream| stream.uninit(256).unwrap()).collect();
    let before = gpu.usage().calls;
    streams.iter().zip(&mut replies).for_each(|(stream, to)| stream.copy(to, &weights).unwrap());
    let calls = (gpu.usage().calls - before) / 300;
    drop(hold);
    assert!(calls <= 16, "{calls} calls for each read");
}

#[test]
fn a_write_waits_for_slow_and_late_readers_among_many_that_have_finished() {
    let gpu = mock::Device::new();
    let runtime = gpu.builder().build().unwrap();
    let [writer, slow, late] = [(); 3].map(|()| runtime.stream().unwrap());
    let mut weights = writer.upload(&[7u8; 256]).unwrap();
    let (hold, mut reply) = (gpu.hold(&slow), slow.uninit(256).unwrap());
    slow.copy(&mut reply, &weights).unwrap();
    let addr = weights.address_for_read(&late).unwrap();
    late.synchronize().unwrap();
    let foreign = late.backend::<mock::Stream>().unwrap().clone();
    drop(late);
    for _ in 0..50 {
        assert_eq!(runtime.stream().unwrap().download(&weights).unwrap(), [7; 256]);
    }
    foreign.launch("late read", move |memory| drop(memory.read::<u8>(addr, 256))).unwrap();
    writer.fill_bytes(&mut weights, 0).unwrap();
    drop(hold);
    runtime.synchronize().unwrap();
    assert_eq!((slow.download(&reply).unwrap(), gpu.check()), (vec![7; 256], Ok(())));
}
