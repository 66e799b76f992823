//! Headroom for blocks that grow by allocate, copy and free, as a KV cache does.
//!
//! Each such block is a little too large for the hole that its predecessor leaves, so exact fit
//! scatters them. If each keeps a little more of its hole than it needs, they take each other's places
//! for many steps. Headroom plays no part in choosing the hole, so it causes no miss by itself.

use crate::base::addr::{MAX_QUANTUM, round_down};

/// Headroom is at most this fraction of a block, and a block has *grown* if it gained at most this.
const HEADROOM: u64 = 64;
const GROWTH: u64 = 32;
/// A block that lived for no more allocations than this was an operand, and not a predecessor.
const TEMPORARY: u64 = 4;
/// A growth adds this to a score, and each allocation takes one off. Sizes that are close by chance
/// seldom reach the threshold.
const POINTS: u64 = 8;
const THRESHOLD: u64 = 32 * POINTS;
/// Headroom ends when nothing has grown for this many allocations.
const MEMORY: u64 = 4096;

#[derive(Default)]
pub(crate) struct Headroom {
    /// Bit n is set if blocks of 2^n bytes and up to twice that get headroom.
    octaves: u64,
    /// The latest request, if nothing was freed since.
    latest: u64,
    score: u64,
    /// The count of allocations at the last growth.
    scored_at: u64,
    is_paused: bool,
    /// Whether a live block may have some.
    is_given: bool,
}

impl Headroom {
    /// Notes a request, and returns whether it can do without `pad`.
    #[inline(always)]
    pub fn note_request(&mut self, size: u64) -> bool {
        self.latest = size;
        !self.is_on()
    }

    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.octaves != 0
    }

    /// The most that a request of `size` may keep.
    pub fn pad(&mut self, size: u64) -> u64 {
        self.note_request(size);
        let is_growing = self.octaves >> (size | 1).ilog2() & 1;
        size.saturating_add(round_down(size / HEADROOM, MAX_QUANTUM) * is_growing)
    }

    /// Notes the free of a block that was asked for with `size`. `clock` gives the count of allocations
    /// since then, and in all.
    #[inline(always)]
    pub fn note_free(&mut self, size: u64, clock: impl FnOnce() -> (u64, u64)) {
        let successor = core::mem::take(&mut self.latest);
        if successor.wrapping_sub(size + 1) < size / GROWTH {
            self.note_growth(size, successor, clock());
        }
    }

    #[cold]
    fn note_growth(&mut self, from: u64, to: u64, (age, allocations): (u64, u64)) {
        if to >= HEADROOM * MAX_QUANTUM && age > TEMPORARY {
            let score = self.score.saturating_sub(allocations - self.scored_at) + POINTS;
            (self.score, self.scored_at) = (score.min(4 * THRESHOLD), allocations);
            if score > THRESHOLD && !self.is_paused {
                self.octaves |= 1 << from.ilog2() | 1 << to.ilog2();
                self.is_given = true;
            }
        }
    }

    /// Follows a miss. While memory `is_short`, no block gets headroom.
    pub fn review(&mut self, is_short: bool, allocations: u64) {
        self.is_paused = is_short;
        if is_short || allocations - self.scored_at > MEMORY {
            self.octaves = 0;
        }
    }

    /// Pauses, and returns whether there may be any to take back.
    pub fn revoke(&mut self) -> bool {
        (self.octaves, self.is_paused) = (0, true);
        core::mem::take(&mut self.is_given)
    }
}
