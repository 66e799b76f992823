//! A figure with its peak and the sum of its rises.

use super::addr::raise;

/// For bindings.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Tally {
    pub now: u64,
    pub peak: u64,
    pub total: u64,
}

impl Tally {
    #[inline(always)]
    pub(crate) fn add(&mut self, amount: u64) {
        (self.now, self.total) = (self.now + amount, self.total.wrapping_add(amount));
        raise(&mut self.peak, self.now);
    }

    pub(crate) fn set(&mut self, now: u64) {
        self.add(now.saturating_sub(self.now));
        self.now = now;
    }

    pub(crate) fn reset_peak(&mut self) {
        self.peak = self.now;
    }
}
