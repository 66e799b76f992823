//! Chooses the frame that stands for a call stack.
//!
//! The innermost frame is the same few lines of a library for every tensor, and the whole stack tells
//! too many apart. So a site is the innermost line of the user's own code, or else the operator.
//!
//! The preloaded library links to this folder, so that a guard names the same line as the page. It
//! must import nothing from around it.

mod frame;
mod native;

pub use frame::{Frame, Origin, parts};
pub use native::{Library, Symbol, Symbols};

/// Native frames that every allocation passes through.
const PLUMBING: [&str; 6] = ["unwind", "Traceback", "gather", "c10::", "empty", "Allocator"];
/// How many frames name a site in a stripped program. Three may be a static CUDA runtime's.
const OFFSETS: usize = 5;

/// Spells out the characters that would steer a terminal or reorder the text around them.
pub fn printable(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Such as `solver+0x1a2b +0x9c00`.
fn offsets<'a>(mut frames: impl Iterator<Item = &'a Frame>) -> Option<Frame> {
    let mut name = frames.next()?.file.to_string();
    for frame in frames.take(OFFSETS - 1) {
        name.extend([" +", frame.file.rsplit('+').next().unwrap_or_default()]);
    }
    Some(Frame::note(&name))
}

/// The stack runs from the inside out, and `origins` are those of its frames.
pub fn site(stack: &[Frame], origins: &[Origin]) -> Option<Frame> {
    let all = || stack.iter().zip(origins);
    let from = |wanted| all().filter(move |(_, origin)| **origin == wanted).map(|pair| pair.0);
    let callers = || all().filter(|(_, origin)| **origin != Origin::Runtime).map(|pair| pair.0);
    let function = |frame: &Frame| Frame::note(frame.function());
    let is_named = |frame: &&Frame| !frame.name.is_empty() || frame.known_origin.is_none();
    let is_telling = |name: &str| !PLUMBING.iter().any(|part| name.contains(part));
    // Autograd's threads run no Python, and the node's name says the most.
    let node = || {
        let mut native = from(Origin::Native).chain(from(Origin::Program));
        native.find(|frame| frame.function().contains("Backward"))
    };
    let operator = || stack.iter().rev().filter_map(Frame::operator).find(|name| is_telling(name));
    (from(Origin::Own).next().cloned())
        .or_else(|| node().map(function))
        .or_else(|| operator().map(|name| Frame::note(&format!("aten::{name}"))))
        .or_else(|| from(Origin::Package).chain(from(Origin::Machinery)).next().cloned())
        .or_else(|| from(Origin::Program).find(is_named).map(function))
        .or_else(|| offsets(from(Origin::Program)))
        .or_else(|| callers().filter(is_named).find(|f| is_telling(f.function())).map(function))
        .or_else(|| callers().find(is_named).map(function))
        .or_else(|| offsets(callers()))
}
