//! The bytes of one page, as runs, each with the operations that last touched it. The runs tile
//! the page, and every access is compared with each run that it covers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::accesses::Accesses;
use crate::clock::{Clock, Operation};

/// Fresh memory is not zero, so that a missing initialization shows.
const FRESH: [u8; 4] = [0xA5; 4];

#[derive(Clone)]
pub(crate) enum Data {
    /// These bytes, over and over.
    Pattern([u8; 4]),
    /// These bytes, from this offset on.
    Bytes(Arc<[u8]>, usize),
}

impl Data {
    pub fn skip(&self, count: u64) -> Self {
        match self {
            Self::Pattern(bytes) => {
                Self::Pattern(std::array::from_fn(|i| bytes[(i + (count % 4) as usize) % 4]))
            }
            Self::Bytes(bytes, offset) => Self::Bytes(bytes.clone(), offset + count as usize),
        }
    }

    pub fn byte(&self, index: usize) -> u8 {
        match self {
            Self::Pattern(bytes) => bytes[index % 4],
            Self::Bytes(bytes, offset) => bytes[offset + index],
        }
    }

    pub fn copy_to(&self, into: &mut [u8]) {
        match self {
            Self::Pattern(bytes) => {
                let run = bytes.repeat(into.len().div_ceil(4).clamp(1, 1024));
                into.chunks_mut(run.len()).for_each(|c| c.copy_from_slice(&run[..c.len()]))
            }
            Self::Bytes(bytes, offset) => into.copy_from_slice(&bytes[*offset..][..into.len()]),
        }
    }
}

/// So many bytes of some data.
pub(crate) type Segment = (u64, Data);

#[derive(Clone)]
struct Run {
    end: u64,
    data: Data,
    write: Option<Operation>,
    /// Since the write.
    reads: Accesses,
}

/// An earlier access that the current one is not ordered after.
pub(crate) struct Conflict {
    pub offset: u64,
    pub verb: &'static str,
    pub other: Operation,
}

impl Run {
    fn conflict(&self, offset: u64, clock: &Clock, writing: bool) -> Option<Conflict> {
        let write = self.write.as_ref().filter(|write| !clock.follows(write.epoch));
        let (verb, other) = match write {
            Some(write) => ("writes", write),
            None if writing => ("reads", self.reads.unordered(clock)?),
            None => return None,
        };
        Some(Conflict { offset, verb, other: other.clone() })
    }
}

pub(crate) struct Contents {
    /// By start offset. There are none until the first access, as most pages of a simulation get none.
    runs: BTreeMap<u64, Run>,
    size: u64,
}

impl Contents {
    pub fn new(size: u64) -> Self {
        Self { runs: BTreeMap::new(), size }
    }

    fn cut(&mut self, at: u64) {
        if self.runs.is_empty() {
            let (data, reads) = (Data::Pattern(FRESH), Accesses::default());
            self.runs.insert(0, Run { end: self.size, data, write: None, reads });
        }
        if let Some((&start, run)) =
            self.runs.range_mut(..at).next_back().filter(|(_, run)| run.end > at)
        {
            let rest = Run { data: run.data.skip(at - start), ..run.clone() };
            run.end = at;
            self.runs.insert(at, rest);
        }
    }

    pub fn read(
        &mut self,
        range: Range<u64>,
        by: (&Operation, &Clock),
        into: &mut Vec<Segment>,
    ) -> Option<Conflict> {
        self.cut(range.start);
        self.cut(range.end);
        let mut conflict = None;
        for (&start, run) in self.runs.range_mut(range) {
            conflict = conflict.or_else(|| run.conflict(start, by.1, false));
            run.reads.record(by.0);
            into.push((run.end - start, run.data.clone()));
        }
        conflict
    }

    pub fn write(
        &mut self,
        range: Range<u64>,
        by: (&Operation, &Clock),
        data: Data,
    ) -> Option<Conflict> {
        self.cut(range.start);
        self.cut(range.end);
        let mut conflict = None;
        while let Some((&start, run)) = self.runs.range(range.clone()).next() {
            conflict = conflict.or_else(|| run.conflict(start, by.1, true));
            self.runs.remove(&start);
        }
        let run =
            Run { end: range.end, data, write: Some(by.0.clone()), reads: Accesses::default() };
        self.runs.insert(range.start, run);
        conflict
    }
}
