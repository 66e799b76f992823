//! `tightfit run`, on the stand-in driver and on the real one.
#![cfg(all(target_os = "linux", target_env = "gnu", feature = "cuda"))]

mod from_c;
mod process;
mod support;

use support::{Driver, again};
use tightfit::{Error, Runtime, cuda, mib};

/// As in Python with the package imported. Both pools read `TIGHTFIT`, and share its limit.
#[test]
fn a_second_tightfit_inside_shares_the_limit() {
    let start = |test| {
        let mut command = Driver::StandIn.run(&["--limit", "256MiB"]);
        command.arg(test);
        command
    };
    if let Some(said) = again(start) {
        return assert_eq!(said, "");
    }
    let device = cuda::Device::new(0).unwrap();
    let outer = device.context().default_stream().alloc_zeros::<u8>(100 << 20).unwrap();
    let runtime = Runtime::builder(device).build().unwrap();
    let stream = runtime.stream().unwrap();
    assert_eq!(runtime.device_info().capacity, mib(256));
    assert!(matches!(stream.zeros::<u8>(200 << 20), Err(Error::OutOfMemory(_))));
    drop(outer);
    let _large = stream.zeros::<u8>(200 << 20).unwrap();
    assert_eq!(stream.download(&stream.upload(&[1, 2, 3]).unwrap()).unwrap(), [1, 2, 3]);
}
