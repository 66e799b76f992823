//! Cuts a stretch of a job into steps, by the rise and fall of its live blocks.
//!
//! Blocks are counted and not weighed, as every step of a job makes the same blocks however large its
//! batch is. A step ends at the bottom of each fall that is at least half as deep as the deepest.

use std::ops::Range;

use tightfit::explain::{Repeats, Scope};

use super::lives::{Life, Lives};
use crate::trace::Format;

/// A profile, or a log that starts in mid-job, does not show the model's weights. So many are assumed.
const UNSEEN: u64 = 256;

/// What is live at some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub time: u32,
    pub blocks: u32,
    pub bytes: u64,
}

impl Level {
    fn pass(&mut self, life: Life) -> Self {
        self.time += 1;
        (self.blocks, self.bytes) = match life.is_birth {
            true => (self.blocks + 1, self.bytes + life.size),
            false => (self.blocks - 1, self.bytes - life.size),
        };
        *self
    }
}

impl Lives<'_> {
    pub fn level_at(&self, time: usize) -> Level {
        self.during(0..time).fold(Level::default(), |mut level, life| level.pass(life))
    }

    /// After each change.
    pub fn levels(&self, time: Range<usize>) -> impl Iterator<Item = Level> + Clone {
        self.during(time.clone()).scan(self.level_at(time.start), |at, life| Some(at.pass(life)))
    }

    fn deepest_fall(&self, time: Range<usize>) -> u32 {
        let fall = |(fall, deepest): (u32, u32), life: Life| match life.is_birth {
            true => (fall.saturating_sub(1), deepest),
            false => (fall + 1, deepest.max(fall + 1)),
        };
        self.during(time).fold((0, 0), fall).1
    }

    /// Where the history ends, short of a teardown: a job that ends by freeing everything has leaked
    /// all the same.
    pub fn end_of_work(&self) -> usize {
        let history = self.history();
        let mut births = self.during(history.clone()).filter(|life| life.is_birth);
        let Some(late) = births.nth_back(history.len() / 200).map(|life| life.born + 1) else {
            return history.end;
        };
        let (then, left) = (self.level_at(late).blocks, self.level_at(history.end).blocks);
        let is_teardown = left < then / 2 && then - left > self.deepest_fall(history.start..late);
        // A recording lasts until its process ends, where a few large blocks may go and many stay.
        if is_teardown || self.trace.format == Format::Recording { late } else { history.end }
    }
}

pub struct Steps<'a> {
    pub lives: &'a Lives<'a>,
    pub time: Range<usize>,
    /// The end of each step.
    pub ends: Vec<Level>,
    /// The least fall that ends a step.
    least: u32,
}

impl<'a> Steps<'a> {
    pub fn of(lives: &'a Lives<'a>, time: Range<usize>) -> Self {
        let least = lives.deepest_fall(time.clone()).div_ceil(2).max(1);
        let (mut ends, mut last_fall) = (Vec::new(), 0);
        let (mut top, mut bottom) = (lives.level_at(time.start).blocks, None::<Level>);
        for level in lives.levels(time.clone()) {
            match bottom {
                None if level.blocks + least <= top => bottom = Some(level),
                None => top = top.max(level.blocks),
                Some(low) if (level.blocks, level.bytes) <= (low.blocks, low.bytes) => {
                    bottom = Some(level);
                }
                Some(low) if level.blocks >= low.blocks + least => {
                    ends.push(low);
                    last_fall = u64::from(top - low.blocks);
                    (top, bottom) = (level.blocks, None);
                }
                Some(_) => {}
            }
        }
        // The last fall may be cut short.
        ends.extend(bottom.filter(|low| u64::from(top - low.blocks) * 10 >= last_fall * 9));
        Self { lives, time, ends, least }
    }

    /// When a step ends.
    pub fn end(&self, step: usize) -> usize {
        self.ends[step].time as usize
    }

    /// How long each step takes.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        let start = |step: usize| step.checked_sub(1).map_or(self.time.start, |at| self.end(at));
        (0..self.ends.len()).map(move |step| self.end(step) - start(step))
    }

    /// The time after the last whole step.
    pub fn tail(&self) -> Range<usize> {
        self.ends.last().map_or(self.time.start, |last| last.time as usize)..self.time.end
    }

    pub fn scope(&self, life: Life) -> Scope {
        let trace = self.lives.trace;
        trace.site_of(life.block as usize).map_or(Scope::Unknown, |site| trace.site(site).scope)
    }

    /// Where most of the bytes of some blocks were allocated.
    pub fn main_scope(&self, blocks: impl Iterator<Item = Life>) -> Scope {
        let mut sums = [Scope::Unknown, Scope::Plain, Scope::Model, Scope::Buildup].map(|s| (0, s));
        blocks.for_each(|life| sums[self.scope(life) as usize].0 += u128::from(life.size));
        sums.into_iter().max().map_or(Scope::Unknown, |(_, scope)| scope)
    }

    /// The steps after `first`, as if they kept nothing.
    pub fn repeats(&self, first: usize) -> Repeats {
        let (start, falls) = (self.end(first), (self.ends.len() - 1 - first) as u64);
        let trace = self.lives.trace;
        let is_late = trace.format == Format::Profile || (trace.early > 2 && !trace.is_snapshot);
        let unseen = if is_late { UNSEEN } else { 0 };
        let older = u64::from(self.ends[first].blocks) + unseen;
        let mut all = Repeats { falls, rises: falls, older, ..Repeats::default() };
        let mut was_plain = false;
        for step in first + 1..self.ends.len() {
            let (mut unwinds, mut blocks, mut top) = (false, self.ends[step - 1].blocks, 0);
            for life in self.lives.during(self.end(step - 1)..self.end(step)) {
                blocks = if life.is_birth { blocks + 1 } else { blocks - 1 };
                top = blocks.max(top);
                if !life.is_birth {
                    all.freed = all.freed.saturating_add(life.size);
                    unwinds |= life.born < start;
                    continue;
                }
                all.allocations += 1;
                let scope = self.scope(life);
                if scope != Scope::Unknown {
                    all.entries += u64::from(was_plain && scope != Scope::Plain);
                    was_plain = scope == Scope::Plain;
                }
            }
            all.piled += u64::from(top - blocks);
            // The first of them frees what any step hands to the next.
            all.unwinding += u64::from(unwinds && step > first + 1);
        }
        all
    }

    /// How many they are, or 0 if they may be the layers of one pass.
    pub fn whole(&self) -> u64 {
        if self.ends.len() < 2 {
            return u64::from(self.least > 1);
        }
        let births = self.lives.during(self.time.clone()).filter(|life| life.is_birth);
        let scope = self.main_scope(births).min(Scope::Model);
        // An optimizer makes its state between the first two.
        let warm = self.repeats(usize::from(self.ends.len() > 2));
        if (Repeats { scope, ..warm }).are_steps() { self.ends.len() as u64 } else { 0 }
    }
}
