//! Tells what a file is from its content, and hands it to its reader.

use std::io::Read;

use super::message::Scanner;
use super::table::Finder;
use super::text::{self, Text};
use super::{Limits, Message, Trace, bytes, others, pickle, profile, recording, snapshot};

/// How many lines of titles and other output may stand above a table's header.
const MAX_PREAMBLE: u32 = 1000;

pub enum Content {
    Trace(Box<Trace>),
    /// The text of an error.
    Message(Box<Message>),
}

impl Content {
    pub fn warnings(&self) -> &[String] {
        match self {
            Self::Trace(trace) => &trace.warnings,
            Self::Message(message) => &message.warnings,
        }
    }

    pub fn into_trace(self) -> Result<Trace, String> {
        match self {
            Self::Trace(trace) => Ok(*trace),
            Self::Message(message) => Err(format!(
                "this is the text of an out-of-memory error (line {}), which has no allocations to \
                 run. `tightfit explain` reads it alone. To record PyTorch's, {}",
                message.line,
                others::RECORD_SNAPSHOT
            )),
        }
    }
}

/// Reads any file that is understood, plain or gzip. `gpu` chooses among its devices.
pub fn open(input: impl Read, gpu: Option<u32>, limits: Limits) -> Result<Content, String> {
    let (head, input) = bytes::unpack(input, limits)?;
    others::check_start(&head)?;
    let trace = if let [0x80, 2..=9, ..] = head[..] {
        snapshot::read(&pickle::read(input, limits)?, gpu, limits)?
    } else {
        match bytes::peek(text::decode(input))? {
            (head, input) if profile::is_trace(&head) => profile::read(input, gpu, limits)?,
            (head, input) if recording::is_recording(&head) => recording::read(input, gpu, limits)?,
            (_, input) => return lines(Text::new(input, limits), gpu),
        }
    };
    Ok(Content::Trace(trace.into()))
}

/// A table if it has a header, and else a text that may hold an error.
fn lines(mut text: Text<'_>, gpu: Option<u32>) -> Result<Content, String> {
    let (mut finder, mut scanner, mut line) = (Finder::new(), Scanner::new(gpu), Vec::new());
    let mut seen = 0;
    let mut find = || {
        while text.next_line(&mut line)? {
            seen += 1;
            if seen <= MAX_PREAMBLE {
                // A single one is how PyTorch 2.3 prints the number of GPU 0.
                if line.iter().filter(|byte| **byte == 0).count() > 1 {
                    return Err("this is not text, and not a snapshot".into());
                }
                if let Some(table) = finder.try_line(&line)? {
                    return Ok(Some(table));
                }
            }
            scanner.add(&line, text.number);
        }
        Ok(None)
    };
    match find().map_err(|why: String| format!("line {}: {why}", text.number))? {
        Some(_) if gpu > Some(0) => Err("a log holds one device, so leave out --gpu".into()),
        Some(table) => Ok(Content::Trace(table.read(text)?.into())),
        None => {
            let mut message = scanner.finish()?.ok_or(
                "line 1: found no header and no out-of-memory error: give a table with the columns \
                 Action, Pointer, Size and Stream or with Start, End and Size, the text of an error, \
                 a profiler trace or the pickle of a PyTorch snapshot",
            )?;
            message.warnings.extend(text.warning());
            Ok(Content::Message(message.into()))
        }
    }
}
