//! The address map at the peak, in a bounded number of cells.

use crate::analysis::{Key, Layout, Peak, Piece};

/// With more pieces than this, neighbours below this share of the map are drawn as one.
const CELLS: u64 = 4000;

/// A block, a hole, or a run of small ones.
#[derive(serde::Serialize)]
pub struct Cell {
    /// Text, as a script's numbers would round it.
    address: String,
    size: u64,
    /// The blocks' share of `size`, and what they asked for.
    used: u64,
    requested: u64,
    blocks: u64,
    /// The share of `size` in segments that hold no block. The rest is holes.
    pub idle: u64,
    /// Of its largest block: the row in the peak's table, and whether its free is pending.
    row: Option<usize>,
    pub pending: bool,
    /// The size of the segment that it starts, if it starts one.
    segment: Option<u64>,
    #[serde(skip)]
    largest: u64,
}

impl Cell {
    pub fn holes(&self) -> u64 {
        self.size - self.used - self.idle
    }
}

pub fn cells(peak: &Peak<'_>) -> Vec<Cell> {
    let (layout, trace) = (Layout::of(&peak.walk), peak.walk.trace);
    let (mut count, mut total) = (0, 0u64);
    layout.for_each(|piece| (count, total) = (count + 1, total.saturating_add(piece.size)));
    let small = if count > CELLS { total.div_ceil(CELLS) } else { 0 };

    let mut cells: Vec<Cell> = Vec::new();
    layout.for_each(|Piece { start, size, block, span }| {
        if size >= small || cells.last().is_none_or(|last| last.size >= small) {
            cells.push(Cell {
                address: format!("{start:#x}"),
                size: 0,
                used: 0,
                requested: 0,
                blocks: 0,
                idle: 0,
                row: None,
                pending: false,
                segment: (start == span.0).then_some(span.1 - span.0),
                largest: 0,
            });
        }
        let cell = cells.last_mut().expect("the first piece starts a cell");
        cell.size += size;
        let Some(block) = block else {
            cell.idle += if size == span.1 - span.0 { size } else { 0 };
            return;
        };
        cell.used += size;
        cell.requested += trace.ops[block as usize].size;
        cell.blocks += 1;
        if size > cell.largest {
            let key = Key::of(trace, block);
            cell.row = peak.groups.top.iter().position(|group| group.key == key);
            (cell.largest, cell.pending) = (size, peak.walk.is_pending(block));
        }
    });
    cells
}
