//! Buffers that grow in place.

use tightfit::{AllocatorKind, Buffer, Contents, Error, gib, mib, mock};

use crate::rig::{Rig, eventually, holds, on_both, out_of_memory, start};

on_both!(
    one_buffer_grows_to_nearly_all_of_the_limit,
    dropped_buffers_make_room_for_a_large_block,
    a_shrink_waits_for_other_streams_and_graphs,
    it_overflows_sleeps_and_comes_home,
    a_failed_resize_changes_nothing,
    the_next_buffer_takes_over_a_dropped_ones_pages,
);

const MIB: usize = 1 << 20;

fn one_buffer_grows_to_nearly_all_of_the_limit(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(gib(8)));
    let mut cache = stream.growable::<u8>(16 << 30).unwrap();
    let (address, calls) = (cache.address(), || runtime.device_usage().unwrap().calls);
    let steps = 4045;
    for step in 0..steps {
        let (before, has_page) = (calls(), runtime.stats().reserved > cache.size());
        cache.resize((step + 1) * 2 * MIB).unwrap();
        assert_eq!(calls() == before, has_page);
        cache.view_mut(step * 2 * MIB..).unwrap().fill_bytes(&stream, step as u8).unwrap();
        assert!(runtime.stats().reserved <= cache.size() + cache.size() / 64);
    }
    assert_eq!((cache.address(), runtime.stats().in_use), (address, cache.size()));
    for step in (1..steps).step_by(37) {
        let seam = cache.view(step * 2 * MIB - 1..=step * 2 * MIB).unwrap();
        assert_eq!(seam.download(&stream).unwrap(), [(step - 1) as u8, step as u8]);
    }
}

fn dropped_buffers_make_room_for_a_large_block(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(gib(8)));
    let mut caches = Vec::from_iter((0..64).map(|_| stream.growable::<u8>(1 << 30).unwrap()));
    let grow = |cache: &mut Buffer<u8>| cache.resize(cache.len() + 2 * MIB);
    while caches.iter_mut().try_for_each(grow).is_ok() {}
    assert_eq!(runtime.stats().in_use, gib(8));
    caches.iter_mut().for_each(|cache| stream.fill_bytes(cache, 3).unwrap());
    let kept = Vec::from_iter(caches.into_iter().step_by(4));
    stream.zeros::<u8>(2 << 30).unwrap();
    assert!(holds(&stream, &kept[7], 3) && runtime.audit().is_ok());
}

fn a_shrink_waits_for_other_streams_and_graphs(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let (other, mut cache) = (runtime.stream().unwrap(), stream.growable::<u8>(64 * MIB).unwrap());
    let mut copy = other.zeros::<u8>(8 * MIB).unwrap();
    cache.extend_from_slice(&stream, &vec![5; 8 * MIB]).unwrap();
    stream.synchronize().unwrap();
    let hold = rig.hold(&other);
    other.copy(&mut copy, &cache).unwrap();
    cache.resize(MIB).unwrap();
    let fresh = stream.uninit::<u8>(16 * MIB).unwrap();
    assert_eq!(runtime.stats().reserved, mib(32));
    drop((hold, fresh));
    assert!(holds(&other, &copy, 5));
    runtime.trim().unwrap();
    assert_eq!(runtime.stats().reserved, mib(10));

    cache.resize(4 * MIB).unwrap();
    let launch = rig.capture(&stream, &mut || stream.fill_bytes(&mut cache, 6).unwrap());
    cache.extend_from_view(&stream, copy.as_view()).unwrap();
    launch();
    assert_eq!(cache.view(4 * MIB - 1..=4 * MIB).unwrap().download(&stream).unwrap(), [6, 5]);
    drop((cache, copy));
    runtime.trim().unwrap();
    launch();
    drop(launch);
    stream.synchronize().unwrap();
    eventually(|| runtime.trim().is_ok() && runtime.device_usage().unwrap().address_bytes == 0);
}

fn it_overflows_sleeps_and_comes_home(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(mib(16)).overflow(mib(8)).on_report(|_| ()));
    let (tag, other) = (runtime.tag("kv").unwrap(), stream.zeros::<u8>(8 * MIB).unwrap());
    let mut cache = stream.tagged(&tag).unwrap().growable::<u8>(64 * MIB).unwrap();
    cache.extend_from_slice(&stream, &vec![1; 12 * MIB]).unwrap();
    assert_eq!((tag.stats().reserved, tag.stats().host_in_use), (mib(8), mib(4)));
    // SAFETY: all work goes by way of the buffer.
    unsafe { tag.sleep(Contents::Keep) }.unwrap();
    assert!(matches!(cache.resize(12 * MIB + 1), Err(Error::Asleep { .. })));
    cache.resize(11 * MIB).and_then(|()| tag.wake()).unwrap();
    drop(other);
    // SAFETY: likewise.
    assert_eq!(unsafe { runtime.rebalance() }, Ok(mib(4)));
    assert!(holds(&stream, &cache, 1) && runtime.audit().is_ok());
}

fn a_failed_resize_changes_nothing(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(mib(8)));
    let mut cache = stream.growable::<u32>(4 * MIB).unwrap();
    cache.extend_from_slice(&stream, &[1, 2, 3]).unwrap();
    assert_eq!(out_of_memory(cache.resize(3 * MIB)).requested, mib(10));
    assert!(matches!(cache.resize(4 * MIB + 1), Err(Error::PastMaximum { .. })));
    let stranger = start(rig.builder()).1;
    assert_eq!(cache.extend_from_slice(&stranger, &[4]), Err(Error::WrongRuntime));
    assert_eq!((stream.download(&cache), runtime.stats().requested), (Ok(vec![1, 2, 3]), 12));
    assert!(matches!(stream.zeros::<u8>(2).unwrap().resize(1), Err(Error::Unsupported(_))));
    assert!(
        stream.growable::<u8>(usize::MAX).is_err() && stream.growable::<u64>(usize::MAX).is_err()
    );
    assert_eq!(stream.growable::<u8>(0).unwrap().max_len(), 0);
}

fn the_next_buffer_takes_over_a_dropped_ones_pages(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let request = |byte| {
        let mut cache = stream.growable::<u8>(64 * MIB).unwrap();
        cache.resize(9 * MIB).and_then(|()| stream.fill_bytes(&mut cache, byte)).unwrap();
        cache
    };
    drop(request(1));
    let calls = runtime.counters().driver_calls;
    (2..10).for_each(|byte| drop(request(byte)));
    assert!(holds(&stream, &request(10), 10) && runtime.counters().driver_calls == calls);
}

#[test]
fn its_pages_come_out_of_what_the_pool_has_free() {
    let (runtime, stream) = start(mock::Device::new().builder());
    drop(stream.uninit::<u8>(1 << 30).unwrap());
    stream.synchronize().unwrap();
    let mut cache = stream.growable::<u8>(1 << 30).unwrap();
    (1..=500).for_each(|step| cache.resize(step * 2 * MIB).unwrap());
    assert!(runtime.stats().peak_reserved < gib(1) + mib(32), "{}", runtime.stats());
}

#[test]
fn it_needs_virtual_memory() {
    let gpu = mock::Device::new();
    for builder in
        [gpu.builder().virtual_memory(false), gpu.builder().allocator(AllocatorKind::Region)]
    {
        let error = start(builder).1.growable::<u8>(1).unwrap_err().to_string();
        assert_eq!(error, "a growable buffer needs the allocator best-fit, with virtual memory");
    }
}

/// C and Python note every use as a read.
#[test]
fn bytes_given_up_are_reused_behind_their_streams() {
    let gpu = mock::Device::new();
    let (runtime, own) = start(gpu.builder());
    let [first, second] = [(); 2].map(|()| runtime.stream().unwrap());
    let mut cache = own.growable::<u8>(MIB).unwrap();
    cache.resize(64).unwrap();
    let hold = gpu.hold(&first);
    gpu.fill(&first, cache.address_for_read(&first).unwrap(), 64, 1);
    cache.resize(0).and_then(|()| cache.resize(64)).unwrap();
    gpu.fill(&second, cache.address_for_read(&second).unwrap(), 64, 2);
    drop(hold);
    let _ = runtime.synchronize();
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
fn dropped_ranges_do_not_use_up_the_addresses() {
    let gpu = mock::Device::builder().address_capacity(gib(1024)).build();
    let (_, stream) = start(gpu.builder());
    for round in 0..2000 {
        let made = stream.growable::<u8>((1 << 30) + round * 2 * MIB).map(drop);
        assert_eq!(made, Ok(()), "round {round}");
        stream.synchronize().unwrap();
    }
}

#[test]
fn dropped_ranges_of_ended_streams_are_reused() {
    let gpu = mock::Device::builder().address_capacity(gib(1024)).build();
    let (runtime, _) = start(gpu.builder());
    for round in 0..2000 {
        let made = runtime.stream().unwrap().growable::<u8>(4 << 30).map(drop);
        assert_eq!(made, Ok(()), "round {round}");
    }
}
