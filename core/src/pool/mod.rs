//! The heap and the device together.
//!
//! Every page has one *home* address for as long as it exists, and the heap describes home
//! addresses only. A request that no hole fits is served by growth or by a *view*: free pages from
//! several holes, mapped a second time side by side. A block in a view owns its bytes' home chunks,
//! so no byte is ever handed out twice, and freeing it needs no driver call.
//!
//! Plan under the lock, call the driver outside it, commit under the lock. One thread at a time has
//! the *turn* to change mappings; warm allocations and frees go on meanwhile.
//!
//! | File | Job |
//! |---|---|
//! | `blocks`, `stats` | The warm path: live blocks and their figures |
//! | `lanes`, `reclaim` | Which stream may reuse what, and when that changes |
//! | `holes`, `stitch`, `views` | Free runs, joining them, and remembering the joins |
//! | `pages`, `grow`, `release` | Memory from the driver and back to it |
//! | `plan`, `ladder` | What to do about a miss, and what to try before failing |
//! | `kind`, `whole`, `pooled` | The other allocator kinds, whose blocks are never split or merged |
//! | `teardown`, `audit` | The end of a pool; its invariants |

mod audit;
mod blocks;
mod config;
mod extents;
mod grow;
mod holes;
mod kind;
mod ladder;
mod lanes;
mod pages;
mod plan;
mod pooled;
mod reclaim;
mod release;
mod stats;
mod stitch;
mod teardown;
mod views;
mod whole;

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::task::Poll;

use hashbrown::HashMap;

pub(crate) use blocks::{Owner, Users};
pub use config::Slack;
pub(crate) use config::{Choices, Config};
pub use extents::{Extent, ExtentState};
pub use kind::AllocatorKind;
pub(crate) use lanes::PrivateKey;
pub(crate) use plan::{Layer, Request};
pub(crate) use reclaim::unless_capturing;
pub use stats::Stats;

use crate::base::error::{DeviceError, DeviceErrorKind, Error, Result};
use crate::base::sync::{Counter, Lock};
use crate::base::wait::{self, Waiters};
use crate::device::{DeviceMemory, VirtualMemory};
use crate::heap::{ChunkId, Heap};
use crate::order::timeline::Timeline;
use crate::vm::regions::{Place, Regions, Visitor, refuse_visitor};

pub(crate) struct Pool {
    pub device: Arc<dyn DeviceMemory>,
    pub config: Config,
    /// How many private pools the user has made.
    pub private_pools: Counter,
    /// Every mapping and region that exists.
    pub regions: Arc<Regions>,
    /// Only for `cuda-malloc-async`.
    pooled: Option<Arc<pooled::Pooled>>,
    state: Lock<State>,
}

/// Has waiters of its own, which must hear that the device is lost.
pub(crate) trait LossListener: Send + Sync {
    fn device_lost(&self, error: DeviceError);
}

struct State {
    /// Its listed chunks are the live blocks.
    heap: Heap<blocks::Block>,
    /// Indexed like the heap's lanes.
    lanes: Vec<lanes::Lane>,
    stats: Stats,
    /// The most that may be reserved. `stats.limit` is what the user said.
    ceiling: u64,
    /// Whether a visitor knows the pages by their addresses, so that they must not move.
    is_visited: bool,
    /// The most that has been live since the last trim. Slack is measured from it.
    high_water: u64,
    /// Once set, nothing is handed out or given back.
    lost: Option<DeviceError>,
    /// Threads that wait for a free.
    starved: Waiters,
    loss_listeners: Vec<Weak<dyn LossListener>>,

    /// The other streams that use a live raw block.
    marks: HashMap<ChunkId, Vec<Arc<Timeline>>>,
    deferred: VecDeque<reclaim::Deferred>,
    /// The bytes deferred since events were last recorded for them.
    unhastened: u64,
    /// How often a stream has taken over others' unfinished frees.
    borrows: u64,

    pages: pages::Pages,
    views: views::Views,
    chores: VecDeque<release::Chore>,
    /// Whether some thread has the turn.
    busy: bool,
    queued: Waiters,

    /// Scratch space, kept so that reusing a view allocates nothing on the host.
    holes: Vec<holes::Hole>,
    pieces: Vec<holes::Piece>,
}

impl State {
    fn new(limit: Option<u64>, ceiling: u64) -> Self {
        let mut heap = Heap::new();
        Self {
            lanes: lanes::fixed(&mut heap),
            heap,
            stats: Stats { limit, ..Stats::default() },
            ceiling,
            is_visited: false,
            high_water: 0,
            lost: None,
            starved: Waiters::default(),
            loss_listeners: Vec::new(),
            marks: HashMap::new(),
            deferred: VecDeque::new(),
            unhastened: 0,
            borrows: 0,
            pages: pages::Pages::default(),
            views: views::Views::default(),
            chores: VecDeque::new(),
            busy: false,
            queued: Waiters::default(),
            holes: Vec::new(),
            pieces: Vec::new(),
        }
    }

    fn check_usable(&self) -> Result<()> {
        self.lost.clone().map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Pool {
    pub fn new(device: Arc<dyn DeviceMemory>, choices: Choices) -> Result<Self> {
        let config = Config::new(&*device, choices)?;
        let (info, limit) = (&config.info, config.choices.limit);
        let state = Lock::new(State::new(limit, config::ceiling(info, limit)?));
        let is_pooled = config.kind() == AllocatorKind::CudaMallocAsync;
        let pooled = is_pooled.then(|| pooled::Pooled::new(&*device, limit)).transpose()?;
        let regions = Regions::new(Place::Device(info.ordinal), info.numa_node, true, Vec::new());
        Ok(Self {
            private_pools: Counter::new(0),
            regions: Arc::new(regions),
            pooled: pooled.map(Arc::new),
            device,
            config,
            state,
        })
    }

    pub fn ceiling(&self) -> u64 {
        self.state.with(|state| state.ceiling)
    }

    /// Returns whether more than the new limit is reserved.
    pub fn set_limit(&self, limit: u64) -> Result<bool> {
        let ceiling = config::ceiling(&self.config.info, Some(limit))?;
        if self.pooled.is_some() && self.config.choices.limit.is_some_and(|first| limit > first) {
            let why = "the driver's pool cannot grow past the limit that it was made with";
            return Err(Error::Unsupported(why.into()));
        }
        refuse_visitor()?;
        self.when_idle(|state| (state.ceiling, state.stats.limit) = (ceiling, Some(limit)));
        Ok(self.stats().reserved > ceiling)
    }

    pub fn add_visitor(&self, visitor: &Visitor) -> Result<()> {
        refuse_visitor()?;
        self.config.kind().allow_visitors()?;
        let turn = self.take_turn();
        self.state.with(|state| state.is_visited = true);
        // No view is used again, so the visitor need not hear of the empty ones.
        turn.tidy(true);
        self.regions.add_visitor(visitor);
        Ok(())
    }

    /// Every result that may hold a backend's error passes through here on its way to the caller,
    /// so that a lost device poisons the pool.
    pub fn observe<T>(&self, result: Result<T, impl Into<Error>>) -> Result<T> {
        let result = result.map_err(Into::into);
        if let Err(Error::Device(error)) = &result
            && error.kind() == DeviceErrorKind::Lost
        {
            let (starved, loss_listeners) = self.state.with(|state| {
                state.lost.get_or_insert_with(|| error.clone());
                (state.starved.take(), core::mem::take(&mut state.loss_listeners))
            });
            starved.wake();
            loss_listeners
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|m| m.device_lost(error.clone()));
        }
        result
    }

    pub fn add_loss_listener(&self, listener: Weak<dyn LossListener>) {
        let usable = self.state.with(|state| {
            state.loss_listeners.retain(|old| old.strong_count() > 0);
            state.loss_listeners.push(listener);
            state.check_usable()
        });
        let _ = self.observe(usable);
    }

    /// Waits until no other thread has the turn, then runs `section` in that critical section.
    fn when_idle<T>(&self, mut section: impl FnMut(&mut State) -> T) -> T {
        wait::block_on(|waker| {
            self.state.with(|state| {
                if state.busy {
                    state.queued.register(waker);
                    return Poll::Pending;
                }
                Poll::Ready(section(state))
            })
        })
    }

    fn take_turn(&self) -> Turn<'_> {
        self.when_idle(|state| state.busy = true);
        Turn(self)
    }
}

/// The right to change mappings, for the thread that set `busy`. It is never kept over a wait for a
/// stream or a user's callback.
struct Turn<'a>(&'a Pool);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let queued = self.0.state.with(|state| {
            state.busy = false;
            state.queued.take()
        });
        queued.wake();
    }
}

fn virtual_memory(device: &dyn DeviceMemory) -> Result<&dyn VirtualMemory, DeviceError> {
    device.virtual_memory().ok_or(DeviceError::new(
        DeviceErrorKind::Failed,
        "the backend no longer offers virtual memory",
    ))
}
