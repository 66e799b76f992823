//! Views stay mapped after their block is freed, because jobs repeat themselves: the next time the
//! same pages are free, joining them costs no driver call.
//!
//! A view's address is unmapped only when no work can use it: either its page is clean and about to
//! be released, or the view was retired while empty and every stream has moved on since.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::holes::{Hole, Piece};
use super::pages::{Page, Pages};
use super::release::Chore;
use super::{Request, State, Turn};
use crate::base::addr::Span;
use crate::base::error::Result;
use crate::heap::{ChunkId, LaneId};
use crate::order::timeline::Fence;

/// These bound the time of a search, and the addresses and driver memory that old mappings take.
const MAX_VIEWS: usize = 512;
const MAX_MAPPINGS: usize = 16384;

/// Neighbouring pages that are neighbours in a view too.
#[derive(Clone, Copy)]
struct Alias {
    at: u64,
    home: Span,
}

impl Alias {
    fn narrowed(self, home: Span) -> Self {
        Self { at: self.at + (home.start - self.home.start), home }
    }

    fn unmap(self, pages: &Pages, chores: &mut VecDeque<Chore>) {
        let mappings = pages.within(self.home).map(|page| self.narrowed(page.home));
        chores.extend(mappings.map(|one| Chore::Unmap(Span::at(one.at, one.home.len()))));
    }
}

struct View {
    range: Span,
    /// In the order of the view's addresses, with gaps where pages were released.
    aliases: Vec<Alias>,
    /// How many pages it was made with.
    mappings: usize,
    /// Live and deferred blocks in it.
    blocks: usize,
    last_used: u64,
    /// Once set, it takes no more blocks, and goes when these are done.
    retired: Option<Arc<[Fence]>>,
}

impl View {
    /// Finds the first `size` free bytes in a row. Lists them in `pieces`, and returns their address.
    fn find(&self, holes: &[Hole], size: u64, pieces: &mut Vec<Piece>) -> Option<u64> {
        let mut run = Span::at(0, 0);
        for alias in &self.aliases {
            let overlapping = holes[holes.partition_point(|h| h.span.end <= alias.home.start)..]
                .iter()
                .take_while(|hole| hole.span.start < alias.home.end);
            for hole in overlapping {
                let free = alias.narrowed(hole.span.intersect(alias.home));
                if free.at != run.end {
                    if self.range.end - free.at < size {
                        return None;
                    }
                    pieces.clear();
                    run = Span::at(free.at, 0);
                }
                let len = free.home.len().min(size - run.len());
                pieces.push(Piece { span: Span::at(free.home.start, len), first: hole.first });
                run.end += len;
                if run.len() == size {
                    return Some(run.start);
                }
            }
        }
        None
    }
}

/// Oldest first. A search takes the first that serves, so a job that repeats itself repeats its
/// choices too, and soon needs no new view.
#[derive(Default)]
pub(super) struct Views(Vec<View>);

impl Views {
    pub fn add(&mut self, range: Span, pages: &[Page]) {
        let mut aliases: Vec<Alias> = Vec::new();
        let mut at = range.start;
        for page in pages {
            match aliases.last_mut() {
                Some(last) if last.home.end == page.home.start => last.home.end = page.home.end,
                _ => aliases.push(Alias { at, home: page.home }),
            }
            at += page.home.len();
        }
        let mappings = pages.len();
        self.0.push(View { range, aliases, mappings, blocks: 0, last_used: 0, retired: None });
    }

    fn holding(&mut self, addr: u64) -> Option<&mut View> {
        self.0.iter_mut().find(|view| view.range.contains(addr))
    }

    /// The home address of the byte at `addr` in some view.
    pub fn home_of(&self, addr: u64) -> Option<u64> {
        let mut aliases = self.0.iter().flat_map(|view| &view.aliases);
        let alias = aliases.find(|alias| Span::at(alias.at, alias.home.len()).contains(addr))?;
        Some(alias.home.start + (addr - alias.at))
    }

    pub fn blocks(&self) -> usize {
        self.0.iter().map(|view| view.blocks).sum()
    }

    /// Unmaps the pages in `gone` from every view. They are clean, and still in `pages`.
    pub fn forget(&mut self, gone: Span, pages: &Pages, chores: &mut VecDeque<Chore>) {
        let is_hit = |alias: &Alias| alias.home.intersect(gone).len() > 0;
        for view in self.0.iter_mut().filter(|view| view.aliases.iter().any(is_hit)) {
            for alias in core::mem::take(&mut view.aliases) {
                if !is_hit(&alias) {
                    view.aliases.push(alias);
                    continue;
                }
                alias.narrowed(alias.home.intersect(gone)).unmap(pages, chores);
                let sides = [
                    Span { end: gone.start, ..alias.home },
                    Span { start: gone.end, ..alias.home },
                ];
                let kept = sides.into_iter().filter(|side| side.len() > 0);
                view.aliases.extend(kept.map(|side| alias.narrowed(side)));
            }
        }
        self.remove(|view| view.aliases.is_empty(), pages, chores);
    }

    /// For a pool whose work is all done.
    pub fn clear(&mut self, pages: &Pages, chores: &mut VecDeque<Chore>) {
        self.remove(|_| true, pages, chores);
    }

    fn remove(
        &mut self,
        which: impl Fn(&View) -> bool,
        pages: &Pages,
        chores: &mut VecDeque<Chore>,
    ) {
        for view in self.0.extract_if(.., |view| which(view)) {
            view.aliases.iter().for_each(|alias| alias.unmap(pages, chores));
            chores.push_back(Chore::Unreserve(view.range));
        }
    }

    /// The views to retire: none while there is room, and then the staler half of the empty ones.
    fn stale(&mut self, all: bool) -> Vec<&mut View> {
        let mut current: Vec<&mut View> =
            self.0.iter_mut().filter(|v| v.retired.is_none()).collect();
        let mappings: usize = current.iter().map(|view| view.mappings).sum();
        let crowded = current.len() > MAX_VIEWS || mappings > MAX_MAPPINGS;
        current.retain(|view| view.blocks == 0 && (all || crowded));
        current.sort_unstable_by_key(|view| view.last_used);
        current.truncate(if all { usize::MAX } else { current.len().div_ceil(2) });
        current
    }
}

impl State {
    /// Serves a request from a view whose pages are in `self.holes`.
    pub(super) fn reuse_view(&mut self, request: &Request<'_>) -> Option<u64> {
        let size = request.size();
        let mut usable =
            self.views.0.iter().filter(|v| v.retired.is_none() && v.range.len() >= size);
        let addr = usable.find_map(|view| view.find(&self.holes, size, &mut self.pieces))?;
        let piece = self.take_pieces();
        Some(self.admit_in_view(addr, piece, request))
    }

    pub(super) fn admit_in_view(
        &mut self,
        addr: u64,
        piece: ChunkId,
        request: &Request<'_>,
    ) -> u64 {
        if let Some(view) = self.views.holding(addr) {
            view.blocks += 1;
            view.last_used = self.stats.allocations;
        }
        let id = self.heap.add_span(Span::at(addr, request.size()));
        self.admit(id, piece, request.identity())
    }

    #[cold]
    pub(super) fn leave_view(&mut self, id: ChunkId, lane: LaneId, ticket: u64) {
        if let Some(view) = self.views.holding(self.heap[id].addr) {
            view.blocks -= 1;
        }
        self.free_pieces(self.heap[id].tag.piece, lane, ticket);
        self.heap.remove_span(id);
    }
}

impl Turn<'_> {
    /// Retires stale views, or `all` empty ones, and queues the unmapping of those that are done.
    pub(super) fn prune_views(&self, all: bool) -> Result<()> {
        let mut waits = self.0.state.with(|state| {
            let now: Arc<[Fence]> = state.all_fences().into();
            state.views.stale(all).into_iter().for_each(|view| view.retired = Some(now.clone()));
            state.views.0.iter().filter_map(|view| view.retired.clone()).collect::<Vec<_>>()
        });
        waits.dedup_by(|a, b| Arc::ptr_eq(a, b));
        waits.iter().flat_map(|fences| fences.iter()).try_for_each(|f| f.poll().map(drop))?;
        self.0.state.with(|state| {
            let is_done =
                |v: &View| v.retired.as_ref().is_some_and(|f| f.iter().all(Fence::is_done));
            state.views.remove(is_done, &state.pages, &mut state.chores);
        });
        Ok(())
    }
}
