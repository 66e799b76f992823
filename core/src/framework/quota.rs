//! One limit for a pool and for the memory that the program gets from the driver beside it.

use crate::base::addr::mib;
use crate::runtime::Runtime;
use crate::runtime::settings::Settings;

/// A pool with more free memory than this gives it back before the program takes some beside it.
const MOST_IDLE: u64 = mib(32);

/// Each method takes the device's pool, if it has one yet.
#[derive(Debug)]
pub struct Quota {
    capacity: u64,
    limit: Option<u64>,
    overflow: u64,
    /// What is beside the pool: on the device, and overflowed.
    outside: u64,
    outside_on_host: u64,
}

/// What the pool has reserved of the device, and what of that is free.
fn reserved_and_idle(pool: Option<&Runtime>) -> (u64, u64) {
    let stats = pool.map(Runtime::stats).unwrap_or_default();
    let in_use = stats.in_use.saturating_sub(stats.host_in_use);
    (stats.reserved, stats.reserved.saturating_sub(in_use))
}

impl Quota {
    pub fn new(settings: &Settings, capacity: u64) -> Self {
        let (limit, overflow) = settings.limit_and_overflow(capacity);
        Self { capacity, limit, overflow, outside: 0, outside_on_host: 0 }
    }

    pub fn is_limited(&self) -> bool {
        self.limit.is_some()
    }

    pub fn overflows(&self) -> bool {
        self.overflow > 0
    }

    /// The size that the device seems to have. Overflow is no part of it, or a program that sizes
    /// itself would fill the host for nothing.
    pub fn total(&self) -> u64 {
        self.capacity.min(self.limit.unwrap_or(u64::MAX))
    }

    /// What the program can still have of that, while the driver has `left` to give.
    pub fn free(&self, pool: Option<&Runtime>, left: u64) -> u64 {
        let (reserved, idle) = reserved_and_idle(pool);
        (left + idle).min(self.total().saturating_sub(self.outside + reserved - idle))
    }

    /// Leaves the pool what the rest has left of the limit, and of the cap on overflow.
    pub fn apply(&self, pool: Option<&Runtime>) {
        self.apply_to_host(pool);
        if let Some((pool, limit)) = pool.zip(self.limit) {
            // If a trim fails, the pool stays too large, which `charge` sees.
            let _ = pool.apply_limit(limit.saturating_sub(self.outside));
        }
    }

    /// Makes room for memory beside the pool, and counts it. Returns `false` if it would pass the limit.
    pub fn charge(&mut self, pool: Option<&Runtime>, bytes: u64) -> bool {
        let (reserved, idle) = reserved_and_idle(pool);
        let Some(left) = self.total().checked_sub(self.outside.saturating_add(bytes)) else {
            return false;
        };
        if reserved - idle > left {
            return false;
        }
        if let Some(pool) = pool.map(|runtime| &runtime.shared.pool).filter(|_| idle > MOST_IDLE) {
            let _ = pool.observe(pool.release_finished());
        }
        self.outside += bytes;
        self.apply(pool);
        let fits = !self.is_limited() || reserved_and_idle(pool).0 <= left;
        if !fits {
            self.refund(pool, bytes);
        }
        fits
    }

    pub fn refund(&mut self, pool: Option<&Runtime>, bytes: u64) {
        self.outside -= bytes;
        self.apply(pool);
    }

    /// Like `charge`, for pages that overflow.
    pub fn charge_host(&mut self, pool: Option<&Runtime>, bytes: u64) -> bool {
        let taken = self.outside_on_host + pool.map_or(0, |pool| pool.stats().host);
        let fits = bytes <= self.overflow.saturating_sub(taken);
        self.outside_on_host += if fits { bytes } else { 0 };
        self.apply_to_host(pool);
        fits
    }

    pub fn refund_host(&mut self, pool: Option<&Runtime>, bytes: u64) {
        self.outside_on_host -= bytes;
        self.apply_to_host(pool);
    }

    fn apply_to_host(&self, pool: Option<&Runtime>) {
        pool.into_iter().for_each(|pool| pool.shared.pool.set_host_beside(self.outside_on_host));
    }
}
