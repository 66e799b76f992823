//! Bounds on the time and memory that reading a file can cost.

use tightfit::{ByteSize, gib};

#[derive(Clone, Copy)]
pub struct Limits {
    /// After unpacking.
    pub bytes: u64,
    /// Lines of a text, or the events that are kept of a snapshot or a profiler trace.
    pub lines: u32,
    /// The memory that a pickle's objects may take.
    pub footprint: u64,
}

impl Limits {
    pub const STANDARD: Self = Self { bytes: gib(8), lines: 30_000_000, footprint: gib(2) };
    /// Operations and objects are numbered in 32 bits.
    pub const LIFTED: Self = Self { bytes: u64::MAX, lines: 2_000_000_000, footprint: gib(64) };

    pub fn check_size(&self, bytes: u64) -> Result<(), String> {
        if bytes > self.bytes {
            return Err(passed("the file holds", ByteSize(self.bytes)));
        }
        Ok(())
    }

    /// `what` is a plural, such as "lines".
    pub fn check_count(&self, count: usize, what: &str) -> Result<(), String> {
        if count > self.lines as usize {
            return Err(passed("the file has", format_args!("{} {what}", self.lines)));
        }
        Ok(())
    }
}

/// The words for any limit that the user can lift.
pub fn passed(subject: &str, limit: impl std::fmt::Display) -> String {
    format!("{subject} more than the limit of {limit}, which --no-limits lifts")
}
