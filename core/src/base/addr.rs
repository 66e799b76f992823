//! Addresses, spans and sizes. A device address is a `u64` on every target.

use core::fmt;

use super::error::{Error, Result};

/// Every block's address and size is a multiple of this.
pub(crate) const QUANTUM: u64 = 256;
/// The largest alignment that all blocks can have.
pub(crate) const MAX_QUANTUM: u64 = 4096;
/// The strictest alignment that can be asked for.
pub(crate) const MAX_ALIGN: u64 = mib(2);
/// No device is taken to be larger, so sums and small multiples of sizes cannot overflow.
pub(crate) const MAX_CAPACITY: u64 = 1 << 56;

/// Below this, a copy is over in about the time that an event costs, and the memory is too little to
/// hurry back. Small things share an event that is recorded when it is first needed.
pub(crate) const WORTH_AN_EVENT: u64 = kib(256);

pub(crate) fn check_alignment(align: u64) -> Result<u64> {
    let is_valid = align.is_power_of_two() && align <= MAX_ALIGN;
    if is_valid { Ok(align) } else { Err(Error::BadAlignment(align)) }
}

pub(crate) fn size_of_array<T>(len: usize) -> Result<u64> {
    (len as u64).checked_mul(size_of::<T>() as u64).ok_or(Error::SizeOverflow(len))
}

/// `n` kibibytes in bytes. Saturates.
pub const fn kib(n: u64) -> u64 {
    n.saturating_mul(1 << 10)
}

/// `n` mebibytes in bytes. Saturates.
pub const fn mib(n: u64) -> u64 {
    n.saturating_mul(1 << 20)
}

/// `n` gibibytes in bytes. Saturates.
pub const fn gib(n: u64) -> u64 {
    n.saturating_mul(1 << 30)
}

/// `unit` is a power of two. Saturates at the last multiple.
#[inline]
pub(crate) const fn round_up(value: u64, unit: u64) -> u64 {
    round_down(value.saturating_add(unit - 1), unit)
}

/// `unit` is a power of two.
#[inline]
pub(crate) const fn round_down(value: u64, unit: u64) -> u64 {
    value & !(unit - 1)
}

/// Like [`round_up`] in fewer instructions, for a size from 1 to `MAX_CAPACITY`.
#[inline(always)]
pub(crate) const fn round_up_size(size: u64, unit: u64) -> u64 {
    ((size - 1) | (unit - 1)) + 1
}

/// Peaks rarely rise once a job is warm, so a branch costs less than always storing.
#[inline(always)]
pub(crate) fn raise(peak: &mut u64, now: u64) {
    if now > *peak {
        *peak = now;
    }
}

/// The addresses from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub const fn at(start: u64, len: u64) -> Self {
        Self { start, end: start + len }
    }

    /// Zero if the ends have crossed.
    pub const fn len(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub const fn contains(self, addr: u64) -> bool {
        self.start <= addr && addr < self.end
    }

    pub fn intersect(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }
}

/// A number of bytes, which displays in binary units and parses from text.
///
/// ```
/// use tightfit_core::{ByteSize, mib};
/// assert_eq!(ByteSize(mib(1536)).to_string(), "1.50 GiB");
/// assert_eq!(ByteSize(mib(1024) - 1).to_string(), "1.00 GiB");
/// assert_eq!("2 MiB".parse(), Ok(ByteSize(mib(2))));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // What would round to 1024.00 of a unit is 1.00 of the next.
        let power = self.0.saturating_add(self.0 / 204_799).max(1).ilog2() / 10;
        let name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let unit = 1u64 << (10 * power);
        if self.0.is_multiple_of(unit) {
            write!(f, "{} {name}", self.0 / unit)
        } else {
            write!(f, "{:.2} {name}", self.0 as f64 / unit as f64)
        }
    }
}
