//! The sources that take plain regions from the driver. A region goes back when all of it is free.
//!
//! | Source | Kind | A new block is |
//! |---|---|---|
//! | `Regions` | `best-fit` without virtual memory | Cut from the best fit |
//! | `SizeClasses` | `region` | A free one of its very size, or carved from the rest of a region |
//! | `Direct` | `cuda-malloc`, `cuda-malloc-async` | A region of its own |

use super::lists::DEVICE_TIERS;
use super::source::Rounding;
use super::{Arena, Plan, Retention, Room, Source, Step, Want};
use crate::base::addr::{MAX_CAPACITY, QUANTUM, kib, mib, round_down, round_up};
use crate::heap::ChunkId;
use crate::order::lanes::{CLEAN, LaneId, VACANT};
use crate::vm::Tier;

/// Plans a region of at least `least` bytes, and of `usual` if there is room.
fn add_region(room: &Room, granule: u64, least: u64, usual: u64, lane: LaneId) -> Plan {
    let least = round_up(least, granule);
    let usual = if room.was_refused { 0 } else { round_down(usual.min(room.left()), granule) };
    room.step(least, || Step::Region { size: least.max(usual), lane })
}

pub(crate) struct Regions {
    pub granule: u64,
}

impl Regions {
    /// Small requests share a region of this size, unless the pool or its limit is small.
    const SHARED: u64 = mib(20);
    const DEPTH: usize = 64;
}

impl Source for Regions {
    fn plan(&self, arena: &mut Arena, want: &Want, room: &Room) -> Plan {
        // Drivers align a region to a granule, but the contract promises less.
        let given = if room.has_grown { QUANTUM } else { self.granule };
        let least = want.size + want.align.saturating_sub(given);
        let fit = arena.take_aligned(want, Tier::Large).or_else(|| {
            let (least, depth) =
                if room.is_last_resort { (0, usize::MAX) } else { (want.size / 8, Self::DEPTH) };
            arena.holes.find(&arena.lists, want, DEVICE_TIERS, (least, depth));
            arena.take_run(want)
        });
        let usual = Self::SHARED.min(room.ceiling / 512).min(room.reserved / 4);
        let grow = || add_region(room, self.granule, least, usual, want.destination());
        fit.map_or_else(grow, Plan::Claimed)
    }

    fn release_clean(&self, arena: &mut Arena) {
        arena.release_idle_regions(self.granule);
    }

    fn splits(&self) -> bool {
        true
    }
}

pub(crate) struct SizeClasses {
    pub granule: u64,
}

impl SizeClasses {
    /// What is taken from the driver at a time, unless the limit is small or the request larger.
    const REGION: u64 = mib(64);

    /// The class that holds `size`, which is at least 256.
    fn class_of(size: u64) -> u64 {
        match size {
            _ if size <= kib(64) => size.next_power_of_two(),
            ..=MAX_CAPACITY => round_up(size, size.next_power_of_two() / 16),
            _ => size,
        }
    }
}

impl Source for SizeClasses {
    fn take(&self, arena: &mut Arena, want: &Want) -> Option<ChunkId> {
        arena.take_whole(want, want.lane).or_else(|| arena.take_whole(want, CLEAN))
    }

    fn plan(&self, arena: &mut Arena, want: &Want, room: &Room) -> Plan {
        let fit = self.take(arena, want).or_else(|| arena.take_whole(want, VACANT));
        let usual = Self::REGION.min(room.ceiling / 8);
        fit.map_or_else(|| add_region(room, self.granule, want.size, usual, VACANT), Plan::Claimed)
    }

    fn rounding(&self, quantum: u64) -> Rounding {
        Rounding { unit: quantum, class: Some(Self::class_of) }
    }
}

pub(crate) struct Direct {
    /// What the driver needs a size to be a multiple of.
    pub step: u64,
    pub retention: Retention,
}

impl Source for Direct {
    fn take(&self, arena: &mut Arena, want: &Want) -> Option<ChunkId> {
        want.is_private.then(|| arena.take_whole(want, want.lane))?
    }

    fn plan(&self, arena: &mut Arena, want: &Want, room: &Room) -> Plan {
        if let Some(id) = self.take(arena, want) {
            return Plan::Claimed(id);
        }
        // A block that is never reused can end at the last requested byte, where a sanitizer sees an
        // overrun. Only if the driver's next region cannot start inside its rounded size, though.
        let exact = round_up(want.bytes, self.step);
        let is_exact = !want.is_private && round_up(exact, QUANTUM) == want.size;
        room.step(want.size, || Step::Block { size: if is_exact { exact } else { want.size } })
    }

    fn rounding(&self, quantum: u64) -> Rounding {
        Rounding { unit: quantum.max(self.step), class: None }
    }

    fn retention(&self) -> Retention {
        self.retention
    }
}
