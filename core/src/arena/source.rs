//! The one interface behind which the kinds of allocator differ.

use alloc::vec::Vec;

use super::{Arena, Paged};
use crate::base::addr::{QUANTUM, Span, round_up, round_up_size};
use crate::heap::ChunkId;
use crate::order::lanes::{CLEAN, LaneId};
use crate::vm::{Page, Residency, Tier};

/// What a request needs of an arena.
#[derive(Clone, Copy, Default)]
pub(crate) struct Want {
    /// Rounded as the source does.
    pub size: u64,
    /// Before any rounding that the driver does not need.
    pub bytes: u64,
    pub align: u64,
    pub lane: LaneId,
    /// A graph keeps its addresses for good and runs at any time, so a private pool takes only clean
    /// memory, at its home address.
    pub is_private: bool,
    /// A guarded block is larger than its predecessor without having grown, so it gets no headroom.
    pub has_margins: bool,
    /// This much of it is to go to the host even if the device has room.
    pub on_host: u64,
    /// The address of a growable block that is to have `bytes`, and lacks `size` for that.
    pub extends: Option<u64>,
}

impl Want {
    /// Where new memory goes, and waits for the next attempt.
    pub(super) fn destination(&self) -> LaneId {
        if self.is_private { CLEAN } else { self.lane }
    }
}

/// What is open to a request. A refusal from the device narrows it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    /// The most that may be reserved, and what is, in all arenas together.
    pub ceiling: u64,
    pub reserved: u64,
    /// Whether the user has set a limit below the capacity, and so expects memory to be short.
    pub is_limited: bool,
    pub may_move: bool,
    /// After a refusal, nothing is taken ahead of need.
    pub was_refused: bool,
    /// Whether a region was taken already, and lacked the request's alignment or went to another.
    pub has_grown: bool,
    /// Only then is every hole looked at.
    pub is_last_resort: bool,
    /// Without the turn, no step can be begun.
    pub has_turn: bool,
    /// How many allocations the arena has served, and how many of them were freed.
    pub allocations: u64,
    pub frees: u64,
    /// The most that its blocks have needed since the last trim, this request included.
    pub peak: u64,
}

impl Room {
    pub(super) fn left(&self) -> u64 {
        self.ceiling.saturating_sub(self.reserved)
    }

    /// Begins a step that takes `bytes` more, if they fit and this thread has the turn.
    pub(super) fn step(&self, bytes: u64, begin: impl FnOnce() -> Step) -> Plan {
        match () {
            () if bytes > self.left() => Plan::Stuck,
            () if self.has_turn => Plan::Step(begin()),
            () => Plan::NeedsTurn,
        }
    }
}

pub(crate) enum Plan {
    Claimed(ChunkId),
    Step(Step),
    NeedsTurn,
    /// Nothing more can be done with the memory that is within reach.
    Stuck,
}

/// Driver calls that bring a request closer to being served.
pub(crate) enum Step {
    /// Addresses for a later growth of at least `least` bytes.
    Range { least: u64, wanted: u64, tier: Tier },
    /// Pages for a chunk that is taken out of the vacant lane.
    Pages { chunk: ChunkId, span: Span, page_size: u64, tier: Tier },
    /// Pages at the end of the growable block at `addr`.
    Extend { addr: u64, span: Span, page_size: u64, residency: Residency },
    /// A view, in which the block starts at `offset`. The chain of its pieces is taken.
    View { pages: Vec<Page>, offset: u64, piece: ChunkId },
    /// A region for this lane.
    Region { size: u64, lane: LaneId },
    /// A region that is the block.
    Block { size: u64 },
}

/// When free memory goes back to the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Retention {
    /// At a trim, or when memory is short.
    UntilTrim,
    /// At the next allocation or synchronization after its work is done.
    UntilIdle,
    /// At once, in stream order.
    None,
}

/// How a request's size is rounded up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rounding {
    pub(super) unit: u64,
    pub(super) class: Option<fn(u64) -> u64>,
}

impl Rounding {
    /// For the size of a live block, of a source without classes.
    #[inline(always)]
    pub fn to_unit(self, bytes: u64) -> u64 {
        round_up_size(bytes, self.unit)
    }

    pub fn apply(self, bytes: u64) -> u64 {
        let size = round_up(bytes, self.unit);
        self.class.map_or(size, |class| class(size))
    }
}

/// A source of memory. It plans under the arena's lock, and so calls nothing.
pub(crate) trait Source: Send + Sync {
    /// Serves a request from a free chunk within its reach, if that is quickly seen.
    fn take(&self, arena: &mut Arena, want: &Want) -> Option<ChunkId> {
        match want.align {
            QUANTUM if !want.has_margins => arena.take(want.lane, want.size),
            _ => arena.take_aligned(want, arena.tier_of(want.size)),
        }
    }

    /// Serves a request from any free memory within its reach, or names the next step towards that.
    fn plan(&self, arena: &mut Arena, want: &Want, room: &Room) -> Plan;

    /// Queues the release of all that is wholly clean.
    fn release_clean(&self, arena: &mut Arena) {
        arena.release_idle_regions(0);
    }

    /// Only pages can lie on the host.
    fn paged(&self) -> Option<&Paged> {
        None
    }

    /// Whether it cuts blocks out of any free bytes. Only such a source has a warm path, and can align.
    fn splits(&self) -> bool {
        false
    }

    fn rounding(&self, quantum: u64) -> Rounding {
        Rounding { unit: quantum, class: None }
    }

    fn retention(&self) -> Retention {
        Retention::UntilTrim
    }
}
