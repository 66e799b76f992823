//! A Rust program that has the pool by one line.
#![cfg(all(target_os = "linux", target_env = "gnu", feature = "cuda"))]

#[path = "run/support.rs"]
mod support;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUresult;
use support::{Driver, again};
use tightfit_preload as _;

// What cudarc declares with `dynamic-linking`, which one build cannot have beside `dynamic-loading`.
unsafe extern "C" {
    fn cuMemAllocAsync(address: &mut u64, bytes: usize, stream: usize) -> u32;
}

fn has_the_pool(driver: Driver, is_under_run: bool) {
    let start = |test| {
        let mut command = if is_under_run { driver.run(&[]) } else { driver.command("env") };
        command.arg(test).env("TIGHTFIT", "limit=64MiB");
        command
    };
    if let Some(said) = again(start) {
        return assert!(
            said.starts_with("tightfit: out of") && said.matches("tightfit: ").count() == 1,
            "{said}"
        );
    }
    // The second round has a new context, and so a new pool.
    for _ in 0..2 {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let (_large, small) =
            (stream.alloc_zeros::<u8>(40 << 20).unwrap(), stream.clone_htod(&[1, 2, 3]).unwrap());
        assert_eq!(stream.clone_dtoh(&small).unwrap(), [1, 2, 3]);
        assert_eq!(
            stream.alloc_zeros::<u8>(40 << 20).unwrap_err().0,
            CUresult::CUDA_ERROR_OUT_OF_MEMORY
        );
        // SAFETY: this is its type.
        let linked = |bytes| unsafe { cuMemAllocAsync(&mut 0, bytes, 0) };
        assert_eq!(
            [linked(40 << 20), linked(1 << 20)],
            [CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32, 0]
        );
    }
}

#[test]
fn cudarc_gets_the_pool() {
    has_the_pool(Driver::StandIn, false);
}

#[test]
fn a_preloaded_copy_stands_back() {
    has_the_pool(Driver::StandIn, true);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cudarc_gets_the_pool_on_cuda() {
    has_the_pool(Driver::Real, false);
}
