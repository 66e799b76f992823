//! Views stay mapped after their block is freed, because jobs repeat themselves: the next time the
//! same pages are free, joining them costs no driver call.
//!
//! A view's address is unmapped only when no work can use it: either its page is clean and about to
//! be released, or the view was retired while empty and every stream has moved on since.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Page, Pages, Release, Tier};
use crate::base::addr::Span;
use crate::heap::ChunkId;
use crate::order::timeline::Fence;

/// These bound the time of a search, and the addresses and driver memory that old mappings take.
const MAX_VIEWS: usize = 512;
const MAX_MAPPINGS: usize = 16384;
/// Each eviction of that many retires one batch.
const MAX_RETIRED_BATCHES: usize = 16;

/// Free bytes at their home addresses, in a run of free chunks that starts with `first`.
#[derive(Clone, Copy)]
pub(crate) struct Hole {
    pub span: Span,
    pub first: ChunkId,
    pub tier: Tier,
}

impl Hole {
    pub fn part(self, start: u64, len: u64) -> Self {
        Self { span: Span::at(start, len), ..self }
    }
}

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

    fn place_of(self, page: Page) -> Span {
        Span::at(self.narrowed(page.home).at, page.home.len())
    }

    fn unmap(self, pages: &Pages) -> impl Iterator<Item = Release> {
        let mapped = pages.within(self.home).filter(|page| page.is_mapped());
        mapped.map(move |page| Release::Mapping(self.place_of(page)))
    }
}

pub(crate) struct View {
    range: Span,
    /// In the order of the view's addresses, with gaps where pages were released.
    aliases: Vec<Alias>,
    /// How many pages it was made with.
    mappings: usize,
    /// Blocks whose memory is still taken.
    blocks: usize,
    last_used: u64,
}

impl View {
    /// Finds the first `size` free bytes in a row. Lists them in `pieces`, and returns their address.
    fn find(&self, holes: &[Hole], size: u64, pieces: &mut Vec<Hole>) -> Option<u64> {
        let mut run = Span::at(0, 0);
        for alias in &self.aliases {
            if alias.at != run.end && self.range.end - alias.at < size {
                return None;
            }
            let later = &holes[holes.partition_point(|hole| hole.span.end <= alias.home.start)..];
            for hole in later.iter().take_while(|hole| hole.span.start < alias.home.end) {
                let free = alias.narrowed(hole.span.intersect(alias.home));
                if free.at != run.end {
                    pieces.clear();
                    run = Span::at(free.at, 0);
                }
                let len = free.home.len().min(size - run.len());
                pieces.push(hole.part(free.home.start, len));
                run.end += len;
                if run.len() == size {
                    return Some(run.start);
                }
            }
        }
        None
    }

    fn release(self, pages: &Pages) -> impl Iterator<Item = Release> {
        let unmaps = self.aliases.into_iter().flat_map(|alias| alias.unmap(pages));
        unmaps.chain([Release::Range(self.range)])
    }

    /// Unmaps the pages in `gone`. Returns whether none is left.
    fn forget(&mut self, gone: Span, pages: &Pages, queue: &mut VecDeque<Release>) -> bool {
        if self.aliases.iter().any(|alias| alias.home.intersect(gone).len() > 0) {
            for alias in core::mem::take(&mut self.aliases) {
                let [before, hit, after] =
                    [(0, gone.start), (gone.start, gone.end), (gone.end, u64::MAX)]
                        .map(|(start, end)| alias.home.intersect(Span { start, end }))
                        .map(|part| (part.len() > 0).then(|| alias.narrowed(part)));
                queue.extend(hit.into_iter().flat_map(|hit| hit.unmap(pages)));
                self.aliases.extend(before.into_iter().chain(after));
            }
        }
        self.aliases.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Views {
    /// Oldest first. A search takes the first that serves, so a job that repeats itself repeats its
    /// choices too, and soon needs no new view.
    cached: Vec<View>,
    /// Those that take no more blocks, by start.
    evicted: BTreeMap<u64, View>,
    /// Empty ones, which go when the fences are done.
    retired: VecDeque<(Arc<[Fence]>, Vec<View>)>,
    uses: u64,
}

impl Views {
    /// Adds a view with one block in it.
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
        self.uses += 1;
        let (mappings, last_used) = (pages.len(), self.uses);
        self.cached.push(View { range, aliases, mappings, blocks: 1, last_used });
    }

    /// Finds a view in which parts of `holes`, which are sorted, are `size` bytes in a row, and are
    /// accepted. Counts a block in it, lists the parts in `pieces`, and returns the address.
    pub fn reuse(
        &mut self,
        (holes, pieces): (&[Hole], &mut Vec<Hole>),
        size: u64,
        accept: impl Fn(&[Hole]) -> bool,
    ) -> Option<u64> {
        self.cached.iter_mut().find_map(|view| {
            let addr = view.find(holes, size, pieces).filter(|_| accept(pieces))?;
            self.uses += 1;
            (view.blocks, view.last_used) = (view.blocks + 1, self.uses);
            Some(addr)
        })
    }

    /// Counts the block at `addr` out of its view, if it is in one.
    pub fn leave(&mut self, addr: u64) {
        let evicted = self.evicted.range_mut(..=addr).next_back().map(|(_, view)| view);
        let mut views = evicted.into_iter().chain(&mut self.cached);
        views.find(|view| view.range.contains(addr)).into_iter().for_each(|view| view.blocks -= 1);
    }

    /// Evicts `all` views, or the staler half if they are too many. Returns the empty ones.
    /// The caller has the turn, and keeps it until `retire`.
    pub fn evict(&mut self, all: bool) -> Vec<View> {
        let mappings: usize = self.cached.iter().map(|view| view.mappings).sum();
        if !all && self.cached.len() <= MAX_VIEWS && mappings <= MAX_MAPPINGS {
            return Vec::new();
        }
        let mut uses: Vec<u64> = self.cached.iter().map(|view| view.last_used).collect();
        uses.sort_unstable();
        let last = if all { u64::MAX } else { uses[(uses.len() - 1) / 2] };
        let stale = self.cached.extract_if(.., |view| view.last_used <= last);
        self.evicted.extend(stale.map(|view| (view.range.start, view)));
        let empty: Vec<u64> =
            self.evicted.values().filter(|v| v.blocks == 0).map(|v| v.range.start).collect();
        empty.iter().filter_map(|start| self.evicted.remove(start)).collect()
    }

    /// `fences` stand behind all work that was queued when the views were evicted.
    pub fn retire(&mut self, views: Vec<View>, fences: Arc<[Fence]>) {
        self.retired.push_back((fences, views));
    }

    /// Whether old views pile up, behind a stalled stream or a barrier that nobody has needed.
    pub fn is_congested(&self) -> bool {
        self.retired.len() >= MAX_RETIRED_BATCHES
    }

    pub fn oldest_fences(&self) -> Option<Arc<[Fence]>> {
        self.retired.front().map(|(fences, _)| fences.clone())
    }

    /// Queues the unmapping of the views that were retired first. Returns whether their work is done.
    pub(super) fn release_oldest(&mut self, pages: &Pages, queue: &mut VecDeque<Release>) -> bool {
        let is_done = self.retired.front().is_some_and(|(f, _)| f.iter().all(Fence::is_done));
        let views = is_done.then(|| self.retired.pop_front()).flatten().map(|(_, views)| views);
        queue.extend(views.into_iter().flatten().flat_map(|view| view.release(pages)));
        is_done
    }

    /// Unmaps the pages in `gone` from every view. They are clean, and still in `pages`.
    pub(super) fn forget(&mut self, gone: Span, pages: &Pages, queue: &mut VecDeque<Release>) {
        let mut keeps = |view: &mut View| {
            let is_empty = view.forget(gone, pages, queue);
            queue.extend(is_empty.then_some(Release::Range(view.range)));
            !is_empty
        };
        self.cached.retain_mut(&mut keeps);
        self.evicted.retain(|_, view| keeps(view));
        self.retired.iter_mut().for_each(|(_, views)| views.retain_mut(&mut keeps));
    }

    /// For a pool whose work is all done.
    pub(super) fn release_all(&mut self, pages: &Pages, queue: &mut VecDeque<Release>) {
        let retired = self.retired.iter_mut().flat_map(|(_, views)| views.drain(..));
        let views = self.cached.drain(..).chain(core::mem::take(&mut self.evicted).into_values());
        queue.extend(views.chain(retired).flat_map(|view| view.release(pages)));
    }

    fn in_use(&self) -> impl Iterator<Item = &View> {
        self.cached.iter().chain(self.evicted.values())
    }

    /// Where each view has each page, with the start of that page's home.
    pub(super) fn mappings(&self, pages: &Pages) -> impl Iterator<Item = (u64, Span)> {
        let retired = self.retired.iter().flat_map(|(_, views)| views);
        self.in_use().chain(retired).flat_map(|view| &view.aliases).flat_map(|alias| {
            pages.within(alias.home).map(|page| (page.home.start, alias.place_of(page)))
        })
    }

    /// The home address of the byte at `addr`. Takes time linear in the views.
    pub fn home_of(&self, addr: u64) -> u64 {
        let mut aliases = self.in_use().flat_map(|view| &view.aliases);
        let alias = aliases.find(|alias| Span::at(alias.at, alias.home.len()).contains(addr));
        alias.map_or(addr, |alias| alias.home.start + (addr - alias.at))
    }

    pub fn blocks(&self) -> usize {
        self.in_use().map(|view| view.blocks).sum()
    }
}
