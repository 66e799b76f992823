//! The calling thread's Python frames, read without the GIL.
//!
//! Taking the GIL could deadlock, since the caller may hold its framework's locks. It is not needed:
//! while a thread is inside a call, nobody changes its frames, and they keep their code and its
//! names alive. Other threads' frames do change, and are never read. The functions that are called
//! here only read, and count no references.
//!
//! One gap remains. An interpreter that shuts down frees the frames of its daemon threads. No walk begins
//! after that, but one that is under way at that moment reads freed memory.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::loaded::Changes;
use super::stack::Frame;

const MAX_FRAMES: usize = 128;
/// Of a file's or a function's name.
const KEPT_CHARS: isize = 400;
/// Where an object has its type.
const TYPE: usize = 8;
/// Frames with this owner or a higher one are the interpreter's own.
const SHIM: u8 = 3;
/// Among a string's flags.
const COMPACT_ASCII: u8 = 0x60;

/// Where fields lie in CPython's structures on 64 bits. They do not move within a minor version.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers that lead from a thread's state to its innermost frame.
    to_frame: &'static [usize],
    /// In a frame.
    caller: usize,
    code: usize,
    instruction: usize,
    owner: Option<usize>,
    /// In a code object. Without `bytecode`, a frame has an instruction's index and not its address.
    bytecode: Option<usize>,
    file: usize,
    name: usize,
    identity: Identity,
}

/// What tells a code object from an earlier one at the same address.
#[derive(Clone, Copy)]
enum Identity {
    Serial(usize),
    Lines { first: usize, table: usize },
}

const V3_10: Layout = Layout {
    to_frame: &[24],
    caller: 24,
    code: 32,
    instruction: 96,
    owner: None,
    bytecode: None,
    file: 104,
    name: 112,
    identity: Identity::Lines { first: 40, table: 120 },
};
const V3_11: Layout = Layout {
    to_frame: &[56, 8],
    caller: 48,
    instruction: 56,
    bytecode: Some(184),
    file: 112,
    name: 120,
    identity: Identity::Lines { first: 72, table: 136 },
    ..V3_10
};
const V3_12: Layout = Layout {
    to_frame: &[56, 0],
    caller: 8,
    code: 0,
    owner: Some(70),
    bytecode: Some(192),
    identity: Identity::Serial(92),
    ..V3_11
};
const V3_13: Layout = Layout { to_frame: &[72], bytecode: Some(200), ..V3_12 };
const V3_14: Layout = Layout { owner: Some(74), bytecode: Some(208), ..V3_13 };

impl Layout {
    /// By the text of `sys.version`.
    fn of(version: &str) -> Option<Self> {
        let mut numbers = version.split(' ').next()?.strip_prefix("3.")?.split('.');
        let (minor, is_release) = (numbers.next()?, numbers.next()?.parse::<u32>().is_ok());
        match is_release.then_some(minor)? {
            "10" => Some(V3_10),
            "11" => Some(V3_11),
            "12" => Some(V3_12),
            "13" => Some(V3_13),
            "14" | "15" => Some(V3_14),
            _ => None,
        }
    }
}

pub struct Python {
    layout: Layout,
    code_type: usize,
    is_running: extern "C" fn() -> c_int,
    own_thread: extern "C" fn() -> usize,
    line_at: unsafe extern "C" fn(usize, c_int) -> c_int,
    length: unsafe extern "C" fn(usize) -> isize,
    char_at: unsafe extern "C" fn(usize, isize) -> u32,
}

/// One frame. It is valid until the thread returns to Python.
#[derive(Clone, Copy)]
pub struct Call {
    code: usize,
    /// In bytes of its bytecode.
    offset: c_int,
}

/// # Safety
/// `T` is a pointer of the symbol's type.
unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the name is a C string, and the caller has the type right.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// `None` if the process has no Python.
fn look_up() -> Option<Result<Python, String>> {
    // SAFETY: these are the types in Python's headers, and the version is a static C string.
    unsafe {
        let version: extern "C" fn() -> *const c_char = symbol(c"Py_GetVersion")?;
        let version = CStr::from_ptr(version()).to_string_lossy();
        let python = || {
            // Objects start differently in builds that have no GIL, or that trace references.
            let code_type = symbol(c"PyCode_Type")?;
            let is_ordinary = field::<usize>(code_type, TYPE) == symbol(c"PyType_Type")?;
            Some(Python {
                layout: Layout::of(&version).filter(|_| is_ordinary)?,
                code_type,
                is_running: symbol(c"Py_IsInitialized")?,
                own_thread: symbol(c"PyGILState_GetThisThreadState")?,
                line_at: symbol(c"PyCode_Addr2Line")?,
                length: symbol(c"PyUnicode_GetLength")?,
                char_at: symbol(c"PyUnicode_ReadChar")?,
            })
        };
        let build = version.split(" (").next().unwrap_or_default();
        Some(python().ok_or(format!("the frames of Python {build} cannot be read")))
    }
}

/// The process's interpreter if it has one, or why that cannot be read. It may wait for the dynamic
/// linker, so it is not for use under a lock.
pub fn interpreter() -> Result<Option<&'static Python>, &'static str> {
    static FOUND: OnceLock<Result<Python, String>> = OnceLock::new();
    /// A program may load Python at any time.
    static SEARCHED: AtomicU64 = AtomicU64::new(0);
    if FOUND.get().is_none() {
        let loads = Changes::now().loads;
        if SEARCHED.load(Relaxed) != loads {
            match look_up() {
                Some(python) => _ = FOUND.set(python),
                None => SEARCHED.store(loads, Relaxed),
            }
        }
    }
    FOUND.get().map(|found| found.as_ref().map_err(String::as_str)).transpose()
}

/// # Safety
/// `object` is alive, and has a `T` at `offset` that no other thread changes.
unsafe fn field<T: Copy>(object: usize, offset: usize) -> T {
    // SAFETY: as the caller promises.
    unsafe { *((object + offset) as *const T) }
}

impl Python {
    /// An address in the interpreter's own code.
    pub fn address(&self) -> u64 {
        self.line_at as usize as u64
    }

    /// Adds the calling thread's frames, from the inside out.
    pub fn walk(&self, calls: &mut Vec<Call>) {
        // An interpreter that shuts down frees the frames of the threads that are left.
        let thread = if (self.is_running)() == 0 { 0 } else { (self.own_thread)() };
        let Layout { to_frame, caller, code, instruction, owner, bytecode, .. } = self.layout;
        // SAFETY: the layout is this version's, and all that is read belongs to this thread's frames. But
        // see the gap at the top of this file.
        unsafe {
            let follow = |at: usize, offset: &usize| if at == 0 { 0 } else { field(at, *offset) };
            let mut next = to_frame.iter().fold(thread, follow);
            while next != 0 && calls.len() < MAX_FRAMES {
                let frame = next;
                next = field(frame, caller);
                if owner.is_some_and(|owner| field::<u8>(frame, owner) >= SHIM) {
                    continue;
                }
                // The low bits of a reference may be tags.
                let code = field::<usize>(frame, code) & !7;
                if code != 0 && field::<usize>(code, TYPE) == self.code_type {
                    let offset = match bytecode {
                        Some(at) => field::<usize>(frame, instruction).wrapping_sub(code + at) as _,
                        None => field::<c_int>(frame, instruction) * 2,
                    };
                    calls.push(Call { code, offset });
                }
            }
        }
    }

    /// Two words that are the same whenever the frame is at the same place.
    ///
    /// # Safety
    /// The call is still valid.
    pub unsafe fn key(&self, Call { code, offset }: Call) -> [u64; 2] {
        // SAFETY: the frame keeps its code alive. A `bytes` has its length at 16 and its data at 32.
        let identity: u32 = unsafe {
            match self.layout.identity {
                Identity::Serial(at) => field(code, at),
                Identity::Lines { first, table } => {
                    let table: usize = field(code, table);
                    let (len, mut start) = (field::<usize>(table, 16), [0u64; 4]);
                    let from = (table + 32) as *const u8;
                    from.copy_to_nonoverlapping(start.as_mut_ptr().cast(), len.min(32));
                    let (file, name) =
                        (field(code, self.layout.file), field(code, self.layout.name));
                    let names = [file as u64, name].into_iter().chain(self.end_of(file));
                    let all = start.into_iter().chain(names);
                    let mix = |sum: u64, word: u64| {
                        (sum.rotate_left(32) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    };
                    (all.fold(field::<u32>(code, first).into(), mix) >> 32) as u32
                }
            }
        };
        [code as u64, u64::from(identity) << 32 | u64::from(offset as u32)]
    }

    /// The last characters of a string, which tell it from an earlier one at its address.
    ///
    /// # Safety
    /// The string is alive.
    unsafe fn end_of(&self, string: usize) -> [u64; 2] {
        // SAFETY: up to 3.11 a string has its length at 16 and its flags at 32. If they say that it is
        // compact ASCII, its bytes are at 48.
        unsafe {
            let len = field::<usize>(string, 16);
            if field::<u8>(string, 32) & COMPACT_ASCII == COMPACT_ASCII {
                // A short one reads a part of its head, and never its count of references or its hash.
                let word = |back: usize| (string + 48 + len).saturating_sub(back).max(string + 40);
                return [16, 8].map(|back| (word(back) as *const u64).read_unaligned());
            }
            let last = len.saturating_sub(16) as isize..len as isize;
            let mix = |sum: u64, at| sum.rotate_left(7) ^ u64::from((self.char_at)(string, at));
            [len as u64, last.fold(0, mix)]
        }
    }

    /// `None` for a frame that the interpreter has made up, which has no line.
    ///
    /// # Safety
    /// The call is still valid.
    pub unsafe fn describe(&self, Call { code, offset }: Call) -> Option<Frame> {
        // SAFETY: the frame keeps its code alive, whose names are strings that never change.
        unsafe {
            let text = |at| {
                let string = field(code, at);
                let chars = 0..(self.length)(string).min(KEPT_CHARS);
                let chars = chars.map(|index| char::from_u32((self.char_at)(string, index)));
                chars.map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect::<String>().into()
            };
            let line = (self.line_at)(code, offset).try_into().ok()?;
            Some(Frame::new(text(self.layout.file), line, text(self.layout.name)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Layout;

    #[test]
    fn only_the_layouts_of_known_releases_are_read() {
        assert!(Layout::of("3.12.3 (main, Nov  6 2025, 13:44:16) [GCC 13.3.0]").is_some());
        assert!(Layout::of("3.14.2 | packaged by conda-forge | (main, Dec 6 2025)").is_some());
        for other in ["3.9.18 (main)", "3.16.0 (main)", "3.15.0a1 (main)", "2.7.18 (default)"] {
            assert!(Layout::of(other).is_none(), "{other}");
        }
    }
}
