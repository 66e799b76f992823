//! A trace as the program saw it: each block's birth and death, in order.
//!
//! A block dies when the program frees it, even if another stream holds it for longer.

use std::ops::Range;

use crate::trace::{Mark, Trace};

const NEVER: u32 = u32::MAX;

/// A birth or a death. Time counts these.
#[derive(Clone, Copy)]
pub struct Change {
    /// The operation that allocated the block.
    pub block: u32,
    /// The time of the block's other change.
    other: u32,
}

/// A change, with its own time.
#[derive(Clone, Copy)]
pub struct Life {
    pub block: u32,
    pub size: u64,
    pub born: usize,
    pub dies: usize,
    pub is_birth: bool,
}

pub struct Lives<'a> {
    pub trace: &'a Trace,
    changes: Vec<Change>,
}

impl<'a> Lives<'a> {
    /// Of the first `end` operations.
    pub fn of(trace: &'a Trace, end: usize) -> Self {
        let mut changes: Vec<Change> = Vec::with_capacity(end);
        let mut births = vec![NEVER; trace.slots];
        let mut marks = trace.marks.iter().peekable();
        let end_life = |changes: &mut Vec<Change>, birth: &mut u32| {
            let (born, now) = (std::mem::replace(birth, NEVER), changes.len() as u32);
            if let Some(first) = changes.get_mut(born as usize) {
                first.other = now;
                let block = first.block;
                changes.push(Change { block, other: born });
            }
        };
        for done in 0..=end {
            if done == trace.early {
                for slot in &trace.early_pending {
                    end_life(&mut changes, &mut births[*slot as usize]);
                }
            }
            while let Some((_, mark)) = marks.next_if(|(at, _)| *at <= done) {
                if let Mark::Pending(slot) = mark {
                    end_life(&mut changes, &mut births[*slot as usize]);
                }
            }
            match trace.ops[..end].get(done) {
                Some(op) if op.is_free => end_life(&mut changes, &mut births[op.slot as usize]),
                Some(op) => {
                    births[op.slot as usize] = changes.len() as u32;
                    changes.push(Change { block: done as u32, other: NEVER });
                }
                None => {}
            }
        }
        Self { trace, changes }
    }

    /// The time that the file records, after the blocks that are older.
    pub fn history(&self) -> Range<usize> {
        let start = self.trace.early + self.trace.early_pending.len();
        start.min(self.changes.len())..self.changes.len()
    }

    pub fn during(&self, time: Range<usize>) -> impl DoubleEndedIterator<Item = Life> + Clone {
        time.clone().zip(&self.changes[time]).map(|(now, &Change { block, other })| {
            let (other, size) = (other as usize, self.trace.ops[block as usize].size);
            Life { block, size, born: now.min(other), dies: now.max(other), is_birth: now < other }
        })
    }

    /// The blocks that are born in `time`, and live at `moment`.
    pub fn survivors(&self, time: Range<usize>, moment: usize) -> impl Iterator<Item = Life> {
        self.during(time).filter(move |life| life.is_birth && life.dies >= moment)
    }

    /// The stretches of `time` that hold nothing but deaths.
    pub fn bursts(&self, time: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let is_death = |now: &usize| (self.changes[*now].other as usize) < *now;
        let mut next = time.start;
        std::iter::from_fn(move || {
            let start = (next..time.end).find(is_death)?;
            next = (start..time.end).find(|now| !is_death(now)).unwrap_or(time.end);
            Some(start..next)
        })
    }
}
