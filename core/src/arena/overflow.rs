//! Serves a request that the device cannot hold, with host pages for the part that is missing.
//!
//! ```text
//!  host     |####|#...|....|####|             device   |####|....|####|..##|
//!                  ^^^ ^^^^                                  ^^^^      ^^
//!  view          |#...|....|....|..##|        the host's part comes first, and is exact to the byte
//! ```

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::holes::Holes;
use super::lists::{DEVICE_TIERS, TIERS};
use super::paged::{DEPTHS, begin_view};
use super::stitch::choose_pieces;
use super::{Arena, Paged, Plan, Room, Want};
use crate::base::addr::{Span, round_down, round_up};
use crate::vm::{Hole, Tier};

/// A host page is this fraction of what the arena has on the device. So few bytes are lost in those
/// that are partly used, and a view needs few calls.
const PAGES_IN_POOL: u64 = 1024;

impl Paged {
    pub(super) fn host_page_size(&self, arena: &Arena) -> u64 {
        let own = arena.table.pages().on_device().now / PAGES_IN_POOL;
        round_up(self.page_size.unwrap_or(own).max(1), self.granule)
    }

    fn find(&self, arena: &Arena, want: &Want, tiers: &[Tier]) -> Holes {
        let mut holes = Holes::default();
        holes.find(&arena.lists, want, tiers, (self.granule / 2, DEPTHS[1]));
        holes
    }

    /// The pieces of free device pages that make up `bytes`, each from the start of a page; or else
    /// how many bytes are missing.
    fn device_pieces(&self, arena: &Arena, want: &Want, bytes: u64) -> Result<Vec<Hole>, u64> {
        let (mut holes, pages) = (self.find(arena, want, DEVICE_TIERS), arena.table.pages());
        holes.runs.retain_mut(|run| {
            run.span.start = pages.inner(run.span).start;
            run.span.len() > 0
        });
        match choose_pieces(pages, &mut holes, bytes) {
            0 => Ok(holes.pieces),
            missing => Err(missing),
        }
    }

    /// The same for host pages, with each piece up to the end of a page.
    fn host_pieces(&self, arena: &Arena, want: &Want, mut bytes: u64) -> Result<Vec<Hole>, u64> {
        let (mut runs, pages) = (self.find(arena, want, &[Tier::Host]).runs, arena.table.pages());
        runs.iter_mut().for_each(|run| run.span.end = pages.inner(run.span).end);
        runs.sort_unstable_by_key(|run| (Reverse(run.span.len()), run.span.start));
        let mut pieces = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            if let Some(last) = runs[index..].iter().take_while(|r| r.span.len() >= bytes).last() {
                pieces.insert(0, last.part(last.span.end - bytes, bytes));
                return Ok(pieces);
            }
            let whole = Span { start: pages.inner(run.span).start, ..run.span };
            pieces.extend((whole.len() > 0).then_some(Hole { span: whole, ..*run }));
            bytes -= whole.len();
        }
        Err(bytes)
    }

    /// How much of the request the device's free pages leave over. All of it, if it cannot be joined.
    fn left_over(&self, arena: &Arena, want: &Want, room: &Room) -> u64 {
        if !may_join(arena, want, room) || want.on_host >= want.size {
            return want.size;
        }
        let missing = self.device_pieces(arena, want, want.size - want.on_host).err().unwrap_or(0);
        round_up(want.on_host + missing, want.align).min(want.size)
    }

    /// How many more bytes of host pages would serve a request that is stuck.
    pub fn shortfall(&self, arena: &Arena, want: &Want, room: &Room) -> u64 {
        let left_over = self.left_over(arena, want, room);
        let growth = if may_join(arena, want, room) { self.device_left(room) } else { 0 };
        round_up(left_over.saturating_sub(growth).max(1), self.granule)
    }

    fn device_left(&self, room: &Room) -> u64 {
        round_down(room.left(), self.granule)
    }

    /// Like `Source::plan`. `host` is the room under the cap on host pages.
    pub fn overflow(&self, arena: &mut Arena, want: &Want, room: &Room, host: &Room) -> Plan {
        let (on_host, may_join) = (self.left_over(arena, want, room), may_join(arena, want, room));
        let grow = |arena: &mut Arena, tier, bytes, room| {
            let size = round_up(bytes, self.granule);
            let mut site = self.best_site(arena, &Want { size, ..*want }, tier);
            site.missing = size;
            self.grow(arena, want, room, site, 0)
        };
        arena.holes = self.find(arena, want, TIERS);
        let growth = on_host.saturating_sub(want.on_host).min(self.device_left(room));
        if may_join && growth >= want.align {
            return grow(arena, Tier::Large, growth, room);
        }
        if on_host == want.size {
            arena.holes = self.find(arena, want, &[Tier::Host]);
            if let Some(id) = arena.take_aligned(want, Tier::Host).or_else(|| arena.take_run(want))
            {
                return Plan::Claimed(id);
            }
            if !may_join || !on_host.is_multiple_of(want.align) {
                return self.grow(arena, want, host, self.best_site(arena, want, Tier::Host), 0);
            }
        }
        let share = want.on_host..=on_host + self.host_page_size(arena);
        let is_right = |pieces: &[Hole]| {
            let on_host = pieces.iter().filter(|piece| piece.tier == Tier::Host);
            share.contains(&on_host.map(|piece| piece.span.len()).sum())
        };
        if let Some(id) = arena.reuse_view(want, is_right) {
            return Plan::Claimed(id);
        }
        let pieces =
            if on_host > 0 { self.host_pieces(arena, want, on_host) } else { Ok([].into()) };
        match (pieces, self.device_pieces(arena, want, want.size - on_host)) {
            (Err(missing), _) => grow(arena, Tier::Host, missing, host),
            (Ok(first), Ok(rest)) => room.step(0, || {
                arena.holes.pieces = [first, rest].concat();
                begin_view(arena)
            }),
            (Ok(_), Err(_)) => Plan::Stuck,
        }
    }
}

/// A small block gains nothing by a view, and a private one keeps its home address.
fn may_join(arena: &Arena, want: &Want, room: &Room) -> bool {
    room.may_move && arena.tier_of(want.size) == Tier::Large
}
