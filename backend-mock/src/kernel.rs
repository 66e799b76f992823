//! Device memory as one running operation sees it. Every access of a kernel, a copy or the host goes
//! through here, so none escapes the checks.

use std::ops::Range;

use bytemuck::Pod;

use crate::clock::{Clock, Operation};
use crate::contents::{Conflict, Contents, Data, Segment};
use crate::space::Space;

/// Gigabytes a second that a kernel moves in the device's pages, and in the host's.
const DEVICE_RATE: u64 = 3000;
const HOST_RATE: u64 = 50;

/// What a closure that stands in for a kernel can reach.
///
/// Every access is checked. One that races with another operation, touches unmapped memory or runs
/// past the end of its region is a [`Violation`](crate::Violation), and loses the device as a real
/// fault would. The closure still runs to its end, and what it reads from then on means nothing.
pub struct Memory<'a> {
    pub(crate) space: &'a mut Space,
    pub(crate) operation: &'a Operation,
    pub(crate) clock: &'a Clock,
    /// The device's count of calls at the first moment when a real one could have run it.
    pub(crate) earliest_start: u64,
    pub(crate) detect_races: bool,
    /// The first thing that went wrong.
    pub(crate) fault: Option<String>,
}

impl Memory<'_> {
    /// Reads `len` elements.
    pub fn read<T: Pod>(&mut self, addr: u64, len: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); len];
        self.read_into(addr, bytemuck::cast_slice_mut(&mut values));
        values
    }

    /// Writes the elements.
    pub fn write<T: Pod>(&mut self, addr: u64, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.store(addr, bytes.len() as u64, &Data::Bytes(bytes.into(), 0));
    }

    /// Repeats `pattern` over `size` bytes, at a cost that does not grow with them.
    pub fn fill(&mut self, addr: u64, size: u64, pattern: [u8; 4]) {
        self.store(addr, size, &Data::Pattern(pattern));
    }

    /// Whether the bytes are as [`fill`](Self::fill) would leave them.
    pub fn is_filled(&mut self, addr: u64, size: u64, pattern: [u8; 4]) -> bool {
        let mut expected = Data::Pattern(pattern);
        self.load(addr, size).into_iter().all(|(len, data)| {
            let telling = if matches!(data, Data::Pattern(_)) { len.min(4) } else { len };
            let same = (0..telling as usize).all(|i| data.byte(i) == expected.byte(i));
            expected = expected.skip(len);
            same
        })
    }

    /// Copies `size` bytes.
    pub fn copy(&mut self, mut to: u64, from: u64, size: u64) {
        for (len, data) in self.load(from, size) {
            self.store(to, len, &data);
            to = to.saturating_add(len);
        }
    }

    pub(crate) fn read_into(&mut self, addr: u64, mut into: &mut [u8]) {
        for (len, data) in self.load(addr, into.len() as u64) {
            let (head, rest) = into.split_at_mut(len as usize);
            data.copy_to(head);
            into = rest;
        }
    }

    fn load(&mut self, addr: u64, size: u64) -> Vec<Segment> {
        let (by, mut segments) = ((self.operation, self.clock), Vec::new());
        self.visit("reads", addr, size, |page, range, _| page.read(range, by, &mut segments));
        segments
    }

    fn store(&mut self, addr: u64, size: u64, data: &Data) {
        let by = (self.operation, self.clock);
        self.visit("writes", addr, size, |page, range, done| {
            page.write(range, by, data.skip(done))
        });
    }

    /// Calls `access` for each page in turn, with the offsets in it and the bytes done before it.
    fn visit(
        &mut self,
        verb: &str,
        addr: u64,
        size: u64,
        mut access: impl FnMut(&mut Contents, Range<u64>, u64) -> Option<Conflict>,
    ) {
        let (operation, mut done) = (self.operation, 0);
        while done < size {
            let at = addr + done;
            let found = self.space.mappings.range_mut(..=at).next_back();
            let Some((&start, mapping)) = found.filter(|(start, m)| at - **start < m.size) else {
                self.fault.get_or_insert_with(|| {
                    format!(
                        "{operation} {verb} {at:#x}, which is not mapped: it is out of bounds, or \
                         its memory was released too early"
                    )
                });
                return;
            };
            let len = (size - done).min(mapping.size - (at - start));
            if mapping.is_region && len < size - done {
                let (whole, excess) = (mapping.size, size - done - len);
                self.fault.get_or_insert_with(|| {
                    format!(
                        "{operation} {verb} {excess} bytes past the end of the region of {whole} \
                         bytes at {start:#x}: check its length"
                    )
                });
                return;
            }
            if self.detect_races && mapping.mapped_at > self.earliest_start {
                self.fault.get_or_insert_with(|| {
                    format!(
                        "{operation} {verb} {at:#x}, which was mapped only after the operation was \
                         queued: map it first, and do not release it while work may use it"
                    )
                });
            }
            mapping.accesses.record(operation);
            let page = self.space.pages.get_mut(&mapping.page).expect("a mapped page exists");
            let rate = if page.is_on_host { HOST_RATE } else { DEVICE_RATE };
            self.space.picoseconds = self.space.picoseconds.wrapping_add(len * 1000 / rate);
            let conflict = access(&mut page.contents, at - start..at - start + len, done);
            if let Some(Conflict { offset, verb: other_verb, other }) =
                conflict.filter(|_| self.detect_races)
            {
                let at = start + offset;
                self.fault.get_or_insert_with(|| {
                    format!(
                        "race at {at:#x}: {operation} {verb} it, {other} {other_verb} it, and \
                         nothing orders them: make one wait for the other"
                    )
                });
            }
            done += len;
        }
    }
}

impl std::fmt::Debug for Memory<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}
