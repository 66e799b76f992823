//! The rules that choose a verdict.

use super::{Growth, Pattern};
use crate::base::addr::mib;
use crate::base::error::{OutOfMemory, OutOfMemoryKind};

/// With no failure to explain, holes, pending frees or an idle cache are worth a verdict from this
/// much.
const MIN_IDLE: u64 = mib(64);

/// What is wrong with a job's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Verdict {
    /// One request is larger than all the memory.
    NeverFits,
    /// The live blocks leave no room.
    Full,
    /// There is room, but not in one piece.
    Fragmented,
    /// There would be room, but for freed blocks that a stream or a graph still uses.
    PendingFrees,
    /// Step after step leaves memory behind.
    Leak,
    /// It cannot be told: a request failed and how much memory there was is not known, or too few
    /// steps show whether memory grows.
    Undecided,
    /// Nothing.
    Healthy,
    /// Most of what is reserved holds no block.
    IdleCache,
}

/// The moment at which a request failed. Sizes are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// What was asked for.
    pub requested: u64,
    /// All the memory that the job could have.
    pub capacity: u64,
    /// If not, `capacity` is only the most that the job is known to have had.
    pub is_capacity_known: bool,
    /// Memory counts as full when less than this is free, even if the request is smaller.
    pub margin: u64,
    /// In blocks that the program still held.
    pub live: u64,
    /// In blocks that it had freed, and that could not be reused yet.
    pub pending: u64,
    /// Free, but kept by private pools that the request could not use.
    pub private: u64,
    /// The largest free block, if known.
    pub largest_free_block: Option<u64>,
    /// What tightfit said, if it was the allocator. It knows its own rounding, and whether another
    /// process has part of the device.
    pub ruling: Option<OutOfMemoryKind>,
}

#[doc(hidden)]
impl From<&OutOfMemory> for Shortage {
    fn from(report: &OutOfMemory) -> Self {
        Self {
            requested: report.requested,
            capacity: report.ceiling,
            is_capacity_known: true,
            margin: 0,
            live: report.in_use,
            pending: report.held,
            private: 0,
            largest_free_block: Some(report.largest_free_block),
            ruling: Some(report.kind),
        }
    }
}

impl Shortage {
    pub(super) fn taken(&self) -> u64 {
        self.live.saturating_add(self.private)
    }

    pub(super) fn needed(&self) -> u64 {
        self.taken().saturating_add(self.requested)
    }

    /// The least that would have to go for the request to fit. Where the sizes add up and it failed
    /// all the same, that is its own size.
    pub fn missing(&self) -> u64 {
        match self.needed().saturating_sub(self.capacity) {
            0 => self.requested,
            missing => missing,
        }
    }

    fn verdict(&self, growth: Option<Growth>) -> Verdict {
        let (needed, capacity) = (self.needed(), self.capacity);
        let is_full = needed > capacity
            || capacity - self.taken() < self.margin
            || (self.ruling == Some(OutOfMemoryKind::Full) && self.pending == 0);
        let never_fits = match self.ruling {
            Some(kind) => kind == OutOfMemoryKind::NeverFits,
            None => self.is_capacity_known && self.requested > capacity,
        };
        // Growth is the cause if it is more than what was missing, or than what was lost in holes.
        let growth =
            growth.filter(|growth| matches!(growth.pattern, Pattern::Leak | Pattern::Piles));
        let lost = if needed > capacity { needed - capacity } else { capacity - self.taken() };
        let is_leak = growth.is_some_and(|growth| growth.bytes() >= lost);
        match () {
            () if never_fits => Verdict::NeverFits,
            () if !is_full && self.pending > capacity - needed => Verdict::PendingFrees,
            () if is_leak => Verdict::Leak,
            () if !is_full => Verdict::Fragmented,
            () if self.is_capacity_known => Verdict::Full,
            () => Verdict::Undecided,
        }
    }
}

/// All that a verdict rests on. It displays as the verdict, its figures and what to try.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    /// The failure to explain.
    pub shortage: Option<Shortage>,
    /// Up to the failure, or else to the end.
    pub growth: Option<Growth>,
    /// How many whole steps a file shows. A runtime does not know.
    pub steps: Option<u64>,
    /// The bytes that the program held: at a file's peak, or now in a runtime.
    pub live: u64,
    /// The bytes that it had freed by then, and that could not be reused yet.
    pub pending: u64,
    /// The bytes that were free then, but could not be given back because of their neighbours.
    pub trapped: u64,
    /// The most that was reserved beyond all those, and could have been given back.
    pub idle: u64,
}

impl Evidence {
    /// The first step warms up, and two more can be compared.
    pub const MIN_STEPS: u64 = 3;

    /// Applies the rules.
    pub fn verdict(&self) -> Verdict {
        let Self { live, pending, trapped, idle, .. } = *self;
        let pattern = self.growth.map(|growth| growth.pattern);
        match self.shortage {
            Some(shortage) => shortage.verdict(self.growth),
            None if pattern == Some(Pattern::Leak) => Verdict::Leak,
            None if pending > live / 2 && pending >= trapped.max(MIN_IDLE) => Verdict::PendingFrees,
            None if trapped > (live + pending) / 2 && trapped >= MIN_IDLE => Verdict::Fragmented,
            None if idle > live + pending + trapped && idle >= MIN_IDLE => Verdict::IdleCache,
            None if pattern.is_some_and(|pattern| pattern != Pattern::Slight) => Verdict::Undecided,
            None if self.steps.is_some_and(|steps| steps < Self::MIN_STEPS) => Verdict::Undecided,
            None => Verdict::Healthy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(requested: u64, live: u64, pending: u64, grown: u64, is_known: bool) -> Verdict {
        let shortage = Shortage {
            requested,
            capacity: 1000,
            is_capacity_known: is_known,
            margin: 10,
            live,
            pending,
            private: 0,
            largest_free_block: None,
            ruling: None,
        };
        let leak = Growth { from: 0, to: grown, rises: 9, bursts: 0, pattern: Pattern::Leak };
        let growth = (grown > 0).then_some(leak);
        Evidence { shortage: Some(shortage), growth, ..Evidence::default() }.verdict()
    }

    #[test]
    fn each_rule_turns_at_its_edge() {
        use Verdict::*;
        for (figures @ (requested, live, pending, grown, is_known), verdict) in [
            ((1001, 0, 0, 0, true), NeverFits),
            ((u64::MAX, 900, 0, 900, true), NeverFits),
            ((1000, 1, 0, 0, true), Full),
            ((400, 601, 0, 0, true), Full),
            ((400, 600, 0, 0, true), Fragmented),
            ((1, 991, 0, 0, true), Full),
            ((1, 990, 0, 0, true), Fragmented),
            ((400, 500, 101, 0, true), PendingFrees),
            ((400, 500, 100, 0, true), Fragmented),
            ((400, 700, 0, 100, true), Leak),
            ((400, 700, 0, 99, true), Full),
            ((100, 600, 0, 400, true), Leak),
            ((100, 600, 0, 399, true), Fragmented),
            ((1001, 0, 0, 0, false), Undecided),
            ((400, 600, 0, 0, false), Fragmented),
        ] {
            assert_eq!(judge(requested, live, pending, grown, is_known), verdict, "{figures:?}");
        }
    }
}
