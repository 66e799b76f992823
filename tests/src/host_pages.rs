//! What host pages must give.

use tightfit_core::Contents;
use tightfit_core::backend::DeviceMemory;

use crate::support::{builder_on, random_bytes};

pub fn a_block_over_both_kinds_of_page_keeps_its_bytes(device: impl DeviceMemory + Clone) {
    let granule = device.info().granularity;
    let builder = builder_on(&device).limit(4 * granule).overflow(4 * granule).on_report(|_| ());
    let runtime = builder.build().unwrap();
    let (stream, bytes) = (runtime.stream().unwrap(), random_bytes(0, 6 * granule as usize));
    let buffer = stream.upload(&bytes).unwrap();
    assert_eq!(runtime.stats().host_in_use, 2 * granule);
    assert!(stream.download(&buffer).unwrap() == bytes);
    // SAFETY: all work goes by way of the buffer.
    unsafe { runtime.sleep(Contents::Keep) }.and_then(|()| runtime.wake()).unwrap();
    assert!(stream.download(&buffer).unwrap() == bytes);
}
