//! A recorded job as a list of operations, from any of the formats that record one.

mod build;
mod bytes;
mod devices;
mod limits;
mod message;
mod open;
mod others;
mod pickle;
mod profile;
mod ranges;
pub mod recording;
mod sites;
mod snapshot;
mod stack;
mod table;
mod text;

use std::num::NonZeroU16;

pub use limits::{Limits, passed};
pub use message::{Message, Speaker};
pub use open::{Content, open};
pub use others::{RECORD_NATIVE, RECORD_SNAPSHOT, RECORD_XLA};
pub use ranges::Ranges;
pub use sites::{Site, SiteId};
pub use stack::{Symbols, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    pub size: u64,
    /// Names the block while it lives. Slots are reused, so that their table stays small.
    pub slot: u32,
    /// A free's is that of its allocation.
    pub stream: u16,
    pub is_free: bool,
}

/// A private pool: that of some CUDA graphs, or a `torch.cuda.MemPool`.
pub type PoolId = NonZeroU16;

/// Who alone may use the free parts of a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub stream: u16,
    /// `None` is the ordinary pool.
    pub pool: Option<PoolId>,
}

/// The kind of file that a trace comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Log,
    Lifetimes,
    Snapshot,
    Profile,
    /// What a process wrote under `tightfit run`.
    Recording,
}

impl Format {
    /// What a place in such a file is counted in.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Log | Self::Lifetimes | Self::Recording => "line",
            Self::Snapshot | Self::Profile => "event",
        }
    }

    pub fn source(self) -> &'static str {
        match self {
            Self::Log => "the log",
            Self::Lifetimes => "the table",
            Self::Snapshot => "the snapshot",
            Self::Profile => "the profiler trace",
            Self::Recording => "the recording",
        }
    }

    /// If not, the trace's addresses are made up, and only tell blocks apart.
    pub fn has_addresses(self) -> bool {
        self != Self::Lifetimes
    }
}

/// A request that the original allocator refused.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub size: u64,
    pub stream: u16,
    pub pool: Option<PoolId>,
    /// What the driver had left.
    pub device_free: Option<u64>,
    pub site: Option<SiteId>,
    pub line: u32,
}

/// What a file records between operations.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// The program has freed the block in this slot, but another stream still uses it.
    Pending(u32),
    /// The original allocator took these addresses from the driver.
    Reserve(u64, u64, Owner),
    /// It gave them back.
    Release(u64, u64, Owner),
    /// It now holds this much in all, by a file that shows no segments.
    Reserved(u64),
    Refused(Refusal),
}

/// Starts with nothing live. Every free belongs to an earlier allocation.
#[derive(Debug, Default)]
pub struct Trace {
    pub ops: Vec<Op>,
    /// For each operation, the address that the original allocator gave.
    pub addresses: Vec<u64>,
    /// For each operation, its line in a log or its event in a snapshot, from 1. 0 is a block that
    /// only a snapshot's segments show.
    lines: Vec<u32>,
    /// For each operation, unless the file is a log.
    site_ids: Vec<Option<SiteId>>,
    sites: Vec<Site>,
    /// For each operation, unless the file has no private pools.
    pool_ids: Vec<Option<PoolId>>,
    /// As PyTorch numbers them.
    pools: Vec<(u64, u64)>,
    /// Each with the number of operations before it.
    pub marks: Vec<(usize, Mark)>,
    /// How many of the first operations allocate blocks that are older than the history.
    pub early: usize,
    /// The slots of those that were pending already.
    pub early_pending: Vec<u32>,
    /// What was reserved when the history began, if the file records that.
    pub segments: Option<Ranges>,
    /// Whether segments grow and shrink by the page.
    pub is_expandable: bool,
    pub format: Format,
    /// Whether PyTorch's allocator wrote it.
    pub is_snapshot: bool,
    /// Only a recording has one.
    pub process: Option<recording::Process>,
    pub slots: usize,
    pub streams: usize,
    pub warnings: Vec<String>,
}

impl Trace {
    /// Where an operation came from, for a message.
    pub fn place_of(&self, op: usize) -> String {
        self.place(self.line_of(op))
    }

    pub fn line_of(&self, op: usize) -> u32 {
        self.lines[op]
    }

    /// When an operation took place. A block that is older than the history has no line of its own
    /// but that of its free.
    pub fn moment_of(&self, op: usize) -> String {
        if op < self.early { "the start".into() } else { self.place_of(op) }
    }

    pub fn place(&self, line: u32) -> String {
        match (line, self.format) {
            (0, Format::Snapshot) => "the segments".into(),
            (0, _) => "the start".into(),
            _ => format!("{} {line}", self.format.unit()),
        }
    }

    /// The private pool of an allocation.
    #[inline]
    pub fn pool_of(&self, op: usize) -> Option<PoolId> {
        self.pool_ids.get(op).copied().flatten()
    }

    /// As PyTorch prints it, such as `(0, 1)`.
    pub fn pool_name(&self, id: PoolId) -> String {
        format!("{:?}", self.pools[usize::from(id.get()) - 1])
    }

    pub fn site_of(&self, op: usize) -> Option<SiteId> {
        self.site_ids.get(op).copied().flatten()
    }

    pub fn site(&self, id: SiteId) -> &Site {
        &self.sites[id.get() as usize - 1]
    }

    /// The most that is live at once. Saturates.
    pub fn peak_requested(&self) -> u64 {
        let sums = self.ops.iter().scan(0u128, |live, op| {
            *live =
                if op.is_free { *live - u128::from(op.size) } else { *live + u128::from(op.size) };
            Some(*live)
        });
        sums.max().map_or(0, |peak| peak.try_into().unwrap_or(u64::MAX))
    }

    /// Each with the number of operations before it.
    pub fn refusals(&self) -> impl DoubleEndedIterator<Item = (usize, Refusal)> {
        self.marks.iter().filter_map(|&(at, mark)| match mark {
            Mark::Refused(refusal) => Some((at, refusal)),
            _ => None,
        })
    }

    /// The allocations that are never freed, oldest first.
    pub fn leftovers(&self) -> Vec<u32> {
        const VACANT: u32 = u32::MAX;
        let mut live = vec![VACANT; self.slots];
        for (at, op) in self.ops.iter().enumerate() {
            live[op.slot as usize] = if op.is_free { VACANT } else { at as u32 };
        }
        live.retain(|at| *at != VACANT);
        live.sort_unstable();
        live
    }
}
