//! Keeps work away from memory whose pages are changing, or absent.
//!
//! Work is queued with a *pass*, and whoever changes the pages first waits until there is none. One
//! thread at a time may close a gate or put it to sleep.

use core::task::Poll;

use crate::base::sync::Lock;
use crate::base::wait::{Waiters, block_on};

#[derive(Default)]
struct State {
    passes: usize,
    /// It is closed from when there is no pass. A thread that has one may need a second.
    is_closing: bool,
    is_asleep: bool,
    era: u64,
    waiters: Waiters,
}

impl State {
    /// `None` while it is closed. Then whether a pass was given, with its era.
    fn admit(&mut self) -> Option<Option<u64>> {
        (!self.is_closing || self.passes > 0).then(|| {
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

    /// Waits while it is closed. `None` if it is asleep.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let era = self.0.with(State::admit).unwrap_or_else(|| self.wait_for(State::admit));
        era.map(|era| Pass { gate: self, era })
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
        self.gate.change(|state| state.passes -= 1);
    }
}
