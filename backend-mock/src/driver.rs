//! The one door through which calls reach the machine, from any thread.
//!
//! Every call of the driver is counted there, and may be failed. No value of the user's is dropped
//! under the lock, and each is dropped by the thread that finished with it. So a thread that only
//! creates, maps, unmaps and releases memory never runs a kernel or a destructor of the user's.

use std::sync::PoisonError;
#[cfg(not(loom))]
use std::sync::{Condvar, Mutex, MutexGuard};

// So that a model may switch threads around every backend call.
#[cfg(loom)]
use loom::sync::{Condvar, Mutex, MutexGuard};
use tightfit_core::backend::DeviceResult;

use crate::clock::{Clock, Epoch};
use crate::error::CallResult;
use crate::machine::Machine;

struct State {
    machine: Machine,
    /// The threads that wait for `Driver::changed`.
    sleepers: usize,
}

pub(crate) struct Driver {
    state: Mutex<State>,
    /// Signalled when a hold ends, work runs or the device is lost.
    changed: Condvar,
}

impl Driver {
    pub fn new(machine: Machine) -> Self {
        Self { state: Mutex::new(State { machine, sleepers: 0 }), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A kernel's failed assertion must not take the test's destructors down with it.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        let deferred = std::mem::take(&mut state.machine.deferred_drops);
        let has_sleepers = state.sleepers > 0;
        drop(state);
        if has_sleepers {
            self.changed.notify_all();
        }
        drop(deferred);
    }

    /// For the test's own controls, which are not calls of the driver.
    pub fn control<T>(&self, action: impl FnOnce(&mut Machine) -> T) -> T {
        let mut state = self.lock();
        let result = action(&mut state.machine);
        self.unlock(state);
        result
    }

    /// A call of the driver.
    pub fn call<T>(
        &self,
        name: &str,
        action: impl FnOnce(&mut Machine) -> CallResult<T>,
    ) -> DeviceResult<T> {
        self.control(|machine| {
            machine.begin_call(name)?;
            action(machine).map_err(|error| machine.fail(name, error))
        })
    }

    /// Runs work until the operation `epoch`, whose clock is `clock`, has run. Sleeps while a hold
    /// is in the way.
    pub fn run_until(&self, epoch: Epoch, clock: &Clock) -> DeviceResult<()> {
        let mut state = self.lock();
        while state.machine.check_alive().is_ok() && !state.machine.observe(epoch, clock) {
            if state.machine.step_any() {
                continue;
            }
            if state.machine.deferred_drops.is_empty() {
                state.sleepers += 1;
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.sleepers -= 1;
            } else {
                self.unlock(state);
                state = self.lock();
            }
        }
        let result = state.machine.check_alive();
        self.unlock(state);
        result
    }
}
