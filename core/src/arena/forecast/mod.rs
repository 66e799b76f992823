//! Learns from a job's steps which blocks to put on the host.
//!
//! The request that finds the device full is a poor choice: it is the newest, and all that follows it
//! must overflow too, temporaries included. So from the first overflow on, large blocks are logged.
//! Once the log repeats, blocks that are live at the peak are chosen ahead of need.
//!
//! | File | Job |
//! |---|---|
//! | this one | The log, and following a plan through a step |
//! | `step` | Finding the step in the log, and covering its excess with blocks |
//! | `search` | Timing one kind of block after another |

mod search;
mod step;

use alloc::boxed::Box;
use alloc::vec::Vec;

use hashbrown::HashMap;
use search::Search;
use step::{Birth, Step};

use crate::heap::ChunkId;

/// Blocks below this fraction of the room are not logged.
const LEAST_SHARE: u64 = 2048;
/// The log has at most this many blocks, and so finds steps of up to a quarter of that for certain.
const LOG: usize = 1 << 15;
/// A plan leaves this fraction of the peak free, for small blocks and for pages that are partly used.
const MARGIN: u64 = 100;

pub(crate) fn with_margin(peak: u64) -> u64 {
    peak.saturating_add(peak / MARGIN)
}

struct Plan {
    step: Step,
    /// For each of its blocks.
    on_host: Vec<u64>,
    next: usize,
}

#[derive(Default)]
pub(crate) struct Forecast {
    /// The device memory that the arena can have.
    room: u64,
    least: u64,
    granule: u64,
    log: Vec<Birth>,
    /// Blocks are numbered in order. These are the numbers of the log's first, of the last one that
    /// needed the host, and of the first for which to look for a step again.
    first: u64,
    last_need: u64,
    next_look: u64,
    live: HashMap<ChunkId, u64>,
    plan: Option<Plan>,
    search: Search,
}

impl Forecast {
    pub fn new(room: u64, granule: u64) -> Box<Self> {
        Box::new(Self {
            room,
            least: (room / LEAST_SHARE).max(granule),
            granule,
            ..Self::default()
        })
    }

    /// The size from which it must hear of blocks.
    pub fn least(&self) -> u64 {
        self.least
    }

    fn count(&self) -> u64 {
        self.first + self.log.len() as u64
    }

    /// Whether the job has long done without the host.
    pub fn is_stale(&self) -> bool {
        self.count() - self.last_need > LOG as u64
    }

    /// Logs a block, with the bytes that are in use with it, and those of them that are on the host
    /// already. Returns how much of it should go there, and its number.
    pub fn next(&mut self, size: u64, (level, on_host): (u64, u64), now: u64) -> (u64, u64) {
        let (number, birth) = (self.count(), Birth { size, level, on_host, life: None });
        if self.log.len() == LOG {
            self.log.drain(..LOG / 2);
            self.first += LOG as u64 / 2;
        }
        self.log.push(birth);
        self.plan.take_if(|plan| !plan.step.births()[plan.next].repeats_in(&birth));
        let Some(plan) = &mut self.plan else { return (0, number) };
        if plan.next == 0 {
            self.search.begin_step(now, &plan.step, &mut plan.on_host);
        }
        let share = plan.on_host[plan.next];
        (plan.next, self.last_need) = ((plan.next + 1) % plan.on_host.len(), number);
        (share, number)
    }

    pub fn note_admitted(&mut self, block: ChunkId, number: u64) {
        self.live.insert(block, number);
    }

    pub fn note_freed(&mut self, block: ChunkId) {
        let Some(number) = self.live.remove(&block) else { return };
        let life = self.count().saturating_sub(number) as usize;
        let birth = number.checked_sub(self.first).and_then(|at| self.log.get_mut(at as usize));
        birth.into_iter().for_each(|birth| birth.life = Some(life));
    }

    /// Follows an overflow that was not planned.
    pub fn note_overflow(&mut self, room: u64) {
        (self.room, self.last_need) = (room, self.count());
        if self.plan.is_none() && self.count() >= self.next_look {
            // A look takes time linear in the log.
            self.next_look = self.count() + self.log.len() as u64 / 16;
            self.plan = Step::find(&self.log, self.room, self.granule).map(|(step, next)| {
                // The rest of this step has missed its chosen blocks, and goes as it comes.
                let on_host = alloc::vec![0; step.births().len()];
                self.search.meet(&step);
                Plan { step, on_host, next }
            });
        }
    }
}
