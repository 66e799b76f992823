//! Follows one GPU through a recording. Until the stacks are read, their numbers stand for sites.

use hashbrown::HashMap;

use super::Sample;
use super::row::{Row, Source};
use crate::trace::build::{Builder, Event};
use crate::trace::devices::Load;
use crate::trace::{Format, Mark, SiteId, Trace};

/// Pages that a program maps itself have only a handle. They are laid out from here, far above any
/// real address.
const MAPPED_START: u64 = 1 << 62;

/// A row's line, and how many stacks come before it.
type Position = (u32, usize);

pub struct Gpu {
    builder: Builder,
    /// The address and the size of each live block that is not the pool's, by whether it is mapped
    /// and by what the file calls it.
    passed_on: HashMap<(bool, u64), (u64, u64)>,
    next_mapped: u64,
    /// Figures that overflow are refused later, with the trace.
    live: u64,
    latest: Sample,
    reserved: u64,
    pub fullest: Option<Sample>,
    pub load: Load,
}

fn stack(row: &mut Row<'_>, count: usize) -> Result<Option<SiteId>, String> {
    Ok(SiteId::new(row.earlier("stack", count)? as u32 + 1))
}

impl Gpu {
    pub fn new() -> Self {
        Self {
            builder: Builder::new(Format::Recording),
            passed_on: HashMap::new(),
            next_mapped: MAPPED_START,
            live: 0,
            latest: Sample::default(),
            reserved: 0,
            fullest: None,
            load: Load::default(),
        }
    }

    pub fn has_requests(&self) -> bool {
        self.load.bytes > 0 || self.load.has_failure
    }

    /// Memory that was passed on is reserved for as long as it lives.
    fn note_reserved(&mut self) {
        let reserved = self.latest.pool.saturating_add(self.latest.passed_on);
        match std::mem::replace(&mut self.reserved, reserved) {
            before if before < reserved => {
                self.builder.mark_for_allocation(Mark::Reserved(reserved))
            }
            before if before > reserved => self.builder.mark(Mark::Reserved(reserved)),
            _ => {}
        }
    }

    pub fn allocate(
        &mut self,
        source: Source,
        row: &mut Row<'_>,
        (line, stacks): Position,
    ) -> Result<(), String> {
        let (address, size) = (row.number("address")?, row.number("size")?);
        let (stream, site) = (row.number("stream")?, stack(row, stacks)?);
        let is_mapped = source == Source::Mapped;
        // The driver frees some blocks without a call, as those of a graph.
        self.free(source, address, line)?;
        let pointer = if is_mapped { self.next_mapped } else { address };
        let stream = self.builder.stream_within_limit(stream);
        self.builder.allocate(Event { pointer, size, stream, site, line, pool: None })?;
        self.live = self.live.wrapping_add(size);
        self.load.bytes = self.load.bytes.max(self.live);
        if source != Source::Pool {
            self.next_mapped =
                self.next_mapped.wrapping_add(if is_mapped { size.max(1) } else { 0 });
            self.passed_on.insert((is_mapped, address), (pointer, size));
            self.latest.passed_on = self.latest.passed_on.wrapping_add(size);
            self.note_reserved();
        }
        Ok(())
    }

    /// Passes over a block that is not live, as one that was allocated before a fork.
    pub fn free(&mut self, source: Source, address: u64, line: u32) -> Result<(), String> {
        let is_mapped = source == Source::Mapped;
        let passed_on = self.passed_on.remove(&(is_mapped, address));
        let pointer = passed_on.map(|(pointer, _)| pointer).or((!is_mapped).then_some(address));
        if let Some((pointer, size)) = pointer.and_then(|at| Some((at, self.builder.size_of(at)?)))
        {
            self.builder.free(Event { pointer, size, line, ..Event::default() })?;
            self.live = self.live.wrapping_sub(size);
        }
        if let Some((_, size)) = passed_on {
            self.latest.passed_on = self.latest.passed_on.wrapping_sub(size);
            self.note_reserved();
        }
        Ok(())
    }

    pub fn fail(&mut self, row: &mut Row<'_>, (line, stacks): Position) -> Result<(), String> {
        let (size, stream) = (row.number("size")?, row.number("stream")?);
        let (capacity, limit) = (row.number("capacity")?, row.number("limit")?);
        let (site, stream) = (stack(row, stacks)?, self.builder.stream_within_limit(stream));
        let room =
            capacity.saturating_sub(self.latest.used).min(limit.saturating_sub(self.reserved));
        self.load.has_failure = true;
        let event = Event { size, stream, site, line, ..Event::default() };
        self.builder.refuse(event, (capacity > 0).then_some(room))
    }

    pub fn sample(&mut self, row: &mut Row<'_>) -> Result<(), String> {
        self.latest.pool = row.number("pool's size")?;
        self.latest.used = row.number("driver's figure")?;
        if self.fullest.is_none_or(|fullest| self.latest.used > fullest.used) {
            self.fullest = Some(self.latest);
        }
        self.note_reserved();
        Ok(())
    }

    pub fn finish(self) -> Result<Trace, String> {
        self.builder.finish()
    }
}
