//! What bindings use: another library's streams and memory, and a listing of the pool.

use tightfit::backend::DeviceStream;
use tightfit::{
    AllocatorKind, Array, Error, ExtentState, Registry, Runtime, Value, cuda, mib, mock,
};

use crate::rig::free;

const SIZE: u64 = mib(2);

/// A pool with room for one block, so that every allocation reuses the last.
fn setup() -> (mock::Device, Runtime) {
    let gpu = mock::Device::new();
    (gpu.clone(), Runtime::builder(gpu).limit(SIZE).build().unwrap())
}

/// Fills a block on `queue`, and frees it.
fn touch(runtime: &Runtime, queue: &mock::Stream) -> tightfit::Result<()> {
    let lease = runtime.lease(queue.clone())?;
    let addr = lease.allocate(SIZE)?;
    queue.launch("fill", move |memory| memory.fill(addr, SIZE, [1; 4]))?;
    free(runtime, addr);
    lease.end()
}

#[test]
fn a_stream_may_be_destroyed_after_its_lease_and_its_work_is_still_awaited() {
    let (gpu, runtime) = setup();
    let other = gpu.stream();
    for reuses_handle in [true, false] {
        let first = gpu.stream();
        let (handle, hold) = (first.id(), first.hold());
        touch(&runtime, &first).unwrap();
        drop(first);
        let successor = gpu.stream();
        assert_eq!(successor.id(), handle, "the runtime has kept the stream");
        touch(&runtime, if reuses_handle { &successor } else { &other }).unwrap();
        assert_eq!(gpu.check(), Ok(()));
        drop(hold);
        assert_eq!(gpu.check(), Ok(()));
    }
    assert_eq!(runtime.trim(), Ok(SIZE));
}

#[test]
fn work_of_the_runtimes_own_goes_on_after_the_lease() {
    let (gpu, runtime) = setup();
    let lease = runtime.lease(gpu.stream()).unwrap();
    let (stream, mut buffer) = ((*lease).clone(), lease.zeros::<u8>(4).unwrap());
    lease.end().unwrap();
    stream.fill_bytes(&mut buffer, 7).unwrap();
    let next = runtime.lease(gpu.stream()).unwrap();
    assert_eq!(next.download(&buffer).unwrap(), [7; 4]);
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn adopting_a_stream_that_was_leased_follows_its_work_again() {
    let (gpu, runtime) = setup();
    let queue = gpu.stream();
    touch(&runtime, &queue).unwrap();
    let stream = runtime.adopt(queue.clone()).unwrap();
    touch(&runtime, &queue).unwrap();
    let _hold = queue.hold();
    assert_eq!(stream.completion().unwrap().is_done(), Ok(false));
}

#[test]
fn a_lease_within_a_capture_leaves_it_whole_and_lets_go() {
    for has_past in [false, true] {
        let (gpu, runtime) = setup();
        let (queue, other) = (gpu.stream(), gpu.stream());
        has_past.then(|| touch(&runtime, &queue).unwrap());
        queue.begin_capture().unwrap();
        touch(&runtime, &queue).unwrap();
        let handle = queue.id();
        drop((queue.end_capture().unwrap(), queue));
        assert_eq!(gpu.stream().id(), handle, "the runtime has kept the stream");
        touch(&runtime, &other).unwrap();
        assert_eq!((runtime.trim(), gpu.check()), (Ok(SIZE), Ok(())));
    }
}

#[test]
fn a_lease_that_is_older_than_a_capture_cannot_end_and_covers_its_work() {
    for began_in_another in [false, true] {
        let (gpu, runtime) = setup();
        let queue = gpu.stream();
        began_in_another.then(|| queue.begin_capture().unwrap());
        let lease = runtime.lease(queue.clone()).unwrap();
        began_in_another.then(|| queue.end_capture().unwrap());
        let hold = queue.hold();
        touch(&runtime, &queue).unwrap();
        queue.begin_capture().unwrap();
        assert_eq!(lease.end(), Err(Error::Capturing));
        queue.end_capture().unwrap();
        touch(&runtime, &gpu.stream()).unwrap();
        assert_eq!(gpu.check(), Ok(()));
        drop(hold);
        assert_eq!(gpu.check(), Ok(()));
    }
}

#[test]
fn an_item_of_any_size_goes_into_foreign_memory_that_fits_it() {
    for len in [2, 1 << 17] {
        let (gpu, runtime) = setup();
        let (infeed, theirs) = (runtime.infeed().unwrap(), runtime.lease(gpu.stream()).unwrap());
        let parts = [vec![1u8; len], vec![], vec![2; 3]];
        let arrays = parts.iter().map(|part| Array::from_slice(part, &[part.len()]).unwrap());
        infeed.push(&Value::tuple(arrays)).wait().unwrap();
        let mut target = theirs.zeros::<u8>(len + 3).unwrap();
        let addr = target.address_for_write(&theirs).unwrap();
        let to = [(addr, len), (0, 0), (addr + len as u64, 3)];
        // SAFETY: all spans lie in the target, which this stream alone uses.
        let pop = |to: &[_]| unsafe { infeed.pop_into_foreign(&theirs, to) }.now();
        assert!(pop(&to[..2]).is_err() && pop(&[to[0], to[1], (addr, 2)]).is_err());
        pop(&to).unwrap();
        assert!(theirs.download(&target).unwrap() == parts.concat());
        assert_eq!(gpu.check(), Ok(()));
    }
}

#[test]
fn every_kind_serves_a_lease_and_lists_its_memory() {
    for &kind in AllocatorKind::ALL {
        let gpu = mock::Device::new();
        let runtime = Runtime::builder(gpu.clone()).allocator(kind).build().unwrap();
        let (lease, pool) = (runtime.lease(gpu.stream()).unwrap(), runtime.private_pool().unwrap());
        let (shared, private) =
            (lease.allocate(512).unwrap(), pool.allocate(&lease, SIZE).unwrap());
        let extents = runtime.extents();
        let live = extents.iter().filter(|extent| extent.state == ExtentState::Live);
        let mut live: Vec<_> = live.map(|e| (e.size, e.address, e.private_pool)).collect();
        live.sort_unstable();
        assert_eq!(live, [(512, shared, None), (SIZE, private, Some(pool.id()))], "{kind}");
        let reserved = runtime.stats().reserved;
        if kind != AllocatorKind::CudaMallocAsync {
            assert_eq!(extents.iter().map(|extent| extent.size).sum::<u64>(), reserved, "{kind}");
        }
        [shared, private].into_iter().for_each(|addr| free(&runtime, addr));
        drop((lease, pool));
        runtime.trim().unwrap();
        assert_eq!((runtime.stats().reserved, runtime.stats().total_reserved), (0, reserved));
        assert_eq!(gpu.check(), Ok(()));
    }
}

#[test]
fn a_gpu_is_found_by_its_own_ordinal() {
    let gpus = vec![mock::Device::new(), mock::Device::new()];
    let registry = Registry::builder().visible_devices([1]).build(gpus).unwrap();
    assert_eq!(registry.device_on(1), Ok(0));
    assert!(registry.device_on(0).unwrap_err().to_string().contains("no GPU 0"));
}

/// With one GPU, only the granting itself can be seen.
#[test]
#[ignore = "needs a CUDA GPU"]
fn a_peer_is_granted_old_and_new_mappings() {
    let gpu = cuda::Device::new(0).unwrap();
    let runtime = Runtime::builder(gpu.clone()).build().unwrap();
    let (stream, calls) = (runtime.stream().unwrap(), || runtime.device_usage().unwrap().calls);
    let old = stream.upload(&[1u8; 8]).unwrap();
    let before = calls();
    gpu.allow_peer(&gpu).unwrap();
    assert_eq!(calls() - before, 1);
    let new = stream.zeros::<u8>(8 << 20).unwrap();
    assert!(stream.download(&old).unwrap() == [1; 8] && stream.download(&new).unwrap()[0] == 0);
}
