//! Which addresses a pool holds, and the visitors that hear of every change.
//!
//! One thread at a time calls visitors, so each hears of a region exactly once before it is used and
//! once before it goes, even if it is added while other threads grow and trim the pool.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::task::Poll;

use crate::base::addr::Span;
use crate::base::error::{Error, Result};
use crate::base::sync::{self, Hook, Lock};
use crate::base::tally::Tally;
use crate::base::wait::{self, Waiters};

/// Whose memory a [`Region`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The host's.
    Host,
    /// That of the device with this ordinal in its backend.
    Device(usize),
}

/// One piece of memory from the driver or the system. With virtual memory it is one mapping of one
/// page, and a buffer may span several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Its first address.
    pub address: u64,
    /// Its bytes.
    pub size: u64,
    /// Whose memory it is.
    pub place: Place,
    /// The NUMA node that it prefers, or that its device is near.
    pub numa_node: Option<u32>,
    /// Whether a GPU can reach it: device memory, or pinned host memory.
    pub gpu_registered: bool,
    /// Whether it has been shown to a [`RegionVisitor`], which is how a NIC comes to know it.
    pub nic_registered: bool,
}

/// Hears of a pool's memory, to register it for RDMA or the like.
///
/// A visitor runs while its pool changes, so an allocation from it that needs new memory, a trim or
/// adding another visitor fails with [`Error::Unsupported`]. A panic in it is ignored.
pub trait RegionVisitor: Send + Sync + 'static {
    /// The pool has this region. For a new one, none of it has been handed out yet.
    fn gained(&self, region: &Region);

    /// The region is about to be given up. It is still valid, and no work uses it.
    fn releasing(&self, region: &Region);
}

pub(crate) type Visitor = Arc<dyn RegionVisitor>;

/// Fails on a thread that would otherwise wait for itself.
pub(crate) fn refuse_visitor() -> Result<()> {
    let why = "a region visitor cannot take new memory, trim or add a visitor";
    if Hook::Visitor.is_running() { Err(Error::Unsupported(why.into())) } else { Ok(()) }
}

#[derive(Clone, Copy)]
struct Mapping {
    span: Span,
    /// Whether it is a view's, and so no memory of its own.
    is_alias: bool,
}

#[derive(Default)]
struct State {
    by_start: BTreeMap<u64, Mapping>,
    /// Counts those that are no alias.
    homes: Tally,
    visitors: Vec<Visitor>,
    /// They hear of no alias, and register nothing.
    observers: Vec<Visitor>,
    is_calling: bool,
    queued: Waiters,
}

impl State {
    fn tell_all(&self, Mapping { span, is_alias }: Mapping) -> Vec<(Visitor, Span)> {
        let observers = self.observers.iter().filter(|_| !is_alias);
        self.visitors.iter().chain(observers).map(|visitor| (visitor.clone(), span)).collect()
    }
}

pub(crate) struct Regions {
    place: Place,
    numa_node: Option<u32>,
    gpu_registered: bool,
    state: Lock<State>,
}

impl Regions {
    pub fn new(place: Place, node: Option<u32>, pinned: bool, visitors: Vec<Visitor>) -> Self {
        let state = Lock::new(State { visitors, ..State::default() });
        Self { place, numa_node: node, gpu_registered: pinned || place != Place::Host, state }
    }

    fn region(&self, span: Span, nic_registered: bool) -> Region {
        let Self { place, numa_node, gpu_registered, .. } = *self;
        let (address, size) = (span.start, span.len());
        Region { address, size, place, numa_node, gpu_registered, nic_registered }
    }

    pub fn gain(&self, span: Span) {
        self.add(Mapping { span, is_alias: false });
    }

    pub fn gain_alias(&self, span: Span) {
        self.add(Mapping { span, is_alias: true });
    }

    fn add(&self, mapping: Mapping) {
        self.announce(RegionVisitor::gained, |state| {
            if state.by_start.insert(mapping.span.start, mapping).is_some() {
                return Vec::new();
            }
            state.homes.add((!mapping.is_alias).into());
            state.tell_all(mapping)
        });
    }

    /// May be repeated, as it is for a release that failed and is tried again.
    pub fn lose(&self, start: u64) {
        self.announce(RegionVisitor::releasing, |state| {
            let Some(mapping) = state.by_start.remove(&start) else { return Vec::new() };
            state.homes.now -= u64::from(!mapping.is_alias);
            state.tell_all(mapping)
        });
    }

    pub fn add_visitor(&self, visitor: &Visitor) {
        self.announce(RegionVisitor::gained, |state| {
            state.visitors.push(visitor.clone());
            state.by_start.values().map(|mapping| (visitor.clone(), mapping.span)).collect()
        });
    }

    /// It hears only of later changes.
    pub fn add_observer(&self, observer: Visitor) {
        self.state.with(|state| state.observers.push(observer));
    }

    /// How many pages and plain regions there are.
    pub fn count(&self) -> Tally {
        self.state.with(|state| state.homes)
    }

    pub fn reset_peak(&self) {
        self.state.with(|state| state.homes.reset_peak());
    }

    fn announce(
        &self,
        call: fn(&dyn RegionVisitor, &Region),
        change: impl Fn(&mut State) -> Vec<(Visitor, Span)>,
    ) {
        let calls = wait::block_on(|waker| {
            self.state.with(|state| {
                if state.is_calling {
                    state.queued.register(waker);
                    return Poll::Pending;
                }
                let calls = change(state);
                state.is_calling = !calls.is_empty();
                Poll::Ready(calls)
            })
        });
        if calls.is_empty() {
            return;
        }
        for (visitor, span) in calls {
            sync::catch_panic(|| Hook::Visitor.run(|| call(&*visitor, &self.region(span, true))));
        }
        let queued = self.state.with(|state| {
            state.is_calling = false;
            state.queued.take()
        });
        queued.wake();
    }

    pub fn describe(&self, addr: u64) -> Option<Region> {
        self.state.with(|state| {
            let span = state.by_start.range(..=addr).next_back()?.1.span;
            span.contains(addr).then(|| self.region(span, !state.visitors.is_empty()))
        })
    }

    pub fn all(&self) -> Vec<Region> {
        self.state.with(|state| {
            let is_visited = !state.visitors.is_empty();
            state.by_start.values().map(|mapping| self.region(mapping.span, is_visited)).collect()
        })
    }
}
