//! Reads what one process recorded under `tightfit run --report`. docs/files.md has the format.
//!
//! The process may have been killed at any moment, so the file may end in part of a row and in zeros.

mod gpu;
mod row;
mod stacks;

use std::collections::BTreeMap;
use std::io::BufRead;

use gpu::Gpu;
use row::Row;
use stacks::Stacks;

use super::stack::Symbols;
use super::text::Text;
use super::{Format, Limits, Trace, devices, printable};

const HEADER: &str = "tightfit recording";
const VERSION: u64 = 1;
const MAX_GPUS: u64 = 256;
const MAX_WARNINGS: usize = 10;

/// What a recording knows beyond the blocks.
#[derive(Clone, Debug, Default)]
pub struct Process {
    pub id: u64,
    pub program: String,
    pub gpu: u64,
    /// The sample with the most in use on the GPU.
    pub fullest: Option<Sample>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// On the whole GPU, by the driver's count.
    pub used: u64,
    /// Reserved by the pool.
    pub pool: u64,
    /// In the process's blocks that are not the pool's.
    pub passed_on: u64,
}

impl Sample {
    pub fn outside(&self) -> u64 {
        self.used.saturating_sub(self.pool)
    }
}

/// Whether a text that starts so is a recording.
pub fn is_recording(head: &[u8]) -> bool {
    head.starts_with(HEADER.as_bytes())
}

#[derive(Default)]
pub struct Recording {
    process: Process,
    gpus: BTreeMap<u64, Gpu>,
    stacks: Stacks,
    warnings: Vec<String>,
}

impl Recording {
    fn gpu(&mut self, row: &mut Row<'_>) -> Result<&mut Gpu, String> {
        match row.number("GPU")? {
            gpu @ ..MAX_GPUS => Ok(self.gpus.entry(gpu).or_insert_with(Gpu::new)),
            gpu => Err(format!("no machine has a GPU {gpu}")),
        }
    }

    fn add(&mut self, mut row: Row<'_>, text: &Text<'_>) -> Result<(), String> {
        let (line, stacks) = (text.number, self.stacks.count());
        match row.text("kind")? {
            HEADER if line == 1 => match row.number("version")? {
                VERSION => {}
                other => {
                    return Err(format!("a recording of version {other} needs a later tightfit"));
                }
            },
            _ if line == 1 => {
                return Err("the header has no tab: give the file as it was written".into());
            }
            "allocate" => {
                let source = row.source()?;
                self.gpu(&mut row)?.allocate(source, &mut row, (line, stacks))?;
            }
            "free" => {
                let source = row.source()?;
                self.gpu(&mut row)?.free(source, row.number("address")?, line)?;
            }
            "fail" => self.gpu(&mut row)?.fail(&mut row, (line, stacks))?,
            "held" => self.gpu(&mut row)?.sample(&mut row)?,
            "process" => {
                self.process.id = row.number("process")?;
                self.process.program = printable(row.text("program")?);
            }
            "warning" => {
                self.warnings.push(printable(row.text("words")?));
                self.warnings.truncate(MAX_WARNINGS);
            }
            kind => self.stacks.add(kind, &mut row, text.limits)?,
        }
        row.end()
    }

    pub fn read(input: impl BufRead, limits: Limits) -> Result<Self, String> {
        let mut text = Text::new(input, limits);
        let (mut recording, mut line, mut cut) = (Self::default(), Vec::new(), None);
        let mut read_rows = || {
            while text.next_line(&mut line)? && !text.truncated {
                match (line.is_empty(), cut) {
                    (true, _) => {}
                    (false, Some(_)) => return Err("the line is too long for a recording".into()),
                    _ if !text.terminated => cut = Some(text.number),
                    _ => recording.add(Row::of(&line)?, &text)?,
                }
            }
            Ok(())
        };
        read_rows().map_err(|why: String| format!("line {}: {why}", text.number))?;
        recording
            .warnings
            .extend(cut.map(|line| format!("line {line} is cut off and was left out")));
        recording.warnings.extend(text.warning());
        recording.gpus.retain(|_, gpu| gpu.has_requests());
        Ok(recording)
    }

    /// Looks up the functions and lines that the file lacks. Returns the rows that would keep them.
    pub fn resolve(&mut self, symbols: &mut Symbols) -> String {
        let (rows, lost) = self.stacks.resolve(symbols);
        if !lost.is_empty() {
            self.warnings.push(format!(
                "functions and lines are missing for what has changed or gone since the run: {}",
                lost.join(", ")
            ));
        }
        rows
    }

    fn trace(&self, number: u64, gpu: Gpu) -> Result<Trace, String> {
        let process = Process { gpu: number, fullest: gpu.fullest, ..self.process.clone() };
        let mut trace = gpu.finish()?;
        self.stacks.give_sites(&mut trace);
        trace.warnings.extend_from_slice(&self.warnings);
        Ok(Trace { process: Some(process), ..trace })
    }

    /// One for each GPU that was asked for memory.
    pub fn into_traces(mut self) -> Result<Vec<Trace>, String> {
        let gpus = std::mem::take(&mut self.gpus);
        gpus.into_iter().map(|(number, gpu)| self.trace(number, gpu)).collect()
    }
}

/// One GPU's trace, with the names that can be found now.
pub fn read(input: impl BufRead, gpu: Option<u32>, limits: Limits) -> Result<Trace, String> {
    let mut recording = Recording::read(input, limits)?;
    if recording.gpus.is_empty() {
        return Err("the recording has no allocations".into());
    }
    let loads = recording.gpus.iter().map(|(number, gpu)| (*number, gpu.load)).collect();
    let (number, note) = devices::choose(&loads, gpu, Format::Recording.source())?;
    recording.warnings.extend(note);
    recording.resolve(&mut Symbols::default());
    let gpu = recording.gpus.remove(&number).expect("it was chosen among them");
    recording.trace(number, gpu)
}
