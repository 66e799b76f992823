//! Turns a file, however it was saved, into lines: UTF-8, or UTF-16 with a byte-order mark,
//! and with any of the three line endings.

use std::io::{BufRead, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::Limits;

/// A table's row has under a hundred bytes. A longer line than this comes in pieces.
const MAX_LINE: usize = 64 * 1024;

pub fn decode(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub struct Text<'a> {
    input: Box<dyn BufRead + 'a>,
    pub limits: Limits,
    /// The last line ended with a carriage return, so a line feed may still belong to it.
    after_return: bool,
    /// Of the line last read, from 1.
    pub number: u32,
    /// Whether that line had its ending. Only the last can lack one, or a piece.
    pub terminated: bool,
    is_long: bool,
    /// Whether the compressed data stopped short.
    pub truncated: bool,
}

impl<'a> Text<'a> {
    pub fn new(input: impl BufRead + 'a, limits: Limits) -> Self {
        let input = Box::new(input);
        Self {
            input,
            limits,
            after_return: false,
            number: 0,
            terminated: true,
            is_long: false,
            truncated: false,
        }
    }

    /// Refuses the line last read if it is too long for a table.
    pub fn check_whole(&self) -> Result<(), String> {
        if self.is_long {
            return Err(format!("the line is longer than {MAX_LINE} bytes, so this is not a log"));
        }
        Ok(())
    }

    /// What there is to say once all is read.
    pub fn warning(&self) -> Option<String> {
        let line = self.number;
        self.truncated.then(|| {
            format!("the gzip data is cut off in line {line}; the lines before it were read")
        })
    }

    /// Reads the next line, without its ending. Returns `false` at the end.
    pub fn next_line(&mut self, line: &mut Vec<u8>) -> Result<bool, String> {
        line.clear();
        self.number += u32::from(self.terminated);
        (self.terminated, self.is_long) = (false, false);
        while !self.terminated && !self.truncated && !self.is_long {
            let available = match self.input.fill_buf() {
                Ok([]) => break,
                Ok(available) => available,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    self.truncated = true;
                    break;
                }
                Err(error) => return Err(format!("cannot read: {error}")),
            };
            let start =
                usize::from(std::mem::take(&mut self.after_return) && available[0] == b'\n');
            let rest = &available[start..];
            let len = memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
            line.extend_from_slice(&rest[..len]);
            self.terminated = len < rest.len();
            self.after_return = rest.get(len) == Some(&b'\r');
            self.input.consume(start + len + usize::from(self.terminated));
            self.is_long = line.len() > MAX_LINE;
        }
        // A file system may pad a file with zeros after a crash.
        while !self.terminated && line.pop_if(|byte| *byte == 0).is_some() {}
        let is_line = self.terminated || self.is_long || !line.is_empty();
        self.limits.check_count(if is_line { self.number as usize } else { 0 }, "lines")?;
        Ok(is_line)
    }
}
