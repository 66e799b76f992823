//! Best fit on virtual memory: one growing range for each tier, whose free pages move.

use alloc::vec::Vec;

use super::holes::run_start;
use super::lists::DEVICE_TIERS;
use super::stitch::choose_pieces;
use super::{Arena, Plan, Room, Slack, Source, Step, Want};
use crate::base::addr::{Span, round_down, round_up};
use crate::heap::ChunkId;
use crate::order::lanes::VACANT;
use crate::vm::{Hole, Page, Residency, Tier};

/// How many of each list's largest chunks a miss looks at. It looks at more only if it cannot grow.
pub(super) const DEPTHS: [usize; 2] = [64, 2048];

/// Under a ceiling of fewer granules, a tier for small blocks would waste more than they pin.
const GRANULES_FOR_TIERS: u64 = 256;
/// The small tier may take this fraction of the pool whatever the slack.
const SMALL_SHARE: u64 = 128;

/// Trims leave gaps between the blocks that stay, so a range is larger than the ceiling. Should it run
/// out all the same, another is added.
const RANGE_FACTOR: u64 = 4;
/// The cap on host pages may be far above any need, and counts as this much at most.
const HOST_RANGE_GRANULES: u64 = 1 << 15;

pub(crate) struct Paged {
    pub granule: u64,
    pub slack: Slack,
    pub page_size: Option<u64>,
}

/// Where new pages would go, and how many bytes of them a block there would need.
#[derive(Clone, Copy)]
pub(super) struct Site {
    tier: Tier,
    /// `None` for the start of a new range.
    vacancy: Option<ChunkId>,
    pub missing: u64,
}

impl Paged {
    /// The site at which the least growth makes room. The candidates are the ends of the listed holes,
    /// and the smallest vacancy that is enough by itself.
    pub(super) fn best_site(&self, arena: &Arena, want: &Want, tier: Tier) -> Site {
        let (lists, heap) = (&arena.lists, &arena.lists.heap);
        let (vacant, reach) = (lists.list(VACANT, tier), lists.reach(want.lane, tier));
        let ends = arena.holes.runs.iter().filter_map(|&Hole { first: mut id, .. }| {
            while reach.has(heap, id) {
                id = heap[id].next;
            }
            (heap[id].list == vacant).then_some(id)
        });
        let alone =
            heap.best_fit(vacant, want.size).into_iter().chain(heap.largest_first(vacant).next());
        let sites = ends.chain(alone).filter_map(|id| {
            let start = round_up(heap[run_start(heap, reach, id)].addr, want.align);
            let missing = (start + want.size).saturating_sub(heap[id].addr).max(1);
            let missing = round_up(missing, self.granule);
            (missing <= heap[id].size).then_some(Site { tier, vacancy: Some(id), missing })
        });
        let missing = round_up(want.size + want.align.saturating_sub(self.granule), self.granule);
        sites.min_by_key(|site| site.missing).unwrap_or(Site { tier, vacancy: None, missing })
    }

    /// Plans to add at least `least` bytes. What the slack has `spare` may be taken ahead of need.
    pub(super) fn grow(
        &self,
        arena: &mut Arena,
        want: &Want,
        room: &Room,
        site: Site,
        spare: u64,
    ) -> Plan {
        let Site { tier, vacancy, missing: least } = site;
        room.step(least, || {
            let Some(id) = vacancy else {
                let wanted = match tier {
                    Tier::Large => room.ceiling * RANGE_FACTOR,
                    Tier::Host => {
                        room.ceiling.min(HOST_RANGE_GRANULES.saturating_mul(self.granule))
                            * RANGE_FACTOR
                    }
                    Tier::Small => room.ceiling / RANGE_FACTOR,
                };
                return Step::Range { least, wanted: round_up(wanted, self.granule), tier };
            };
            arena.largest_request = arena.largest_request.max(want.size);
            arena.is_segregated |= tier == Tier::Large;
            let (ahead, page_size) = match self.page_size {
                _ if tier == Tier::Host => (0, self.host_page_size(arena)),
                Some(page_size) => (page_size.min(arena.held_in(tier) / 4), page_size),
                None => arena.growth(tier, want.size, spare, room),
            };
            let ahead = if room.was_refused { 0 } else { ahead.min(room.left()) };
            let size = round_down(ahead, self.granule).max(least);
            let vacancy = arena.lists.heap[id].span();
            let span = Span::at(vacancy.start, size).intersect(vacancy);
            let chunk = arena.lists.take(Hole { span, first: id, tier });
            Step::Pages { chunk, span, page_size: round_up(page_size.max(1), self.granule), tier }
        })
    }
}

fn pages_of_pieces(arena: &Arena) -> impl Iterator<Item = Page> {
    let pages = arena.table.pages();
    arena.holes.pieces.iter().flat_map(|piece| pages.within(pages.outer(piece.span)))
}

pub(super) fn begin_view(arena: &mut Arena) -> Step {
    let pages: Vec<Page> = pages_of_pieces(arena).collect();
    let offset = arena.holes.pieces[0].span.start - pages[0].home.start;
    arena.moves.spend(pages.len() as u64 + 1);
    Step::View { piece: arena.holes.take_pieces(&mut arena.lists), offset, pages }
}

impl Source for Paged {
    fn plan(&self, arena: &mut Arena, want: &Want, room: &Room) -> Plan {
        if arena.small_max == 0 && room.ceiling / GRANULES_FOR_TIERS >= self.granule {
            // Half a granule, also with guards.
            (arena.small_max, arena.is_segregated) = (self.granule / 32 * 17, true);
        }
        let tier = arena.tier_of(want.size);
        if let Some(id) = self.take(arena, want) {
            return Plan::Claimed(id);
        }
        arena.moves.refill(room.allocations);
        let (held, peak) = (arena.table.pages().on_device().now, room.peak);
        let spare =
            arena.moves.target(self.slack, peak, arena.headroom.is_on()).saturating_sub(held);
        let mut own_site = None;
        for depth in DEPTHS.into_iter().chain(room.is_last_resort.then_some(usize::MAX)) {
            // A smaller chunk gives little to a page or a run, and there may be millions of them.
            let least = if depth == usize::MAX { 0 } else { self.granule / 2 };
            arena.holes.find(&arena.lists, want, DEVICE_TIERS, (least, depth));
            if tier == Tier::Small && !room.was_refused {
                own_site =
                    Some(self.best_site(arena, want, tier)).filter(|s| s.missing <= room.left());
                let has_share = arena.held_in(tier) <= held / SMALL_SHARE;
                if let Some(site) = own_site.filter(|site| has_share || site.missing <= spare) {
                    return self.grow(arena, want, room, site, spare);
                }
                if own_site.is_none()
                    && !want.is_private
                    && let Some(id) = arena.take_in_new_small_page(want)
                {
                    return Plan::Claimed(id);
                }
            }
            if let Some(id) = arena.take_aligned(want, Tier::Large).or_else(|| arena.take_run(want))
            {
                arena.is_segregated &= tier == Tier::Large;
                return Plan::Claimed(id);
            }
            let mut site = own_site.unwrap_or_else(|| self.best_site(arena, want, Tier::Large));
            let is_forced = site.missing > room.left();
            if room.may_move && (is_forced || site.missing > spare) {
                if let Some(id) = arena.reuse_view(want, |_| true) {
                    return Plan::Claimed(id);
                }
                // If the free pages are too few, growth adds the rest, and the next step joins them all.
                let missing = choose_pieces(arena.table.pages(), &mut arena.holes, want.size);
                let missing = round_up(missing, self.granule).min(site.missing);
                let calls = pages_of_pieces(arena).count() as u64 + 1;
                let is_open = room.is_last_resort || !arena.table.views().is_congested();
                if is_open && (is_forced || arena.moves.allows(calls, site.missing - missing, peak))
                {
                    if missing == 0 {
                        return room.step(0, || begin_view(arena));
                    }
                    site.missing = missing;
                }
            }
            if site.missing <= room.left() {
                return self.grow(arena, want, room, site, spare);
            }
        }
        Plan::Stuck
    }

    fn release_clean(&self, arena: &mut Arena) {
        arena.release_clean_pages(Residency::Device, self.granule, u64::MAX);
    }

    fn paged(&self) -> Option<&Self> {
        Some(self)
    }

    fn splits(&self) -> bool {
        true
    }
}
