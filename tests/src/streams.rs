//! What streams and events must give. Each case first queues enough work that a device which
//! ignored the order would be caught out.

use tightfit_core::backend::{DeviceMemory, DeviceStream};
use tightfit_core::{Buffer, RuntimeBuilder, Stream, mib};

use crate::support::{builder_on, in_every_mode, random_bytes, read};

const SIZE: u64 = mib(32);
const ROUNDS: u8 = 200;

/// Runs `case` on a region that `stream` is still busy filling, at last with `ROUNDS`.
fn with_busy_region<D: DeviceMemory>(device: &D, case: impl FnOnce(&dyn DeviceStream, u64)) {
    let stream = device.streams().expect("the device has no streams").create().unwrap();
    let size = SIZE.next_multiple_of(device.info().granularity);
    let addr = device.allocate(size).unwrap();
    // SAFETY: the region is ours, and is released after the case has waited for all its work.
    unsafe {
        (0..=ROUNDS).for_each(|byte| stream.fill(addr, SIZE, byte).unwrap());
        case(&*stream, addr);
        device.release(addr, size).unwrap();
    }
}

pub fn an_event_follows_the_work_before_it(device: impl DeviceMemory) {
    with_busy_region(&device, |stream, addr| {
        let event = stream.record().unwrap();
        while !event.is_complete().unwrap() {
            std::thread::yield_now();
        }
        // SAFETY: the fills are done.
        assert_eq!(unsafe { read(&device, addr + SIZE - 4, 4) }, [ROUNDS; 4]);
    });
}

pub fn a_wait_orders_two_streams(device: impl DeviceMemory) {
    with_busy_region(&device, |first, addr| {
        let second = device.streams().unwrap().create().unwrap();
        assert!(first.id() != second.id() && device.streams().unwrap().owns(&*second));
        second.wait(&*first.record().unwrap()).unwrap();
        // SAFETY: the second stream is behind the first, and the host behind the second.
        unsafe {
            second.fill(addr, 2, 255).unwrap();
            second.copy(addr + 3, addr + 1, 2).unwrap();
            second.record().unwrap().synchronize().unwrap();
            assert_eq!(read(&device, addr, 5), [255, 255, ROUNDS, 255, ROUNDS]);
        }
    });
}

fn keep_busy(stream: &Stream, buffer: &mut Buffer<u8>) {
    (0..=ROUNDS).for_each(|byte| stream.fill_bytes(buffer, byte).unwrap());
}

fn two_streams(builder: RuntimeBuilder) -> [Stream; 2] {
    let runtime = builder.build().unwrap();
    let [a, b] = [(); 2].map(|()| runtime.stream().unwrap());
    assert!(a != b, "the device has no streams");
    [a, b]
}

pub fn a_buffer_passes_from_stream_to_stream(device: impl DeviceMemory + Clone) {
    in_every_mode(&device, |builder, _| {
        let [a, b] = two_streams(builder);
        let [mut shared, mut copy] = [(); 2].map(|()| a.uninit::<u8>(SIZE as usize).unwrap());
        keep_busy(&a, &mut shared);
        b.copy(&mut copy, &shared).unwrap();
        a.fill_bytes(&mut shared, 1).unwrap();
        assert!(a.download(&copy).unwrap() == vec![ROUNDS; SIZE as usize]);
        assert!(b.download(&shared).unwrap() == vec![1; SIZE as usize]);
    });
}

pub fn a_freed_block_is_not_reused_under_a_reader(device: impl DeviceMemory + Clone) {
    // The limit leaves no room for a third buffer, so the freed one's memory has to be reused.
    in_every_mode(&device, |builder, mode| {
        let ([a, b], len) = (two_streams(builder.limit(2 * SIZE)), mode.filling(SIZE) as usize);
        let mut copy = b.uninit::<u8>(len).unwrap();
        let original = a.zeros::<u8>(len).unwrap();
        keep_busy(&b, &mut copy);
        b.copy(&mut copy, &original).unwrap();
        drop(original);
        let mut successor = a.uninit::<u8>(len).unwrap();
        a.fill_bytes(&mut successor, 9).unwrap();
        assert!(b.download(&copy).unwrap() == vec![0; len]);
        a.synchronize().unwrap();
    });
}

pub fn host_copies_run_in_stream_order(device: impl DeviceMemory + Clone) {
    let runtime = builder_on(&device).build().unwrap();
    let (stream, pools) = (runtime.stream().unwrap(), runtime.host_pools());
    assert_eq!(pools.pinned(None).is_pinned(), device.pinned_memory().is_some());
    for pool in [pools.pinned(None), pools.plain(None)] {
        let (mut buffer, bytes) =
            (stream.uninit(SIZE as usize).unwrap(), random_bytes(0, SIZE as usize));
        keep_busy(&stream, &mut buffer);
        let before = stream.start_read(pool.uninit(bytes.len()).unwrap(), &buffer).unwrap();
        drop(stream.start_write(&mut buffer, pool.copy_of(&bytes).unwrap()).unwrap());
        assert!(stream.start_download(&buffer).unwrap().wait().unwrap()[..] == bytes);
        assert!(before.wait().unwrap().iter().all(|byte| *byte == ROUNDS));
    }
}
