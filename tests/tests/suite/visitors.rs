//! Region visitors, and descriptions of pointers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tightfit::{AllocatorKind, Error, Place, Region, RegionVisitor, Slack, Stream, mib, mock};

use crate::rig::{Rig, eventually, on_both};

on_both!(a_late_visitor_hears_of_every_region_once, pointers_are_described);

/// What a NIC would have registered, and how many calls made no sense.
#[derive(Clone, Default)]
pub struct Nic(Arc<Mutex<(BTreeMap<u64, Region>, u32)>>);

impl Nic {
    pub fn regions(&self) -> Vec<Region> {
        let (regions, faults) = &*self.0.lock().unwrap();
        assert_eq!(*faults, 0);
        regions.values().copied().collect()
    }
}

impl RegionVisitor for Nic {
    fn gained(&self, region: &Region) {
        let (regions, faults) = &mut *self.0.lock().unwrap();
        *faults += u32::from(regions.insert(region.address, *region).is_some());
    }

    fn releasing(&self, region: &Region) {
        let (regions, faults) = &mut *self.0.lock().unwrap();
        *faults += u32::from(regions.remove(&region.address) != Some(*region));
    }
}

fn a_late_visitor_hears_of_every_region_once(rig: &dyn Rig) {
    let kinds = AllocatorKind::ALL.iter().filter(|kind| **kind != AllocatorKind::CudaMallocAsync);
    let builders = kinds.map(|kind| rig.builder().allocator(*kind));
    for builder in builders.chain([rig.builder().virtual_memory(false)]) {
        let (runtime, nic) = (builder.build().unwrap(), Nic::default());
        let stream = runtime.stream().unwrap();
        let early = stream.zeros::<u8>(70 << 20).unwrap();
        runtime.add_visitor(nic.clone()).unwrap();
        let agree = || assert!(nic.regions() == runtime.regions() && !nic.regions().is_empty());
        agree();
        let late = stream.zeros::<u8>(90 << 20).unwrap();
        agree();
        assert!(runtime.describe(late.address() + late.size() - 1).unwrap().nic_registered);
        drop(early);
        assert!(runtime.trim().unwrap() > 0);
        agree();
        drop((late, stream, runtime));
        eventually(|| nic.regions().is_empty());
    }
}

fn pointers_are_described(rig: &dyn Rig) {
    for kind in AllocatorKind::ALL {
        let runtime = rig.builder().allocator(*kind).guard(true).build().unwrap();
        let (buffer, pools) =
            (runtime.stream().unwrap().zeros::<u8>(5000).unwrap(), runtime.host_pools());
        let [pinned, plain] =
            [pools.pinned(Some(0)), pools.plain(Some(0))].map(|p| p.uninit::<u8>(100).unwrap());
        let about =
            |addr| runtime.describe(addr).map(|r| (r.place, r.gpu_registered, r.nic_registered));
        assert_eq!(about(buffer.address() + 4999), Some((Place::Device(0), true, false)));
        assert_eq!(about(pinned[50..].as_ptr() as u64), Some((Place::Host, true, false)));
        assert_eq!(about(plain.as_ptr() as u64), Some((Place::Host, false, false)));
        assert_eq!(runtime.describe(plain.as_ptr() as u64).unwrap().numa_node, Some(0));
        assert_eq!([0, u64::MAX, &raw const buffer as u64].map(about), [None; 3]);
    }
}

#[test]
fn visited_memory_does_not_move() {
    let reserved = |is_visited: bool| {
        let builder = mock::Device::new().builder().page_size(mib(2)).slack(Slack::Bytes(0));
        let runtime = builder.build().unwrap();
        is_visited.then(|| runtime.add_visitor(Nic::default()).unwrap());
        let stream = runtime.stream().unwrap();
        let [a, _b, c, _d] = [(); 4].map(|()| stream.zeros::<u8>(2 << 20).unwrap());
        drop((a, c));
        stream.allocate(mib(4)).unwrap();
        runtime.stats().reserved
    };
    assert_eq!([false, true].map(reserved), [mib(8), mib(12)]);
}

#[test]
fn the_drivers_pool_refuses_a_visitor() {
    let runtime = mock::Device::new().builder().allocator(AllocatorKind::CudaMallocAsync).build();
    assert!(matches!(runtime.unwrap().add_visitor(Nic::default()), Err(Error::Unsupported(_))));
}

#[test]
fn a_visitor_that_allocates_or_panics_does_not_hang_the_pool() {
    struct Greedy(Mutex<Option<Stream>>, std::sync::mpsc::Sender<[bool; 2]>);
    impl RegionVisitor for Greedy {
        fn gained(&self, _: &Region) {
            let Some(stream) = self.0.lock().unwrap().take() else { return };
            let results = [stream.allocate(mib(64)), stream.runtime().trim()];
            self.1
                .send(results.map(|result| matches!(result, Err(Error::Unsupported(_)))))
                .unwrap();
            std::panic::resume_unwind(Box::new("on purpose"));
        }
        fn releasing(&self, _: &Region) {}
    }
    let (runtime, (sender, refused)) =
        (mock::Device::new().builder().build().unwrap(), std::sync::mpsc::channel());
    let stream = runtime.stream().unwrap();
    runtime.add_visitor(Greedy(Mutex::new(Some(stream.clone())), sender)).unwrap();
    [1, mib(64)].into_iter().for_each(|bytes| _ = stream.allocate(bytes).unwrap());
    assert_eq!((refused.try_recv(), runtime.audit()), (Ok([true; 2]), Ok(())));
}
