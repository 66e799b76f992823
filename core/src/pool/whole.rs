//! The kinds other than best-fit. Each of their blocks is a span of its own, so it never merges and
//! serves only a request of its very size. Lanes, deferred frees and the limit work as they always do.
//!
//! | Kind | A new block comes from | A free one goes back |
//! |---|---|---|
//! | `region` | The uncarved rest of a region, in the vacant lane | With its whole region, in a trim or under pressure |
//! | `cuda-malloc` | The driver, at its exact size | At an allocation or a synchronization, once its work is done |
//! | `cuda-malloc-async` | The driver's pool | At once, in stream order |

use alloc::vec::Vec;

use super::lanes::{CLEAN, VACANT};
use super::pages::Page;
use super::plan::Means;
use super::reclaim::Scope;
use super::release::Chore;
use super::{AllocatorKind, Pool, Request, State, Users};
use crate::base::addr::{Span, mib, round_down, round_up};
use crate::base::error::{DeviceErrorKind, Error, Result};
use crate::heap::{ChunkId, LaneId};
use crate::vm::regions::refuse_visitor;

/// What `region` takes from the driver at a time, unless the limit is small or the request larger.
const REGION: u64 = mib(64);

impl State {
    fn take_whole(&mut self, id: ChunkId) -> Span {
        let span = self.heap[id].span();
        let taken = self.heap.take(id, span);
        self.heap.remove_span(taken);
        span
    }

    /// Serves a request with a free block of its size from one of these lanes, or carves one.
    fn reuse_whole(&mut self, request: &Request<'_>, sources: &[LaneId]) -> Option<u64> {
        let (size, heap) = (request.size(), &self.heap);
        let source = sources.iter().find_map(|&lane| {
            heap.best_fit(lane, size).filter(|&id| lane == VACANT || heap[id].size == size)
        })?;
        let span = self.take_whole(source);
        if span.len() > size {
            let rest = self.heap.add_span(Span { start: span.start + size, ..span });
            self.heap.free(rest, VACANT, 0);
        }
        let id = self.heap.add_span(Span::at(span.start, size));
        Some(self.admit(id, ChunkId::NONE, request.identity()))
    }

    /// Queues the release of every region in which all is clean or uncarved.
    pub(super) fn queue_idle_regions(&mut self) {
        let heap = &self.heap;
        let mut idle: Vec<ChunkId> =
            heap.at_least(CLEAN, 0).chain(heap.at_least(VACANT, 0)).collect();
        idle.sort_unstable_by_key(|&id| heap[id].addr);
        let mut rest = &idle[..];
        while let Some(&first) = rest.first() {
            let home = self.pages.outer(self.heap[first].span());
            let (inside, after) =
                rest.split_at(rest.partition_point(|&id| self.heap[id].addr < home.end));
            rest = after;
            if inside.iter().map(|&id| self.heap[id].size).sum::<u64>() == home.len() {
                inside.iter().for_each(|&id| _ = self.take_whole(id));
                let page: Option<Page> = self.pages.remove(home.start);
                self.chores.extend(page.into_iter().flat_map(Chore::for_page));
            }
        }
    }
}

impl Pool {
    pub(super) fn whole_rungs(
        &self,
        request: &Request<'_>,
        means: &mut Means,
    ) -> Result<Option<u64>> {
        let is_region = self.config.kind() == AllocatorKind::Region;
        let reuse = |may_carve| {
            let sources: &[LaneId] = match is_region {
                true if may_carve => &[request.lane, CLEAN, VACANT],
                true => &[request.lane, CLEAN],
                false if request.private => &[request.lane],
                false => &[],
            };
            self.state
                .with(|state| state.check_usable().map(|()| state.reuse_whole(request, sources)))
        };
        if let Some(addr) = reuse(false)? {
            return Ok(Some(addr));
        }
        let is_captured = request.private || request.timeline.stream.capture()?.is_some();
        match &self.pooled {
            Some(pooled) => {
                self.collect(Scope::Except(request.lane))?;
                self.give_back(pooled, CLEAN)?;
                self.give_back(pooled, request.lane)?;
            }
            None if is_region || is_captured => self.collect(Scope::Except(request.lane))?,
            None => self.shed()?,
        }
        let attempt = |means: &mut Means| match reuse(true)? {
            None if is_region => self.carve_anew(request, means),
            None => self.obtain(request, means, is_captured),
            found => Ok(found),
        };
        if let Some(addr) = attempt(means)? {
            return Ok(Some(addr));
        }
        if self.state.with(|state| state.stats.in_use) + request.size() > means.ceiling {
            return Ok(None);
        }
        if is_region
            && !is_captured
            && let Some(addr) = self.borrow(request, || reuse(false))?
        {
            return Ok(Some(addr));
        }
        self.drain()?;
        if let Some(addr) = reuse(false)? {
            return Ok(Some(addr));
        }
        self.release_clean()?;
        attempt(means)
    }

    /// For `cuda-malloc`: releases the blocks whose work is done. The driver may block over that.
    pub fn shed(&self) -> Result<()> {
        // A visitor's thread has the turn already.
        if self.config.kind() == AllocatorKind::CudaMalloc && refuse_visitor().is_ok() {
            self.collect(Scope::All)?;
            if self.state.with(|state| !state.heap.is_empty(CLEAN)) {
                self.release_clean()?;
            }
        }
        Ok(())
    }

    /// Frees a block of any kind.
    pub fn free_block(&self, addr: u64, users: Users) {
        let pooled = self.pooled.as_ref();
        let home = pooled.and_then(|_| self.state.with(|state| state.home_of(addr)));
        self.free_behind(addr, users);
        // What stays in the lane is given back by a later call.
        pooled.zip(home).map(|(pooled, home)| self.observe(self.give_back(pooled, home)));
    }

    fn room(&self, means: &Means) -> u64 {
        self.state.with(|s| means.ceiling.min(s.ceiling).saturating_sub(s.stats.reserved))
    }

    /// Turns the device's refusal into `None`, and notes how much it is known to give.
    fn unless_refused<T>(&self, result: Result<T>, means: &mut Means) -> Result<Option<T>> {
        match result {
            Err(Error::Device(error)) if error.kind() == DeviceErrorKind::OutOfMemory => {
                means.proven = self.state.with(|state| state.stats.reserved);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn carve_anew(&self, request: &Request<'_>, means: &mut Means) -> Result<Option<u64>> {
        let (turn, granule) = (self.take_turn(), self.config.granule());
        let least = round_up(request.size(), granule);
        let mut size = least.max(round_down(REGION.min(means.ceiling / 8), granule));
        loop {
            // Another thread may have added a region meanwhile, or may take the one just added.
            if let Some(addr) = self.state.with(|state| state.reuse_whole(request, &[VACANT])) {
                return Ok(Some(addr));
            }
            size = size.min(self.room(means));
            if size < least {
                return Ok(None);
            }
            let added = turn.add_region(size, VACANT).map_err(Error::from);
            if self.unless_refused(added, means)?.is_none() {
                size = if size > least { least } else { 0 };
            }
        }
    }

    fn obtain(
        &self,
        request: &Request<'_>,
        means: &mut Means,
        is_captured: bool,
    ) -> Result<Option<u64>> {
        let turn = self.take_turn();
        if request.size() > self.room(means) {
            return Ok(None);
        }
        // Only a block that is never reused can end at the last requested byte.
        let size =
            if self.pooled.is_some() || request.private { request.size() } else { request.bytes };
        let obtained = match &self.pooled {
            Some(pooled) => {
                pooled.allocate(size, (!is_captured).then_some(&*request.timeline.stream))
            }
            None => self.device.allocate(size).map_err(Error::from),
        };
        let Some(addr) = self.unless_refused(obtained, means)? else { return Ok(None) };
        self.regions.gain(Span::at(addr, size));
        self.state.with(|state| {
            let id = state.enter_region(Span::at(addr, request.size()), size);
            state.admit(id, ChunkId::NONE, request.identity())
        });
        drop(turn);
        let aside = self.pooled.as_ref().filter(|_| is_captured).map(|pooled| pooled.aside());
        if let Some(Err(error)) = aside.as_ref().map(|fence| fence.synchronize()) {
            self.free_behind(
                addr,
                Users { fences: aside.into_iter().collect(), graphs: Vec::new() },
            );
            return Err(error);
        }
        Ok(Some(addr))
    }
}
