//! Finds an out-of-memory error among other lines of text, and takes its figures.
//!
//! A log may hold many. The last is taken, unless an earlier one tells more.

mod bfc;
mod pytorch;

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::others;

/// Whose allocator failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speaker {
    #[default]
    PyTorch,
    /// With `backend:cudaMallocAsync`.
    PyTorchAsync,
    /// The BFC allocator of TensorFlow, XLA and JAX.
    Xla,
}

/// What an error says. Sizes are bytes, and `None` where it is silent.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub speaker: Speaker,
    /// Whether it names another maker's GPU, as with HIP or XPU.
    pub is_not_cuda: bool,
    pub line: u32,
    /// How many errors the text holds.
    pub count: usize,
    pub gpu: Option<u32>,
    /// The operator that asked.
    pub operator: Option<String>,
    pub requested: Option<u64>,
    /// The whole device.
    pub total: Option<u64>,
    /// The most that the allocator was set to take.
    pub cap: Option<u64>,
    /// What the driver had left.
    pub device_free: Option<u64>,
    pub live: Option<u64>,
    /// Free in the allocator, outside private pools.
    pub cached: Option<u64>,
    /// Free in private pools.
    pub private: u64,
    /// Held by other processes.
    pub others: Option<u64>,
    pub largest_free: Option<u64>,
    /// The most that was ever live.
    pub peak: Option<u64>,
    /// All the buffers of the compiled computation that was to run.
    pub computation: Option<u64>,
    /// How many live blocks there are of each size.
    pub blocks: BTreeMap<u64, u64>,
    pub warnings: Vec<String>,
}

/// More than any memory, and small enough that sums cannot overflow.
const HUGE: u64 = 1 << 60;

/// What starts a colour code, in a log that is quoted in JSON.
const QUOTED_ESCAPE: &str = "\\u001b";

/// A size at the start of `text`, such as `20.00MiB`, `0 bytes` or `512B`.
fn size(text: &str) -> Option<u64> {
    let text = text.trim_start();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
    let unit = unit.trim_start();
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = units.iter().position(|name| unit.starts_with(name));
    let power = power.or(unit.starts_with("byte").then_some(0))?;
    Some(((number.parse::<f64>().ok()? * 1024f64.powi(power as i32)) as u64).min(HUGE))
}

/// A whole number at the start of `text`.
fn number(text: &str) -> Option<u64> {
    let digits = text.trim_start().split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse::<u64>().ok().map(|number| number.min(HUGE))
}

fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label).map(|(_, rest)| rest)
}

/// A line without its colour codes, and with plain spaces for all that is not visible ASCII.
fn plain(line: &[u8]) -> Cow<'_, str> {
    let is_plain = |c: u8| matches!(c, b' '..=b'~');
    let text = String::from_utf8_lossy(line);
    if line.iter().all(|byte| is_plain(*byte)) && !text.contains(QUOTED_ESCAPE) {
        return text;
    }
    let text = text.replace(QUOTED_ESCAPE, "\x1b");
    let mut parts = text.split('\x1b');
    let first = parts.next();
    // A code ends with its first letter.
    let rest = parts.filter_map(|part| Some(part.split_once(|c: char| c.is_ascii_alphabetic())?.1));
    let visible = |c| if u8::try_from(c).is_ok_and(is_plain) { c } else { ' ' };
    first.into_iter().chain(rest).flat_map(str::chars).map(visible).collect()
}

/// The errors so far.
struct Found {
    gpu: Option<u32>,
    count: usize,
    best: Option<Message>,
    is_of_another_gpu: bool,
}

impl Found {
    fn add(&mut self, message: Message) {
        if self.gpu.zip(message.gpu).is_some_and(|(wanted, gpu)| wanted != gpu) {
            self.is_of_another_gpu = true;
            return;
        }
        self.count += 1;
        let rank = |message: &Message| (message.live.is_some(), message.line);
        if self.best.as_ref().is_none_or(|best| rank(best) <= rank(&message)) {
            self.best = Some(message);
        }
    }
}

pub struct Scanner {
    pytorch: pytorch::Scanner,
    bfc: bfc::Scanner,
    found: Found,
    /// What the text is, if it turns out to hold no figures.
    other: Option<String>,
    /// The lines that `other` has yet to be looked for in.
    recent: Vec<u8>,
}

impl Scanner {
    pub fn new(gpu: Option<u32>) -> Self {
        let found = Found { gpu, count: 0, best: None, is_of_another_gpu: false };
        let (pytorch, bfc) = Default::default();
        Self { pytorch, bfc, found, other: None, recent: Vec::new() }
    }

    pub fn add(&mut self, line: &[u8], number: u32) {
        // A log may be quoted in JSON, as in a notebook.
        for part in plain(line).split("\\n") {
            self.pytorch.add(part, number, &mut self.found);
            self.bfc.add(part, number, &mut self.found);
        }
        if self.other.is_none() {
            self.recent.extend(line.iter().chain(b"\n"));
            if self.recent.len() > 1 << 16 {
                self.other = others::by_phrase(&self.recent);
                self.recent.clear();
            }
        }
    }

    /// The error, if there is one. Refuses a text that is known to hold no answer.
    pub fn finish(mut self) -> Result<Option<Message>, String> {
        self.pytorch.flush(0, &mut self.found);
        self.bfc.flush(&mut self.found);
        match self.found {
            Found { best: Some(message), count, .. } => Ok(Some(Message { count, ..message })),
            Found { gpu: Some(gpu), is_of_another_gpu: true, .. } => {
                Err(format!("the text has no error of GPU {gpu}, so leave out --gpu"))
            }
            _ => self.other.or_else(|| others::by_phrase(&self.recent)).map_or(Ok(None), Err),
        }
    }
}
