//! How large new pages are, and how much is taken ahead of need.
//!
//! The driver charges by the page and not by the byte, while a page that is partly in use cannot move.
//! So pages follow the size of the pool and of its blocks, and shrink where memory may run out.

use super::{Arena, Room};
use crate::base::addr::mib;
use crate::vm::Tier;

/// A page is this fraction of its tier, or this of its request if that is more.
const PAGES_IN_TIER: u64 = 96;
const PAGES_IN_REQUEST: u64 = 12;
/// A job's largest request tells its scale early on. That raises pages up to this size,
const EARLY_PAGE: u64 = mib(32);
/// and no page is larger than this fraction of a tier for such a reason.
const FEWEST_PAGES: u64 = 8;
/// Until its moves have taken this many calls, a job may need none. A request then gets one page, and
/// smaller ones share this fraction of the tier.
const FEW_CALLS: u64 = 30;
const PAGES_WITHOUT_MOVES: u64 = 32;
/// A smaller pool that frees blocks is past loading its weights, and may stay small. Its largest
/// request gets this many pages, since a few wasted ones would be much of it.
const SMALL_JOB: u64 = mib(512);
const SMALL_JOB_PAGES: u64 = 16;
/// After a trim, a pool grows back to its former size in this many steps.
const STEPS_BACK: u64 = 64;
/// Pages of an empty device are at most this fraction of it. As it fills they shrink to this fraction,
/// which under a limit holds from the start.
const PAGES_IN_DEVICE: u64 = 256;
const PAGES_WHEN_SHORT: u64 = 4096;
/// They shrink with the square of the share that is left, from where this times that is below one.
const FILLING: f64 = 1.5;

impl Arena {
    /// For a growth of `tier` by a request of `request` bytes, while the slack has `spare` left. Returns
    /// the least to take at a time, and the largest page.
    pub(super) fn growth(&self, tier: Tier, request: u64, spare: u64, room: &Room) -> (u64, u64) {
        let held = self.held_in(tier);
        let (largest_request, held_before, move_calls) = match tier {
            Tier::Large => (self.largest_request, self.peak_before_trim, self.moves.total_calls()),
            Tier::Small | Tier::Host => (0, 0, u64::MAX),
        };
        let early = (largest_request / PAGES_IN_REQUEST).min(EARLY_PAGE).min(held / FEWEST_PAGES);
        let (share, of_request) = match move_calls {
            ..=FEW_CALLS => (held / PAGES_WITHOUT_MOVES, request.min(held / FEWEST_PAGES)),
            _ => (held / PAGES_IN_TIER, 0),
        };
        // Only requests that can share a page gain by it.
        let shared = Some(early.max(share.min(spare))).filter(|&ahead| ahead >= request);
        let back = (held_before / STEPS_BACK).min(held_before.saturating_sub(held));
        let page = [early, share, of_request, request / PAGES_IN_REQUEST, back];

        let left = if room.is_limited { 0.0 } else { room.left() as f64 / room.ceiling as f64 };
        let cap =
            ((room.ceiling / PAGES_IN_DEVICE) as f64 * (FILLING * left * left).min(1.0)) as u64;
        let mut cap = cap.max(room.ceiling / PAGES_WHEN_SHORT);
        if held.max(held_before) < SMALL_JOB && room.frees * 4 > room.allocations {
            cap = cap.min((held / PAGES_IN_TIER).max(largest_request / SMALL_JOB_PAGES));
        }
        (shared.unwrap_or(0).max(back).min(cap), page.into_iter().fold(0, u64::max).min(cap))
    }
}
