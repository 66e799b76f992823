//! Reads one device out of a PyTorch memory snapshot.
//!
//! The segments show the end of the job, and the history shows some stretch before it. What was there
//! when the history began is worked out from the two.

mod skipped;

use std::collections::BTreeMap;

use skipped::Blocks;

use super::build::{Builder, Event};
use super::devices::{self, Load};
use super::pickle::{Pickle, Value};
use super::sites::Sites;
use super::{Format, Limits, Mark, Owner, PoolId, Ranges, Trace};

/// Actions that change nothing.
const NOTES: [&str; 2] = ["snapshot", "annotate"];

fn number(entry: Value<'_>, key: &str) -> Result<u64, String> {
    let value = entry.get(key).ok_or_else(|| format!("it has no {key:?}"))?;
    value.number().ok_or_else(|| format!("its {key:?} is not a whole number from 0 up"))
}

fn number_or(entry: Value<'_>, key: &str, default: u64) -> Result<u64, String> {
    entry.get(key).map_or(Ok(default), |_| number(entry, key))
}

fn text<'a>(entry: Value<'a>, key: &str) -> Result<&'a str, String> {
    let text = entry.get(key).and_then(Value::text);
    text.map(|text| &**text).ok_or_else(|| format!("it has no {key:?}"))
}

/// Nothing, if the list is absent.
fn list<'a>(value: Option<Value<'a>>, name: &str) -> Result<Vec<Value<'a>>, String> {
    let items = value.map(|value| value.items().ok_or_else(|| format!("{name:?} is not a list")));
    Ok(items.transpose()?.into_iter().flatten().collect())
}

fn span(entry: Value<'_>, start: &str, size: &str) -> Result<(u64, u64), String> {
    let start = number(entry, start)?;
    let end = start.checked_add(number(entry, size)?).ok_or("it ends past the last address")?;
    Ok((start, end))
}

/// Whether this is half of the pair with which PyTorch steps over memory, to allocate at a given
/// address. Up to 2.14 the tag is in the user's metadata.
fn is_synthetic(entry: Value<'_>) -> bool {
    let is_tagged = |key| {
        entry.get(key).and_then(Value::text).is_some_and(|tag| tag.ends_with("mallocWithAddress"))
    };
    is_tagged("internal_metadata") || is_tagged("user_metadata")
}

/// `None` if nothing happens in it.
fn load_of<'a>(history: impl Iterator<Item = Value<'a>>) -> Option<Load> {
    let (mut load, mut live) = (None::<Load>, 0u64);
    for entry in history {
        let action = text(entry, "action").unwrap_or_default();
        let size = entry.get("size").and_then(Value::number).unwrap_or(0);
        live = match action {
            "alloc" => live.saturating_add(size),
            "free_completed" => live.saturating_sub(size),
            _ if NOTES.contains(&action) => continue,
            _ => live,
        };
        let load = load.get_or_insert_default();
        (load.bytes, load.has_failure) =
            (load.bytes.max(live), load.has_failure || action == "oom");
    }
    load
}

struct Reader<'a> {
    builder: Builder,
    sites: Sites,
    /// At the end.
    segments: Ranges,
    is_expandable: bool,
    blocks: Blocks,
    /// Whether events name their pool, as those of newer versions do.
    has_pool_ids: bool,
    /// The first action that this reader does not know.
    unknown: Option<&'a str>,
    /// Segments that shared one list of blocks could otherwise cost the square of the file's size.
    blocks_left: usize,
}

impl<'a> Reader<'a> {
    fn pool(&mut self, entry: Value<'_>, key: &str) -> Result<Option<PoolId>, String> {
        let Some(name) = entry.get(key) else { return Ok(None) };
        let mut parts = name.items().into_iter().flatten().map(Value::number);
        let name = parts.next().flatten().zip(parts.next().flatten());
        self.builder.pool(name.ok_or_else(|| format!("its {key:?} is not a pair of numbers"))?)
    }

    fn event(&mut self, entry: Value<'a>, line: u32) -> Result<(), String> {
        let action = text(entry, "action")?;
        let pool = self.pool(entry, "pool_id")?;
        self.has_pool_ids |= pool.is_some();
        let block = |pointer, site| -> Result<Event, String> {
            let (size, stream) = (number(entry, "size")?, number_or(entry, "stream", 0)?);
            Ok(Event { pointer, size, stream, pool, site, line })
        };
        match action {
            "alloc" | "free_requested" | "free_completed" if is_synthetic(entry) => Ok(()),
            "free_requested" if self.blocks == Blocks::FreedAtOnce => {
                self.builder.free(block(number(entry, "addr")?, None)?)
            }
            "alloc" => self.builder.allocate(block(number(entry, "addr")?, self.sites.of(entry))?),
            "free_requested" => self.builder.pend(block(number(entry, "addr")?, None)?),
            "free_completed" => self.builder.free(block(number(entry, "addr")?, None)?),
            "oom" => {
                let free = entry.get("device_free").and_then(Value::number);
                self.builder.refuse(block(0, self.sites.of(entry))?, free)
            }
            "segment_alloc" | "segment_map" | "segment_free" | "segment_unmap" => {
                let (start, end) = span(entry, "addr", "size")?;
                let is_growth = matches!(action, "segment_alloc" | "segment_map");
                self.is_expandable |= action.ends_with("map");
                let owner = self.builder.owner(number_or(entry, "stream", 0)?, pool)?;
                let mark = if is_growth { Mark::Reserve } else { Mark::Release };
                self.builder.mark(mark(start, end, owner));
                Ok(())
            }
            _ => {
                self.unknown = self.unknown.or((!NOTES.contains(&action)).then_some(action));
                Ok(())
            }
        }
    }

    fn segment(&mut self, segment: Value<'_>) -> Result<(), String> {
        let (mut next, end) = span(segment, "address", "total_size")?;
        self.is_expandable |= segment.get("is_expandable").and_then(Value::number) == Some(1);
        let stream = number_or(segment, "stream", 0)?;
        let pool = self.pool(segment, "segment_pool_id")?;
        self.segments.insert(next, end, self.builder.owner(stream, pool)?);
        for block in list(segment.get("blocks"), "blocks")? {
            self.blocks_left = self.blocks_left.checked_sub(1).ok_or("it repeats blocks")?;
            let of_block = |why| format!("a block: {why}");
            let pointer = number_or(block, "address", next).map_err(of_block)?;
            let rounded = number(block, "size").map_err(of_block)?;
            next = pointer.saturating_add(rounded);
            let is_pending = match text(block, "state").map_err(of_block)? {
                "inactive" => continue,
                "active_allocated" => false,
                "active_pending_free" | "active_awaiting_free" => true,
                other => return Err(format!("a block has the unknown state {other:?}")),
            };
            // PyTorch 2.0 and older keep the frames and the size that was asked for one level down.
            let old = block.get("history").and_then(|history| history.items()?.next());
            let size = old.map_or(Ok(rounded), |old| number_or(old, "real_size", rounded));
            let size = number_or(block, "requested_size", size?).map_err(of_block)?;
            let site = self.sites.of(old.unwrap_or(block));
            self.builder.find(Event { pointer, size, stream, pool, site, line: 0 }, is_pending)?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Trace, String> {
        if let Some(action) = self.unknown {
            self.builder.warn(format!("events of an unknown kind were left out: {action:?}"));
        }
        self.blocks.warning().into_iter().for_each(|warning| self.builder.warn(warning.into()));
        let (mut trace, end) = (self.builder.finish()?, self.segments.clone());
        let mut is_recorded = self.segments.bytes() > 0;
        for (_, mark) in trace.marks.iter_mut().rev() {
            match mark {
                Mark::Reserve(start, end, owner) => {
                    owner.pool = owner.pool.or(self.segments.owner_at(*start).and_then(|o| o.pool));
                    self.segments.remove(*start, *end);
                }
                Mark::Release(start, end, owner) => self.segments.insert(*start, *end, *owner),
                _ => continue,
            }
            is_recorded = true;
        }
        trace.segments = is_recorded.then_some(self.segments);
        (trace.sites, trace.is_expandable) = (self.sites.finish(), self.is_expandable);
        skipped::reconcile(&mut trace, &end);
        if !self.has_pool_ids && !trace.pools.is_empty() {
            find_pools(&mut trace);
        }
        Ok(trace)
    }
}

/// Gives each block the pool of the segment that it lies in.
fn find_pools(trace: &mut Trace) {
    let mut segments = trace.segments.clone().unwrap_or_default();
    let mut marks = trace.marks.iter().peekable();
    for (at, (pool, address)) in trace.pool_ids.iter_mut().zip(&trace.addresses).enumerate() {
        while let Some((_, mark)) = marks.next_if(|(before, _)| *before == at) {
            segments.apply(mark);
        }
        *pool = pool.or(segments.owner_at(*address).and_then(|owner| owner.pool));
    }
}

/// The addresses that a device's segments show as free, if it has any.
fn idle(segments: &[Value<'_>], mut blocks_left: usize) -> Option<Ranges> {
    let mut idle = (!segments.is_empty()).then(Ranges::default)?;
    for segment in segments {
        let mut next = number(*segment, "address").ok()?;
        for block in segment.get("blocks").and_then(Value::items).into_iter().flatten() {
            blocks_left = blocks_left.checked_sub(1)?;
            let start = number_or(block, "address", next).ok()?;
            next = start.saturating_add(number(block, "size").ok()?);
            if text(block, "state") == Ok("inactive") {
                idle.insert(start, next, Owner::default());
            }
        }
    }
    Some(idle)
}

pub fn read(pickle: &Pickle, gpu: Option<u32>, limits: Limits) -> Result<Trace, String> {
    let root = pickle.root();
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    let segments = root.get("segments").or(root.items().map(|_| root));
    let histories = root.get("device_traces");
    if segments.is_none() && histories.is_none() {
        return Err("this pickle is not a memory snapshot: it has no \"segments\"".into());
    }
    let (segments, histories) = (list(segments, "segments")?, list(histories, "device_traces")?);
    let of_segment = |index: usize| move |why| format!("segment {}: {why}", index + 1);

    let mut devices = BTreeMap::<u64, Load>::new();
    for (index, segment) in segments.iter().enumerate() {
        let device = number_or(*segment, "device", 0).map_err(of_segment(index))?;
        let load = devices.entry(device).or_default();
        load.bytes = load.bytes.saturating_add(number(*segment, "total_size").unwrap_or(0));
    }
    let mut events = 0;
    for (device, history) in (0..).zip(&histories) {
        let history = history.items().ok_or("\"device_traces\" is not a list of lists")?;
        events += history.len();
        limits.check_count(events, "events")?;
        if let Some(seen) = load_of(history) {
            let load = devices.entry(device).or_default();
            *load = Load { bytes: load.bytes.max(seen.bytes), ..seen };
        }
    }
    if devices.is_empty() {
        let host =
            root.get("host_segments").and_then(Value::items).is_some_and(|list| list.len() > 0);
        let only =
            if host { ", only pinned host memory: record with record_cuda=True" } else { "" };
        return Err(format!("the snapshot has no segments and no history of any GPU{only}"));
    }
    let (device, note) = devices::choose(&devices, gpu, Format::Snapshot.source())?;
    let is_own = |segment: &Value<'_>| number_or(*segment, "device", 0) == Ok(device);
    let own: Vec<_> = segments.iter().copied().filter(is_own).collect();
    let history = list(histories.get(device as usize).copied(), "device_traces")?;
    let blocks = Blocks::of(&history, idle(&own, pickle.objects()).as_ref());

    let mut reader = Reader {
        builder: Builder::new(Format::Snapshot),
        sites: Sites::default(),
        segments: Ranges::default(),
        is_expandable: false,
        blocks,
        has_pool_ids: false,
        unknown: None,
        blocks_left: pickle.objects(),
    };
    note.into_iter().for_each(|note| reader.builder.warn(note));
    // Without the blocks' lifetimes, the state at the end can stand only for a failure at the end.
    let is_change =
        |entry: &Value<'_>| text(*entry, "action").is_ok_and(|a| a != "oom" && !NOTES.contains(&a));
    let first = history.iter().rposition(is_change).filter(|_| blocks == Blocks::Ignored);
    for (line, event) in (1..).zip(history).skip(first.map_or(0, |last| last + 1)) {
        reader.event(event, line).map_err(|why| format!("event {line}: {why}"))?;
    }
    for (index, segment) in segments.into_iter().enumerate() {
        if is_own(&segment) {
            reader.segment(segment).map_err(of_segment(index))?;
        }
    }
    reader.finish()
}
