//! Joins pieces of several holes into one block, by mapping their pages side by side in a new view.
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

use super::holes::{Hole, Piece};
use super::pages::Page;
use super::release::Chore;
use super::{Request, State, Turn, virtual_memory};
use crate::base::addr::Span;
use crate::base::error::DeviceError;
use crate::base::log::debug;
use crate::heap::{ChunkId, LaneId};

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

    fn piece(&self, start: u64, len: u64) -> Piece {
        Piece { span: Span::at(start, len), first: self.hole.first }
    }
}

/// Chunks that are taken for a view that is not mapped yet.
pub(super) struct Stitch {
    /// The first of the linked home chunks.
    piece: ChunkId,
    /// How far into the view the block starts.
    offset: u64,
    pages: Vec<Page>,
}

impl State {
    /// Lists in `self.pieces` parts of `self.holes` that join up to `size` bytes. Returns how many
    /// bytes are missing, so 0 on success.
    pub(super) fn choose_pieces(&mut self, size: u64) -> u64 {
        let mut rest: Vec<Candidate> = (self.holes.iter())
            .map(|&hole| Candidate { hole, whole: self.pages.inner(hole.span) })
            .filter(|c| c.whole.start <= c.whole.end)
            .collect();
        self.pieces.clear();
        let mut missing = size;

        // The longest partial page at a hole's start can be used only by the first piece.
        let head = |c: &Candidate| c.whole.start - c.hole.span.start;
        if let Some(i) =
            (0..rest.len()).filter(|&i| head(&rest[i]) > 0).max_by_key(|&i| head(&rest[i]))
        {
            let first = rest.swap_remove(i);
            let len = missing.min(first.whole.end - first.hole.span.start);
            self.pieces.push(first.piece(first.hole.span.start, len));
            missing -= len;
            // No page may be in a view twice, or a later block in it could overlap itself.
            let page = self.pages.outer(first.hole.span).start;
            for candidate in rest.iter_mut().filter(|c| c.whole.end == page) {
                candidate.hole.span.end = page;
            }
        }

        // Largest first, for few pieces; but the longest partial page at an end is kept for last.
        rest.sort_unstable_by_key(|c| (Reverse(c.whole.len()), c.hole.span.start));
        if let Some(i) = (0..rest.len()).max_by_key(|&i| rest[i].hole.span.end - rest[i].whole.end)
        {
            rest[i..].rotate_left(1);
        }
        let last_reach = rest.last().map_or(0, Candidate::reach);
        for (i, candidate) in rest.iter().enumerate() {
            if missing == 0 {
                break;
            }
            let is_last = i + 1 == rest.len();
            let finisher = (candidate.reach().max(last_reach) >= missing).then(|| {
                rest[i..].iter().filter(|c| c.reach() >= missing).min_by_key(|c| c.reach())
            });
            let (source, len) = match finisher.flatten() {
                Some(finisher) => (finisher, missing),
                None if is_last => (candidate, candidate.reach()),
                None => (candidate, candidate.whole.len()),
            };
            if len > 0 {
                self.pieces.push(source.piece(source.whole.start, len));
                missing -= len;
            }
        }
        missing
    }

    /// Takes `self.pieces` out of the bins and links them. Returns the first.
    pub(super) fn take_pieces(&mut self) -> ChunkId {
        self.pieces.iter().rev().fold(ChunkId::NONE, |next, piece| {
            let id = self.heap.take(piece.first, piece.span);
            self.heap.tag_mut(id).piece = next;
            id
        })
    }

    pub(super) fn free_pieces(&mut self, mut piece: ChunkId, lane: LaneId, ticket: u64) {
        while piece != ChunkId::NONE {
            let next = self.heap[piece].tag.piece;
            self.heap.free(piece, lane, ticket);
            piece = next;
        }
    }

    pub(super) fn begin_stitch(&mut self) -> Stitch {
        let spans = self.pieces.iter().map(|piece| self.pages.outer(piece.span));
        let pages: Vec<Page> = spans.flat_map(|span| self.pages.within(span)).collect();
        let offset = self.pieces[0].span.start - pages[0].home.start;
        Stitch { piece: self.take_pieces(), offset, pages }
    }
}

impl Turn<'_> {
    /// Maps the view and returns the new block's address, or gives the pieces back.
    pub(super) fn stitch(&self, stitch: Stitch, request: &Request<'_>) -> Result<u64, DeviceError> {
        let Stitch { piece, offset, pages } = stitch;
        let mut undo = Vec::new();
        let mapped = self.map_view(&pages, &mut undo);
        debug!("moving {} pages for {} bytes", pages.len(), request.bytes);
        self.0.state.with(|state| match mapped {
            Ok(range) => {
                state.views.add(range, &pages);
                Ok(state.admit_in_view(range.start + offset, piece, request))
            }
            Err(error) => {
                // The pieces' stamps are gone, but none was later than this.
                let ticket = request.timeline.ticket();
                state.lanes[request.lane.index()].newest = ticket;
                state.free_pieces(piece, request.lane, ticket);
                state.chores.extend(undo.into_iter().rev());
                Err(error)
            }
        })
    }

    fn map_view(&self, pages: &[Page], undo: &mut Vec<Chore>) -> Result<Span, DeviceError> {
        let vm = virtual_memory(&*self.0.device)?;
        let size = pages.iter().map(|page| page.home.len()).sum();
        let range = Span::at(vm.reserve(size)?, size);
        undo.push(Chore::Unreserve(range));
        let mut at = range.start;
        for (home, handle) in pages.iter().filter_map(|page| Some((page.home, page.handle()?))) {
            // SAFETY: the range is fresh and as long as the pages together. They stay live, since
            // each holds a taken piece.
            unsafe { vm.map(at, home.len(), handle)? };
            self.0.regions.gain(Span::at(at, home.len()));
            undo.push(Chore::Unmap(Span::at(at, home.len())));
            at += home.len();
        }
        Ok(range)
    }
}
