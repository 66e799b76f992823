//! The layer between the user and the pool that knows every live allocation: for guards, poison,
//! sites, leaks and the trace, and for the kinds whose blocks are not the size that was asked for.
//! A default runtime has none, and pays one branch for it.
//!
//! | File | Job |
//! |---|---|
//! | this one | The ledger; allocation and free |
//! | `retire` | The way of a freed block back to the pool, and comparing what was copied out of it |
//! | `check` | Checks on demand, and at shutdown |
//! | `trace`, `exit` | The log file; shutdown for a runtime that is never dropped |

mod check;
#[cfg(feature = "std")]
pub(crate) mod exit;
mod retire;
#[cfg(feature = "std")]
pub(crate) mod trace;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::base::addr::{QUANTUM, check_alignment, round_up};
use crate::base::error::{Error, OutOfMemory, Result};
use crate::base::log::print_error;
use crate::base::report::{Allocation, Caller, Report, Site};
use crate::base::sync::{self, Lock};
use crate::debug::guard::{MASK, Mask};
use crate::host::HostPool;
use crate::order::timeline::Timeline;
use crate::pool::{AllocatorKind, Layer, Owner, Pool, Request, Stats, Users};

type Handler = Box<dyn Fn(&Report) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Options {
    pub guard: bool,
    pub poison: bool,
    /// The most bytes to hold. Above 0 only with poison.
    pub quarantine: u64,
    pub leaks: bool,
    pub sites: bool,
    pub site_hook: Option<Box<dyn Fn() -> Option<String> + Send + Sync>>,
    pub handler: Option<Handler>,
    #[cfg(feature = "std")]
    pub trace: Option<trace::Trace>,
}

impl Options {
    fn keeps_sites(&self) -> bool {
        self.sites || self.guard || self.leaks || self.quarantine > 0
    }

    /// Whether anything is left to do at shutdown.
    fn has_last_words(&self) -> bool {
        #[cfg(feature = "std")]
        if self.trace.is_some() {
            return true;
        }
        self.guard || self.leaks || self.quarantine > 0
    }
}

/// Whoever checks a block holds a clone of its `Arc`, and it is not passed on while there is one.
struct Block {
    facts: Allocation,
    /// The pool's address for it, and the bytes that it takes up there.
    base: u64,
    footprint: u64,
    owner: Owner,
    timeline: Arc<Timeline>,
    /// Whether it got its guards and poison. Nothing of that is queued for a graph's memory.
    is_dressed: bool,
}

#[derive(Default)]
struct Ledger {
    /// With the other streams that use each raw block.
    live: HashMap<u64, (Arc<Block>, Vec<Arc<Timeline>>)>,
    /// As the user counts. Parked and quarantined blocks are pending.
    stats: Stats,
    /// The bytes that the live blocks take up in the pool.
    footprint: u64,
    parked: VecDeque<retire::Freed>,
    quarantine: VecDeque<Arc<Block>>,
    quarantined: u64,
    samples: VecDeque<retire::Sample>,
    sampled: u64,
    /// Frees since the samples were last looked at.
    unpolled: u32,
    has_shut_down: bool,
}

pub(crate) struct Inspector {
    options: Options,
    ledger: Lock<Ledger>,
}

impl Inspector {
    /// `None` if there is nothing for one to do.
    pub fn new(options: Options, kind: AllocatorKind) -> Option<Box<Self>> {
        let is_needed = kind != AllocatorKind::BestFit
            || options.poison
            || options.sites
            || options.has_last_words();
        is_needed.then(|| Box::new(Self { options, ledger: Lock::new(Ledger::default()) }))
    }

    #[inline(always)]
    pub fn over<'a>(&'a self, pool: &'a Pool, staging: &'a HostPool) -> Inspection<'a> {
        Inspection { pool, staging, options: &self.options, ledger: &self.ledger }
    }
}

/// An inspector together with its pool, and the host pool that takes its samples.
#[derive(Clone, Copy)]
pub(crate) struct Inspection<'a> {
    pool: &'a Pool,
    staging: &'a HostPool,
    options: &'a Options,
    ledger: &'a Lock<Ledger>,
}

/// What the trace records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Allocate,
    Free,
    Failure,
}

/// One request, as the pool's ladder sees the inspector.
struct Asked<'a> {
    inspection: Inspection<'a>,
    bytes: u64,
}

impl Layer for Asked<'_> {
    fn relieve(&self) -> Result<bool> {
        let Inspection { pool, ledger, .. } = self.inspection;
        // As in the pool, waiting is no use if the live blocks alone leave no room.
        let is_hopeless = ledger.with(|ledger| ledger.footprint) + self.bytes > pool.ceiling();
        if is_hopeless { Ok(false) } else { self.inspection.flush() }
    }

    fn restate(&self, report: &mut OutOfMemory) {
        let Stats { in_use, pending, .. } = self.inspection.ledger.with(|ledger| ledger.stats);
        (report.requested, report.in_use, report.held) =
            (self.bytes, in_use, report.held + pending);
        report.free = report.ceiling.saturating_sub(report.in_use + report.held);
    }
}

impl Inspection<'_> {
    #[inline(never)]
    pub fn allocate(self, request: Request<'_>, caller: Caller) -> Result<u64> {
        let (bytes, timeline) = (request.bytes, request.timeline);
        let align = check_alignment(request.align)?.max(request.quantum);
        if bytes == 0 {
            return Ok(0);
        }
        let Options { guard, poison, .. } = *self.options;
        let is_dressed = (guard || poison)
            && !request.private
            && self.pool.observe(timeline.stream.capture())?.is_none();
        let margins = if guard && is_dressed { (align, MASK as u64) } else { (0, 0) };
        let (base, address, footprint) =
            self.place(&request, align, margins).inspect_err(|error| {
                if matches!(error, Error::OutOfMemory(_)) {
                    self.log(Action::Failure, 0, bytes, timeline.id);
                }
            })?;

        let hook = self.options.site_hook.as_ref();
        let site = || Site::new(caller, hook.and_then(|hook| sync::catch_panic(hook).flatten()));
        let facts = Allocation {
            id: 0,
            address,
            requested_size: bytes,
            allocated_size: round_up(self.pool.config.order_for(bytes), request.quantum),
            stream: timeline.id,
            site: self.options.keeps_sites().then(site),
        };
        if is_dressed && let Err(error) = self.dress(&facts, timeline) {
            self.pool.free_block(base, Users::default());
            return Err(error);
        }
        self.log(Action::Allocate, address, bytes, timeline.id);
        let (owner, timeline) = (request.owner, timeline.clone());
        let mut block = Block { facts, base, footprint, owner, timeline, is_dressed };
        self.ledger.with(|ledger| {
            ledger.stats.admit(block.facts.allocated_size, bytes);
            ledger.footprint += footprint;
            block.facts.id = ledger.stats.allocations;
            ledger.live.insert(address, (Arc::new(block), Vec::new()));
        });
        Ok(address)
    }

    /// Gets a block with room for the margins. Returns its base, the user's address and its size.
    fn place(
        self,
        request: &Request<'_>,
        align: u64,
        (before, after): (u64, u64),
    ) -> Result<(u64, u64, u64)> {
        let (config, layer) = (&self.pool.config, Asked { inspection: self, bytes: request.bytes });
        let is_best_fit = config.kind() == AllocatorKind::BestFit;
        // The other kinds cannot align, but their blocks often are aligned as they come.
        let mut spare = 0;
        loop {
            let bytes = config.order_for(request.bytes.saturating_add(before + after + spare));
            let base = match is_best_fit && align == request.quantum {
                true => self.pool.allocate_warm(request.lane, bytes, Owner::Buffer).map(u64::from),
                false => None,
            };
            let inner = Request {
                bytes,
                align: if is_best_fit { align } else { QUANTUM },
                owner: Owner::Buffer,
                layer: Some(&layer),
                ..*request
            };
            let base = base.map_or_else(|| self.pool.allocate(inner), Ok)?;
            let address = round_up(base + before, align);
            if address + request.bytes + after <= base + bytes {
                return Ok((base, address, round_up(bytes, request.quantum)));
            }
            self.pool.free_block(base, Users::default());
            spare = align - QUANTUM;
        }
    }

    /// Poison lies between the guards and never on them, so that each finds its own kind of fault.
    fn dress(self, facts: &Allocation, timeline: &Timeline) -> Result<()> {
        let guards = self.options.guard.then(|| Mask::guards(facts)).into_iter().flatten();
        let mut masks = guards.chain(self.options.poison.then(|| Mask::poison(facts)));
        // SAFETY: all lie within the new block, which is this stream's and nobody else's yet.
        let fill = |mask: Mask| unsafe { timeline.stream.fill(mask.addr, mask.len, mask.byte) };
        self.pool.observe(masks.try_for_each(fill))
    }

    /// Ends a block's life in the books.
    fn dismiss(self, addr: u64, owner: Owner, mut users: Users) -> Result<retire::Freed> {
        let (block, marks) = self
            .ledger
            .with(|ledger| {
                let entry = ledger.live.get(&addr).is_some_and(|(block, _)| block.owner == owner);
                let (block, marks) = entry.then(|| ledger.live.remove(&addr)).flatten()?;
                ledger.stats.dismiss(block.facts.allocated_size, block.facts.requested_size);
                ledger.footprint -= block.footprint;
                Some((block, marks))
            })
            .ok_or(Error::UnknownAddress(addr))?;
        // Before the pool can give the address out again, so that the log replays.
        self.log(Action::Free, addr, block.facts.requested_size, block.facts.stream);
        users.fences.extend(marks.iter().map(Timeline::fence));
        Ok(retire::Freed { block, users, is_checked: false })
    }

    #[inline(never)]
    pub fn free(self, addr: u64, owner: Owner, users: Users) -> Result<()> {
        if addr != 0 {
            self.retire(self.dismiss(addr, owner, users)?);
        }
        Ok(())
    }

    pub fn mark_use(self, addr: u64, user: &Arc<Timeline>) -> Result<()> {
        self.ledger.with(|ledger| {
            let raw = ledger.live.get_mut(&addr).filter(|(block, _)| block.owner == Owner::Raw);
            let (block, marks) = raw.ok_or(Error::UnknownAddress(addr))?;
            if !marks.iter().chain([&block.timeline]).any(|known| Arc::ptr_eq(known, user)) {
                marks.push(user.clone());
            }
            Ok(())
        })
    }

    pub fn allocation(self, addr: u64) -> Option<Allocation> {
        self.ledger.with(|ledger| ledger.live.get(&addr).map(|(block, _)| block.facts.clone()))
    }

    /// In no useful order.
    pub fn allocations(self, into: &mut Vec<Allocation>) {
        self.ledger.with(|l| into.extend(l.live.values().map(|(block, _)| block.facts.clone())));
    }

    pub fn stats(self) -> Stats {
        let (own, pool) = (self.ledger.with(|ledger| ledger.stats), self.pool.stats());
        let pending = own.pending + pool.pending;
        let peak_pending = pending.max(own.peak_pending).max(pool.peak_pending);
        let Stats { reserved, total_reserved, peak_reserved, largest_free_block, limit, .. } = pool;
        Stats {
            pending,
            peak_pending,
            reserved,
            total_reserved,
            peak_reserved,
            largest_free_block,
            limit,
            ..own
        }
    }

    pub fn reset_peaks(self) {
        self.ledger.with(|ledger| ledger.stats.reset_peaks());
    }

    fn report(self, report: &Report) {
        match &self.options.handler {
            Some(handler) => sync::catch_panic(|| handler(report)).unwrap_or(()),
            None => print_error(report),
        }
    }

    fn log(self, action: Action, addr: u64, bytes: u64, stream: u64) {
        #[cfg(feature = "std")]
        if let Some(Err(why)) =
            self.options.trace.as_ref().map(|t| t.log(action, addr, bytes, stream))
        {
            self.report(&Report::Incomplete(why));
        }
        let _ = (action, addr, bytes, stream);
    }
}
