//! What the benchmark and a contender's process say to each other. `peers/harness.hpp` is the twin.
//!
//! The process prints `ready`. Then it reads requests from standard input until that ends, and
//! answers each in one line, once it has given all its memory back. A request is little-endian
//! 64-bit words: seven of a header, and two for each operation.

use std::fmt;
use std::io::{self, BufRead, Write};
use std::time::Duration;

use crate::workload::Op;

pub const READY: &str = "ready";

/// How to run a list of operations, from an empty pool.
#[derive(Clone, Copy)]
pub struct Plan {
    /// Each runs all the operations, on streams of its own.
    pub threads: u64,
    pub passes: u64,
    /// How many of the first operations run only once, before the clock starts.
    pub setup: usize,
    /// Whether a pass ends by giving free memory back to the driver.
    pub trims: bool,
    pub limit: Option<u64>,
    /// For all passes together.
    pub patience: Duration,
}

impl Plan {
    pub fn send(&self, ops: &[Op], to: &mut impl Write) -> io::Result<()> {
        let header = [
            self.threads,
            self.passes,
            self.setup as u64,
            self.trims.into(),
            self.limit.unwrap_or(0),
            self.patience.as_millis() as u64,
            ops.len() as u64,
        ];
        let body = ops.iter().flat_map(|op| {
            [op.size, u64::from(op.slot) | u64::from(op.stream) << 32 | u64::from(op.is_free) << 48]
        });
        to.write_all(&header.into_iter().chain(body).flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }

    /// `None` at the end of the input.
    pub fn receive(from: &mut impl BufRead) -> io::Result<Option<(Self, Vec<Op>)>> {
        if from.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut word = || {
            let mut bytes = [0; 8];
            from.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
        };
        let plan = Self {
            threads: word()?,
            passes: word()?,
            setup: word()? as usize,
            trims: word()? != 0,
            limit: Some(word()?).filter(|&limit| limit > 0),
            patience: Duration::from_millis(word()?),
        };
        let ops = (0..word()?).map(|_| {
            let (size, rest) = (word()?, word()?);
            Ok(Op {
                size,
                slot: rest as u32,
                stream: (rest >> 32) as u16,
                is_free: rest >> 48 != 0,
            })
        });
        Ok(Some((plan, ops.collect::<io::Result<_>>()?)))
    }
}

/// What a run that ended has measured.
pub struct Figures {
    pub peak_reserved: u64,
    /// After the last pass.
    pub reserved: u64,
    /// In all passes. The peers do not count theirs.
    pub backend_calls: u64,
    /// For each pass.
    pub nanoseconds: Vec<u64>,
}

/// Why a run has no figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    OutOfMemory,
    OutOfTime,
    /// The process died, or made no sense.
    Crashed,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfMemory => "out of memory",
            Self::OutOfTime => "out of time",
            Self::Crashed => "crashed",
        })
    }
}

pub type Outcome = Result<Figures, Stop>;

/// The reason to stop, or else the figures in their order.
pub fn answer(outcome: &Outcome) -> String {
    match outcome {
        Ok(Figures { peak_reserved, reserved, backend_calls, nanoseconds }) => {
            let numbers = [peak_reserved, reserved, backend_calls].into_iter().chain(nanoseconds);
            numbers.map(u64::to_string).collect::<Vec<_>>().join(" ")
        }
        Err(stop) => stop.to_string(),
    }
}

pub fn parse(answer: &str) -> Outcome {
    match answer.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>().as_deref() {
        Ok(&[peak_reserved, reserved, backend_calls, ref times @ ..]) if !times.is_empty() => {
            Ok(Figures { peak_reserved, reserved, backend_calls, nanoseconds: times.into() })
        }
        _ => Err([Stop::OutOfMemory, Stop::OutOfTime]
            .into_iter()
            .find(|stop| stop.to_string() == answer)
            .unwrap_or(Stop::Crashed)),
    }
}
