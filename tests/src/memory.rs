//! What `DeviceMemory` alone must give.

use std::time::{Duration, Instant};

use tightfit_core::backend::DeviceMemory;
use tightfit_core::{AllocatorKind, Buffer, DeviceErrorKind, Error, OutOfMemoryKind};

use crate::support::{in_every_mode, random_bytes, read};

pub fn regions_are_aligned_and_keep_their_bytes(device: impl DeviceMemory) {
    let size = 2 * device.info().granularity;
    let regions =
        [0, 1, 2].map(|seed| (device.allocate(size).unwrap(), random_bytes(seed, size as usize)));
    for (addr, bytes) in &regions {
        assert!(*addr != 0 && addr.is_multiple_of(256));
        // SAFETY: the region is ours and idle.
        unsafe { device.write(*addr, bytes) }.unwrap();
    }
    for (addr, bytes) in regions {
        // SAFETY: the region is ours and idle.
        unsafe {
            assert!(read(&device, addr, size) == bytes);
            assert_eq!(read(&device, addr + 3, 5), bytes[3..8]);
            device.release(addr, size).unwrap();
        }
    }
}

pub fn more_than_the_device_has_is_out_of_memory(device: impl DeviceMemory) {
    let info = device.info();
    let size = (info.capacity * 2).next_multiple_of(info.granularity);
    assert_eq!(device.allocate(size).unwrap_err().kind(), DeviceErrorKind::OutOfMemory);
}

pub fn buffers_round_trip_at_odd_lengths(device: impl DeviceMemory + Clone) {
    in_every_mode(&device, |builder, _| {
        let stream = builder.build().unwrap().stream().unwrap();
        for len in [0, 1, 255, 257, 4099, 3 * device.info().granularity as usize + 1] {
            let bytes = random_bytes(len as u64, len);
            let (original, mut copy) =
                (stream.upload(&bytes).unwrap(), stream.zeros::<u8>(len).unwrap());
            assert!(stream.download(&copy).unwrap() == vec![0; len]);
            stream.copy(&mut copy, &original).unwrap();
            assert!(stream.download(&copy).unwrap() == bytes);
            stream.fill_bytes(&mut copy, 7).unwrap();
            assert!(stream.download(&copy).unwrap() == vec![7; len]);
        }
    });
}

pub fn live_blocks_never_overlap(device: impl DeviceMemory + Clone) {
    in_every_mode(&device, |builder, _| {
        let stream = builder.build().unwrap().stream().unwrap();
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        let retire = |(buffer, byte): (Buffer<u8>, u8)| {
            assert!(stream.download(&buffer).unwrap() == vec![byte; buffer.len()]);
        };
        for byte in 0..=255 {
            let most = (3 * device.info().granularity as usize) >> rng.u32(..8);
            let mut buffer = stream.uninit::<u8>(rng.usize(1..=most)).unwrap();
            stream.fill_bytes(&mut buffer, byte).unwrap();
            live.push((buffer, byte));
            if live.len() > 16 {
                retire(live.swap_remove(rng.usize(..16)));
            }
        }
        live.into_iter().for_each(retire);
    });
}

pub fn bad_frees_are_errors(device: impl DeviceMemory + Clone) {
    in_every_mode(&device, |builder, _| {
        let runtime = builder.build().unwrap();
        let stream = runtime.stream().unwrap();
        let (raw, buffer) = (stream.allocate(1000).unwrap(), stream.upload(&[5u8]).unwrap());
        // SAFETY: no other raw allocation exists, and none is used.
        let free = |addr| unsafe { runtime.free(addr) };
        for foreign in [raw + 256, buffer.address(), 256, u64::MAX] {
            assert_eq!(free(foreign), Err(Error::UnknownAddress(foreign)));
        }
        assert_eq!(free(raw), Ok(()));
        assert_eq!(free(raw), Err(Error::UnknownAddress(raw)));
        assert_eq!(stream.mark_use(raw), Err(Error::UnknownAddress(raw)));
        assert_eq!(stream.download(&buffer).unwrap(), [5]);
    });
}

pub fn sizes_and_statistics_hide_the_guards(device: impl DeviceMemory + Clone) {
    in_every_mode(&device, |builder, mode| {
        let runtime = builder.build().unwrap();
        let stream = runtime.stream().unwrap();
        let [even, odd] = [1024, 1025].map(|len| stream.zeros::<u8>(len).unwrap());
        let [even, odd] = [&even, &odd].map(|buffer| buffer.allocation().unwrap());
        assert_eq!((even.id, even.requested_size, even.allocated_size), (1, 1024, 1024));
        assert_eq!((odd.id, odd.requested_size, odd.stream), (2, 1025, stream.id()));
        let rounded = match mode.kind {
            AllocatorKind::Region => 2048,
            AllocatorKind::CudaMalloc => {
                1025u64.next_multiple_of(device.info().region_step.max(256))
            }
            _ => 1280,
        };
        let stats = runtime.stats();
        assert_eq!((odd.allocated_size, stats.largest_allocation), (rounded, rounded));
        assert_eq!((stats.allocations, stats.requested, stats.in_use), (2, 2049, 1024 + rounded));
        assert!(stats.reserved >= stats.in_use && runtime.allocator() == mode.kind);
    });
}

pub fn alignments_hold(device: impl DeviceMemory + Clone) {
    in_every_mode(&device, |builder, _| {
        let runtime = builder.build().unwrap();
        let stream = runtime.stream().unwrap();
        for align in [1, 256, 4096, 512, 16384, 256, 1024] {
            let addr = stream.allocate_aligned(1001, align).unwrap();
            assert!(addr.is_multiple_of(align.max(256)));
            assert_eq!(runtime.allocation(addr).unwrap().requested_size, 1001);
        }
    });
}

pub fn the_limit_holds_and_is_all_usable(device: impl DeviceMemory + Clone) {
    let unit = device.info().granularity.max(1024);
    in_every_mode(&device, |builder, mode| {
        let runtime = builder.limit(16 * unit).build().unwrap();
        let stream = runtime.stream().unwrap();
        let block = |units| stream.zeros::<u8>(mode.filling(units * unit) as usize).unwrap();
        let blocks: Vec<_> = (0..16).map(|_| block(1)).collect();
        let Err(Error::OutOfMemory(report)) = stream.allocate(unit) else {
            panic!("over the limit")
        };
        assert_eq!((report.kind, report.requested), (OutOfMemoryKind::Full, unit));
        drop(blocks);
        block(16);
        assert_eq!(runtime.stats().peak_reserved, 16 * unit);
        runtime.synchronize().unwrap();
    });
}

pub fn all_memory_returns_to_the_device(device: impl DeviceMemory + Clone) {
    let held = || device.usage().map_or((0, 0), |usage| (usage.bytes, usage.address_bytes));
    let size = 5 * device.info().granularity.max(1024);
    in_every_mode(&device, |builder, mode| {
        let runtime = builder.build().unwrap();
        let stream = runtime.stream().unwrap();
        let buffer = stream.zeros::<u8>(mode.filling(size) as usize).unwrap();
        let reserved = runtime.stats().reserved;
        assert!(reserved == size || reserved > size && mode.kind != AllocatorKind::BestFit);
        drop(buffer);
        assert_eq!(runtime.trim(), Ok(reserved));
        assert_eq!((runtime.stats().reserved, held()), (0, (0, 0)));
        stream.allocate(size).unwrap();
        drop((stream, runtime));
        // What must wait for the device is given back on a thread.
        let deadline = Instant::now() + Duration::from_secs(20);
        while held() != (0, 0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(held(), (0, 0), "bytes and addresses outlive the runtime");
    });
}

pub fn threads_share_one_pool(device: impl DeviceMemory + Clone) {
    let granule = device.info().granularity as usize;
    in_every_mode(&device, |builder, _| {
        let runtime = &builder.build().unwrap();
        std::thread::scope(|scope| {
            for thread in 0..4u8 {
                scope.spawn(move || {
                    let (stream, mut rng) =
                        (runtime.stream().unwrap(), fastrand::Rng::with_seed(thread.into()));
                    for round in 0..50 {
                        let len = rng.usize(1..2 * granule);
                        let [mut first, mut second] =
                            [(); 2].map(|()| stream.uninit::<u8>(len).unwrap());
                        stream.fill_bytes(&mut first, thread * 50 + round).unwrap();
                        stream.copy(&mut second, &first).unwrap();
                        drop(first);
                        if round % 16 == 0 {
                            runtime.trim().unwrap();
                        }
                        assert!(
                            stream.download(&second).unwrap() == vec![thread * 50 + round; len]
                        );
                    }
                });
            }
        });
        assert_eq!((runtime.stats().in_use, runtime.audit()), (0, Ok(())));
    });
}
