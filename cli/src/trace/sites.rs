//! Reduces call stacks to sites, and keeps one stack for each.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use hashbrown::HashMap;
use tightfit::explain::Scope;

use super::pickle::Value;
pub use super::stack::Frame;
use super::stack::{self, Origin, parts, printable};

/// A longer stack keeps this many frames, half from each end.
const KEPT_FRAMES: usize = 512;
/// Once the sites hold this many frames together, a new one keeps only the few that follow.
const ALL_FRAMES: usize = 1 << 20;
const FEW_FRAMES: usize = 4;
/// Stacks of so many frames in all are known when they come again.
const REMEMBERED_FRAMES: usize = 1 << 23;
/// Of a site's file, and of its function.
const NAME_CHARS: usize = 60;
/// The most folders that a name takes on to differ from another.
const FOLDERS: usize = 3;

pub type SiteId = NonZeroU32;

fn short(text: &str) -> String {
    match text.char_indices().nth(NAME_CHARS) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

#[derive(Debug)]
pub struct Site {
    /// The line or the operator that it is named after.
    pub frame: Frame,
    /// How many of the last parts of the path name its file.
    parts: usize,
    /// What the job was doing. A line has a site for each of its scopes.
    pub scope: Scope,
    /// The first site of the same line, which stands for them all.
    pub first: SiteId,
    /// The first stack that was seen here, from the inside out. A frame of words marks a cut.
    pub stack: Vec<Frame>,
}

impl Site {
    /// Empty for an operator.
    pub fn file(&self) -> String {
        let mut last: Vec<String> =
            parts(&self.frame.file).rev().take(self.parts).map(short).collect();
        last.reverse();
        last.join("/")
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.frame.file.is_empty() {
            write!(f, "{}:{} ", self.file(), self.frame.line)?;
        }
        f.write_str(&short(&self.frame.name))
    }
}

fn cut(mut stack: Vec<Frame>, keep: usize) -> Vec<Frame> {
    if stack.len() > keep {
        let note = Frame::note(&format!("… {} frames left out", stack.len() - keep));
        stack.splice(keep / 2..stack.len() - keep / 2, [note]);
    }
    stack.shrink_to_fit();
    stack
}

#[derive(Default)]
pub struct Sites {
    list: Vec<Site>,
    by_frame: HashMap<Frame, SiteId>,
    by_scope: HashMap<(SiteId, Scope), SiteId>,
    /// By a list's identity in the pickle, so that a shared one is read once.
    by_list: HashMap<u32, Option<SiteId>>,
    /// By the identities of its frames. PyTorch writes a list for each event, and shares the frames.
    by_items: HashMap<Box<[u32]>, Option<SiteId>>,
    items: usize,
    /// Files and functions are few, and frames are many.
    origins: HashMap<Arc<str>, Origin>,
    scopes: HashMap<Arc<str>, Scope>,
    frames: usize,
}

impl Sites {
    /// The site of an event or a block.
    pub fn of(&mut self, entry: Value<'_>) -> Option<SiteId> {
        let frames = entry.get("frames")?;
        if let Some(known) = self.by_list.get(&frames.id) {
            return *known;
        }
        let read = |frame: Value<'_>| {
            let text = |key| frame.get(key)?.text().cloned();
            let line = frame.get("line").and_then(Value::number).unwrap_or(0);
            Some(Frame::new(text("filename")?, line, text("name")?))
        };
        let items: Box<[u32]> = frames.items()?.map(|frame| frame.id).collect();
        if let Some(known) = self.by_items.get(&items).filter(|_| items.len() <= KEPT_FRAMES) {
            return *known;
        }
        let site = self.of_stack(frames.items()?.filter_map(read).collect());
        if self.items < REMEMBERED_FRAMES {
            self.items += items.len() + FEW_FRAMES;
            self.by_items.insert(items, site);
        }
        self.by_list.insert(frames.id, site);
        site
    }

    /// The site of a stack, which runs from the inside out.
    pub fn of_stack(&mut self, stack: Vec<Frame>) -> Option<SiteId> {
        let (mut scope, mut origins) = (Scope::Unknown, Vec::new());
        for frame in &stack {
            let by_file =
                || *self.origins.entry(frame.file.clone()).or_insert_with(|| frame.origin());
            let origin = frame.known_origin.unwrap_or_else(by_file);
            origins.push(origin);
            if matches!(origin, Origin::Own | Origin::Package | Origin::Machinery) {
                let known = self.scopes.entry(frame.name.clone());
                scope = scope.max(*known.or_insert_with(|| Scope::of(&frame.name)));
                // An optimizer's function is just called `step`.
                if origin == Origin::Machinery && frame.file.contains("optim") {
                    scope = Scope::Buildup;
                }
            }
        }
        let frame = stack::site(&stack, &origins)?;
        let next = SiteId::MIN.saturating_add(self.list.len() as u32);
        let first = *self.by_frame.entry(frame.clone()).or_insert(next);
        Some(*self.by_scope.entry((first, scope)).or_insert_with(|| {
            let stack = cut(stack, if self.frames < ALL_FRAMES { KEPT_FRAMES } else { FEW_FRAMES });
            self.frames += stack.len();
            self.list.push(Site { frame, parts: 1, scope, first, stack });
            next
        }))
    }

    /// All the sites, by id. Files of the same name take on folders until they differ.
    pub fn finish(mut self) -> Vec<Site> {
        for _ in 0..FOLDERS {
            let mut paths = HashMap::new();
            for site in &self.list {
                let path = paths.entry(site.file()).or_insert(Some(site.frame.file.clone()));
                path.take_if(|path| *path != site.frame.file);
            }
            for site in &mut self.list {
                let file = site.file();
                site.parts += usize::from(paths[&file].is_none() || file == "__init__.py");
            }
        }
        self.list
    }
}
