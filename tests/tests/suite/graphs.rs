//! Memory that a captured graph uses stays put for as long as the graph can run.

use std::any::Any;

use tightfit::{Buffer, Error, Runtime, Stream, mib, mock};

use crate::rig::{Rig, eventually, free, on_both, out_of_memory, queue};

on_both!(
    a_graphs_temporary_survives_sentinels_and_trims,
    a_buffer_from_outside_is_kept_until_the_graph_is_gone,
    temporaries_of_one_capture_share_memory,
    a_private_pool_keeps_raw_memory_for_its_graph,
    a_capture_sees_work_from_other_streams,
    blocking_calls_refuse_a_capture_and_leave_it_whole,
    a_dropped_runtime_keeps_a_live_graphs_memory,
);

const LEN: usize = 1 << 20;

fn setup(rig: &dyn Rig) -> (Runtime, Stream) {
    let runtime = rig.builder().build().unwrap();
    let stream = runtime.stream().unwrap();
    (runtime, stream)
}

fn filled(stream: &Stream, byte: u8) -> Buffer<u8> {
    let mut buffer = stream.uninit(LEN).unwrap();
    stream.fill_bytes(&mut buffer, byte).unwrap();
    buffer
}

/// Allocates wherever the pool will let it, trims, replays, and checks that nothing was hit.
fn replay_among_sentinels(runtime: &Runtime, stream: &Stream, launch: &dyn Fn()) {
    let sentinels: Vec<_> = (0..16).map(|_| filled(stream, 0xEE)).collect();
    runtime.trim().unwrap();
    (0..100).for_each(|_| launch());
    assert!(sentinels.iter().all(|sentinel| stream.download(sentinel).unwrap() == [0xEE; LEN]));
}

fn assert_all_returns(runtime: &Runtime) {
    runtime.synchronize().unwrap();
    eventually(|| runtime.trim().is_ok() && runtime.stats().reserved == 0);
}

fn a_graphs_temporary_survives_sentinels_and_trims(rig: &dyn Rig) {
    let (runtime, stream) = setup(rig);
    let mut output = filled(&stream, 0);
    let launch =
        rig.capture(&stream, &mut || stream.copy(&mut output, &filled(&stream, 42)).unwrap());
    replay_among_sentinels(&runtime, &stream, &launch);
    assert!(runtime.stream().unwrap().download(&output).unwrap() == [42; LEN]);
    drop((launch, output));
    assert_all_returns(&runtime);
}

fn a_buffer_from_outside_is_kept_until_the_graph_is_gone(rig: &dyn Rig) {
    let (runtime, stream) = setup(rig);
    let mut target = filled(&stream, 0);
    let launch = rig.capture(&stream, &mut || stream.fill_bytes(&mut target, 1).unwrap());
    drop(target);
    replay_among_sentinels(&runtime, &stream, &launch);

    // Not even the graph's end frees it while a launch is still to run.
    let hold = rig.hold(&stream);
    launch();
    drop(launch);
    runtime.stream().unwrap().allocate(mib(64)).map(|addr| free(&runtime, addr)).unwrap();
    assert_eq!(runtime.stats().pending, LEN as u64);
    drop(hold);
    assert_all_returns(&runtime);
}

fn temporaries_of_one_capture_share_memory(rig: &dyn Rig) {
    let (runtime, stream) = setup(rig);
    let launch =
        rig.capture(&stream, &mut || (0..100).for_each(|byte| drop(filled(&stream, byte))));
    launch();
    assert_eq!(runtime.stats().peak_reserved, mib(2));
    stream.synchronize().unwrap();
}

fn a_private_pool_keeps_raw_memory_for_its_graph(rig: &dyn Rig) {
    let (runtime, stream) = setup(rig);
    let (pool, mut addresses) = (runtime.private_pool().unwrap(), Vec::new());
    let mut step = || {
        let addr = pool.allocate(&stream, LEN as u64).unwrap();
        rig.fill(&stream, addr, LEN as u64, 1);
        free(&runtime, addr);
        addresses.push(addr);
    };
    let [first, second] = [(); 2].map(|()| rig.capture(&stream, &mut step));
    assert_eq!(addresses[0], addresses[1]);
    drop((pool, first));
    replay_among_sentinels(&runtime, &stream, &second);
    drop(second);
    assert_all_returns(&runtime);
}

fn a_capture_sees_work_from_other_streams(rig: &dyn Rig) {
    let (runtime, stream) = setup(rig);
    let mut output = filled(&stream, 0);
    let input = filled(&runtime.stream().unwrap(), 5);
    let launch = rig.capture(&stream, &mut || stream.copy(&mut output, &input).unwrap());
    launch();
    assert!(stream.download(&output).unwrap() == [5; LEN]);
}

fn blocking_calls_refuse_a_capture_and_leave_it_whole(rig: &dyn Rig) {
    let (runtime, stream) = setup(rig);
    let (other, mut buffer) = (runtime.stream().unwrap(), filled(&stream, 0));
    drop(filled(&stream, 1));
    let launch = rig.capture(&stream, &mut || {
        stream.fill_bytes(&mut buffer, 3).unwrap();
        assert_eq!(stream.synchronize(), Err(Error::Capturing));
        assert_eq!(stream.download(&buffer), Err(Error::Capturing));
        assert_eq!(other.download(&buffer), Err(Error::Capturing));
        // These look at every stream, and must pass over the capturing one.
        drop(other.zeros::<u8>(64 * LEN).unwrap());
        runtime.trim().unwrap();
    });
    launch();
    assert!(other.download(&buffer).unwrap() == [3; LEN]);
}

fn a_dropped_runtime_keeps_a_live_graphs_memory(rig: &dyn Rig) {
    let ((runtime, stream), (witness, _)) = (setup(rig), setup(rig));
    let launch = rig.capture(&stream, &mut || drop(filled(&stream, 1)));
    drop((runtime, stream));
    assert_eq!(witness.device_usage().unwrap().bytes, mib(2));
    launch();
    drop(launch);
    eventually(|| {
        // The mock runs work only when asked to.
        witness.backend::<mock::Device>().inspect(|gpu| gpu.check().unwrap());
        witness.device_usage().unwrap().bytes == 0
    });
}

#[test]
fn a_capturing_stream_never_borrows() {
    let gpu = mock::Device::new();
    let runtime = gpu.builder().limit(mib(2)).build().unwrap();
    let stream = runtime.stream().unwrap();
    drop(stream.zeros::<u8>(2 * LEN).unwrap());
    // Its own unfinished free is out of reach too, as nothing can be recorded for it now.
    drop(
        gpu.capture(&stream, &mut || assert_eq!(out_of_memory(stream.zeros::<u8>(1)).held, mib(2))),
    );
    stream.synchronize().unwrap();
    drop(gpu.capture(&stream, &mut || drop(stream.zeros::<u8>(1).unwrap())));
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn a_buffer_orders_the_branches_of_one_capture() {
    let gpu = mock::Device::new();
    let (runtime, main) = setup(&gpu);
    let (branch, input, mut output) =
        (runtime.stream().unwrap(), filled(&main, 8), filled(&main, 0));
    let launch = gpu.capture(&main, &mut || {
        input.address_for_read(&main).unwrap();
        link(&main, &branch);
        let mut middle = branch.uninit(LEN).unwrap();
        branch.copy(&mut middle, &input).unwrap();
        let before = gpu.usage().calls;
        middle.address_for_read(&main).unwrap();
        assert_eq!(gpu.usage().calls - before, 3, "a look for a capture, a record and a wait");
        main.copy(&mut output, &middle).unwrap();
    });
    launch();
    assert!(main.download(&output).unwrap() == [8; LEN]);
    assert_eq!(gpu.check(), Ok(()));
}

/// Makes `to` wait for `from`, which in a capture forks or joins a branch.
fn link(from: &Stream, to: &Stream) {
    use tightfit::backend::DeviceStream;
    queue(to).wait(&*queue(from).record().unwrap()).unwrap();
}

#[test]
fn a_branchs_unfinished_work_keeps_a_buffer_out_of_the_capture() {
    let gpu = mock::Device::new();
    let (runtime, main) = setup(&gpu);
    let branch = runtime.stream().unwrap();
    let mut buffer = filled(&branch, 1);
    for expected in [Err(Error::Capturing), Ok(())] {
        drop(gpu.capture(&main, &mut || {
            link(&main, &branch);
            assert_eq!(
                [&main, &branch].map(|s| s.fill_bytes(&mut buffer, 9)),
                [expected.clone(), expected.clone()]
            );
            link(&branch, &main);
        }));
        runtime.synchronize().unwrap();
    }
}

#[test]
fn a_write_in_a_branch_is_waited_for_where_the_graph_is_launched() {
    let gpu = mock::Device::new();
    let (runtime, main) = setup(&gpu);
    let [branch, reader] = [(); 2].map(|()| runtime.stream().unwrap());
    let mut buffer = filled(&reader, 0);
    let launch = gpu.capture(&main, &mut || {
        link(&main, &branch);
        branch.fill_bytes(&mut buffer, 9).unwrap();
        link(&branch, &main);
    });
    launch();
    assert!(reader.download(&buffer).unwrap() == [9; LEN]);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn finished_work_stays_readable_while_its_stream_captures() {
    let gpu = mock::Device::new();
    let (runtime, stream) = setup(&gpu);
    let (other, uploaded, zeros) =
        (runtime.stream().unwrap(), stream.upload(&[4u8]).unwrap(), filled(&stream, 0));
    runtime.synchronize().unwrap();
    drop(gpu.capture(&stream, &mut || {
        assert_eq!(
            (other.download(&uploaded).unwrap()[0], other.download(&zeros).unwrap()[0]),
            (4, 0)
        );
    }));
}

/// Starts `work` in a capture on `stream`, and ends the capture while `work` is blocked behind `blocker`.
/// What it then queues stays held by the result.
fn miss_capture(
    gpu: &mock::Device,
    stream: &Stream,
    blocker: Box<dyn Any + Send>,
    work: impl FnOnce() + Send,
) -> Box<dyn Any + Send> {
    let captured = stream.backend::<mock::Stream>().unwrap();
    captured.begin_capture().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(work);
        // Time to block.
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(captured.end_capture().unwrap());
        let hold = gpu.hold(stream);
        drop(blocker);
        hold
    })
}

#[test]
fn work_that_misses_its_capture_is_waited_for() {
    let gpu = mock::Device::new();
    let (runtime, own) = setup(&gpu);
    let other = runtime.stream().unwrap();
    let first = gpu.hold(&own);
    let mut buffer = filled(&own, 1);
    let second = miss_capture(&gpu, &other, first, || other.fill_bytes(&mut buffer, 7).unwrap());
    drop(buffer);
    let next = filled(&own, 2);
    own.synchronize().unwrap();
    drop(second);
    assert_eq!(gpu.check(), Ok(()));
    assert!(own.download(&next).unwrap() == [2; LEN]);
}

#[test]
fn a_copy_that_misses_its_capture_keeps_its_source() {
    let gpu = mock::Device::new();
    let (runtime, own) = setup(&gpu);
    let (other, writer) = (runtime.stream().unwrap(), runtime.stream().unwrap());
    let source = filled(&own, 7);
    own.synchronize().unwrap();
    let first = gpu.hold(&writer);
    let mut target = filled(&writer, 1);
    let second = miss_capture(&gpu, &other, first, || other.copy(&mut target, &source).unwrap());
    drop(source);
    let _sentinels = [(); 4].map(|()| filled(&own, 2));
    own.synchronize().unwrap();
    drop(second);
    assert!(other.download(&target).unwrap() == [7; LEN]);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn a_capture_that_begins_while_an_unadopted_stream_waits_keeps_the_buffer() {
    let gpu = mock::Device::new();
    let (runtime, own) = setup(&gpu);
    let (hold, unadopted) = (gpu.hold(&own), gpu.stream());
    let buffer = filled(&own, 1);
    let addr = std::thread::scope(|scope| {
        let asking = scope.spawn(|| buffer.address_for_stranger(&unadopted).unwrap());
        // Time to block behind the fill.
        std::thread::sleep(std::time::Duration::from_millis(200));
        unadopted.begin_capture().unwrap();
        drop(hold);
        asking.join().unwrap()
    });
    unadopted.launch("write", move |memory| memory.fill(addr, LEN as u64, [9; 4])).unwrap();
    let graph = unadopted.end_capture().unwrap();
    drop(buffer);
    let launch = || graph.launch().and_then(|()| unadopted.synchronize()).unwrap();
    replay_among_sentinels(&runtime, &own, &launch);
    assert_eq!(gpu.check(), Ok(()));
}
