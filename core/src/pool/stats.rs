//! The figures that are always kept.

use core::fmt;

use super::Pool;
use crate::base::addr::ByteSize;

/// A runtime's figures at one moment. Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Stats {
    /// Allocations ever made.
    pub allocations: u64,
    /// Allocations not yet freed.
    pub live_allocations: u64,
    /// In live allocations, each rounded up as its allocator does: by default to 256.
    pub in_use: u64,
    /// In live allocations, as asked for.
    pub requested: u64,
    /// Freed, but not yet reusable even by the stream that allocated it, because another stream or
    /// a graph may still use it, or it is in quarantine.
    pub pending: u64,
    /// Taken from the device.
    pub reserved: u64,
    /// Ever taken from the device, whether or not it was given back.
    pub total_reserved: u64,
    /// The highest `live_allocations`. Peaks count from the last reset.
    pub peak_live_allocations: u64,
    /// The highest `in_use`.
    pub peak_in_use: u64,
    /// The highest `requested`.
    pub peak_requested: u64,
    /// The highest `pending`.
    pub peak_pending: u64,
    /// The highest `reserved`.
    pub peak_reserved: u64,
    /// The largest allocation since the last reset, rounded up.
    pub largest_allocation: u64,
    /// The largest free block outside private pools.
    pub largest_free_block: u64,
    /// The limit on `reserved`, if one was set.
    pub limit: Option<u64>,
}

/// Peaks rarely rise once a job is warm, so a branch costs less than always storing.
#[inline(always)]
pub(super) fn raise(peak: &mut u64, now: u64) {
    if now > *peak {
        *peak = now;
    }
}

impl Stats {
    /// Counts a block of `size` for a request of `bytes`.
    #[inline(always)]
    pub(crate) fn admit(&mut self, size: u64, bytes: u64) {
        self.allocations += 1;
        self.live_allocations += 1;
        self.in_use += size;
        self.requested += bytes;
        raise(&mut self.peak_live_allocations, self.live_allocations);
        raise(&mut self.peak_in_use, self.in_use);
        raise(&mut self.peak_requested, self.requested);
        raise(&mut self.largest_allocation, size);
    }

    #[inline(always)]
    pub(crate) fn dismiss(&mut self, size: u64, bytes: u64) {
        self.live_allocations -= 1;
        self.in_use -= size;
        self.requested -= bytes;
    }

    pub(crate) fn add_pending(&mut self, bytes: u64) {
        self.pending += bytes;
        raise(&mut self.peak_pending, self.pending);
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.peak_live_allocations = self.live_allocations;
        self.peak_in_use = self.in_use;
        self.peak_requested = self.requested;
        self.peak_pending = self.pending;
        self.peak_reserved = self.reserved;
        self.largest_allocation = 0;
    }

    /// Changes with every free.
    pub(super) fn frees(&self) -> u64 {
        self.allocations - self.live_allocations
    }

    pub(super) fn add_reserved(&mut self, bytes: u64) {
        self.reserved += bytes;
        self.total_reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, now, peak) in [
            ("requested", self.requested, self.peak_requested),
            ("in use", self.in_use, self.peak_in_use),
            ("pending", self.pending, self.peak_pending),
            ("reserved", self.reserved, self.peak_reserved),
        ] {
            writeln!(f, "{name:<12}{} (peak {})", ByteSize(now), ByteSize(peak))?;
        }
        if let Some(limit) = self.limit {
            writeln!(f, "limit       {}", ByteSize(limit))?;
        }
        let (live, peak, all) =
            (self.live_allocations, self.peak_live_allocations, self.allocations);
        writeln!(f, "allocations {live} live (peak {peak}), {all} in all")?;
        let (used, free) = (ByteSize(self.largest_allocation), ByteSize(self.largest_free_block));
        write!(f, "largest     {used} allocated, {free} free")
    }
}

impl Pool {
    pub fn stats(&self) -> Stats {
        let stats = self.state.with(|state| Stats {
            largest_free_block: state.largest_shared_block(),
            ..state.stats
        });
        self.pooled.as_ref().map_or(stats, |pooled| pooled.restate(stats))
    }

    pub fn reset_peaks(&self) {
        self.state.with(|state| state.stats.reset_peaks());
        self.pooled.iter().for_each(|pooled| pooled.reset_peak());
    }
}
