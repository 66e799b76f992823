//! Keeps work away from memory whose pages are changing, or absent.
//!
//! Work is queued with a *pass*, and whoever changes the pages first waits until there is none. One
//! thread at a time may close a gate or put it to sleep.

use core::task::Poll;

use crate::base::sync::{Hook, Lock};
use crate::base::wait::{Waiters, block_on};

/// Changes the count of this thread's passes, and returns whether it may hold any.
#[cfg(all(feature = "std", not(loom)))]
fn count_passes(change: isize) -> bool {
    std::thread_local!(static HELD: core::cell::Cell<isize> = const { core::cell::Cell::new(0) });
    HELD.set(HELD.get() + change);
    HELD.get() > 0
}

/// Without thread-locals, any thread may.
#[cfg(not(all(feature = "std", not(loom))))]
fn count_passes(_: isize) -> bool {
    true
}

#[derive(Default)]
struct State {
    passes: usize,
    /// Only a thread that has a pass gets another, which it may need to finish.
    is_closing: bool,
    is_asleep: bool,
    era: u64,
    waiters: Waiters,
}

impl State {
    /// `None` while it is closed. Then whether a pass was given, with its era.
    fn admit(&mut self) -> Option<Option<u64>> {
        (!self.is_closing || (self.passes > 0 && count_passes(0))).then(|| {
            self.passes += usize::from(!self.is_asleep);
            (!self.is_asleep).then_some(self.era)
        })
    }
}

#[derive(Default)]
pub(crate) struct Gate(Lock<State>);

pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    /// How often the memory's contents have been discarded.
    pub era: u64,
}

impl Gate {
    pub fn is_asleep(&self) -> bool {
        self.0.with(|state| state.is_asleep)
    }

    /// `None` while it sleeps.
    pub fn era(&self) -> Option<u64> {
        self.0.with(|state| (!state.is_asleep).then_some(state.era))
    }

    /// Waits while it is closed. `None` if it is asleep, or for a visitor, whose thread has closed it.
    pub fn enter(&self) -> Option<Pass<'_>> {
        self.enter_unless(|| false)
    }

    /// The same, and `None` if it would have to wait and `declines`.
    pub fn enter_unless(&self, declines: impl FnOnce() -> bool) -> Option<Pass<'_>> {
        let wait = || match Hook::Visitor.is_running() || declines() {
            true => None,
            false => self.wait_for(State::admit),
        };
        let era = self.0.with(State::admit).unwrap_or_else(wait)?;
        count_passes(1);
        Some(Pass { gate: self, era })
    }

    /// Runs `section` while there is no pass. Who wants one waits.
    pub fn while_closed<T>(&self, section: impl FnOnce() -> T) -> T {
        self.change(|state| state.is_closing = true);
        let _open = crate::base::OnDrop(|| self.change(|state| state.is_closing = false));
        self.await_passes();
        section()
    }

    /// Refuses new passes, and waits for those that are out.
    pub fn fall_asleep(&self) {
        self.change(|state| state.is_asleep = true);
        self.await_passes();
    }

    pub fn note_discard(&self) {
        self.change(|state| state.era += 1);
    }

    pub fn wake(&self) {
        self.change(|state| state.is_asleep = false);
    }

    fn await_passes(&self) {
        self.wait_for(|state| (state.passes == 0).then_some(()));
    }

    fn wait_for<T>(&self, find: impl Fn(&mut State) -> Option<T>) -> T {
        let poll = |state: &mut State, waker: &_| -> Poll<T> {
            let found = find(state);
            state.waiters.poll(found, waker)
        };
        block_on(|waker| self.0.with(|state| poll(state, waker)))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let waiters = self.0.with(|state| {
            change(state);
            state.waiters.take()
        });
        waiters.wake();
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        count_passes(-1);
        self.gate.change(|state| state.passes -= 1);
    }
}
