//! Cuts a Chrome trace into its events, one at a time.
//!
//! The file may be far larger than memory. And the profiler does not escape what it writes, so one odd
//! function name makes the whole of it invalid JSON. Here that costs one event.

use std::io::{BufRead, ErrorKind};

/// The shapes of an operator on thousands of tensors take a few hundred kilobytes.
const MAX_EVENT: usize = 16 << 20;

/// Finds the objects that lie directly in the outermost arrays.
#[derive(Default)]
struct Cutter {
    /// Open braces and brackets, outside an event.
    objects: usize,
    arrays: usize,
    /// Open braces, inside an event.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Cutter {
    /// The next byte that opens or closes something, and the length up to and with it.
    fn next_bracket(&mut self, bytes: &[u8]) -> Option<(u8, usize)> {
        for (at, &byte) in bytes.iter().enumerate() {
            match byte {
                _ if std::mem::take(&mut self.is_escaped) => {}
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.is_escaped = true,
                // No string goes on past its line, so a stray quote does no harm beyond it.
                b'\n' => self.in_string = false,
                b'{' | b'}' | b'[' | b']' if !self.in_string => return Some((byte, at + 1)),
                _ => {}
            }
        }
        None
    }

    /// Takes bytes up to the end of an event, and returns how many and whether it has ended.
    fn feed(&mut self, bytes: &[u8], event: &mut Vec<u8>) -> (usize, bool) {
        let (mut done, mut from) = (0, 0);
        while let Some((bracket, len)) = self.next_bracket(&bytes[done..]) {
            done += len;
            match (bracket, self.depth) {
                (b'{', 0) if self.arrays == 1 && self.objects <= 1 => {
                    (self.depth, from) = (1, done - 1)
                }
                (b'{', 0) => self.objects += 1,
                (b'}', 0) => self.objects = self.objects.saturating_sub(1),
                (b'[', 0) => self.arrays += 1,
                (b']', 0) => self.arrays = self.arrays.saturating_sub(1),
                (b'{', _) => self.depth += 1,
                (b'}', 1) => {
                    self.depth = 0;
                    event.extend_from_slice(&bytes[from..done]);
                    return (done, true);
                }
                (b'}', _) => self.depth -= 1,
                _ => {}
            }
        }
        if self.depth > 0 {
            event.extend_from_slice(&bytes[from..]);
        }
        (bytes.len(), false)
    }
}

/// Calls `visit` with each event, and with each entry of the list of devices. Returns whether the
/// file is whole.
pub fn each(
    mut input: impl BufRead,
    mut visit: impl FnMut(&[u8]) -> Result<(), String>,
) -> Result<bool, String> {
    let (mut cutter, mut event) = (Cutter::default(), Vec::new());
    loop {
        let (len, has_ended) = match input.fill_buf() {
            Ok([]) => return Ok(cutter.arrays == 0),
            Ok(bytes) => cutter.feed(bytes, &mut event),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
            Err(error) => return Err(format!("cannot read: {error}")),
        };
        input.consume(len);
        if event.len() > MAX_EVENT {
            return Err(format!("an event is longer than the limit of {MAX_EVENT} bytes"));
        }
        if has_ended {
            visit(&event)?;
            event.clear();
        }
    }
}
