//! Pairs a file's allocations with its frees, and finds the blocks that are older than its history.

use std::collections::HashMap;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::{Format, Mark, Op, Owner, PoolId, Refusal, Site, SiteId, Trace};

/// Real jobs have a handful. Each becomes a stream on the device.
const MAX_STREAMS: usize = 4096;

#[derive(Clone, Copy, Default)]
pub struct Event {
    pub pointer: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: Option<PoolId>,
    pub site: Option<SiteId>,
    pub line: u32,
}

#[derive(Default)]
pub struct Builder {
    trace: Trace,
    /// The last operation on each address. The key is in the trace already, and a log may have ten
    /// million of them.
    latest: HashTable<u32>,
    hasher: DefaultHashBuilder,
    streams: HashMap<u64, u16>,
    pools: HashMap<(u64, u64), PoolId>,
    spare_slots: Vec<u32>,
    /// The operations that belong before the history, in rising order.
    early: Vec<u32>,
}

/// Moves the items at the rising indices `chosen` to the front.
fn hoist<T: Copy>(items: &mut [T], chosen: &[u32]) {
    let front: Vec<T> = chosen.iter().map(|at| items[*at as usize]).collect();
    for (earlier, &at) in chosen.iter().enumerate().rev() {
        let start = earlier.checked_sub(1).map_or(0, |before| chosen[before] as usize + 1);
        items.copy_within(start..at as usize, start + chosen.len() - earlier);
    }
    items[..front.len()].copy_from_slice(&front);
}

impl Builder {
    pub fn new(format: Format) -> Self {
        let is_snapshot = matches!(format, Format::Snapshot | Format::Profile);
        Self { trace: Trace { format, is_snapshot, ..Trace::default() }, ..Self::default() }
    }

    pub fn warn(&mut self, warning: String) {
        if !self.trace.warnings.contains(&warning) {
            self.trace.warnings.push(warning);
        }
    }

    pub fn allocate(&mut self, event: Event) -> Result<(), String> {
        match self.latest(event.pointer) {
            Some((at, op)) if !op.is_free => Err(format!(
                "{:#x} is allocated again, but is live since {}",
                event.pointer,
                self.trace.place_of(at)
            )),
            _ => self.admit(event, false).map(drop),
        }
    }

    pub fn free(&mut self, event: Event) -> Result<(), String> {
        let op = self.freed_by(event)?;
        // Most frees complete as soon as they are asked for.
        let now = self.now();
        let is_own = |mark: &Mark| matches!(mark, Mark::Pending(slot) if *slot == op.slot);
        self.trace.marks.pop_if(|(at, mark)| *at == now && is_own(mark));
        self.spare_slots.push(op.slot);
        self.push(Op { is_free: true, ..op }, event);
        Ok(())
    }

    /// An allocation or a free, from a file that is known to miss some.
    pub fn follow(&mut self, event: Event, is_free: bool) -> Result<(), String> {
        match self.latest(event.pointer) {
            Some((_, op)) if !op.is_free => self.free(Event { size: op.size, ..event })?,
            None if is_free => self.free(event)?,
            _ => {}
        }
        if is_free { Ok(()) } else { self.allocate(event) }
    }

    /// The live blocks, oldest first, and how many addresses it took a look at.
    pub fn live(&self) -> (Vec<Event>, usize) {
        let trace = &self.trace;
        let handles: HashMap<u16, u64> = self.streams.iter().map(|(id, at)| (*at, *id)).collect();
        let mut live: Vec<usize> = self.latest.iter().map(|&at| at as usize).collect();
        live.retain(|&at| !trace.ops[at].is_free);
        live.sort_unstable();
        let event = |at: usize| Event {
            pointer: trace.addresses[at],
            size: trace.ops[at].size,
            stream: handles[&trace.ops[at].stream],
            site: trace.site_ids.get(at).copied().flatten(),
            ..Event::default()
        };
        (live.into_iter().map(event).collect(), self.latest.len() + handles.len())
    }

    pub fn set_sites(&mut self, sites: Vec<Site>) {
        self.trace.sites = sites;
    }

    /// In the blocks that are known so far to be older than the history.
    pub fn early_bytes(&self) -> u64 {
        self.early.iter().fold(0, |sum, at| sum.saturating_add(self.trace.ops[*at as usize].size))
    }

    /// A free that has been asked for, and has yet to complete.
    pub fn pend(&mut self, event: Event) -> Result<(), String> {
        let op = self.freed_by(event)?;
        self.mark(Mark::Pending(op.slot));
        Ok(())
    }

    pub fn refuse(&mut self, event: Event, device_free: Option<u64>) -> Result<(), String> {
        let Event { size, pool, site, line, .. } = event;
        let stream = self.stream(event.stream)?;
        self.mark(Mark::Refused(Refusal { size, stream, pool, device_free, site, line }));
        Ok(())
    }

    /// A block that is known to be there after the history.
    pub fn find(&mut self, event: Event, is_pending: bool) -> Result<(), String> {
        match self.latest(event.pointer) {
            None => {
                let op = self.admit(event, true)?;
                self.trace.early_pending.extend(is_pending.then_some(op.slot));
            }
            // The history stopped before the segments were taken.
            Some((_, op)) if op.is_free => self.allocate(event)?,
            Some((at, _)) if self.trace.lines[at] == 0 => {
                return Err(format!("two blocks start at {:#x}", event.pointer));
            }
            Some(_) => {}
        }
        Ok(())
    }

    pub fn mark(&mut self, mark: Mark) {
        self.trace.marks.push((self.now(), mark));
    }

    /// Puts it before the allocation that has just been made, if there is one.
    pub fn mark_for_allocation(&mut self, mark: Mark) {
        let is_latest = self.trace.marks.last().is_none_or(|(at, _)| *at < self.now());
        let is_before = is_latest && self.trace.ops.last().is_some_and(|op| !op.is_free);
        self.trace.marks.push((self.now().saturating_sub(is_before.into()), mark));
    }

    /// Of the block at this address, if it is live.
    pub fn size_of(&self, pointer: u64) -> Option<u64> {
        self.latest(pointer).filter(|(_, op)| !op.is_free).map(|(_, op)| op.size)
    }

    /// For a file that must not be refused: streams beyond the limit count as the default one.
    pub fn stream_within_limit(&mut self, handle: u64) -> u64 {
        if self.streams.len() < MAX_STREAMS - 1 || self.streams.contains_key(&handle) {
            return handle;
        }
        self.warn(format!("streams after the first {} count as one", MAX_STREAMS - 1));
        0
    }

    /// The pool that PyTorch numbers so. Its ordinary one is `(0, 0)`.
    pub fn pool(&mut self, name: (u64, u64)) -> Result<Option<PoolId>, String> {
        if name != (0, 0) && !self.pools.contains_key(&name) {
            self.trace.pools.push(name);
            let id = u16::try_from(self.trace.pools.len()).ok().and_then(PoolId::new);
            let too_many = || format!("the job uses more than {} private pools", PoolId::MAX);
            self.pools.insert(name, id.ok_or_else(too_many)?);
        }
        Ok(self.pools.get(&name).copied())
    }

    pub fn owner(&mut self, stream: u64, pool: Option<PoolId>) -> Result<Owner, String> {
        Ok(Owner { stream: self.stream(stream)?, pool })
    }

    /// The operations of the history so far.
    fn now(&self) -> usize {
        self.trace.ops.len() - self.early.len()
    }

    fn latest(&self, pointer: u64) -> Option<(usize, Op)> {
        let is_same = |at: &u32| self.trace.addresses[*at as usize] == pointer;
        let at = *self.latest.find(self.hasher.hash_one(pointer), is_same)? as usize;
        Some((at, self.trace.ops[at]))
    }

    /// The allocation that a free ends.
    fn freed_by(&mut self, event: Event) -> Result<Op, String> {
        let Event { pointer, size, .. } = event;
        match self.latest(pointer) {
            None => self.admit(event, true),
            Some((at, op)) if op.is_free => {
                Err(format!("{pointer:#x} is freed again after {}", self.trace.place_of(at)))
            }
            Some((at, op)) if op.size != size => Err(format!(
                "{pointer:#x} is freed with {size} bytes, but {} allocated {}",
                self.trace.place_of(at),
                op.size
            )),
            Some((_, op)) => Ok(op),
        }
    }

    fn stream(&mut self, handle: u64) -> Result<u16, String> {
        let known = self.streams.len();
        let stream = *self.streams.entry(handle).or_insert(known as u16);
        if self.streams.len() > MAX_STREAMS {
            return Err(format!("the job uses more than {MAX_STREAMS} streams"));
        }
        Ok(stream)
    }

    fn admit(&mut self, event: Event, is_early: bool) -> Result<Op, String> {
        let stream = self.stream(event.stream)?;
        // An early block was live at the same time as every block before it.
        let spare = if is_early { None } else { self.spare_slots.pop() };
        let slot = spare.unwrap_or(self.trace.slots as u32);
        self.trace.slots += usize::from(spare.is_none());
        self.early.extend(is_early.then_some(self.trace.ops.len() as u32));
        let op = Op { size: event.size, slot, stream, is_free: false };
        self.push(op, event);
        Ok(op)
    }

    fn push(&mut self, op: Op, event: Event) {
        let Self { trace, latest, hasher, .. } = self;
        let at = trace.ops.len() as u32;
        trace.ops.push(op);
        trace.addresses.push(event.pointer);
        trace.lines.push(event.line);
        // Most logs have no sites, and take no room for them.
        if trace.is_snapshot || event.site.is_some() || !trace.site_ids.is_empty() {
            trace.site_ids.resize(at as usize, None);
            trace.site_ids.push(event.site);
        }
        trace.pool_ids.extend(trace.is_snapshot.then_some(event.pool));
        let address = |at: &u32| trace.addresses[*at as usize];
        let (hash, rehash) =
            (hasher.hash_one(event.pointer), |at: &u32| hasher.hash_one(address(at)));
        latest.entry(hash, |at| address(at) == event.pointer, rehash).insert(at);
    }

    pub fn finish(self) -> Result<Trace, String> {
        let Self { mut trace, latest, streams, early, .. } = self;
        drop(latest);
        if trace.ops.is_empty() && trace.refusals().next().is_none() && !trace.is_snapshot {
            return Err(format!("{} has no allocations", trace.format.source()));
        }
        let count = early.len();
        match early.first().map(|at| trace.lines[*at as usize]) {
            None => {}
            Some(line) if !trace.is_snapshot => trace.warnings.push(format!(
                "the log starts late: frees without an allocation ({count}, the first on line \
                 {line}) count as live from the start"
            )),
            Some(_)
                if count == trace.ops.len()
                    && trace.marks.is_empty()
                    && trace.format == Format::Snapshot =>
            {
                trace.warnings.push(format!(
                    "the snapshot has no history, only its live blocks ({count}). To record one, \
                     call torch.cuda.memory._record_memory_history() early in the job"
                ));
            }
            Some(_) => trace.warnings.push(format!(
                "the history starts late: blocks that were already there ({count}) count as live \
                 from the start"
            )),
        }
        hoist(&mut trace.ops, &early);
        hoist(&mut trace.addresses, &early);
        hoist(&mut trace.lines, &early);
        if !trace.site_ids.is_empty() {
            hoist(&mut trace.site_ids, &early);
        }
        if trace.is_snapshot {
            hoist(&mut trace.pool_ids, &early);
        }
        if trace.pools.is_empty() {
            trace.pool_ids = Vec::new();
        }
        trace.marks.iter_mut().for_each(|(at, _)| *at += count);
        (trace.early, trace.streams) = (count, streams.len());
        Ok(trace)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn hoisting_keeps_both_orders() {
        let mut items = [0, 1, 2, 3, 4, 5, 6, 7];
        super::hoist(&mut items, &[2, 3, 6]);
        assert_eq!(items, [2, 3, 6, 0, 1, 4, 5, 7]);
    }
}
