//! A framework's blocks, counted apart from the rest of the pool, and by size as PyTorch does.

use crate::base::addr::mib;
use crate::base::tally::Tally;

const SMALL: u64 = mib(1);

/// For bindings.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    pub blocks: Tally,
    pub in_use: Tally,
    pub requested: Tally,
}

/// Of all blocks, of those up to 1 MiB, and of the larger ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct Account(pub [Usage; 3]);

impl Account {
    #[inline(always)]
    pub(super) fn add(&mut self, bytes: u64, size: u64) {
        for class in Self::classes(size) {
            let Usage { blocks, in_use, requested } = &mut self.0[class];
            blocks.add(1);
            in_use.add(size);
            requested.add(bytes);
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, bytes: u64, size: u64) {
        for class in Self::classes(size) {
            let Usage { blocks, in_use, requested } = &mut self.0[class];
            blocks.now -= 1;
            in_use.now -= size;
            requested.now -= bytes;
        }
    }

    #[inline(always)]
    fn classes(size: u64) -> [usize; 2] {
        [0, if size <= SMALL { 1 } else { 2 }]
    }

    fn tallies(&mut self) -> impl Iterator<Item = &mut Tally> {
        self.0.iter_mut().flat_map(|all| [&mut all.blocks, &mut all.in_use, &mut all.requested])
    }

    pub(super) fn reset_peaks(&mut self) {
        self.tallies().for_each(Tally::reset_peak);
    }

    /// Adds another shard's.
    pub(super) fn merge(mut self, mut other: Self) -> Self {
        for (own, Tally { now, peak, total }) in self.tallies().zip(other.tallies()) {
            *own = Tally { now: own.now + *now, peak: own.peak + *peak, total: own.total + *total };
        }
        self
    }
}
