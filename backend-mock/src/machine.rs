//! The state behind a device and all its handles, and the one door through which calls reach it.
//!
//! Every call of the driver is counted there, and may be failed. The first misuse and the first loss
//! are kept for good, and no value of the user's is dropped under the lock.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::PoisonError;
#[cfg(not(loom))]
use std::sync::{Condvar, Mutex, MutexGuard};

// So that a model may switch threads around every backend call.
#[cfg(loom)]
use loom::sync::{Condvar, Mutex, MutexGuard};
use tightfit_core::backend::{DeviceResult, lock_is_held};
use tightfit_core::{DeviceError, DeviceErrorKind};

use crate::clock::{Clock, HOST, Operation};
use crate::kernel::Memory;
use crate::schedule::Schedule;
use crate::space::{Outcome, Refusal, Space};

/// A misuse of the device: a race, a stray access, or a call that CUDA would reject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation(String);

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Violation {}

pub(crate) struct Machine {
    pub space: Space,
    pub schedule: Schedule,
    /// What the host has seen complete. All host threads count as one.
    pub host: Clock,
    pub detect_races: bool,
    /// Failures to inject, by the number of the call.
    pub faults: BTreeMap<u64, DeviceErrorKind>,
    pub lost: Option<DeviceError>,
    pub violation: Option<Violation>,
    /// Users' values that are dropped after unlocking, as their destructors may call the device.
    pub trash: Vec<Box<dyn Any + Send>>,
}

impl Machine {
    pub fn lose(&mut self, why: String) {
        self.lost.get_or_insert(DeviceError::new(DeviceErrorKind::Lost, why));
    }

    pub fn check_alive(&self) -> DeviceResult<()> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// Notes a refusal of the call `name`, and returns the error for it.
    pub fn refuse(&mut self, name: &str, refusal: Refusal) -> DeviceError {
        let (kind, why) = match refusal {
            Refusal::Full(why) => (DeviceErrorKind::OutOfMemory, why),
            Refusal::Misuse(why) => (DeviceErrorKind::Failed, why),
            Refusal::Hazard(why) => (DeviceErrorKind::Lost, why),
        };
        let message = format!("{name}: {why}");
        if kind != DeviceErrorKind::OutOfMemory {
            self.violation.get_or_insert(Violation(message.clone()));
        }
        if kind == DeviceErrorKind::Lost {
            self.lose(message.clone());
        }
        DeviceError::new(kind, message)
    }

    /// Runs one operation against memory.
    pub fn execute(
        &mut self,
        operation: &Operation,
        clock: &Clock,
        body: impl FnOnce(&mut Memory<'_>),
    ) {
        let (space, detect_races) = (&mut self.space, self.detect_races);
        let mut memory = Memory { space, operation, clock, detect_races, fault: None };
        body(&mut memory);
        if let Some(fault) = memory.fault {
            self.violation.get_or_insert(Violation(fault.clone()));
            self.lose(fault);
        }
    }

    pub fn execute_on_host(
        &mut self,
        name: &str,
        body: impl FnOnce(&mut Memory<'_>),
    ) -> DeviceResult<()> {
        self.host.tick(HOST);
        let operation = Operation { name: name.into(), queue: HOST, number: self.host.get(HOST) };
        self.execute(&operation, &self.host.clone(), body);
        self.check_alive()
    }

    /// Counts a call, and fails it if the device is lost or a fault is due.
    fn admit(&mut self, name: &str) -> DeviceResult<()> {
        if lock_is_held() {
            let why = "called under one of the runtime's locks, which is a bug in tightfit";
            return Err(self.refuse(name, Refusal::Misuse(why.into())));
        }
        let fault = self.faults.remove(&self.space.usage.calls);
        self.space.usage.calls += 1;
        self.check_alive()?;
        let Some(kind) = fault else { return Ok(()) };
        let message = format!("{name}: injected fault");
        if kind == DeviceErrorKind::Lost {
            self.lose(message.clone());
        }
        Err(DeviceError::new(kind, message))
    }
}

pub(crate) struct Shared {
    machine: Mutex<Machine>,
    /// Signalled when a hold ends, work runs or the device is lost.
    changed: Condvar,
}

impl Shared {
    pub fn new(machine: Machine) -> Self {
        Self { machine: Mutex::new(machine), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Machine> {
        // A kernel's failed assertion must not take the test's destructors down with it.
        self.machine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn leave(&self, mut machine: MutexGuard<'_, Machine>) {
        let trash = std::mem::take(&mut machine.trash);
        let has_sleepers = machine.schedule.sleepers > 0;
        drop(machine);
        if has_sleepers {
            self.changed.notify_all();
        }
        drop(trash);
    }

    /// For the test's own controls, which are not calls of the driver.
    pub fn control<T>(&self, action: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.lock();
        let result = action(&mut machine);
        self.leave(machine);
        result
    }

    /// A call of the driver.
    pub fn call<T>(
        &self,
        name: &str,
        action: impl FnOnce(&mut Machine) -> Outcome<T>,
    ) -> DeviceResult<T> {
        self.control(|machine| {
            machine.admit(name)?;
            action(machine).map_err(|refusal| machine.refuse(name, refusal))
        })
    }

    /// Runs work until all that `point` follows is done. Sleeps while a hold is in the way.
    pub fn run_until(&self, point: &Clock, queue: usize) -> DeviceResult<()> {
        let mut machine = self.lock();
        while machine.lost.is_none() && !machine.observe(point, queue) {
            if !machine.step_any() {
                machine.schedule.sleepers += 1;
                machine = self.changed.wait(machine).unwrap_or_else(PoisonError::into_inner);
                machine.schedule.sleepers -= 1;
            }
        }
        let result = machine.check_alive();
        self.leave(machine);
        result
    }
}
