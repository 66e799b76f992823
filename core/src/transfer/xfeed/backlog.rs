//! An infeed's books of how far the host is ahead of the device.
//!
//! A *large* item is uploaded when it is pushed. A *small* one is copied by its consumer's stream,
//! because the early upload would cost more than it saves.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::base::addr::{kib, mib};
use crate::host::HostBuffer;
use crate::order::timeline::Fence;

/// Below this, a copy takes the consumer's stream less time than waiting for another stream would.
pub(super) const SMALL: u64 = kib(64);
/// Up to here, an early upload and the copy out of it take longer than one upload to the target.
pub(super) const SMALL_IF_COPIED_OUT: u64 = mib(8) + 1;
/// How much in small items the host may take before their streams have reached them. Each counts as
/// `SMALL` at least.
const MOST_LAG: u64 = 256 * SMALL;
/// This much of them shares an event.
const LAG_STEP: u64 = MOST_LAG / 4;

/// What is left of a large item that was taken.
pub(super) struct Taken {
    /// On the consumer's stream, behind its wait for the upload.
    pub reached: Fence,
    pub bytes: u64,
    pub staging: Vec<HostBuffer<u8>>,
}

/// The items that were taken and that the device may not have reached, oldest first.
#[derive(Default)]
pub(super) struct Backlog {
    large: VecDeque<Taken>,
    /// With what each adds to `lag`.
    small: VecDeque<(Fence, u64)>,
    lag: u64,
}

impl Backlog {
    pub fn add_large(&mut self, taken: Taken) {
        self.large.push_back(taken);
    }

    /// Returns whether it is time for an event.
    pub fn add_small(&mut self, reached: Fence, bytes: u64) -> bool {
        let (before, weight) = (self.lag, bytes.max(SMALL));
        self.small.push_back((reached, weight));
        self.lag += weight;
        self.lag / LAG_STEP > before / LAG_STEP
    }

    pub fn is_lagging(&self) -> bool {
        self.lag >= MOST_LAG
    }

    /// What a producer that finds no room can wait for. With none, the next pop wakes it.
    pub fn next_fence(&self) -> Option<Fence> {
        let small = self.small.front().map(|(fence, _)| fence).filter(|_| self.is_lagging());
        small.or_else(|| self.large.front().map(|taken| &taken.reached)).cloned()
    }

    /// The caller drops both outside the lock.
    pub fn take_reached(&mut self) -> (Vec<Taken>, Vec<(Fence, u64)>) {
        let large = self.large.iter().take_while(|taken| taken.reached.is_done()).count();
        let small = self.small.iter().take_while(|(fence, _)| fence.is_done()).count();
        let small: Vec<_> = self.small.drain(..small).collect();
        self.lag -= small.iter().map(|(_, weight)| weight).sum::<u64>();
        (self.large.drain(..large).collect(), small)
    }
}
