//! Reads one device out of a Chrome trace of PyTorch's profiler, recorded with `profile_memory`.
//!
//! Each `[memory]` event has a block's address and size, and the allocator's totals after it. The
//! totals show how much was there before the profiler started. There are no streams and no segments.

mod events;
mod stacks;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::BufRead;

use memchr::memmem::find;
use serde::Deserialize;
use serde_json::Value;
use stacks::Calls;
use tightfit::ByteSize;

use super::build::{Builder, Event};
use super::devices::{self, Load};
use super::others::{RECORD_PROFILE, RECORD_SNAPSHOT, RECORD_XLA};
use super::sites::{Frame, Sites};
use super::{Format, Limits, Mark, Trace};

/// Where the blocks are put that the trace shows only as a total. No real block lies so low.
const UNSEEN_ADDRESS: u64 = 512;

/// Whether a text that starts so is a Chrome trace.
pub fn is_trace(head: &[u8]) -> bool {
    let has = |key: &str| find(head, key.as_bytes()).is_some();
    // Past a comment or Markdown's fence.
    let mut rest = head.trim_ascii_start();
    while let [b'/' | b'#' | b'`', ..] = rest {
        rest = rest.splitn(2, |byte| *byte == b'\n').nth(1).unwrap_or_default().trim_ascii_start();
    }
    match rest {
        [b'{', ..] => has("\"traceEvents\"") || has("\"deviceProperties\""),
        [b'[', rest @ ..] => rest.trim_ascii_start().starts_with(b"{") && has("\"ph\""),
        _ => false,
    }
}

/// An event, or a device's properties.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    cat: Cow<'a, str>,
    ts: Value,
    dur: Value,
    tid: Value,
    #[serde(borrow)]
    args: Option<Args<'a>>,
    id: Value,
    #[serde(rename = "totalGlobalMem")]
    capacity: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args<'a> {
    #[serde(rename = "Addr")]
    address: Option<u64>,
    #[serde(rename = "Bytes")]
    bytes: Option<i64>,
    #[serde(rename = "Total Allocated")]
    allocated: Option<u64>,
    #[serde(rename = "Total Reserved")]
    reserved: u64,
    /// 0 is the CPU.
    #[serde(rename = "Device Type")]
    device_type: i64,
    #[serde(rename = "Device Id")]
    device: i64,
    #[serde(rename = "CallFrom", borrow)]
    caller: Cow<'a, str>,
}

/// An allocation, a free, or without an address a failure.
struct Change {
    time: f64,
    address: Option<u64>,
    bytes: i64,
    allocated: Option<u64>,
    reserved: u64,
    thread: u32,
    number: u32,
}

#[derive(Default)]
struct Profile {
    /// By GPU. `None` is the CPU.
    changes: BTreeMap<Option<u64>, Vec<Change>>,
    calls: Calls,
    capacities: HashMap<u64, u64>,
    threads: HashMap<Value, u32>,
    events: u32,
    kept: usize,
    damaged: usize,
}

impl Profile {
    fn add(&mut self, json: &[u8]) {
        let repaired;
        let entry = match serde_json::from_slice::<Entry<'_>>(json) {
            Ok(entry) => Some(entry),
            // On Windows the profiler writes paths as they are.
            Err(_) => {
                repaired = String::from_utf8_lossy(json).replace('\\', "/");
                serde_json::from_str(&repaired).ok()
            }
        };
        if let Some(device) = entry.as_ref().and_then(|e| e.id.as_u64().zip(e.capacity)) {
            self.kept += 1;
            return self.capacities.extend([device]);
        }
        self.events = self.events.saturating_add(1);
        self.damaged += usize::from(entry.and_then(|entry| self.keep(entry)).is_none());
    }

    /// `None` if it lacks something.
    fn keep(&mut self, entry: Entry<'_>) -> Option<()> {
        let is_failure = entry.name == "[OutOfMemory]";
        let is_memory = is_failure || entry.name == "[memory]";
        let is_python = entry.cat == "python_function";
        if !(is_memory || is_python || entry.cat == "cpu_op" || entry.cat == "Operator") {
            return Some(());
        }
        let next = self.threads.len() as u32;
        let thread = *self.threads.entry(entry.tid).or_insert(next);
        let (time, args) = (entry.ts.as_f64()?, entry.args.unwrap_or_default());
        self.kept += 1;
        if is_memory {
            let address = if is_failure { None } else { Some(args.address?) };
            let Args { allocated, reserved, .. } = args;
            let (bytes, number) = (args.bytes?, self.events);
            let device = (args.device_type != 0).then_some(args.device.max(0) as u64);
            let change = Change { time, address, bytes, allocated, reserved, thread, number };
            self.changes.entry(device).or_default().push(change);
        } else {
            let span = (time, time + entry.dur.as_f64()?);
            self.calls.add(thread, span, &entry.name, is_python.then_some(&args.caller));
        }
        Some(())
    }

    /// The changes of the device to read, in order, and its size.
    fn choose(
        &mut self,
        gpu: Option<u32>,
        builder: &mut Builder,
    ) -> Result<(Vec<Change>, Option<u64>), String> {
        let load = |changes: &[Change]| Load {
            bytes: changes
                .iter()
                .map(|c| c.allocated.unwrap_or(c.bytes.unsigned_abs()))
                .max()
                .unwrap_or(0),
            has_failure: changes.iter().any(|change| change.address.is_none()),
        };
        let gpus = self.changes.iter().filter_map(|(gpu, changes)| Some(((*gpu)?, load(changes))));
        let gpus: BTreeMap<_, _> = gpus.collect();
        let (device, note) = if gpus.is_empty() && gpu.is_none() {
            (None, Some("the trace has no GPU's allocations, so these are the CPU's".into()))
        } else if gpus.is_empty() {
            return Err("the profiler trace has no GPU's allocations, so leave out --gpu".into());
        } else {
            let (device, note) = devices::choose(&gpus, gpu, Format::Profile.source())?;
            (Some(device), note)
        };
        note.into_iter().for_each(|note| builder.warn(note));
        let mut changes = self.changes.remove(&device).unwrap_or_default();
        changes.sort_by(|a, b| a.time.total_cmp(&b.time));
        Ok((changes, device.and_then(|device| self.capacities.get(&device).copied())))
    }
}

/// What the driver had left at a failure is not recorded. The device's size bounds it, which is
/// enough where the request could not have fitted even so.
fn device_free(failure: &Change, capacity: Option<u64>, builder: &mut Builder) -> Option<u64> {
    let (capacity, allocated) = capacity.zip(failure.allocated)?;
    if allocated.saturating_add(failure.bytes.unsigned_abs()) > capacity {
        return Some(capacity.saturating_sub(failure.reserved));
    }
    builder.warn(format!(
        "the GPU has {}, but the trace does not show how much of that the job could have",
        ByteSize(capacity)
    ));
    None
}

pub fn read(input: impl BufRead, gpu: Option<u32>, limits: Limits) -> Result<Trace, String> {
    let mut profile = Profile::default();
    let is_whole = events::each(input, |json| {
        profile.add(json);
        limits.check_count(profile.kept, "calls and allocations")
    })?;
    if profile.changes.is_empty() {
        return Err(if profile.damaged > profile.events as usize / 10 {
            format!(
                "{} events are not as the profiler writes them: give its own file",
                profile.damaged
            )
        } else if is_whole {
            format!(
                "this is a Chrome trace without PyTorch's memory events. Instead, {RECORD_PROFILE}. \
                 For TensorFlow or JAX, {RECORD_XLA}"
            )
        } else {
            "the profiler trace is cut off before its first memory event".into()
        });
    }
    let (mut builder, mut sites) = (Builder::new(Format::Profile), Sites::default());
    let (changes, capacity) = profile.choose(gpu, &mut builder)?;
    if !is_whole {
        builder
            .warn(format!("the trace is cut off; its first {} events were read", profile.events));
    }
    if profile.damaged > 0 {
        builder.warn(format!("damaged events were left out ({})", profile.damaged));
    }
    builder.warn(format!(
        "a profiler trace shows no streams, segments or pending frees. To see them, {RECORD_SNAPSHOT}"
    ));

    let requests = changes.iter().filter(|change| change.bytes > 0);
    let mut at = profile.calls.sites(requests.map(|c| (c.thread, c.time)), &mut sites).into_iter();
    let mut reserved = 0;
    for change in &changes {
        if change.reserved != std::mem::replace(&mut reserved, change.reserved) {
            builder.mark(Mark::Reserved(reserved));
        }
        let site = if change.bytes > 0 { at.next().flatten() } else { None };
        let (pointer, size) = (change.address.unwrap_or(0), change.bytes.unsigned_abs());
        let event = Event { pointer, size, site, line: change.number, ..Event::default() };
        match change.address {
            None => {
                let free = device_free(change, capacity, &mut builder);
                builder.refuse(event, free)?;
            }
            Some(_) if size == 0 => {}
            Some(_) => builder.follow(event, change.bytes < 0)?,
        }
    }

    let before = changes.first().and_then(|first| {
        first
            .allocated?
            .checked_add_signed(first.address.map_or(Some(0), |_| first.bytes.checked_neg())?)
    });
    let size = before.unwrap_or(0).saturating_sub(builder.early_bytes());
    if size > 0 {
        let name = "(from before the profiler started)".into();
        let site = sites.of_stack(vec![Frame::new("".into(), 0, name)]);
        builder.find(Event { pointer: UNSEEN_ADDRESS, size, site, ..Event::default() }, false)?;
    }
    let mut trace = builder.finish()?;
    trace.sites = sites.finish();
    let counted = changes.iter().filter_map(|change| change.allocated).chain(before).max();
    if let Some(counted) = counted.filter(|peak| peak.abs_diff(trace.peak_requested()) > peak / 100)
    {
        trace.warnings.push(format!(
            "some allocations or frees are missing, as those of other threads are: PyTorch's own \
             count peaks at {}",
            ByteSize(counted)
        ));
    }
    Ok(trace)
}
