//! The warning and the dump of the BFC allocator, which TensorFlow, XLA and JAX share, and the
//! exceptions that follow them. Each figure has a line of its own, behind the logger's prefix.

use super::{Found, HUGE, Message, Speaker, after, number, size};

const FAILED: &str = "ran out of memory trying to allocate ";
/// How the exceptions give the request.
const RAISED: [&str; 3] = [
    "Out of memory while trying to allocate ",
    "Failed to allocate request for ",
    "Out of memory allocating ",
];
const TENSOR: &str = "OOM when allocating tensor with shape[";
/// A dump lists a few thousand.
const MAX_SIZES: usize = 100_000;

/// One failure, as far as it has been read.
#[derive(Default)]
struct Dump {
    message: Message,
    /// All that the allocator has taken from the driver.
    pool: Option<u64>,
    /// In the chunks that are listed one by one: all together, and the largest free one.
    listed: u64,
    largest_listed: u64,
    is_raised: bool,
}

#[derive(Default)]
pub struct Scanner(Option<Dump>);

/// The bytes of `32,64] and type float`.
fn tensor(text: &str) -> Option<u64> {
    let (shape, rest) = text.split_once(']')?;
    let width = match after(rest, "type ")?.split(' ').next()? {
        "bool" | "int8" | "uint8" => 1,
        "half" | "bfloat16" | "int16" | "uint16" => 2,
        "float" | "int32" | "uint32" => 4,
        "double" | "int64" | "uint64" | "complex64" => 8,
        "complex128" => 16,
        _ => return None,
    };
    let mut extents = shape.split(',').filter(|extent| !extent.is_empty());
    extents
        .try_fold(width, |bytes: u64, extent| Some(bytes.saturating_mul(number(extent)?).min(HUGE)))
}

impl Dump {
    fn start(line: u32, requested: Option<u64>) -> Self {
        let message = Message { speaker: Speaker::Xla, line, requested, ..Message::default() };
        Self { message, ..Self::default() }
    }

    fn add(&mut self, line: &str) {
        let message = &mut self.message;
        let label = |label| after(line, label);
        if let Some(bytes) = label(" of size ").and_then(number) {
            if let Some((count, _)) = line.split_once(" Chunks of size ") {
                let count = count.rsplit([' ', ']']).next().and_then(number);
                let count = count.filter(|_| message.blocks.len() < MAX_SIZES);
                message.blocks.extend(count.map(|count| (bytes, count)));
            } else if line.contains(" at ") {
                self.listed = self.listed.saturating_add(bytes);
                let free = if line.contains("Free ") { bytes } else { 0 };
                self.largest_listed = self.largest_listed.max(free);
            }
        } else if let Some((name, value)) = line.rsplit_once(':') {
            match (name.rsplit([' ', '"']).next(), number(value)) {
                (Some("Limit"), bytes @ Some(_)) => message.cap = bytes,
                (Some("InUse"), bytes @ Some(_)) => message.live = bytes,
                (Some("MaxInUse"), bytes @ Some(_)) => message.peak = bytes,
                // Older versions always print 0.
                (Some("LargestFreeBlock"), bytes @ Some(1..)) => message.largest_free = bytes,
                _ if name.ends_with("in-use chunks") => message.live = size(value),
                _ if name.ends_with(" total allocation") => message.computation = size(value),
                _ => {}
            }
            let pool = || label("bytes in pool:").or_else(|| label("region_allocated_bytes_:"));
            self.pool =
                pool().and_then(number).or_else(|| size(label(", pool size ")?)).or(self.pool);
            message.cap = label("memory_limit_:").and_then(number).or(message.cap);
            message.requested = message.requested.or_else(|| size(label("] Bin for ")?));
        }
    }

    fn finish(self) -> Option<Message> {
        let Self { mut message, pool, listed, largest_listed, .. } = self;
        let taken = pool.or(message.cap);
        message.cached = taken.zip(message.live).map(|(taken, live)| taken.saturating_sub(live));
        // Only a list that nobody has shortened shows the largest.
        if Some(listed) == taken {
            message.largest_free = message.largest_free.or(Some(largest_listed));
        }
        let total = message.blocks.iter().try_fold(0u64, |sum, (size, count)| {
            sum.checked_add(size.checked_mul(*count).filter(|bytes| *bytes > 0)?)
        });
        if total.is_none_or(|total| total > HUGE) {
            message.blocks.clear();
        }
        (message.requested.is_some() || message.live.is_some()).then_some(message)
    }
}

impl Scanner {
    pub fn add(&mut self, line: &str, at: u32, found: &mut Found) {
        if line.contains("llocat") || line.contains("OOM") {
            if let Some((start, rest)) = line.split_once(FAILED) {
                self.flush(found);
                let exact = after(rest, "rounded to ").and_then(number);
                let Dump { message, .. } = self.0.insert(Dump::start(at, exact.or(size(rest))));
                let name = after(start, "Allocator (").unwrap_or_default();
                message.gpu = after(name, "GPU_").and_then(number).and_then(|n| n.try_into().ok());
                if name.contains("cpu") || name.contains("host") {
                    message.warnings.push("this allocator serves the host, and not a GPU".into());
                }
                let operator =
                    after(rest, "requested by op ").and_then(|op| op.split_whitespace().next());
                message.operator = operator.map(|name| name.chars().take(200).collect());
                return;
            }
            let raised = RAISED.iter().find_map(|label| size(after(line, label)?));
            if let Some(requested) = raised.or_else(|| tensor(after(line, TENSOR)?)) {
                // The exception follows the allocator's warning, and is the same failure.
                let is_other = |known: u64| known.abs_diff(requested) > (known / 100).max(256);
                let known = self.0.as_ref().and_then(|dump| dump.message.requested);
                if known.is_some_and(is_other) {
                    self.flush(found);
                }
                let dump = self.0.get_or_insert_with(|| Dump::start(at, None));
                dump.message.requested.get_or_insert(requested);
                dump.is_raised = true;
                return;
            }
            // People paste the end of a long dump without its start.
            if line.contains("bfc_allocator.cc") {
                self.0.get_or_insert_with(|| Dump::start(at, None));
            }
        }
        // After the exception, only its own account of the computation belongs to it.
        match &mut self.0 {
            Some(dump) if !dump.is_raised || line.contains(" allocation:") => dump.add(line),
            _ => {}
        }
    }

    pub fn flush(&mut self, found: &mut Found) {
        self.0.take().and_then(Dump::finish).into_iter().for_each(|message| found.add(message));
    }
}
