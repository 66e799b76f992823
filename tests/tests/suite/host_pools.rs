//! Host pools, on their own.

use tightfit::{DeviceErrorKind, Error, HostPool, HostPools, HostPoolsBuilder, mib, mock};

use crate::rig::{Rig, eventually, on_both, start};

on_both!(
    large_pinned_buffers_are_tight_and_the_limit_holds,
    a_slice_larger_than_the_limit_streams_through,
    a_dropped_buffer_waits_for_its_copy,
);

const MIB: usize = 1 << 20;

fn pinned(builder: HostPoolsBuilder) -> (mock::Device, HostPool) {
    let gpu = mock::Device::new();
    (gpu.clone(), builder.device(gpu).build().pinned(None))
}

fn cycle(pool: &HostPool, mibs: &[usize]) {
    mibs.iter().for_each(|mibs| drop(pool.uninit::<u8>(mibs * MIB).unwrap()));
}

fn counts(pool: &HostPool) -> [u64; 3] {
    let stats = pool.stats();
    [stats.hits, stats.misses, stats.evictions]
}

fn large_pinned_buffers_are_tight_and_the_limit_holds(rig: &dyn Rig) {
    let (len, sum) = (259 * MIB / 2, 14 * mib(259));
    let runtime =
        rig.builder().host_settings(HostPools::builder().limit(sum * 102 / 100)).build().unwrap();
    let pool = runtime.host_pools().pinned(None);
    let mut buffers: Vec<_> = (0..28).map(|_| pool.uninit::<u8>(len).unwrap()).collect();
    assert_eq!((pool.is_pinned(), runtime.device_usage().unwrap().pinned_bytes), (true, sum));
    assert_eq!(pool.uninit::<u8>(len).unwrap_err(), Error::OutOfHostMemory(len as u64));
    // Cached memory makes way for a size that it cannot serve.
    buffers.truncate(26);
    buffers.push(pool.uninit(2 * len).unwrap());
    drop(buffers);
    pool.trim().unwrap();
    assert_eq!((pool.stats().reserved, runtime.device_usage().unwrap().pinned_bytes), (0, 0));
}

fn a_slice_larger_than_the_limit_streams_through(rig: &dyn Rig) {
    let data: Vec<u32> = (0..3 << 20).collect();
    for limit in [2, 3, 8] {
        let (_, stream) =
            start(rig.builder().host_settings(HostPools::builder().limit(mib(limit))));
        assert!(stream.download(&stream.upload(&data).unwrap()).unwrap() == data);
    }
}

fn a_dropped_buffer_waits_for_its_copy(rig: &dyn Rig) {
    let stream = rig.builder().build().unwrap().stream().unwrap();
    let (pool, mut target) = (stream.host_pool(), stream.uninit::<u8>(8 * MIB).unwrap());
    let [first, spare] = [(); 2].map(|()| pool.uninit::<u8>(8 * MIB).unwrap());
    let (address, hold) = (first.as_ptr(), rig.hold(&stream));
    drop((spare, stream.start_write(&mut target, first).unwrap()));
    let second = pool.uninit::<u8>(8 * MIB).unwrap();
    assert_ne!(second.as_ptr(), address);
    drop(hold);
    stream.synchronize().unwrap();
    assert_eq!(pool.uninit::<u8>(8 * MIB).unwrap().as_ptr(), address);
}

#[test]
fn the_cache_gives_back_the_least_recently_used() {
    let (gpu, pool) = pinned(HostPools::builder().cache_cap(mib(20)).cache_grows(false));
    cycle(&pool, &[4, 6, 8, 4]);
    assert_eq!(counts(&pool), [1, 3, 0]);
    cycle(&pool, &[5]);
    assert_eq!((counts(&pool), pool.stats().cached), ([1, 4, 1], mib(17)));
    eventually(|| gpu.usage().pinned_bytes == mib(17));
    cycle(&pool, &[4, 8, 5, 6]);
    assert_eq!((counts(&pool), pool.stats().cache_cap), ([4, 5, 2], mib(20)));
}

#[test]
fn a_cache_that_thrashes_grows_until_it_stops() {
    let (_, pool) = pinned(HostPools::builder().cache_cap(mib(8)));
    (0..3).for_each(|_| cycle(&pool, &[4, 6, 8]));
    let [_, misses, evictions] = counts(&pool);
    (0..10).for_each(|_| cycle(&pool, &[4, 6, 8]));
    assert_eq!((&counts(&pool)[1..], pool.stats().cache_cap), (&[misses, evictions][..], mib(18)));
    pool.trim().unwrap();
    assert_eq!((pool.stats().cache_cap, pool.stats().reserved), (mib(8), 0));
}

#[test]
fn rounding_trades_memory_for_hits() {
    for (rounded, expected, reserved) in [(false, [0, 3, 0], 18), (true, [2, 1, 0], 8)] {
        let (_, pool) = pinned(HostPools::builder().power_of_two(rounded));
        cycle(&pool, &[5, 6, 7]);
        assert_eq!((counts(&pool), pool.stats().reserved), (expected, mib(reserved)));
    }
}

#[test]
fn small_buffers_share_a_few_regions_and_never_overlap() {
    let (gpu, pool) = pinned(HostPools::builder());
    let buffers: Vec<_> =
        (0..2000u32).map(|i| pool.copy_of(&vec![i; i as usize]).unwrap()).collect();
    assert!(
        buffers.iter().all(|buffer| buffer.iter().all(|value| *value as usize == buffer.len()))
    );
    assert!(gpu.usage().acquisitions < 20);
    drop(buffers);
    assert_eq!((pool.stats().in_use, pool.stats().cached), (0, pool.stats().reserved));
    drop(pool);
    assert_eq!(gpu.usage().pinned_bytes, 0);
}

#[test]
fn a_pool_that_cannot_pin_says_why_and_still_works() {
    let able = || HostPools::builder().device(mock::Device::new());
    let unable = mock::Device::builder().pinned_memory(false).build();
    for (builder, why) in [
        (HostPools::builder(), "there is no device to pin for"),
        (able().pinning(false), "pinning is switched off"),
        (HostPools::builder().device(unable), "the device cannot pin memory"),
    ] {
        let pool = builder.build().pinned(None);
        assert_eq!((pool.is_pinned(), pool.why_plain()), (false, Some(why)));
        assert_eq!(pool.copy_of(&[1.5f64]).unwrap()[..], [1.5]);
    }
    assert!(!able().build().plain(None).is_pinned());
}

#[test]
fn each_node_has_one_pool_of_each_kind_and_a_runtime_uses_the_nearest() {
    let gpu = mock::Device::builder().numa_node(1).build();
    let pools = HostPools::builder().device(gpu.clone()).build();
    let stream = gpu.builder().host_pools(pools.clone()).build().unwrap().stream().unwrap();
    stream.upload(&[1u8]).unwrap();
    let all =
        [pools.pinned(Some(0)), pools.pinned(Some(1)), pools.plain(Some(1)), pools.pinned(None)];
    assert_eq!(all.map(|pool| pool.stats().misses), [0, 1, 0, 0]);
}

#[test]
#[cfg(target_os = "linux")]
fn memory_is_bound_to_its_node_where_the_kernel_allows() {
    let mut buffer = HostPools::builder().build().plain(Some(0)).uninit::<u8>(4 * MIB).unwrap();
    let (mut mode, of_address) = (-1, 2usize);
    // SAFETY: it writes the mode, and only looks the address up.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &mut mode,
            0usize,
            0usize,
            buffer.as_mut_ptr(),
            of_address,
        )
    };
    assert_eq!(mode, if status == 0 { 1 } else { -1 }, "1 is MPOL_PREFERRED");
}

#[test]
fn failures_are_errors_and_leak_nothing() {
    let (gpu, pool) = pinned(HostPools::builder());
    assert_eq!(pool.uninit::<u64>(usize::MAX).unwrap_err(), Error::SizeOverflow(usize::MAX));
    for len in [usize::MAX, 1 << 55] {
        assert_eq!(pool.uninit::<u8>(len).unwrap_err(), Error::OutOfHostMemory(len as u64));
    }
    gpu.inject(0, DeviceErrorKind::Failed);
    assert!(matches!(pool.uninit::<u8>(1), Err(Error::Device(_))));
    cycle(&pool, &[2]);
    gpu.inject(0, DeviceErrorKind::Failed);
    assert!(pool.trim().is_err());
    assert_eq!((pool.trim(), gpu.usage().pinned_bytes), (Ok(mib(2)), 0));
}
