//! When free pages move, and when the pool grows instead.
//!
//! A move costs tens of microseconds a page, and a warm request tens of nanoseconds. So moves are paid
//! from a budget of driver calls, which allocations refill. It counts calls and not time, so that the
//! same requests are placed the same on any device.

use crate::base::addr::ByteSize;

/// What a new pool may spend: enough for a job that repeats itself to make all its views.
const FULL_BUDGET: u64 = 1400;
const ALLOCATIONS_PER_CALL: u64 = 250;
/// Over the last quarter of the budget, the slack widens by up to this share of the peak. So those
/// calls are kept for the moves that save most. Where blocks grow no view lasts, and it widens from
/// the first call.
const WIDENING: f64 = 0.15;
/// Each call of a move must save this fraction of the peak.
const PEAK_PER_CALL: u64 = 4000;
/// Partly used pages take a pool about a percent past its aim. Up to this percentage that is much of
/// the slack, so the pool aims at half.
const TIGHT: f64 = 2.0;

/// How far reserved memory may pass peak live memory before free pages move instead.
///
/// It is a goal and not a cap: the pool still grows when moving pages cannot serve a request.
/// Without virtual memory it has no effect.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Slack {
    /// This many bytes.
    Bytes(u64),
    /// This share of the peak: `2.0` is two percent.
    Percent(f64),
    /// Pages move only to stay under the limit.
    Unlimited,
}

/// Two percent.
impl Default for Slack {
    fn default() -> Self {
        Self::Percent(2.0)
    }
}

impl core::fmt::Display for Slack {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match self {
            Self::Bytes(bytes) => ByteSize(*bytes).fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Unlimited => f.write_str("unlimited"),
        }
    }
}

#[derive(Default)]
pub(super) struct MoveBudget {
    /// The calls that are not yet earned back, in allocations.
    debt: u64,
    /// The count of allocations when it was last refilled.
    refilled_at: u64,
    total_calls: u64,
}

impl MoveBudget {
    const MAX_DEBT: u64 = FULL_BUDGET * ALLOCATIONS_PER_CALL;

    pub fn total_calls(&self) -> u64 {
        self.total_calls
    }

    pub fn refill(&mut self, allocations: u64) {
        self.debt = self.debt.saturating_sub(allocations - self.refilled_at);
        self.refilled_at = allocations;
    }

    /// The most that may be reserved at this peak before pages move.
    pub fn target(&self, slack: Slack, peak: u64, blocks_grow: bool) -> u64 {
        let spent = self.debt as f64 / Self::MAX_DEBT as f64;
        let widened = if blocks_grow { spent } else { (spent * 4.0 - 3.0).max(0.0) };
        let widening = (peak as f64 * WIDENING * widened) as u64;
        (peak + widening).saturating_add(match slack {
            Slack::Bytes(bytes) => bytes,
            Slack::Percent(percent @ ..=TIGHT) => (peak as f64 * percent / 200.0) as u64,
            Slack::Percent(percent) => (peak as f64 * percent / 100.0) as u64,
            Slack::Unlimited => u64::MAX,
        })
    }

    /// Whether a move of `calls` is worth it, to reserve `saved` bytes less.
    pub fn allows(&self, calls: u64, saved: u64, peak: u64) -> bool {
        self.debt + calls * ALLOCATIONS_PER_CALL <= Self::MAX_DEBT
            && saved >= calls * (peak / PEAK_PER_CALL)
    }

    /// A move that the limit forces is made whatever is left.
    pub fn spend(&mut self, calls: u64) {
        self.total_calls += calls;
        self.debt = Self::MAX_DEBT.min(self.debt + calls * ALLOCATIONS_PER_CALL);
    }
}
