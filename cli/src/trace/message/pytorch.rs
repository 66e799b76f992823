//! PyTorch's errors, in each wording since 2.0.
//!
//! Terminals, mail and issue trackers wrap the text anywhere, even within a word. So it is matched
//! without its spaces and line ends, and the labels below have none.

use super::{Found, HUGE, Message, Speaker, after, number, size};

const TRIED: &str = "Triedtoallocate";
const REJECTED: &str = "Allocationwaspreemptivelyrejected";
const ASYNC: &str = "Currentlyallocated:";
/// What stands for `CUDA` on other GPUs.
const MAKERS: [&str; 3] = ["HIP", "XPU", "NPU"];
/// The most that an error has from its start to its last figure, with a long list of processes.
const LONGEST: usize = 4096;
const BATCH: usize = 1 << 16;

#[derive(Default)]
pub struct Scanner {
    squeezed: String,
    /// Where each line starts in it, and the line's number.
    lines: Vec<(usize, u32)>,
}

/// The size that ends where `label` starts.
fn before(text: &str, label: &str) -> Option<u64> {
    let (text, _) = text.split_once(label)?;
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let rest = digits.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    size(text[rest.len()..].trim_start_matches('.'))
}

/// What the other processes hold, which `Process 7 has 2.00 GiB memory in use` lists. In a container
/// this one's own number is not known, and it is listed like the rest.
fn others(text: &str, reserved: u64) -> Option<u64> {
    let listed = text.split("Process").skip(1).filter_map(|rest| size(after(rest, "has")?));
    let listed: Vec<u64> = listed.collect();
    let own = match after(text, "thisprocesshas") {
        Some(_) => 0,
        None => *listed.iter().filter(|held| **held >= reserved - reserved / 100).min()?,
    };
    Some(listed.iter().fold(0, |sum, held| (sum + held).min(HUGE)).saturating_sub(own))
}

fn native(text: &str) -> Option<Message> {
    let request = &text[TRIED.len()..];
    // Apple's GPUs have an allocator and a wording of their own.
    if request[..request.len().min(32)].contains("pool") {
        return None;
    }
    let requested = size(request).or(request.starts_with("morethan1EB").then_some(HUGE))?;
    let gpu = after(&text[..text.len().min(48)], "GPU").and_then(number);
    let gpu = gpu.and_then(|gpu| gpu.try_into().ok());
    let cap = before(text, "allowed;");
    let start = Message { requested: Some(requested), gpu, cap, ..Message::default() };
    // Up to 2.0, the figures stand in brackets.
    if let Some(live) = before(text, "alreadyallocated;") {
        let reserved = before(text, "reservedintotal");
        return Some(Message {
            total: before(text, "totalcapacity;"),
            device_free: before(text, "free;"),
            live: Some(live),
            cached: reserved.map(|reserved| reserved.saturating_sub(live)),
            ..start
        });
    }
    // What it calls allocated in private pools is free there, and is counted as allocated too.
    let private = before(text, "allocatedinprivatepools").unwrap_or(0);
    let allocated = before(text, "isallocatedbyPyTorch");
    let cached = before(text, "isreservedbyPyTorch");
    Some(Message {
        // 2.1 and 2.2 misspell it.
        total: ["totalcapacityof", "totalcapactyof"].iter().find_map(|l| size(after(text, l)?)),
        device_free: before(text, "isfree"),
        live: allocated.map(|allocated| allocated.saturating_sub(private)),
        others: allocated.and_then(|allocated| others(text, allocated + cached.unwrap_or(0))),
        cached,
        private,
        ..start
    })
}

fn asynchronous(text: &str) -> Option<Message> {
    let figure = |label| size(after(text, label)?);
    let total = figure("Devicelimit:");
    Some(Message {
        speaker: Speaker::PyTorchAsync,
        requested: Some(figure("Requested:")?),
        live: figure(ASYNC),
        device_free: figure("(accordingtoCUDA):"),
        cap: figure("memoryfraction):").filter(|cap| Some(*cap) < total),
        total,
        ..Message::default()
    })
}

fn rejected(text: &str) -> Option<Message> {
    let figure = |label| size(after(text, label)?);
    let warning = "PyTorch refused the request because of per_process_memory_fraction".into();
    let requested = Some(figure("Requestedsize:")?);
    Some(Message { requested, warnings: vec![warning], ..Message::default() })
}

impl Scanner {
    pub fn add(&mut self, line: &str, number: u32, found: &mut Found) {
        let start = self.squeezed.len();
        self.squeezed.extend(line.split([' ', '"']));
        self.lines.extend((start < self.squeezed.len()).then_some((start, number)));
        if self.squeezed.len() > BATCH {
            self.flush(LONGEST, found);
        }
    }

    /// Reads the errors that start before the last `keep` bytes, and forgets all but those bytes.
    pub fn flush(&mut self, keep: usize, found: &mut Found) {
        let (text, done) = (&self.squeezed, self.squeezed.len() - keep);
        let kinds: [(_, fn(&str) -> _); 3] =
            [(TRIED, native), (ASYNC, asynchronous), (REJECTED, rejected)];
        for (label, parse) in kinds {
            let mut starts = memchr::memmem::find_iter(text.as_bytes(), label).peekable();
            while let Some(start) = starts.next_if(|start| *start < done) {
                let end = starts.peek().map_or(text.len(), |next| *next).min(start + LONGEST);
                let (_, line) = self.lines[self.lines.partition_point(|(at, _)| *at <= start) - 1];
                let maker = text[..start].strip_suffix("outofmemory.");
                let is_not_cuda =
                    maker.is_some_and(|maker| MAKERS.iter().any(|m| maker.ends_with(m)));
                let message = parse(&text[start..end]).map(|m| Message { line, is_not_cuda, ..m });
                message.into_iter().for_each(|message| found.add(message));
            }
        }
        self.squeezed.drain(..done);
        self.lines.drain(..self.lines.partition_point(|(at, _)| *at <= done).saturating_sub(1));
        self.lines.iter_mut().for_each(|(at, _)| *at = at.saturating_sub(done));
    }
}
