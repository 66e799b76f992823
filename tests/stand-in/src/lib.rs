//! A stand-in for `libcuda.so.1`: a mock GPU behind as much of the driver's API as tightfit and its
//! tests call. Memsets and copies are its only kernels. A race or a stray access is printed, and makes
//! every later call fail with `CUDA_ERROR_ILLEGAL_ADDRESS`.
//! `CUDA_VISIBLE_DEVICES=0,1` gives it two GPUs.
//!
//! As with the driver, a pointer is null or valid for its type, which is what makes a call safe.

#![allow(non_snake_case)]

mod contexts;
mod lookup;
mod mapping;
mod memory;
mod pools;
mod streams;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tightfit_core::backend::DeviceResult;
use tightfit_core::{DeviceErrorKind, gib};
use tightfit_mock::Device;

type Code = u32;
type Answer<T = ()> = Result<T, Code>;
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;
const INVALID_HANDLE: Code = 400;
const NOT_FOUND: Code = 500;
const NOT_READY: Code = 600;
const ILLEGAL_ADDRESS: Code = 700;
const PEER_ACCESS_ALREADY_ENABLED: Code = 704;
const PEER_ACCESS_NOT_ENABLED: Code = 705;
const TOO_MANY_PEERS: Code = 711;
const CONTEXT_IS_DESTROYED: Code = 709;
const CAPTURE_UNSUPPORTED: Code = 900;
const CAPTURE_INVALIDATED: Code = 901;

const CAPACITY: u64 = gib(80);

#[derive(Default)]
struct Driver {
    gpus: Vec<Device>,
    last_handle: usize,
    contexts: BTreeMap<usize, contexts::Context>,
    streams: streams::Streams,
    blocks: BTreeMap<u64, memory::Block>,
    pools: pools::Pools,
    pages: mapping::Pages,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
/// The one that called `cuInit`. A forked child must not touch the lock.
static PROCESS: AtomicU32 = AtomicU32::new(0);

impl Driver {
    fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        0x1000 + 16 * self.last_handle
    }

    fn gpu(&self, device: i32) -> Answer<&Device> {
        self.gpus.get(device as usize).ok_or(INVALID_DEVICE)
    }
}

fn call(body: impl FnOnce(&mut Driver) -> Answer) -> Code {
    if PROCESS.load(Relaxed) != std::process::id() {
        return NOT_INITIALIZED;
    }
    DRIVER.lock().unwrap().as_mut().map_or(Err(NOT_INITIALIZED), body).err().unwrap_or(0)
}

/// Writes what `body` gives to `out`, which is checked first.
fn answer<T>(out: Out<'_, T>, body: impl FnOnce(&mut Driver) -> Answer<T>) -> Code {
    call(|driver| {
        out.ok_or(INVALID_VALUE)?.write(body(driver)?);
        Ok(())
    })
}

fn put<T>(out: Out<'_, T>, value: T) {
    out.map(|out| out.write(value));
}

fn require(holds: bool, otherwise: Code) -> Answer {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn mock<T>(result: DeviceResult<T>) -> Answer<T> {
    result.map_err(|error| match error.kind() {
        DeviceErrorKind::OutOfMemory => OUT_OF_MEMORY,
        kind => {
            eprintln!("stand-in driver: {error}");
            if kind == DeviceErrorKind::Lost { ILLEGAL_ADDRESS } else { INVALID_VALUE }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Code {
    let _ = PROCESS.compare_exchange(0, std::process::id(), Relaxed, Relaxed);
    if PROCESS.load(Relaxed) == std::process::id() {
        DRIVER.lock().unwrap().get_or_insert_with(|| {
            let gpu = |ordinal| Device::builder().capacity(CAPACITY).ordinal(ordinal).build();
            let count =
                std::env::var("CUDA_VISIBLE_DEVICES").map_or(1, |all| all.split(',').count());
            let mut driver = Driver { gpus: (0..count).map(gpu).collect(), ..Driver::default() };
            (0..count as i32).for_each(|device| driver.add_primary(device));
            (0..count as i32).for_each(|device| driver.add_default_pool(device));
            driver
        });
    }
    call(|_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, i32>) -> Code {
    put(version, 13000);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(_code: Code, name: Out<'_, *const std::ffi::c_char>) -> Code {
    put(name, c"an error of the stand-in driver".as_ptr());
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, text: Out<'_, *const std::ffi::c_char>) -> Code {
    cuGetErrorName(code, text)
}
