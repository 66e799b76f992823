//! What sets the allocator kinds apart. What they share is in the conformance suite.

use tightfit::{AllocatorKind, Error, OutOfMemoryKind, Slack, kib, mib, mock};

use crate::rig::{Rig, free, on_both, out_of_memory, start};

on_both!(
    every_kind_can_be_made_again_and_keeps_to_its_stream,
    region_rounds_to_classes_and_never_merges,
    cuda_malloc_asks_the_driver_every_time,
    the_drivers_pool_keeps_its_memory_and_reports_its_figures,
    the_drivers_pool_serves_many_streams,
    a_limit_can_be_changed_later,
);

fn every_kind_can_be_made_again_and_keeps_to_its_stream(rig: &dyn Rig) {
    for kind in AllocatorKind::ALL.iter().flat_map(|kind| [*kind; 2]) {
        let (runtime, stream) = start(rig.builder().allocator(kind));
        let buffer = stream.upload(&[7u8; 1024]).unwrap();
        let stats = runtime.stats();
        assert_eq!((stats.allocations, stats.in_use, stats.peak_in_use), (1, 1024, 1024));
        assert_eq!(buffer.allocation().unwrap().stream, stream.id());
        assert_eq!(stream.download(&buffer).unwrap(), [7; 1024]);
    }
}

fn region_rounds_to_classes_and_never_merges(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().allocator(AllocatorKind::Region));
    let class = |bytes| runtime.allocation(stream.allocate(bytes).unwrap()).unwrap().allocated_size;
    assert_eq!([1, 257, 40_000, kib(64)].map(class), [256, 512, kib(64), kib(64)]);
    assert_eq!([kib(64) + 1, kib(128), mib(1) + 1].map(class), [kib(72), kib(128), kib(1152)]);
    let pair = [(); 2].map(|()| stream.allocate(4096).unwrap());
    assert_eq!(pair[1], pair[0] + 4096);
    pair.into_iter().for_each(|addr| free(&runtime, addr));
    assert!([8192, 2048].into_iter().all(|bytes| !pair.contains(&stream.allocate(bytes).unwrap())));
    assert!(pair.contains(&stream.allocate(3000).unwrap()) && runtime.regions().len() == 1);
}

fn cuda_malloc_asks_the_driver_every_time(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().allocator(AllocatorKind::CudaMalloc));
    let before = runtime.device_usage().unwrap().acquisitions;
    for _ in 0..5 {
        let addr = stream.allocate(1001).unwrap();
        let region = runtime.describe(addr).unwrap();
        assert_eq!((region.address, region.size), (addr, 1001));
        free(&runtime, addr);
    }
    runtime.synchronize().unwrap();
    let usage = runtime.device_usage().unwrap();
    assert_eq!((usage.acquisitions - before, usage.bytes, runtime.stats().reserved), (5, 0, 0));
}

fn the_drivers_pool_keeps_its_memory_and_reports_its_figures(rig: &dyn Rig) {
    let builder = rig.builder().limit(mib(128)).preallocate(mib(64));
    let (runtime, stream) = start(builder.allocator(AllocatorKind::CudaMallocAsync));
    assert_eq!(runtime.stats().reserved, mib(64));
    drop(stream.zeros::<u8>(32 << 20).unwrap());
    // With the default release threshold, this would give the memory back.
    runtime.synchronize().unwrap();
    let _live = stream.zeros::<u8>(16 << 20).unwrap();
    assert_eq!(runtime.stats().reserved, mib(64));
    let report = out_of_memory(stream.allocate(mib(120)));
    let driver = report.driver_pool.unwrap();
    assert_eq!((report.kind, driver.in_use), (OutOfMemoryKind::Full, mib(16)));
    assert!(driver.reserved >= mib(16) && report.to_string().contains("The driver's pool has"));
}

fn the_drivers_pool_serves_many_streams(rig: &dyn Rig) {
    let (runtime, first) = start(rig.builder().allocator(AllocatorKind::CudaMallocAsync));
    let mut carried = first.upload(&vec![3u8; 1 << 20]).unwrap();
    for _ in 0..40 {
        let stream = runtime.stream().unwrap();
        let mut next = stream.uninit(carried.len()).unwrap();
        stream.copy(&mut next, &carried).unwrap();
        carried = next;
    }
    assert!(first.download(&carried).unwrap() == vec![3; 1 << 20]);
}

fn a_limit_can_be_changed_later(rig: &dyn Rig) {
    for kind in AllocatorKind::ALL {
        let (runtime, stream) = start(rig.builder().allocator(*kind));
        drop(stream.zeros::<u8>(128 << 20).unwrap());
        runtime.set_limit(mib(64)).unwrap();
        assert!(runtime.stats().reserved <= mib(64));
        assert_eq!(out_of_memory(stream.allocate(mib(96))).kind, OutOfMemoryKind::NeverFits);
        runtime.set_limit(mib(256)).unwrap();
        stream.allocate(mib(96)).unwrap();
    }
}

#[test]
fn what_a_kind_cannot_do_is_an_error_that_names_it() {
    use AllocatorKind::{CudaMalloc, CudaMallocAsync, Region};
    let (gpu, old) = (mock::Device::new(), mock::Device::builder().driver_pools(false).build());
    for (kind, builder) in [
        (Region, gpu.builder().slack(Slack::Unlimited)),
        (Region, gpu.builder().virtual_memory(true)),
        (CudaMalloc, gpu.builder().preallocate(mib(2))),
        (CudaMallocAsync, gpu.builder().page_size(mib(2))),
        (CudaMallocAsync, old.builder()),
    ] {
        let Err(Error::Unsupported(why)) = builder.allocator(kind).build() else {
            panic!("{kind}")
        };
        assert!(why.contains(&format!("allocator {kind} ")), "{why}");
    }
}
