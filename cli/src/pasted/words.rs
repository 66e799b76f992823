//! A diagnosis in words.

use std::fmt;

use tightfit::ByteSize;
use tightfit::explain::Verdict;

use super::{CONTEXT, Diagnosis, Doubt};
use crate::trace::{Message, RECORD_NATIVE, RECORD_SNAPSHOT, RECORD_XLA, Speaker, printable};

/// Of a table on a terminal.
const ROWS: usize = 10;

impl Diagnosis {
    pub fn verdict_name(&self) -> &'static str {
        match self.verdict {
            Ok(Verdict::NeverFits) => "never_fits",
            Ok(Verdict::Full) => "full",
            Ok(Verdict::Fragmented) => "fragmented",
            _ => "undecided",
        }
    }

    /// What is held outside the allocator, if it is much and the request would have fitted but for it.
    fn crowded_out_by(&self) -> Option<u64> {
        let Message { others, live, private, requested, .. } = self.message;
        let outside = others.unwrap_or(0) + self.elsewhere().unwrap_or(0);
        let ceiling = self.message.ceiling();
        let ceiling = ceiling.filter(|_| self.limit.is_none() && self.capacity < ceiling)?;
        (outside > CONTEXT.max(ceiling / 10) && live? + private + requested? <= ceiling)
            .then_some(outside)
    }

    pub fn headline(&self) -> &'static str {
        match self.verdict {
            Ok(Verdict::NeverFits) => "A request could never fit",
            Ok(Verdict::Fragmented) => "Memory is fragmented",
            Ok(_) if self.crowded_out_by().is_some() => {
                "Memory is full, but not of the job's blocks"
            }
            Ok(_) => "Memory is truly full",
            Err(_) => "A request failed, for a reason that the error does not show",
        }
    }

    fn request(&self) -> String {
        let sized = |bytes| format!("A request for {}", ByteSize(bytes));
        self.message.requested.map_or("A request".into(), sized)
    }

    /// The evidence for the verdict.
    pub fn summary(&self) -> String {
        let (message, request) = (&self.message, self.request());
        let [live, capacity, free, elsewhere] =
            [message.live, self.capacity, message.device_free, self.elsewhere()]
                .map(|bytes| ByteSize(bytes.unwrap_or(0)));
        match self.verdict {
            Ok(Verdict::NeverFits) => {
                let whole = message.computation.filter(|whole| Some(*whole) > message.requested);
                let what = whole.map_or(request, |b| format!("A computation of {}", ByteSize(b)));
                let room = self.limit.or(message.ceiling());
                let room =
                    room.map(|bytes| format!("the {} that the job can have", ByteSize(bytes)));
                format!("{what} could never fit in {}.", room.unwrap_or("any GPU".into()))
            }
            Ok(_) => {
                let private = match message.private {
                    0 => String::new(),
                    bytes => format!(" and {} idle in private pools", ByteSize(bytes)),
                };
                let left = ByteSize(capacity.0.saturating_sub(live.0 + message.private));
                let outside = self.crowded_out_by().map(|bytes| {
                    format!(" Another {} is held outside the allocator.", ByteSize(bytes))
                });
                let is_close = self.verdict_name() == "full" && Some(left.0) >= message.requested;
                let close =
                    if is_close { " No allocator can count on those last bytes." } else { "" };
                format!(
                    "{request} finds no room with {live} live{private}, which leaves {left} free of \
                     the {capacity} that the job can have.{close}{}",
                    outside.unwrap_or_default()
                )
            }
            Err(Doubt::Silent) => {
                format!("{request} failed, but the text lacks the figures to judge it by.")
            }
            Err(Doubt::DriverHadRoom) => {
                format!("{request} failed although the driver had {free} free.")
            }
            Err(Doubt::Unaccounted) => format!(
                "{request} failed with only {live} live. The error does not say whether the driver's \
                 pool or another process holds the other {elsewhere}."
            ),
            Err(Doubt::LimitHasRoom) => format!(
                "{request} would have room beside {live} live in {capacity}, but the error does not \
                 show what the job would ask for next."
            ),
        }
    }

    /// What to do, the most telling first.
    pub fn advice(&self) -> Vec<String> {
        let message = &self.message;
        let is_xla = message.speaker == Speaker::Xla;
        let tool = if message.is_not_cuda { "the GPU's own monitor" } else { "nvidia-smi" };
        let look = format!(
            "See with {tool} what else holds the GPU: other processes, or libraries in this one"
        );
        let mut advice = Vec::new();
        match self.verdict {
            Ok(Verdict::NeverFits) => {
                advice.push("No allocator can help: check the sizes that went into it.".into());
            }
            Ok(Verdict::Fragmented) => {
                let remedy = if is_xla {
                    "TF_GPU_ALLOCATOR=cuda_malloc_async, or in JAX XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"
                } else if message.is_not_cuda {
                    "the allocator's setting expandable_segments:True"
                } else {
                    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or tightfit.torch.install()"
                };
                advice.push(format!(
                    "An allocator that joins free memory could use up to {} that lies idle: try {remedy}.",
                    ByteSize(message.cached.unwrap_or(0))
                ));
            }
            Ok(_) => {
                let outside = self.crowded_out_by();
                advice.extend(outside.map(|bytes| format!("{look}. That is {}.", ByteSize(bytes))));
                let needed = message.live.unwrap_or(0) + message.private + message.requested.unwrap_or(0);
                let missing = needed.saturating_sub(self.capacity.unwrap_or(0));
                let lacks = Some(missing).filter(|bytes| *bytes > 0).or(message.requested);
                let lacks = lacks.map(|bytes| format!(": this request lacks {}", ByteSize(bytes)));
                advice.push(format!("Keep less alive at once, or get more memory{}.", lacks.unwrap_or_default()));
                if message.private > missing {
                    let idle = ByteSize(message.private);
                    advice.push(format!("Capture fewer CUDA graphs, or let them share a pool: theirs keep {idle} idle."));
                }
            }
            Err(Doubt::DriverHadRoom) => advice.push(format!(
                "{look}, as one may have let go just then. On Windows and WSL, check the host's memory too."
            )),
            Err(Doubt::Unaccounted) => advice.push(format!("{look}.")),
            Err(Doubt::Silent) if is_xla && message.live.is_none() => {
                advice.push(format!("To get the figures, {RECORD_XLA}."));
            }
            Err(Doubt::Silent) => advice.push("If the text was cut short, give all of it.".into()),
            Err(Doubt::LimitHasRoom) => advice.push("Leave room for more than this request.".into()),
        }
        if let Some((cap, total)) =
            message.cap.zip(message.total).filter(|(cap, total)| cap < total)
        {
            let more = ByteSize(total - cap);
            advice.push(format!(
                "Raise per_process_memory_fraction, which keeps {more} from the job."
            ));
        }
        let record = match message.speaker {
            Speaker::PyTorch => Some(RECORD_SNAPSHOT),
            Speaker::PyTorchAsync => Some(RECORD_NATIVE),
            Speaker::Xla => None,
        };
        advice.extend(record.map(|how| format!("To see what holds the memory, {how}.")));
        advice
    }

    /// Where the error stands, and what it cannot tell.
    pub fn remarks(&self) -> Vec<String> {
        let Message { speaker, line, count, gpu, operator, live, total, .. } = &self.message;
        let who = if *speaker == Speaker::Xla { "TensorFlow's or XLA's" } else { "PyTorch's" };
        let gpu = gpu.map(|gpu| format!(", for GPU {gpu}")).unwrap_or_default();
        let operator = operator.as_ref().map(|name| format!(", from {}", printable(name)));
        let mut remarks = vec![format!(
            "This is {who} error at line {line} of the text{gpu}{}.",
            operator.unwrap_or_default()
        )];
        if *count > 1 {
            remarks.push(format!(
                "The text holds {count} errors. This is the last that tells as much."
            ));
        }
        if total.is_some() && live > total {
            remarks.push(
                "More is allocated than the device has, so some of it lies in the host's memory or is unmapped.".into(),
            );
        }
        remarks.push(
            "An error shows one moment. It cannot tell whether memory leaks, which lines hold it, or \
             whether another allocator would finish the job."
                .into(),
        );
        remarks
    }

    /// Each with its label and a comment.
    pub fn figures(&self) -> Vec<[String; 3]> {
        let message = &self.message;
        let row = |label: &str, bytes, comment: String| {
            [label.into(), ByteSize(bytes).to_string(), comment]
        };
        let whole = message.total.or(message.cap);
        let shares = self.shares().into_iter().map(|(label, bytes)| {
            let share =
                whole.map(|whole| format!("{:.1}%", bytes as f64 * 100.0 / whole.max(1) as f64));
            row(label, bytes, share.unwrap_or("of an unknown whole".into()))
        });
        let given = [
            ("device", message.total, "in all"),
            ("allocator's limit", message.cap, "as the job set it up"),
            ("request", message.requested, "that failed"),
            ("computation", message.computation, "in all its buffers"),
            ("largest free block", message.largest_free, "in the allocator"),
            ("peak in use", message.peak, "at any time before"),
        ];
        let given = given
            .into_iter()
            .filter_map(|(label, bytes, note)| Some(row(label, bytes?, note.into())));
        given.chain(shares).collect()
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.\n{}", self.headline(), self.summary())?;
        self.remarks().iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
        for [label, value, comment] in self.figures() {
            write!(f, "\n{label:<24}{value} ({comment})")?;
        }
        let groups = self.groups();
        if groups.blocks > 0 {
            f.write_str("\n\nLive at the failure:")?;
            groups.write_table(f, ROWS, |size| format!("{} each", ByteSize(*size)))?;
        }
        f.write_str("\n\nWhat to do:")?;
        self.advice().iter().try_for_each(|advice| write!(f, "\n- {advice}"))
    }
}
