//! Blocks that grow in place. Each has a range of its own, which is a span in the heap that never enters
//! a free list. Its pages lie side by side from the start.
//!
//! ```text
//!  range   |####|####|##..|....|....|              # needed   . spare   blank: no page
//! ```
//!
//! Spare pages stay mapped, for the block itself or for the next one of its maximum, until the pool wants
//! the memory. They are then released, since an address of this range must never be another block's.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::{Arena, Header, Owner, Paged, Plan, Room, Step, Want};
use crate::base::addr::{Span, round_down, round_up};
use crate::heap::ChunkId;
use crate::order::lanes::LaneId;
use crate::order::timeline::{Fence, Users};
use crate::vm::{Page, Release, Residency};

/// A page is this fraction of its block, which bounds what the last one wastes, or this of one step.
const PAGES_IN_BLOCK: u64 = 64;
const PAGES_IN_STEP: u64 = 8;
/// Nothing is taken ahead of need beyond this fraction of what the limit leaves.
const AHEAD_SHARE: u64 = 64;

pub(crate) struct Growable {
    range: Span,
    /// The bytes that have pages, and those of them that the block needs.
    mapped: u64,
    needed: u64,
    /// Who may still use the rest.
    users: Users,
    /// `None` once it has been dropped.
    chunk: Option<ChunkId>,
}

/// By address.
#[derive(Default)]
pub(crate) struct Growables(BTreeMap<u64, Growable>);

impl Growables {
    pub fn mapped(&self) -> u64 {
        self.0.values().map(|block| block.mapped).sum()
    }
}

impl Arena {
    /// Claims a new range, or that of a dropped block.
    pub fn open_growable(&mut self, range: Span, lane: LaneId) -> ChunkId {
        let id = self.lists.heap.add_span(range);
        let fresh = Growable { range, mapped: 0, needed: 0, users: Users::default(), chunk: None };
        self.growables.0.entry(range.start).or_insert(fresh).chunk = Some(id);
        self.claim(id, Header { lane, owner: Owner::Growable, ..Header::default() })
    }

    /// The range of this size with the most pages, among those of dropped blocks that are accepted.
    pub fn dropped_range(&self, size: u64, accept: impl Fn(&Users) -> bool) -> Option<Span> {
        let dropped = self.growables.0.values().filter(|block| block.chunk.is_none());
        let fits = dropped.filter(|block| block.range.len() == size && accept(&block.users));
        let is_on_host = |page: Page| page.residency() == Some(Residency::Host);
        let fits = fits.filter(|block| !self.table.pages().within(block.range).any(is_on_host));
        fits.max_by_key(|block| block.mapped).map(|block| block.range)
    }

    /// Says that a block needs `bytes`. If it has too few pages for that, returns how many bytes more.
    /// `users` are those who may use what it gives up.
    pub fn need(&mut self, addr: u64, bytes: u64, users: Option<Users>) -> Result<(), u64> {
        let Some(block) = self.growables.0.get_mut(&addr) else { return Ok(()) };
        (bytes <= block.mapped).then_some(()).ok_or_else(|| bytes - block.mapped)?;
        block.needed = bytes;
        // A graph that still lives is among them again.
        if let Some(Users { fences, graphs }) = users {
            block.users.fences = Fence::latest(
                block.users.fences.iter().chain(&fences).filter(|fence| !fence.is_done()),
            );
            block.users.graphs = graphs;
        }
        Ok(())
    }

    /// Follows the last `need`, for a block that is no longer registered.
    pub fn close_growable(&mut self, id: ChunkId) {
        let (addr, lane) = (self.heap()[id].addr, self.heap()[id].header.lane);
        self.growables.0.entry(addr).and_modify(|block| block.chunk = None);
        self.lists.lanes[lane].unpin();
        self.lists.heap.remove_span(id);
    }

    pub fn add_to_growable(&mut self, addr: u64, pages: Vec<Page>) {
        let bytes: u64 = pages.iter().map(|page| page.home.len()).sum();
        self.growables.0.entry(addr).and_modify(|block| block.mapped += bytes);
        pages.into_iter().for_each(|page| self.table.add_page(page));
    }

    fn spare_of(&self, block: &Growable) -> Span {
        let start = block.range.start;
        self.table.pages().inner(Span { start: start + block.needed, end: start + block.mapped })
    }

    /// The blocks that have something to give back.
    fn with_spare(&self) -> impl Iterator<Item = &Growable> {
        let all = self.growables.0.values();
        all.filter(|block| block.chunk.is_none() || self.spare_of(block).len() > 0)
    }

    pub fn spare_users(&self) -> impl Iterator<Item = &Users> {
        self.with_spare().map(|block| &block.users)
    }

    /// Queues the release of spare pages that nobody uses any more, until that is `most` bytes, and of
    /// the dropped ranges that have none. Returns the bytes.
    pub fn release_spare(&mut self, most: u64) -> u64 {
        let idle = self.with_spare().filter(|block| block.users.are_done());
        let idle = Vec::from_iter(idle.map(|block| (block.range.start, self.spare_of(block))));
        let mut released = 0;
        for (addr, spare) in idle {
            let end =
                Span { start: spare.end.saturating_sub(most.saturating_sub(released)), ..spare };
            let span = self.table.pages().outer(end.intersect(spare));
            if span.len() > 0 {
                self.table.release_pages(span);
            }
            let Some(block) = self.growables.0.get_mut(&addr) else { continue };
            block.mapped -= span.len();
            block.users = Users::default();
            if block.chunk.is_none() && block.mapped == 0 {
                self.table.enqueue([Release::Range(block.range)]);
                self.growables.0.remove(&addr);
            }
            released += span.len();
        }
        released
    }

    /// The end of a pool. Their ranges go after all pages.
    pub fn growable_ranges(&self) -> impl Iterator<Item = (Span, &Users)> {
        self.growables.0.values().map(|block| (block.range, &block.users))
    }
}

impl Paged {
    /// How many bytes the pool should give back before a block grows by `bytes`, to keep the slack.
    pub fn surplus(&self, arena: &Arena, bytes: u64, room: &Room) -> u64 {
        let (held, target) =
            (arena.table.pages().on_device().now, arena.moves.target(self.slack, room.peak, false));
        (held + bytes).saturating_sub(target).max(bytes.saturating_sub(room.left())).min(bytes)
    }

    /// Like `Source::plan`, for a block that is to have `want.bytes`. With `host`, it may overflow.
    pub fn extend(
        &self,
        arena: &mut Arena,
        addr: u64,
        want: &Want,
        (room, host): (&Room, Option<&Room>),
    ) -> Plan {
        let is_served = arena.need(addr, want.bytes, None).is_ok();
        let Some(&Growable { range, mapped, chunk: Some(id), .. }) = arena.growables.0.get(&addr)
        else {
            return Plan::Stuck;
        };
        if is_served {
            return Plan::Claimed(id);
        }
        let missing = round_up(want.bytes - mapped, self.granule);
        let page_size =
            self.page_size.unwrap_or((mapped / PAGES_IN_BLOCK).max(missing / PAGES_IN_STEP));
        let page_size = round_down(page_size, self.granule).max(self.granule);
        let left = round_down(room.left(), self.granule);
        let ahead = if room.was_refused {
            0
        } else {
            page_size.min(round_down(left / AHEAD_SHARE, self.granule))
        };
        let (size, room, residency) = match host {
            Some(host) if left == 0 => (missing, host, Residency::Host),
            Some(host) if left + host.left() >= missing => {
                (missing.min(left), room, Residency::Device)
            }
            _ => (missing.max(ahead), room, Residency::Device),
        };
        let span = Span::at(addr + mapped, size).intersect(range);
        room.step(span.len(), || Step::Extend { addr, span, page_size, residency })
    }
}
