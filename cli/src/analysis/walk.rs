//! Steps through a trace, keeping what the original allocator held at each moment.

use crate::trace::{Mark, Op, Ranges, Trace};

const VACANT: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub enum Step {
    Op(Op),
    Mark(Mark),
}

pub struct Walk<'a> {
    pub trace: &'a Trace,
    /// Operations so far.
    pub done: usize,
    marks_done: usize,
    /// By slot, the operation that allocated its block.
    holders: Vec<u32>,
    is_pending: Vec<bool>,
    /// Pending blocks included, as PyTorch counts.
    pub requested: u64,
    pub pending: u64,
    pub segments: Option<Ranges>,
    /// What is reserved, by a file without segments.
    total: Option<u64>,
}

impl<'a> Walk<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            done: 0,
            marks_done: 0,
            holders: vec![VACANT; trace.slots],
            is_pending: vec![false; trace.slots],
            requested: 0,
            pending: 0,
            segments: trace.segments.clone(),
            total: None,
        }
    }

    pub fn at(trace: &'a Trace, position: usize) -> Self {
        let mut walk = Self::new(trace);
        walk.by_ref().take(position).for_each(drop);
        walk
    }

    /// Steps so far.
    pub fn position(&self) -> usize {
        self.done + self.marks_done
    }

    pub fn live(&self) -> u64 {
        self.requested - self.pending
    }

    pub fn reserved(&self) -> Option<u64> {
        self.segments.as_ref().map(Ranges::bytes).or(self.total)
    }

    /// The operations that allocated the blocks that are there now, in no order.
    pub fn blocks(&self) -> impl Iterator<Item = u32> {
        self.holders.iter().copied().filter(|op| *op != VACANT)
    }

    pub fn is_pending(&self, block: u32) -> bool {
        self.is_pending[self.trace.ops[block as usize].slot as usize]
    }

    pub fn peek(&self) -> Option<Step> {
        match self.trace.marks.get(self.marks_done) {
            Some(&(at, mark)) if at == self.done => Some(Step::Mark(mark)),
            _ => self.trace.ops.get(self.done).copied().map(Step::Op),
        }
    }

    fn pend(&mut self, slot: u32) {
        if !std::mem::replace(&mut self.is_pending[slot as usize], true) {
            self.pending += self.trace.ops[self.holders[slot as usize] as usize].size;
        }
    }

    fn apply(&mut self, op: Op) {
        let slot = op.slot as usize;
        if op.is_free {
            self.requested -= op.size;
            self.pending -= if std::mem::take(&mut self.is_pending[slot]) { op.size } else { 0 };
            self.holders[slot] = VACANT;
        } else {
            self.requested += op.size;
            self.holders[slot] = self.done as u32;
        }
        self.done += 1;
        if self.done == self.trace.early {
            self.trace.early_pending.iter().for_each(|slot| self.pend(*slot));
        }
    }
}

impl Iterator for Walk<'_> {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        let step = self.peek()?;
        self.marks_done += usize::from(matches!(step, Step::Mark(_)));
        match (step, &mut self.segments) {
            (Step::Op(op), _) => self.apply(op),
            (Step::Mark(Mark::Pending(slot)), _) => self.pend(slot),
            (Step::Mark(Mark::Reserve(start, end, owner)), Some(ranges)) => {
                ranges.insert(start, end, owner)
            }
            (Step::Mark(Mark::Release(start, end, _)), Some(ranges)) => ranges.remove(start, end),
            (Step::Mark(Mark::Reserved(total)), _) => self.total = Some(total),
            (Step::Mark(_), _) => {}
        }
        Some(step)
    }
}
