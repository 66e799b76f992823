//! Everything that is tried before an allocation fails, cheapest first:
//!
//! 1. collect other streams' finished frees;
//! 2. grow within the slack; else move pages; else grow within the limit;
//! 3. where pages cannot move, release what is free and grow anew;
//! 4. borrow from other streams, behind a wait on the device;
//! 5. wait on the host for pending frees, and release what is then free;
//! 6. empty the quarantine, and call the spill hook;
//! 7. wait for other threads to free something, if asked to.
//!
//! Borrowing comes late, and never just to keep the slack: a wait that the program did not ask for
//! costs overlap, and can deadlock streams that talk to other devices.

use alloc::boxed::Box;

use super::grow::Growth;
use super::lanes::{CLEAN, Role, VACANT};
use super::plan::{Means, Step};
use super::reclaim::Scope;
use super::{AllocatorKind, Pool, Request, State, Turn};
use crate::base::addr::{QUANTUM, check_alignment};
use crate::base::error::{DeviceErrorKind, Error, OutOfMemory, OutOfMemoryKind, Result};
use crate::base::sync::Hook;
use crate::vm::regions::refuse_visitor;

/// How often to start again because other threads freed or borrowed memory during the climb.
const RACE_RETRIES: u32 = 16;
/// How often in a row the spill hook may claim success while no less memory is live. It may be
/// right: other threads can take what it frees, and it can free memory that is not ours.
const FRUITLESS_SPILLS: u32 = 8;

impl Pool {
    /// Serves any request. Zero bytes give address 0.
    #[cold]
    pub fn allocate(&self, mut request: Request<'_>) -> Result<u64> {
        request.align = check_alignment(request.align)?.max(request.quantum);
        if request.bytes == 0 {
            return Ok(0);
        }
        refuse_visitor()?;
        self.observe(self.insist(&request))
    }

    fn insist(&self, request: &Request<'_>) -> Result<u64> {
        #[cfg(feature = "std")]
        let mut deadline = None;
        let (mut retries, mut fruitless) = (0, 0);
        let changes = || self.state.with(|state| (state.stats.frees(), state.borrows));
        loop {
            let before = changes();
            let mut report = match self.climb(request) {
                Err(Error::OutOfMemory(report)) => report,
                other => return other,
            };
            let (may_fit, in_use) = (report.kind != OutOfMemoryKind::NeverFits, report.in_use);
            let has_room = report.free + report.held >= report.requested;
            if let Some(layer) = request.layer {
                if may_fit && layer.relieve()? {
                    continue;
                }
                layer.restate(&mut report);
            }
            if !may_fit {
                return Err(Error::OutOfMemory(report));
            }
            if changes() != before && has_room && retries < RACE_RETRIES {
                retries += 1;
                continue;
            }
            if fruitless < FRUITLESS_SPILLS && self.spill(&report) {
                request.layer.map(|layer| layer.relieve()).transpose()?;
                let has_fallen = self.state.with(|state| state.stats.in_use) < in_use;
                fruitless = if has_fallen { 0 } else { fruitless + 1 };
                continue;
            }
            #[cfg(feature = "std")]
            if self.wait_for_free(before.0, &mut deadline) {
                continue;
            }
            return Err(Error::OutOfMemory(report));
        }
    }

    /// Rungs 1 to 5.
    fn climb(&self, request: &Request<'_>) -> Result<u64> {
        let config = &self.config;
        let (ceiling, is_visited) = self.state.with(|state| (state.ceiling, state.is_visited));
        let may_stitch =
            config.paged && !is_visited && !request.private && request.align <= config.granule();
        let means =
            &mut Means { ceiling, proven: ceiling, may_stitch, region_align: config.granule() };
        let placed = match config.kind() {
            _ if request.bytes > ceiling => None,
            AllocatorKind::BestFit => self.rungs(request, means)?,
            _ => self.whole_rungs(request, means)?,
        };
        placed.ok_or_else(|| {
            let mut report =
                self.state.with(|state| state.explain(config.kind(), request, means, ceiling));
            report.driver_pool = self.pooled.as_ref().and_then(|pooled| pooled.usage().ok());
            report.remedies = config.remedies(&*self.device, &report, ceiling);
            Error::OutOfMemory(Box::new(report))
        })
    }

    fn rungs(&self, request: &Request<'_>, means: &mut Means) -> Result<Option<u64>> {
        // An aligned request has not been through the warm path, and may need no collection.
        if request.align > request.quantum
            && let Some(addr) = self.state.with(|state| state.allocate_aligned(request))
        {
            return Ok(Some(addr));
        }
        self.collect(Scope::Except(request.lane))?;
        if let Some(addr) = self.place(request, means)? {
            return Ok(Some(addr));
        }
        // Waiting for streams is no use if the live blocks alone leave no room.
        if self.state.with(|state| state.stats.in_use) + request.size() > means.ceiling {
            return Ok(None);
        }
        if !means.may_stitch {
            self.collect(Scope::All)?;
            self.release_clean()?;
            if let Some(addr) = self.place(request, means)? {
                return Ok(Some(addr));
            }
        }
        if !request.private
            && request.timeline.stream.capture()?.is_none()
            && let Some(addr) = self.borrow(request, || self.place(request, means))?
        {
            return Ok(Some(addr));
        }
        self.drain()?;
        if let Some(addr) = self.place(request, means)? {
            return Ok(Some(addr));
        }
        self.release_clean()?;
        self.place(request, means)
    }

    /// Takes planned steps until the request is served or stuck.
    fn place(&self, request: &Request<'_>, means: &mut Means) -> Result<Option<u64>> {
        loop {
            let (step, reserved) = self.state.with(|state| {
                state.check_usable()?;
                Ok::<_, Error>((state.plan(request, &self.config, means), state.stats.reserved))
            })?;
            match step {
                Step::Done(addr) => return Ok(Some(addr)),
                Step::Stuck => return Ok(None),
                Step::Busy => {
                    self.when_idle(|_| ());
                    self.collect(Scope::Except(request.lane))?;
                }
                Step::Grow(growth) => {
                    let turn = Turn(self);
                    if matches!(growth, Growth::Region { .. }) {
                        means.region_align = QUANTUM;
                    }
                    let lane = if request.private { CLEAN } else { request.lane };
                    let Err(refusal) = turn.grow(growth, lane) else { continue };
                    turn.tidy(false);
                    if refusal.error.kind() != DeviceErrorKind::OutOfMemory || refusal.step == 0 {
                        return Err(refusal.error.into());
                    }
                    // Other users of the device have the rest. Carry on as under a lower limit.
                    means.proven = reserved + refusal.granted;
                    means.ceiling = means.proven + refusal.step - self.config.granule();
                }
                Step::Stitch(stitch) => {
                    let turn = Turn(self);
                    let result = turn.stitch(stitch, request);
                    turn.tidy(result.is_err());
                    match result {
                        Err(e) if e.kind() == DeviceErrorKind::OutOfMemory => {
                            means.may_stitch = false
                        }
                        other => return Ok(Some(other?)),
                    }
                }
            }
        }
    }

    /// Calls the hook, unless this allocation comes from it. Returns whether to try again.
    fn spill(&self, report: &OutOfMemory) -> bool {
        let Some(hook) = &self.config.choices.spill else { return false };
        !Hook::Spill.is_running() && Hook::Spill.run(|| hook(report))
    }

    /// Waits until there have been more than `seen` frees. Returns whether to try again.
    #[cfg(feature = "std")]
    fn wait_for_free(&self, seen: u64, deadline: &mut Option<crate::base::wait::Deadline>) -> bool {
        use core::task::Poll;

        use crate::base::wait::Deadline;

        /// No free announces the end of a graph, or of another process's hold on the device.
        const RECHECK: core::time::Duration = core::time::Duration::from_millis(50);

        let left =
            deadline.get_or_insert(Deadline::after(self.config.choices.patience)).remaining();
        if left.is_zero() {
            return false;
        }
        Deadline::after(left.min(RECHECK)).block_on(|waker| {
            self.state.with(|state| {
                if state.stats.frees() != seen || state.lost.is_some() {
                    return Poll::Ready(());
                }
                state.starved.register(waker);
                Poll::Pending
            })
        });
        true
    }
}

impl Turn<'_> {
    /// Housekeeping after a step. It must not fail the request: what is left stays queued.
    pub(super) fn tidy(&self, all_views: bool) {
        let _ = self.0.observe(self.prune_views(all_views));
        let _ = self.run_chores();
    }
}

impl State {
    fn allocate_aligned(&mut self, request: &Request<'_>) -> Option<u64> {
        self.check_usable().ok()?;
        let id = self.take_aligned(request.lane, request.size(), request.align)?;
        Some(self.admit(id, crate::heap::ChunkId::NONE, request.identity()))
    }

    fn explain(
        &self,
        allocator: AllocatorKind,
        request: &Request<'_>,
        means: &Means,
        absolute_ceiling: u64,
    ) -> OutOfMemory {
        // The other kinds cannot cut up what is left in the request's own lane.
        let in_reach =
            [CLEAN, if allocator == AllocatorKind::BestFit { request.lane } else { CLEAN }];
        let is_held = |(id, lane): &(_, &super::lanes::Lane)| {
            *id != VACANT && !in_reach.contains(id) && !matches!(lane.role, Role::None)
        };
        let never_fits = request.bytes > absolute_ceiling;
        let in_use = self.stats.in_use;
        let ceiling = means.proven.max(self.stats.reserved);
        // When the live blocks leave no room, nobody waited for other streams' frees.
        let waited = !never_fits && in_use + request.size() <= means.ceiling;
        let lanes = self.lanes().filter(is_held).filter(|(_, lane)| waited || !lane.is_shared());
        let chunks = lanes.flat_map(|(id, _)| self.heap.at_least(id, 0));
        let held = self.stats.pending + chunks.map(|id| self.heap[id].size).sum::<u64>();
        let free = ceiling - in_use - held;
        let kind = match () {
            () if never_fits => OutOfMemoryKind::NeverFits,
            () if free < request.size() => OutOfMemoryKind::Full,
            () => OutOfMemoryKind::Fragmented,
        };
        let largest_free_block =
            in_reach.map(|id| self.heap.largest(id)).into_iter().fold(0, u64::max);
        let requested = request.bytes;
        let driver_pool = None;
        OutOfMemory {
            kind,
            requested,
            ceiling,
            in_use,
            held,
            free,
            largest_free_block,
            driver_pool,
            remedies: Default::default(),
            brief: Default::default(),
        }
    }
}
