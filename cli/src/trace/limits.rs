//! Bounds on the time and memory that reading a file can cost.

use tightfit::{ByteSize, gib};

#[derive(Clone, Copy, PartialEq, Eq)]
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
            return Err(self.passed("the file holds", ByteSize(self.bytes)));
        }
        Ok(())
    }

    /// `what` is a plural, such as "lines".
    pub fn check_count(&self, count: usize, what: &str) -> Result<(), String> {
        if count > self.lines as usize {
            return Err(self.passed("the file has", format_args!("{} {what}", self.lines)));
        }
        Ok(())
    }

    /// The words for one of these limits.
    pub fn passed(&self, subject: &str, limit: impl std::fmt::Display) -> String {
        match *self {
            Self::LIFTED => {
                format!("{subject} more than {limit}, which is the most that can be read")
            }
            _ => passed(subject, limit),
        }
    }
}

/// The words for any limit that the user can lift.
pub fn passed(subject: &str, limit: impl std::fmt::Display) -> String {
    format!("{subject} more than the limit of {limit}, which --no-limits lifts")
}

#[cfg(test)]
mod tests {
    use super::Limits;

    #[test]
    fn the_flag_is_advised_only_where_it_would_help() {
        let why = |limits: Limits| limits.check_count(usize::MAX, "lines").unwrap_err();
        assert!(why(Limits::STANDARD).ends_with("30000000 lines, which --no-limits lifts"));
        assert!(why(Limits::LIFTED).ends_with("lines, which is the most that can be read"));
    }
}
