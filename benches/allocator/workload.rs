//! A list of allocations and frees, and its form as a log in RMM's format.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use flate2::read::GzDecoder;

use crate::Result;

#[derive(Clone, Copy)]
pub struct Op {
    pub size: u64,
    /// Names the block while it lives. Slots are reused, so that their table stays small.
    pub slot: u32,
    /// A free's is that of its allocation.
    pub stream: u16,
    pub is_free: bool,
}

/// The allocation of a live block. It is not `Copy`, so a block is freed at most once.
pub struct Block(Op);

impl Block {
    pub fn size(&self) -> u64 {
        self.0.size
    }
}

/// Every free belongs to an earlier allocation.
#[derive(Default)]
pub struct Workload {
    pub name: String,
    ops: Vec<Op>,
    /// By slot, the index of the operation that allocated its live block.
    live: Vec<Option<usize>>,
    spare_slots: Vec<u32>,
    requested: u64,
    peak: u64,
}

impl Workload {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// The most bytes that are live at once.
    pub fn peak(&self) -> u64 {
        self.peak
    }

    pub fn allocate(&mut self, size: u64) -> Block {
        self.allocate_on(0, size)
    }

    /// A block has at least one byte.
    pub fn allocate_on(&mut self, stream: u16, size: u64) -> Block {
        let slot = self.spare_slots.pop().unwrap_or_else(|| {
            self.live.push(None);
            self.live.len() as u32 - 1
        });
        let op = Op { size: size.max(1), slot, stream, is_free: false };
        self.live[slot as usize] = Some(self.ops.len());
        self.ops.push(op);
        self.requested += op.size;
        self.peak = self.peak.max(self.requested);
        Block(op)
    }

    pub fn free(&mut self, blocks: impl IntoIterator<Item = Block>) {
        for Block(op) in blocks {
            self.live[op.slot as usize] = None;
            self.spare_slots.push(op.slot);
            self.ops.push(Op { is_free: true, ..op });
            self.requested -= op.size;
        }
    }

    /// Frees what is live, oldest first, as `tightfit replay` does at the end of a pass.
    pub fn closed(mut self) -> Self {
        let mut live: Vec<usize> = self.live.iter().flatten().copied().collect();
        live.sort_unstable();
        for at in live {
            self.free([Block(self.ops[at])]);
        }
        self
    }

    /// A closed workload, `times` in a row.
    pub fn repeated(&self, times: usize) -> Self {
        let name = format!("{}-{times}", self.name);
        Self { name, ops: self.ops.repeat(times), peak: self.peak, ..Self::default() }
    }

    /// Reads a gzip log with the columns of the bundled traces, and divides its sizes.
    pub fn read(path: &Path, name: &str, divisor: u64) -> Result<Self> {
        let mut workload = Self::new(name);
        let (mut blocks, mut streams) = (HashMap::new(), HashMap::new());
        for line in BufReader::new(GzDecoder::new(File::open(path)?)).lines().skip(1) {
            let line = line?;
            match line.split(',').collect::<Vec<_>>()[..] {
                [_, _, "allocate", pointer, size, stream] => {
                    let unused = u16::try_from(streams.len())?;
                    let stream = *streams.entry(stream.to_owned()).or_insert(unused);
                    let block = workload.allocate_on(stream, size.parse::<u64>()? / divisor);
                    blocks.insert(pointer.to_owned(), block);
                }
                [_, _, "free", pointer, _, _] if blocks.contains_key(pointer) => {
                    workload.free(blocks.remove(pointer));
                }
                _ => return Err(format!("cannot use the row `{line}`").into()),
            }
        }
        Ok(workload.closed())
    }

    /// Writes a log in which the operations are a microsecond apart.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut log = BufWriter::new(File::create(path)?);
        writeln!(log, "Thread,Time,Action,Pointer,Size,Stream")?;
        let mut pointers = vec![0; self.live.len()];
        for (row, op) in (1u64..).zip(&self.ops) {
            let pointer = &mut pointers[op.slot as usize];
            if !op.is_free {
                *pointer = (1 << 46) + 256 * row;
            }
            let (seconds, micros) = (row / 1_000_000, row % 1_000_000);
            let action = if op.is_free { "free" } else { "allocate" };
            write!(log, "1,00:{:02}:{:02}.{micros:06},", seconds / 60, seconds % 60)?;
            writeln!(log, "{action},{pointer:#x},{},{:#x}", op.size, op.stream)?;
        }
        Ok(log.flush()?)
    }
}
