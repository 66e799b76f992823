//! The rules that choose a verdict, and the words for each.

use core::fmt;

use super::Growth;
use crate::base::addr::{ByteSize, mib};
use crate::base::error::{OutOfMemory, OutOfMemoryKind};

/// With no failure to explain, holes or pending frees are worth a verdict from this much, and a third
/// of all.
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
    /// Live memory rises steadily, and never comes back down.
    Leak,
    /// A request failed, but how much memory there was is not known.
    Undecided,
    /// Nothing.
    Healthy,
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
    /// The largest free block, if known.
    pub largest_free_block: Option<u64>,
    /// What tightfit said, if it was the allocator. It knows its own rounding, and whether another
    /// process has part of the device.
    pub ruling: Option<OutOfMemoryKind>,
}

impl From<&OutOfMemory> for Shortage {
    fn from(report: &OutOfMemory) -> Self {
        Self {
            requested: report.requested,
            capacity: report.ceiling,
            is_capacity_known: true,
            margin: 0,
            live: report.in_use,
            pending: report.held,
            largest_free_block: Some(report.largest_free_block),
            ruling: Some(report.kind),
        }
    }
}

impl Shortage {
    fn needed(&self) -> u64 {
        self.live.saturating_add(self.requested)
    }

    fn verdict(&self, growth: Option<Growth>) -> Verdict {
        let (needed, capacity) = (self.needed(), self.capacity);
        let is_full = needed > capacity
            || capacity - self.live < self.margin
            || (self.ruling == Some(OutOfMemoryKind::Full) && self.pending == 0);
        let never_fits = match self.ruling {
            Some(kind) => kind == OutOfMemoryKind::NeverFits,
            None => self.is_capacity_known && self.requested > capacity,
        };
        // Growth is the cause if it is more than what was missing, or than what was lost in holes.
        let growth = growth.filter(|growth| !growth.may_be_one_step);
        let lost = if needed > capacity { needed - capacity } else { capacity - self.live };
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
    /// The bytes that the program held: at a file's peak, or now in a runtime.
    pub live: u64,
    /// The bytes that it had freed by then, and that could not be reused yet.
    pub pending: u64,
    /// The bytes that were free then, but could not be given back because of their neighbours.
    pub trapped: u64,
}

impl Evidence {
    /// Applies the rules.
    pub fn verdict(&self) -> Verdict {
        let Self { live, pending, trapped, .. } = *self;
        match self.shortage {
            Some(shortage) => shortage.verdict(self.growth),
            None if self.growth.is_some() => Verdict::Leak,
            None if pending > live / 2 && pending >= trapped.max(MIN_IDLE) => Verdict::PendingFrees,
            None if trapped > (live + pending) / 2 && trapped >= MIN_IDLE => Verdict::Fragmented,
            None => Verdict::Healthy,
        }
    }

    /// The verdict in a few words.
    pub fn headline(&self) -> &'static str {
        match self.verdict() {
            Verdict::NeverFits => "A request could never fit",
            Verdict::Full => "Memory is truly full",
            Verdict::Fragmented => "Memory is fragmented",
            Verdict::PendingFrees => "Memory is held by pending frees",
            Verdict::Leak => "Memory is growing like a leak",
            Verdict::Undecided => "A request failed, for a reason that cannot be told yet",
            Verdict::Healthy => "Nothing is wrong",
        }
    }

    pub(super) fn advice(&self) -> &'static str {
        match self.verdict() {
            Verdict::NeverFits => "No allocator can help: check the sizes that went into it",
            Verdict::Full => "Keep less alive at once, or get more memory",
            // tightfit is such an allocator already.
            Verdict::Fragmented if self.shortage.is_some_and(|s| s.ruling.is_some()) => {
                "Keep fewer small blocks alive between large ones, or get more memory"
            }
            Verdict::Fragmented => "An allocator that can join free memory would need less",
            Verdict::PendingFrees => {
                "Let the streams or graphs that still use them finish, before allocating more"
            }
            Verdict::Leak => {
                "Unless the job is still in its first step, look for what keeps blocks between steps"
            }
            Verdict::Undecided => "The verdict depends on how much memory there was",
            Verdict::Healthy => "No request lacks room, and there is no sign of a leak",
        }
    }

    fn write_shortage(&self, f: &mut fmt::Formatter<'_>, shortage: &Shortage) -> fmt::Result {
        let Shortage { capacity, live, pending, .. } = *shortage;
        let free = capacity.saturating_sub(live).saturating_sub(pending);
        let [requested, capacity, live, pending, free] =
            [shortage.requested, capacity, live, pending, free].map(ByteSize);
        if self.verdict() == Verdict::NeverFits {
            return write!(
                f,
                "{requested} could never fit in the {capacity} that the job can have. "
            );
        }
        write!(f, "A request for {requested} finds no room with {live} live")?;
        if pending.0 > 0 {
            write!(f, " and {pending} freed but still in use")?;
        }
        match (shortage.is_capacity_known, self.verdict()) {
            (true, _) => write!(f, ", which leaves {free} of {capacity} free")?,
            (false, Verdict::Undecided | Verdict::Leak) => {}
            (false, _) => write!(f, ", though the job has had {capacity} before")?,
        }
        match shortage.largest_free_block.filter(|_| self.verdict() == Verdict::Fragmented) {
            Some(largest) => write!(f, ". The largest free block is {}. ", ByteSize(largest)),
            None => f.write_str(". "),
        }
    }

    pub(super) fn write_figures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, pending, trapped] = [self.live, self.pending, self.trapped].map(ByteSize);
        match (&self.shortage, self.verdict()) {
            (Some(shortage), _) => self.write_shortage(f, shortage)?,
            (None, Verdict::PendingFrees) => {
                write!(f, "Beside {live} of live blocks, {pending} is freed but still in use. ")?;
            }
            (None, Verdict::Fragmented) => {
                write!(
                    f,
                    "Between {live} of live blocks lies {trapped} that cannot be released. "
                )?;
            }
            (None, _) => {}
        }
        if let Some(growth) = self.growth {
            let (from, to) = (ByteSize(growth.from), ByteSize(growth.to));
            write!(f, "The least that stays live rises steadily, from {from} to {to}. ")?;
        }
        Ok(())
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_figures(f)?;
        write!(f, "{}.", self.advice())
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
            largest_free_block: None,
            ruling: None,
        };
        let growth = (grown > 0).then_some(Growth { from: 0, to: grown, may_be_one_step: false });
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
