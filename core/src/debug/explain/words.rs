//! The words for each verdict: a headline, the evidence, and what to do.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::{Evidence, Growth, Pattern, Shortage, Verdict};
use crate::base::addr::ByteSize;

impl Growth {
    fn sentences(self) -> String {
        let Self { rises, bursts, .. } = self;
        let [from, to, bytes] = [self.from, self.to, self.bytes()].map(ByteSize);
        let rise = match self.pattern {
            Pattern::Leak => format!(
                "What survives a whole step rose {rises} times, from {from} to {to}, and is still \
                 rising."
            ),
            Pattern::Piles => format!("Blocks that survive whole steps pile up to {bytes}."),
            Pattern::Slight => {
                format!("Steps left {bytes} behind in all, which is under 1% of the peak.")
            }
            Pattern::OnePass => format!(
                "Memory rose from {from} to {to} over {rises} repeats, but nothing shows that they \
                 are whole steps: the layers of one pass keep blocks in the same way."
            ),
            Pattern::Lengthening => format!(
                "Memory rose from {from} to {to} as blocks were replaced by larger ones, which a KV \
                 cache does within one generation, and batches do as they get longer."
            ),
            Pattern::Irregular => format!(
                "What stays live rose from {from} to {to} late in the job, but not steadily."
            ),
        };
        let cycles = "like reference cycles waiting for the garbage collector";
        match bursts {
            0 => rise,
            1 => format!("{rise} Such blocks were once freed in a burst, {cycles}."),
            _ => format!("{rise} Such blocks are freed in {bursts} bursts, so they look {cycles}."),
        }
    }
}

impl Shortage {
    fn sentences(&self, verdict: Verdict) -> String {
        let free = self.capacity.saturating_sub(self.taken()).saturating_sub(self.pending);
        let [requested, capacity, live, free] =
            [self.requested, self.capacity, self.live, free].map(ByteSize);
        if verdict == Verdict::NeverFits {
            return format!("{requested} could never fit in the {capacity} that the job can have.");
        }
        let mut text = format!("A request for {requested} finds no room with {live} live");
        for (bytes, state) in
            [(self.pending, "freed but still in use"), (self.private, "idle in private pools")]
        {
            if bytes > 0 {
                text += &format!(" and {} {state}", ByteSize(bytes));
            }
        }
        match (self.is_capacity_known, verdict) {
            (true, _) => text += &format!(", which leaves {free} of {capacity} free"),
            (false, Verdict::Undecided | Verdict::Leak) => {}
            (false, _) => text += &format!(", though the job has had {capacity} before"),
        }
        if verdict == Verdict::Full && self.needed() > self.capacity {
            text += &format!(". The job needs at least {}", ByteSize(self.needed()));
        } else if verdict == Verdict::Full && self.ruling.is_none() {
            text += ". No allocator can count on those last bytes";
        }
        if let Some(largest) = self.largest_free_block.filter(|_| verdict == Verdict::Fragmented) {
            text += &format!(". The largest free block is {}", ByteSize(largest));
        }
        text + "."
    }
}

impl Evidence {
    /// The verdict in a few words.
    pub fn headline(&self) -> &'static str {
        match self.verdict() {
            Verdict::NeverFits => "A request could never fit",
            Verdict::Full => "Memory is truly full",
            Verdict::Fragmented => "Memory is fragmented",
            Verdict::PendingFrees => "Memory is held by pending frees",
            Verdict::IdleCache => "Most of the reserved memory is idle",
            Verdict::Leak => "Memory is growing like a leak",
            Verdict::Undecided if self.shortage.is_some() => {
                "A request failed, for a reason that cannot be told yet"
            }
            Verdict::Undecided if self.growth.is_some_and(|g| g.pattern == Pattern::Piles) => {
                "Memory piles up between bursts of frees"
            }
            Verdict::Undecided => {
                "No request failed, but one cannot tell yet if memory stays level"
            }
            Verdict::Healthy => "Nothing is wrong",
        }
    }

    fn about_steps(&self) -> Option<String> {
        let steps = self.steps.filter(|_| self.shortage.is_none());
        match (self.growth, steps) {
            (Some(growth), _) => Some(growth.sentences()),
            (None, None) if self.verdict() == Verdict::Healthy => {
                Some("The live blocks show no steady growth.".into())
            }
            (None, None) => None,
            (None, Some(0)) => {
                Some("The file shows no whole step, so it cannot tell whether memory grows.".into())
            }
            (None, Some(steps @ ..Self::MIN_STEPS)) => Some(format!(
                "The history is too short: it takes {} steps to tell whether memory grows, and it \
                 has {steps}.",
                Self::MIN_STEPS
            )),
            (None, Some(steps)) => Some(format!(
                "Memory rises and falls {steps} times, and what stays live in between is level \
                 once the job has warmed up."
            )),
        }
    }

    /// What the verdict rests on, in sentences.
    pub fn figures(&self) -> String {
        let [live, pending, trapped, idle] =
            [self.live, self.pending, self.trapped, self.idle].map(ByteSize);
        let state = match (&self.shortage, self.verdict()) {
            (Some(shortage), verdict) => Some(shortage.sentences(verdict)),
            (None, Verdict::PendingFrees) => {
                Some(format!("Beside {live} of live blocks, {pending} is freed but still in use."))
            }
            (None, Verdict::Fragmented) => Some(format!(
                "Between {live} of live blocks lies {trapped} that cannot be released."
            )),
            (None, Verdict::IdleCache) => {
                Some(format!("At most {live} is in use, and {idle} more is reserved as cache."))
            }
            (None, _) => None,
        };
        state.into_iter().chain(self.about_steps()).collect::<Vec<_>>().join(" ")
    }

    /// What to do and what it would save, as a sentence without its full stop.
    pub fn advice(&self) -> String {
        let grown = ByteSize(self.growth.map_or(0, Growth::bytes));
        let missing = ByteSize(self.shortage.map_or(0, |shortage| shortage.missing()));
        let pending = ByteSize(self.shortage.map_or(self.pending, |shortage| shortage.pending));
        let holes = ByteSize(self.shortage.map_or(self.trapped, |shortage| {
            shortage.capacity.saturating_sub(shortage.taken()).saturating_sub(shortage.pending)
        }));
        match self.verdict() {
            Verdict::NeverFits => format!(
                "No allocator can help: check the sizes that went into it, and ask for at least \
                 {missing} less"
            ),
            Verdict::Full => format!("Keep at least {missing} less alive, or get that much more"),
            // tightfit is such an allocator already.
            Verdict::Fragmented if self.shortage.is_some_and(|s| s.ruling.is_some()) => format!(
                "Keep fewer small blocks alive between large ones, which would win back up to {holes}"
            ),
            Verdict::Fragmented => format!(
                "Allocate long-lived blocks before the others, or use an allocator that joins free \
                 memory: either would win back up to {holes}"
            ),
            Verdict::PendingFrees => format!(
                "Let the streams or graphs that still use those blocks finish before allocating \
                 more, which would save {pending}"
            ),
            Verdict::IdleCache => {
                format!("Release the cache, which would give back up to {}", ByteSize(self.idle))
            }
            Verdict::Undecided if self.shortage.is_some() => {
                "The verdict depends on how much memory there was".into()
            }
            Verdict::Leak | Verdict::Undecided if self.growth.is_some_and(|g| g.bursts > 0) => {
                format!(
                    "Break the cycle, or empty what collects those blocks, in each step: that would \
                     save {grown}"
                )
            }
            Verdict::Leak => format!(
                "Drop the references that keep those blocks from step to step, which would save \
                 {grown} by now"
            ),
            Verdict::Undecided if self.growth.is_some() => format!(
                "Look again after several more steps. If the {grown} is never given back, it is \
                 what there is to save"
            ),
            Verdict::Undecided => "Record several whole steps, and look again".into(),
            Verdict::Healthy => "The job needs no change".into(),
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}.", self.figures(), self.advice())
    }
}
