//! Chooses the pieces of several holes that a new view joins into one block.
//!
//! ```text
//!  home   |##..|....|####|....|###.|....|..##|       # live   . free   | page boundary
//!            ^^ ^^^^      ^^^^      ^^^^ ^^
//!  view   |##..|....|....|....|..##|                 the block starts and ends inside a page
//! ```
//!
//! Only the first piece may start inside a page, and only the last may end inside one. The bytes
//! around them stay at their home addresses, so a view wastes nothing.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::holes::Holes;
use crate::base::addr::Span;
use crate::vm::{Hole, Pages};

/// A hole that reaches a page boundary.
struct Candidate {
    hole: Hole,
    /// Its whole pages; perhaps none.
    whole: Span,
}

impl Candidate {
    /// The most that it can give as the last piece.
    fn reach(&self) -> u64 {
        self.hole.span.end - self.whole.start
    }
}

/// Lists as pieces parts of the runs that join up to `size` bytes. Returns how many bytes are
/// missing, so 0 on success.
pub(super) fn choose_pieces(pages: &Pages, Holes { runs, pieces }: &mut Holes, size: u64) -> u64 {
    let all = runs.iter().map(|&hole| Candidate { hole, whole: pages.inner(hole.span) });
    let mut rest: Vec<Candidate> = all.filter(|c| c.whole.start <= c.whole.end).collect();
    pieces.clear();
    let mut missing = size;

    // The longest partial page at a hole's start can be used only by the first piece.
    let head = |i: &usize| rest[*i].whole.start - rest[*i].hole.span.start;
    if let Some(i) = (0..rest.len()).filter(|i| head(i) > 0).max_by_key(head) {
        let Candidate { hole, whole } = rest.swap_remove(i);
        let len = missing.min(whole.end - hole.span.start);
        pieces.push(hole.part(hole.span.start, len));
        missing -= len;
        // No page may be in a view twice, or a later block in it could overlap itself.
        let page = pages.outer(hole.span).start;
        for candidate in rest.iter_mut().filter(|c| c.whole.end == page) {
            candidate.hole.span.end = page;
        }
    }

    // Largest first, for few pieces; but the longest partial page at an end is kept for last.
    rest.sort_unstable_by_key(|c| (Reverse(c.whole.len()), c.hole.span.start));
    if let Some(i) = (0..rest.len()).max_by_key(|&i| rest[i].hole.span.end - rest[i].whole.end) {
        rest[i..].rotate_left(1);
    }
    let last_reach = rest.last().map_or(0, Candidate::reach);
    for (i, candidate) in rest.iter().enumerate() {
        if missing == 0 {
            break;
        }
        let is_last = i + 1 == rest.len();
        let finisher = (candidate.reach().max(last_reach) >= missing)
            .then(|| rest[i..].iter().filter(|c| c.reach() >= missing).min_by_key(|c| c.reach()));
        let (source, len) = match finisher.flatten() {
            Some(finisher) => (finisher, missing),
            None if is_last => (candidate, candidate.reach()),
            None => (candidate, candidate.whole.len()),
        };
        if len > 0 {
            pieces.push(source.hole.part(source.whole.start, len));
            missing -= len;
        }
    }
    missing
}
