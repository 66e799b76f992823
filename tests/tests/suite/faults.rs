//! A failure at any backend call is an error, and costs nothing else.

use std::time::Duration;

use tightfit::{
    AllocatorKind, Array, Contents, DeviceErrorKind, Error, HostPools, Infeed, Outfeed, Report,
    Result, Runtime, RuntimeBuilder, Slack, Stream, kib, mib, mock,
};

use crate::rig::{Reports, Rig, eventually, free, queue, start};

const PAGE: usize = 4096;

type Mode = fn(RuntimeBuilder) -> RuntimeBuilder;
type Tour = fn(&Runtime) -> Result<()>;

/// Grows, moves pages, crosses streams, borrows and trims.
fn pressure(runtime: &Runtime) -> Result<()> {
    let (a, b) = (runtime.stream()?, runtime.stream()?);
    let margin = if runtime.has_guards() { 512 } else { 0 };
    let block = |stream: &Stream, pages| stream.zeros::<u8>(pages * PAGE - margin);
    let blocks = (0..6).map(|_| block(&a, 8)).collect::<Result<Vec<_>>>()?;
    let mut kept: Vec<_> = blocks.into_iter().skip(1).step_by(2).collect();
    drop(block(&a, 20)?);
    b.fill_bytes(&mut kept[0], 1)?;
    kept.remove(0);
    drop(block(&b, 32)?);
    runtime.trim()?;
    assert_eq!(a.download(&b.upload(&[1, 2, 3])?)?, [1, 2, 3]);
    runtime.synchronize()
}

/// Crosses shards, and then needs their free pages and their holes.
fn shards(runtime: &Runtime) -> Result<()> {
    let (a, b, c) = (runtime.stream()?, runtime.stream()?, runtime.stream()?);
    [&b, &c].into_iter().for_each(|stream| runtime.give_shard(stream));
    let margin = if runtime.has_guards() { 512 } else { 0 };
    let block = |stream: &Stream, bytes| stream.zeros::<u8>(bytes - margin);
    let (kept, mut shared) = (block(&b, PAGE / 2)?, block(&c, 16 * PAGE)?);
    b.fill_bytes(&mut shared, 1)?;
    drop((block(&a, 8 * PAGE)?, block(&b, 8 * PAGE)?, shared));
    // Without pages, the small block may pin more than its own.
    let most = match block(&a, 47 * PAGE) {
        Err(Error::OutOfMemory(_)) => None,
        other => Some(other?),
    };
    drop((block(&c, PAGE / 2)?, most));
    assert!(a.download(&kept)?.iter().all(|&byte| byte == 0));
    runtime.trim().map(drop)
}

/// Every kind of copy and of completion.
fn transfers(runtime: &Runtime) -> Result<()> {
    let (up, down, data) = (runtime.stream()?, runtime.stream()?, vec![7u8; 5 * PAGE]);
    let (mut first, mut second) = (up.upload(&data)?, down.uninit(data.len())?);
    drop(up.start_write(&mut first, up.host_pool().copy_of(&data)?)?);
    down.copy(&mut second, &first)?;
    assert!(pollster::block_on(down.start_download(&second)?)?[..] == data);
    let (sender, outcome) = std::sync::mpsc::channel();
    up.completion()?.on_complete(move |done| sender.send(done).unwrap());
    outcome.recv().unwrap()?;
    let peer = mock::Device::new().builder().build()?.stream()?;
    up.copy_from_peer(&mut first, &peer.upload(&data)?)?;
    assert!(down.download(&first)? == data);
    up.host_pool().trim().map(drop)
}

/// Small and large items, pushed and filled in place, in and out.
fn queues(runtime: &Runtime) -> Result<()> {
    let (stream, infeed, outfeed) =
        (runtime.stream()?, Infeed::new(runtime)?, Outfeed::new(runtime)?);
    for len in [100, 16 * PAGE] {
        let data = vec![5u8; len];
        let item = Array::from_slice(&data, &[len])?.into();
        infeed.push(&item).wait()?;
        let mut value = infeed.pop(&stream).wait()?;
        let shape = item.shape();
        let mut slot = infeed.reserve(&shape).wait()?;
        slot.arrays_mut().for_each(|array| array.bytes_mut().fill(5));
        slot.commit()?;
        infeed.pop_into(&stream, &mut value).wait()?;
        outfeed.push(&value).wait()?;
        assert!(outfeed.pop().wait()?.arrays().all(|array| array.bytes() == data));
    }
    Ok(())
}

/// A graph with a temporary, and raw blocks from a private pool and on two streams.
fn graphs(runtime: &Runtime) -> Result<()> {
    let (a, b, pool) = (runtime.stream()?, runtime.stream()?, runtime.private_pool()?);
    free(runtime, pool.allocate(&a, 100)?);
    let raw = a.allocate_aligned(100, 1024)?;
    let marked = b.wait_for(&a).and_then(|()| b.mark_use(raw));
    free(runtime, raw);
    let mut output = marked.and_then(|()| a.uninit::<u8>(PAGE))?;
    a.synchronize()?;
    // The runtime does not see the program's own calls fail, until its next one.
    let tell = |_: &_| _ = a.synchronize();
    queue(&a).begin_capture().inspect_err(tell)?;
    let captured = a.zeros(PAGE).and_then(|temporary| a.copy(&mut output, &temporary));
    // A capture that fails to end must still be ended.
    let graph =
        queue(&a).end_capture().inspect_err(|_| _ = queue(&a).end_capture()).inspect_err(tell)?;
    captured.and_then(|()| Ok(graph.launch().inspect_err(tell)?))?;
    assert!(b.download(&output)? == [0; PAGE]);
    Ok(())
}

/// Overflows, swaps, sleeps and wakes. Each change must be all or nothing.
fn residency(runtime: &Runtime) -> Result<()> {
    let (stream, tag) = (runtime.stream()?, runtime.tag("t")?);
    let data = Vec::from_iter((0..30 * PAGE - 512).map(|i| (i / 509) as u8));
    tag.set_cold(false);
    let (cold, hot) = (stream.tagged(&tag)?.upload(&data)?, stream.upload(&data)?);
    let mut first_error = Ok(());
    let mut change = |call: &dyn Fn() -> Result<()>, is_asleep| {
        let was_asleep = tag.is_asleep();
        if let Err(error) = call() {
            (!error.is_device_lost()).then_some(()).ok_or(error.clone())?;
            assert_eq!((tag.is_asleep(), runtime.audit()), (was_asleep, Ok(())));
            first_error = Err(error);
            call()?;
        }
        assert_eq!(tag.is_asleep(), is_asleep);
        Ok::<_, Error>(())
    };
    tag.set_cold(true);
    // SAFETY: no other thread has the runtime, and all work goes by way of buffers.
    unsafe {
        change(&|| runtime.rebalance().map(drop), false)?;
        change(&|| runtime.sleep(Contents::Keep), true)?;
        change(&|| runtime.wake(), false)?;
        assert!(stream.download(&cold)? == data && stream.download(&hot)? == data);
        change(&|| tag.sleep(Contents::Discard), true)?;
        change(&|| tag.wake(), false)?;
    }
    assert!(stream.download(&cold)?.iter().all(|&byte| byte == 0));
    first_error
}

/// Grows past the limit, shrinks, and gives its pages to others.
fn growth(runtime: &Runtime) -> Result<()> {
    let (stream, data) = (runtime.stream()?, vec![4u8; 20 * PAGE]);
    let mut cache = stream.growable(100 * PAGE)?;
    (0..3).try_for_each(|_| cache.extend_from_slice(&stream, &data))?;
    cache.resize(20 * PAGE)?;
    drop(stream.zeros::<u8>(24 * PAGE)?);
    cache.extend_from_slice(&stream, &data)?;
    assert!(stream.download(&cache)?.iter().all(|&byte| byte == 4));
    Ok(())
}

/// Runs `case` once for each backend call of each tour and its teardown, in each mode, with that call
/// set to fail.
fn at_every_call(kind: DeviceErrorKind, case: impl Fn(&mock::Device, Runtime, Tour)) {
    let modes: [Mode; 6] = [
        |builder| builder.slack(Slack::Bytes(0)),
        |builder| builder.guard(true).quarantine(kib(64)),
        |builder| builder.virtual_memory(false),
        |builder| builder.allocator(AllocatorKind::Region),
        |builder| builder.allocator(AllocatorKind::CudaMalloc),
        |builder| builder.allocator(AllocatorKind::CudaMallocAsync).poison(true),
    ];
    let overflowing: [Mode; 2] = [
        |builder| builder.overflow(32 * PAGE as u64).page_size(4 * PAGE as u64),
        |builder| builder.overflow(32 * PAGE as u64).page_size(4 * PAGE as u64).guard(true),
    ];
    let tours = [pressure, shards, transfers, queues, graphs].map(|tour| (tour, &modes[..]));
    let tours =
        tours.into_iter().chain([residency, growth].map(|tour: Tour| (tour, &overflowing[..])));
    for (t, (tour, modes)) in tours.enumerate() {
        for (m, mode) in modes.iter().enumerate() {
            let struck = (0..).take_while(|&call| {
                println!("tour {t}, mode {m}, call {call}");
                let (gpu, reports) =
                    (mock::Device::builder().granularity(PAGE as u64).build(), Reports::default());
                let host = HostPools::builder().limit(kib(512));
                let builder =
                    reports.attach(gpu.builder()).limit(48 * PAGE as u64).host_settings(host);
                let runtime = mode(builder).build().unwrap();
                gpu.inject(call, kind);
                case(&gpu, runtime, tour);
                assert_eq!(gpu.check(), Ok(()));
                let is_fair = |report: &Report| {
                    matches!(report, Report::Overflow(_))
                        || kind == DeviceErrorKind::Lost && matches!(report, Report::Incomplete(_))
                };
                assert!(reports.take().iter().all(is_fair));
                gpu.cancel_faults() == 0
            });
            assert!(struck.count() > 20);
        }
    }
}

#[test]
fn after_a_failed_call_nothing_leaks_and_the_runtime_works() {
    for kind in [DeviceErrorKind::Failed, DeviceErrorKind::OutOfMemory] {
        at_every_call(kind, |gpu, runtime, tour| {
            if let Err(error) = tour(&runtime) {
                let is_expected = matches!(
                    error,
                    Error::Device(_) | Error::OutOfMemory(_) | Error::OutOfHostMemory(_)
                );
                assert!(is_expected, "{error}");
                assert_eq!((runtime.audit(), runtime.stats().in_use), (Ok(()), 0));
                assert_eq!((runtime.trim().map(drop), tour(&runtime)), (Ok(()), Ok(())));
            }
            drop(runtime);
            eventually(|| {
                let usage = gpu.check().map(|()| gpu.usage()).unwrap();
                [usage.bytes, usage.address_bytes, usage.pinned_bytes, usage.host_page_bytes]
                    == [0; 4]
            });
        });
    }
}

#[test]
fn a_loss_at_any_call_is_reported_and_nothing_is_handed_out_again() {
    at_every_call(DeviceErrorKind::Lost, |gpu, runtime, tour| {
        let witness = runtime.adopt(gpu.stream()).unwrap();
        if let Err(error) = tour(&runtime) {
            assert!(error.is_device_lost(), "{error}");
            assert!(witness.allocate(1).unwrap_err().is_device_lost());
            assert_eq!((runtime.audit(), runtime.stats().in_use), (Ok(()), 0));
        }
    });
}

/// `doom` holds the stream, and returns what then loses the device.
pub fn every_waiter_hears(rig: &dyn Rig, doom: impl FnOnce(&Stream) -> Box<dyn FnOnce()>) {
    let (runtime, stream) = start(rig.builder().limit(mib(2)).wait_for_memory(Duration::MAX));
    let (infeed, outfeed) = (runtime.infeed().unwrap(), runtime.outfeed().unwrap());
    let buffer = stream.zeros::<u8>(1).unwrap();
    stream.download(&buffer).unwrap();
    let lose = doom(&stream);
    let [blocked, timed, awaited, called] =
        [(); 4].map(|()| stream.start_download(&buffer).unwrap());
    let (sender, received) = std::sync::mpsc::channel();
    called.on_complete(move |result| sender.send(result.map(drop)).unwrap());
    let _filler = stream.uninit::<u8>(1 << 20).unwrap();
    std::thread::scope(|scope| {
        let waiters = [
            scope.spawn(|| stream.synchronize()),
            scope.spawn(|| stream.allocate(mib(1)).map(drop)),
            scope.spawn(|| blocked.wait().map(drop)),
            scope.spawn(|| timed.wait_timeout(Duration::MAX).map(drop)),
            scope.spawn(|| pollster::block_on(awaited).map(drop)),
            scope.spawn(|| infeed.pop(&stream).wait().map(drop)),
            scope.spawn(|| outfeed.pop().wait().map(drop)),
            scope.spawn(move || received.recv().unwrap()),
        ];
        std::thread::sleep(Duration::from_millis(50));
        let ended_early = waiters.iter().position(|waiter| waiter.is_finished());
        lose();
        let heard = waiters.map(|waiter| waiter.join().unwrap().map_err(|e| e.is_device_lost()));
        assert_eq!((ended_early, heard), (None, [Err(true); 8]));
    });
    assert!(stream.download(&buffer).unwrap_err().is_device_lost());
    assert!(stream.allocate(1).unwrap_err().is_device_lost());
}

#[test]
fn a_loss_wakes_every_waiter() {
    let gpu = mock::Device::new();
    every_waiter_hears(&gpu, |stream| {
        let (gpu, hold) = (gpu.clone(), queue(stream).hold());
        Box::new(move || {
            gpu.lose();
            drop(hold);
        })
    });
}
