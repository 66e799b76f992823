//! Memory over time, in a bounded number of columns. Time is counted in operations, as the clock
//! column of a log rarely survives a spreadsheet.

use crate::analysis::{Step, Walk};
use crate::trace::{SiteId, Trace};

/// Far more than a screen shows, so that zooming finds detail.
const MAX_COLUMNS: usize = 100_000;

/// Maps moments to columns. The first moment is the start of the history.
#[derive(Clone, Copy)]
pub struct Scale {
    early: usize,
    end: usize,
    pub stride: usize,
    pub columns: usize,
}

impl Scale {
    pub fn of(trace: &Trace) -> Self {
        let moments = trace.ops.len() - trace.early + 1;
        let stride = moments.div_ceil(MAX_COLUMNS);
        Self { early: trace.early, end: trace.ops.len(), stride, columns: moments.div_ceil(stride) }
    }

    /// Of the moment after `done` operations.
    pub fn column(self, done: usize) -> usize {
        done.saturating_sub(self.early) / self.stride
    }

    /// The column, if this is its last moment.
    pub fn column_ending_at(self, done: usize) -> Option<usize> {
        let is_last = done == self.end || self.column(done + 1) > self.column(done);
        is_last.then(|| self.column(done))
    }
}

/// A column holds the extremes of its moments, so that no spike is lost.
#[derive(Clone, Copy)]
pub struct Column {
    /// Of its first operation in the file. The start and the end have 0.
    pub line: u32,
    /// Requested.
    pub least: u64,
    pub most: u64,
    /// Of the allocation that reached `most`.
    pub site: Option<SiteId>,
    pub pending: u64,
    /// By the original allocator, and by tightfit. 0 where that is not known.
    pub reserved: u64,
    pub tightfit: u64,
}

impl Column {
    fn join(self, later: Self) -> Self {
        let higher = if later.most > self.most { later } else { self };
        Self {
            line: self.line,
            least: self.least.min(later.least),
            pending: self.pending.max(later.pending),
            reserved: self.reserved.max(later.reserved),
            tightfit: self.tightfit.max(later.tightfit),
            ..higher
        }
    }
}

pub struct Timeline {
    /// Moments in a column.
    pub stride: usize,
    /// The last one is the end, after all operations.
    pub columns: Vec<Column>,
}

impl Timeline {
    /// `tightfit` is what tightfit reserved in each column of the trace's scale, or empty.
    pub fn of(trace: &Trace, tightfit: &[u64]) -> Self {
        let scale = Scale::of(trace);
        let moment = |walk: &Walk<'_>, op: Option<usize>| Column {
            line: op.map_or(0, |op| trace.line_of(op)),
            least: walk.requested,
            most: walk.requested,
            site: op.filter(|op| !trace.ops[*op].is_free).and_then(|op| trace.site_of(op)),
            pending: walk.pending,
            reserved: walk.reserved().unwrap_or(0),
            tightfit: tightfit.get(scale.column(walk.done)).copied().unwrap_or(0),
        };
        let mut walk = Walk::at(trace, trace.early);
        let mut columns = vec![moment(&walk, None)];
        // A segment belongs to the moment of the allocation that it was taken for.
        while walk.any(|step| matches!(step, Step::Op(_))) {
            let now = moment(&walk, Some(walk.done - 1));
            match columns.get_mut(scale.column(walk.done)) {
                Some(column) => *column = column.join(now),
                None => columns.push(now),
            }
        }
        // The cache may be emptied after the last operation, as it is before a failure.
        columns.push(moment(&walk, None));
        Self { stride: scale.stride, columns }
    }

    /// Makes one column of every `factor`.
    pub fn coarsen(&mut self, factor: usize) {
        let end = self.columns.pop();
        let joined = |run: &[Column]| run.iter().copied().reduce(Column::join);
        self.columns = self.columns.chunks(factor).filter_map(joined).chain(end).collect();
        self.stride *= factor;
    }
}
