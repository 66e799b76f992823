//! What the cases share.

use std::sync::{Arc, Mutex};

use tightfit_core::backend::DeviceMemory;
use tightfit_core::{AllocatorKind, Runtime, RuntimeBuilder, mib};

/// Printed before each run, so that a failure shows which one it was.
#[derive(Clone, Copy, Debug)]
pub struct Mode {
    pub kind: AllocatorKind,
    is_paged: bool,
    guard: bool,
    poison: bool,
}

impl Mode {
    /// The size to ask for, so that a block takes up exactly `footprint`.
    pub fn filling(self, footprint: u64) -> u64 {
        footprint - if self.guard { 512 } else { 0 }
    }
}

/// The cases assert exact figures, which the settings of whoever runs them must not change.
pub fn builder_on(device: &(impl DeviceMemory + Clone)) -> RuntimeBuilder {
    Runtime::builder(device.clone()).ignore_environment()
}

/// Runs `case` for every kind of allocator that the device can have, with and without each debug
/// layer. None may lead to a report.
pub fn in_every_mode(device: &(impl DeviceMemory + Clone), case: impl Fn(RuntimeBuilder, Mode)) {
    let has_pool = device.driver_pools().and(device.streams()).is_some();
    let kinds =
        AllocatorKind::ALL.iter().filter(|k| has_pool || **k != AllocatorKind::CudaMallocAsync);
    let paged = device.virtual_memory().map(|_| (AllocatorKind::BestFit, true));
    for (kind, is_paged) in paged.into_iter().chain(kinds.map(|kind| (*kind, false))) {
        for (guard, poison) in [(false, false), (true, false), (false, true), (true, true)] {
            let mode = Mode { kind, is_paged, guard, poison };
            println!("{mode:?}");
            let reports = Arc::new(Mutex::new(Vec::new()));
            let sink = reports.clone();
            let builder = builder_on(device)
                .allocator(kind)
                .virtual_memory(mode.is_paged)
                .guard(guard)
                .poison(mode.poison)
                .quarantine(if guard && poison { mib(4) } else { 0 })
                .on_report(move |report| sink.lock().unwrap().push(report.clone()));
            case(builder, mode);
            assert_eq!(*reports.lock().unwrap(), []);
        }
    }
}

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// # Safety
///
/// As for [`DeviceMemory::read`].
pub unsafe fn read(device: &impl DeviceMemory, addr: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    // SAFETY: the caller's contract.
    unsafe { device.read(addr, &mut bytes) }.unwrap();
    bytes
}
