//! Reads the data in a pickle of protocol 2 to 5, and refuses every instruction that is not data.
//!
//! The pickle crates copy an object each time that the memo names it. That multiplies a snapshot's
//! shared frames, and lets a file of a few hundred bytes fill any memory. Here objects sit in one
//! list and name each other by index, so sharing and cycles cost nothing and nothing recurses.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::sync::Arc;

use tightfit::ByteSize;

use super::Limits;

/// Of containers that are being filled. A snapshot nests seven deep.
const MAX_NESTING: usize = 100;
/// Python moves items into their container a thousand at a time.
const MAX_STACK: usize = 100_000;
const MAX_STRING: u64 = 1 << 20;
/// A string keeps this many characters, so that one which is shared is cheap to use many times.
const KEPT_CHARS: usize = 400;
/// A snapshot's dictionaries have about a dozen keys, and are searched from end to end.
const MAX_KEYS: usize = 256;
/// What the system's allocator adds to a string or a list of items, with the string's counts.
const OVERHEAD: usize = 32;

enum Object {
    /// Nothing that a snapshot's reader wants: None, a float, a number outside `u64`.
    Other,
    Number(u64),
    /// Or bytes.
    Text(Arc<str>),
    /// Or a tuple, or a set.
    List(Vec<u32>),
    /// Keys and values in turn.
    Dict(Vec<u32>),
}

pub struct Pickle {
    objects: Vec<Object>,
    root: u32,
}

impl Pickle {
    pub fn root(&self) -> Value<'_> {
        Value { pickle: self, id: self.root }
    }

    pub fn objects(&self) -> usize {
        self.objects.len()
    }
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pickle: &'a Pickle,
    /// The same for every use of a shared object.
    pub id: u32,
}

impl<'a> Value<'a> {
    fn object(self) -> &'a Object {
        &self.pickle.objects[self.id as usize]
    }

    pub fn number(self) -> Option<u64> {
        if let Object::Number(number) = self.object() { Some(*number) } else { None }
    }

    pub fn text(self) -> Option<&'a Arc<str>> {
        if let Object::Text(text) = self.object() { Some(text) } else { None }
    }

    pub fn items(self) -> Option<impl ExactSizeIterator<Item = Self> + Clone> {
        let Object::List(items) = self.object() else { return None };
        Some(items.iter().map(move |&id| Self { id, ..self }))
    }

    pub fn get(self, key: &str) -> Option<Self> {
        let Object::Dict(items) = self.object() else { return None };
        let is_key = |id| Self { id, ..self }.text().is_some_and(|text| **text == *key);
        let pair = items.chunks_exact(2).take(MAX_KEYS).find(|pair| is_key(pair[0]))?;
        Some(Self { id: pair[1], ..self })
    }
}

struct Machine<R> {
    input: BufReader<R>,
    limits: Limits,
    offset: u64,
    objects: Vec<Object>,
    stack: Vec<u32>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: Vec<Option<u32>>,
    remembered: usize,
    /// The bytes that all of this takes. Every instruction counts as an item, so it bounds time too.
    footprint: u64,
    scratch: Vec<u8>,
}

fn damaged<T>() -> Result<T, String> {
    Err("the pickle is damaged".into())
}

fn unreadable(error: std::io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => "the pickle is cut off, and cannot be read in part".into(),
        _ => format!("cannot read: {error}"),
    }
}

fn not_data<T>(name: &str) -> Result<T, String> {
    Err(format!("the pickle names a class or function{name}, but a snapshot is plain data"))
}

impl<R: Read> Machine<R> {
    /// An unsigned number of this many bytes, lowest first.
    #[inline(always)]
    fn unsigned(&mut self, width: usize) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width]).map_err(unreadable)?;
        self.offset += width as u64;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes behind a length of this width.
    fn counted(&mut self, width: usize) -> Result<&[u8], String> {
        let len = self.unsigned(width)?;
        if len > MAX_STRING {
            return Err(format!("a string is longer than the limit of {MAX_STRING} bytes"));
        }
        self.scratch.resize(len as usize, 0);
        self.input.read_exact(&mut self.scratch).map_err(unreadable)?;
        self.offset += len;
        Ok(&self.scratch)
    }

    fn text(&mut self, width: usize) -> Result<Object, String> {
        let text = String::from_utf8_lossy(self.counted(width)?);
        Ok(Object::Text(match text.char_indices().nth(KEPT_CHARS) {
            Some((end, _)) => format!("{}…", &text[..end]).into(),
            None => text.into(),
        }))
    }

    /// A number in two's complement, of any length.
    fn long(&mut self, width: usize) -> Result<Object, String> {
        let bytes = self.counted(width)?;
        let add = |sum: u64, byte: &u8| Some(sum.checked_mul(256)? | u64::from(*byte));
        let is_negative = bytes.last().is_some_and(|byte| *byte > 127);
        let number = bytes.iter().rev().try_fold(0, add).filter(|_| !is_negative);
        Ok(number.map_or(Object::Other, Object::Number))
    }

    fn push(&mut self, id: u32) -> Result<(), String> {
        if self.stack.len() >= MAX_STACK {
            return Err(format!("more than the limit of {MAX_STACK} objects are open at once"));
        }
        self.stack.push(id);
        Ok(())
    }

    /// The height of the stack below its top `count` objects.
    fn below(&self, count: usize) -> Result<usize, String> {
        let height = self.stack.len().checked_sub(count);
        let is_above_mark = |height: &usize| self.marks.last().is_none_or(|mark| mark <= height);
        height.filter(is_above_mark).map_or_else(damaged, Ok)
    }

    fn mark(&mut self) -> Result<usize, String> {
        self.marks.pop().map_or_else(damaged, Ok)
    }

    fn take(&mut self, height: usize) -> Vec<u32> {
        self.stack.drain(height..).collect()
    }

    /// Moves the objects above `height` into the container below them.
    fn extend(&mut self, height: usize, is_dict: bool) -> Result<(), String> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let Some(&container) = self.stack[floor..height].last() else { return damaged() };
        let new = self.stack.drain(height..);
        match &mut self.objects[container as usize] {
            Object::List(items) if !is_dict => items.extend(new),
            Object::Dict(items) if is_dict && new.len().is_multiple_of(2) => items.extend(new),
            _ => return damaged(),
        }
        Ok(())
    }

    /// A pickler remembers an object once, and numbers them in order, so neither outruns the objects.
    fn remember(&mut self, index: u64) -> Result<(), String> {
        let top = self.stack[self.below(1)?];
        self.remembered += 1;
        self.footprint += size_of::<Option<u32>>() as u64;
        if index.max(self.remembered as u64) > self.objects.len() as u64 {
            return damaged();
        }
        self.memo.resize(self.memo.len().max(index as usize + 1), None);
        self.memo[index as usize] = Some(top);
        Ok(())
    }

    fn recall(&mut self, index: u64) -> Result<(), String> {
        let id = self.memo.get(index as usize).copied().flatten();
        id.map_or_else(damaged, |id| self.push(id))
    }

    /// The module and the name that a refused instruction was about to look up.
    fn global(&mut self, is_on_stack: bool) -> Result<String, String> {
        let parts: Vec<String> = if is_on_stack {
            let name = |id: &u32| match &self.objects[*id as usize] {
                Object::Text(text) => text.to_string(),
                _ => "?".into(),
            };
            self.stack[self.below(2)?..].iter().map(name).collect()
        } else {
            self.input.by_ref().take(200).lines().take(2).map_while(Result::ok).collect()
        };
        Ok(format!(" ({:?})", parts.join(".")))
    }

    /// Runs one instruction. The names are those of Python's `pickletools`.
    fn step(&mut self, code: u8) -> Result<(), String> {
        let object = match code {
            // PROTO, FRAME
            0x80 => {
                return match self.unsigned(1)? {
                    2..=5 => Ok(()),
                    other => Err(format!("pickle protocol {other} is not one of 2 to 5")),
                };
            }
            0x95 => return self.unsigned(8).map(drop),
            // MARK
            b'(' if self.marks.len() >= MAX_NESTING => {
                return Err(format!("the pickle nests deeper than the limit of {MAX_NESTING}"));
            }
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            // MEMOIZE, BINPUT, LONG_BINPUT, BINGET, LONG_BINGET
            0x94 => return self.remember(self.memo.len() as u64),
            b'q' => return self.unsigned(1).and_then(|index| self.remember(index)),
            b'r' => return self.unsigned(4).and_then(|index| self.remember(index)),
            b'h' => return self.unsigned(1).and_then(|index| self.recall(index)),
            b'j' => return self.unsigned(4).and_then(|index| self.recall(index)),
            // APPEND, SETITEM, APPENDS, ADDITEMS, SETITEMS
            b'a' => return self.extend(self.below(1)?, false),
            b's' => return self.extend(self.below(2)?, true),
            b'e' | 0x90 | b'u' => return self.mark().and_then(|at| self.extend(at, code == b'u')),
            // NONE, NEWTRUE, NEWFALSE, BINFLOAT
            b'N' => Object::Other,
            0x88 => Object::Number(1),
            0x89 => Object::Number(0),
            b'G' => self.unsigned(8).map(|_| Object::Other)?,
            // BININT1, BININT2, BININT, LONG1, LONG4
            b'K' => Object::Number(self.unsigned(1)?),
            b'M' => Object::Number(self.unsigned(2)?),
            b'J' => u64::try_from(self.unsigned(4)? as i32).map_or(Object::Other, Object::Number),
            0x8a => self.long(1)?,
            0x8b => self.long(4)?,
            // SHORT_BINUNICODE, BINUNICODE and BINUNICODE8, with their twins for strings of bytes
            0x8c | b'U' | b'C' => self.text(1)?,
            b'X' | b'T' | b'B' => self.text(4)?,
            0x8d | 0x8e | 0x96 => self.text(8)?,
            // EMPTY_DICT, EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET, TUPLE1 to TUPLE3, TUPLE, FROZENSET
            b'}' => Object::Dict(Vec::new()),
            b']' | b')' | 0x8f => Object::List(Vec::new()),
            0x85..=0x87 => Object::List(self.take(self.below(usize::from(code - 0x84))?)),
            b't' | 0x91 => Object::List(self.mark().map(|at| self.take(at))?),
            // GLOBAL, INST, STACK_GLOBAL
            b'c' | b'i' | 0x93 => return not_data(&self.global(code == 0x93)?),
            // REDUCE, BUILD, OBJ, PERSID, BINPERSID, NEWOBJ, EXT1 to EXT4, NEWOBJ_EX
            b'R' | b'b' | b'o' | b'P' | b'Q' | 0x81..=0x84 | 0x92 => return not_data(""),
            _ => {
                return Err(format!("the pickle is damaged: no snapshot has the code {code:#04x}"));
            }
        };
        let held = match &object {
            Object::Other | Object::Number(_) => 0,
            Object::Text(text) => OVERHEAD + text.len(),
            Object::List(_) | Object::Dict(_) => OVERHEAD,
        };
        self.footprint += (size_of::<Object>() + held) as u64;
        self.objects.push(object);
        self.push(self.objects.len() as u32 - 1)
    }

    fn run(&mut self) -> Result<u32, String> {
        loop {
            match self.unsigned(1)? as u8 {
                b'.' => break,
                code => self.step(code)?,
            }
            self.footprint += size_of::<u32>() as u64;
            if self.footprint > self.limits.footprint {
                let most = ByteSize(self.limits.footprint);
                return Err(self.limits.passed("the pickle's objects take", most));
            }
        }
        // Reading on to the end also checks gzip's checksum.
        if !self.input.fill_buf().map_err(unreadable)?.iter().all(u8::is_ascii_whitespace) {
            return Err("more data follows the pickle: give one snapshot to a file".into());
        }
        if let [root] = self.stack[..] { Ok(root) } else { damaged() }
    }
}

pub fn read(input: BufReader<impl Read>, limits: Limits) -> Result<Pickle, String> {
    let mut machine = Machine {
        input,
        limits,
        offset: 0,
        objects: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        remembered: 0,
        footprint: 0,
        scratch: Vec::new(),
    };
    let root = machine.run().map_err(|why| format!("byte {}: {why}", machine.offset))?;
    Ok(Pickle { objects: machine.objects, root })
}
