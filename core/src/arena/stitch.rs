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

use super::holes::Hole;
use super::lists::Tier;
use crate::base::addr::Span;
use crate::heap::ChunkId;
use crate::vm::Pages;

/// A hole that reaches a page boundary.
struct Candidate {
    span: Span,
    run: (ChunkId, Tier),
    /// Its whole pages; perhaps none.
    whole: Span,
}

impl Candidate {
    /// The most that it can give as the last piece.
    fn reach(&self) -> u64 {
        self.span.end - self.whole.start
    }

    fn piece(&self, start: u64, len: u64) -> Hole {
        (Span::at(start, len), self.run)
    }
}

/// Lists in `pieces` parts of `holes` that join up to `size` bytes. Returns how many bytes are
/// missing, so 0 on success.
pub(super) fn choose_pieces(
    pages: &Pages,
    holes: &[Hole],
    size: u64,
    pieces: &mut Vec<Hole>,
) -> u64 {
    let mut rest: Vec<Candidate> = (holes.iter())
        .map(|&(span, run)| Candidate { span, run, whole: pages.inner(span) })
        .filter(|c| c.whole.start <= c.whole.end)
        .collect();
    pieces.clear();
    let mut missing = size;

    // The longest partial page at a hole's start can be used only by the first piece.
    let head = |c: &Candidate| c.whole.start - c.span.start;
    if let Some(i) = (0..rest.len()).filter(|&i| head(&rest[i]) > 0).max_by_key(|&i| head(&rest[i]))
    {
        let first = rest.swap_remove(i);
        let len = missing.min(first.whole.end - first.span.start);
        pieces.push(first.piece(first.span.start, len));
        missing -= len;
        // No page may be in a view twice, or a later block in it could overlap itself.
        let page = pages.outer(first.span).start;
        for candidate in rest.iter_mut().filter(|c| c.whole.end == page) {
            candidate.span.end = page;
        }
    }

    // Largest first, for few pieces; but the longest partial page at an end is kept for last.
    rest.sort_unstable_by_key(|c| (Reverse(c.whole.len()), c.span.start));
    if let Some(i) = (0..rest.len()).max_by_key(|&i| rest[i].span.end - rest[i].whole.end) {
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
            pieces.push(source.piece(source.whole.start, len));
            missing -= len;
        }
    }
    missing
}
