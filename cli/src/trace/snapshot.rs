//! Reads one device out of a PyTorch memory snapshot.
//!
//! The segments show the end of the job, and the history shows some stretch before it. What was there
//! when the history began is worked out from the two.

use std::collections::BTreeSet;

use super::build::{Builder, Event};
use super::pickle::{Pickle, Value};
use super::sites::Sites;
use super::{Format, Limits, Mark, PoolId, Ranges, Trace};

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

fn choose(devices: &BTreeSet<u64>, gpu: Option<u32>) -> Result<u64, String> {
    let names = devices.iter().take(64).map(u64::to_string).collect::<Vec<_>>().join(", ");
    match (gpu.map(u64::from), devices.first()) {
        (_, None) => Err("the snapshot has no segments and no history".into()),
        (Some(gpu), _) if devices.contains(&gpu) => Ok(gpu),
        (Some(gpu), _) => Err(format!("the snapshot has nothing for GPU {gpu}, only for {names}")),
        (None, Some(only)) if devices.len() == 1 => Ok(*only),
        (None, _) => Err(format!("the snapshot holds the GPUs {names}: choose one with --gpu N")),
    }
}

struct Reader<'a> {
    builder: Builder,
    sites: Sites,
    /// At the end.
    segments: Ranges,
    is_expandable: bool,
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
                self.unknown = self.unknown.or((action != "snapshot").then_some(action));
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
        let mut trace = self.builder.finish()?;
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
            match *mark {
                Mark::Reserve(start, end, owner) => segments.insert(start, end, owner),
                Mark::Release(start, end, _) => segments.remove(start, end),
                _ => {}
            }
        }
        *pool = pool.or(segments.owner_at(*address).and_then(|owner| owner.pool));
    }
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

    let mut devices = BTreeSet::new();
    for (index, segment) in segments.iter().enumerate() {
        devices.insert(number_or(*segment, "device", 0).map_err(of_segment(index))?);
    }
    for (device, history) in histories.iter().enumerate() {
        let events = history.items().ok_or("\"device_traces\" is not a list of lists")?;
        devices.extend((events.len() > 0).then_some(device as u64));
    }
    let device = choose(&devices, gpu)?;

    let mut reader = Reader {
        builder: Builder::new(Format::Snapshot),
        sites: Sites::default(),
        segments: Ranges::default(),
        is_expandable: false,
        has_pool_ids: false,
        unknown: None,
        blocks_left: pickle.objects(),
    };
    let history = list(histories.get(device as usize).copied(), "device_traces")?;
    if history.len() > limits.lines as usize {
        return Err(format!("the history has more than the limit of {} events", limits.lines));
    }
    for (line, event) in (1..).zip(history) {
        reader.event(event, line).map_err(|why| format!("event {line}: {why}"))?;
    }
    for (index, segment) in segments.into_iter().enumerate() {
        if number_or(segment, "device", 0) == Ok(device) {
            reader.segment(segment).map_err(of_segment(index))?;
        }
    }
    reader.finish()
}
