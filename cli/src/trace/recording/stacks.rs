//! A recording's libraries, frames and stacks, and the sites that they come to.

use std::collections::BTreeSet;
use std::fmt::Write;

use tightfit::ByteSize;

use super::row::{Row, quoted};
use crate::trace::sites::Sites;
use crate::trace::stack::{Frame, Library, Symbol, Symbols};
use crate::trace::{Limits, Mark, SiteId, Trace};

/// Of functions that are inlined at one address.
const MAX_INLINED: usize = 64;
/// About what a library or a frame takes in memory, besides its words.
const OVERHEAD: usize = 256;

enum Place {
    /// It has no frames until its symbols are known.
    Code {
        library: usize,
        offset: u64,
        frames: Vec<Frame>,
    },
    Python(Frame),
}

#[derive(Default)]
pub struct Stacks {
    libraries: Vec<Library>,
    places: Vec<Place>,
    /// The places of all stacks in a row, and where each stack ends.
    items: Vec<u32>,
    ends: Vec<usize>,
    footprint: u64,
}

impl Stacks {
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    fn words<'a>(&mut self, row: &mut Row<'a>, what: &str) -> Result<&'a str, String> {
        row.text(what).inspect(|words| self.footprint += words.len() as u64)
    }

    pub fn add(&mut self, kind: &str, row: &mut Row<'_>, limits: Limits) -> Result<(), String> {
        self.footprint += OVERHEAD as u64;
        match kind {
            "library" => {
                row.next_in_turn("library", self.libraries.len())?;
                let (bytes, modified) = (row.number("size")?, row.number("time")?);
                let path = self.words(row, "path")?.into();
                self.libraries.push(Library { path, bytes, modified });
            }
            "code" => {
                row.next_in_turn("frame", self.places.len())?;
                let library = row.earlier("library", self.libraries.len())?;
                let offset = row.number("offset")?;
                self.places.push(Place::Code { library, offset, frames: Vec::new() });
            }
            "python" => {
                row.next_in_turn("frame", self.places.len())?;
                let (line, name) = (row.number("line")?, self.words(row, "function")?);
                let frame = Frame::new(self.words(row, "file")?.into(), line, name.into());
                self.places.push(Place::Python(frame));
            }
            "symbol" => {
                let (place, line) = (row.earlier("frame", self.places.len())?, row.number("line")?);
                let function = self.words(row, "function")?.into();
                let symbol = Symbol { function, file: self.words(row, "file")?.into(), line };
                let Place::Code { library, offset, frames } = &mut self.places[place] else {
                    return Err(format!("frame {} is Python's, and has no symbols", place + 1));
                };
                frames.push(self.libraries[*library].frame(*offset, &symbol));
                frames.truncate(MAX_INLINED);
            }
            "stack" => {
                row.next_in_turn("stack", self.ends.len())?;
                while row.has_more() {
                    self.items.push(row.earlier("frame", self.places.len())? as u32);
                    self.footprint += 8;
                }
                self.ends.push(self.items.len());
            }
            _ => return Err(format!("a recording has no rows of the kind {}", quoted(kind))),
        }
        // The trace itself needs the rest.
        match limits.footprint / 4 {
            most if self.footprint > most => Err(limits.passed("the stacks take", ByteSize(most))),
            _ => Ok(()),
        }
    }

    /// Returns the rows for what it has found, and the names of some libraries that it could not read.
    pub fn resolve(&mut self, symbols: &mut Symbols) -> (String, Vec<&str>) {
        let (mut rows, mut lost) = (String::new(), BTreeSet::new());
        for (number, place) in (1u64..).zip(&mut self.places) {
            let Place::Code { library, offset, frames } = place else { continue };
            if !frames.is_empty() {
                continue;
            }
            let library = &self.libraries[*library];
            let found = symbols.find(library, *offset);
            for Symbol { function, file, line } in found.iter().flatten() {
                let _ = writeln!(rows, "symbol\t{number}\t{line}\t{function}\t{file}");
            }
            lost.extend(found.is_none().then(|| library.name()));
            let found = found.unwrap_or(vec![Symbol::default()]);
            frames.extend(found.iter().map(|symbol| library.frame(*offset, symbol)));
        }
        (rows, lost.into_iter().take(8).collect())
    }

    fn frames(&self, stack: usize) -> Vec<Frame> {
        let start = stack.checked_sub(1).map_or(0, |before| self.ends[before]);
        let frames = |place: &u32| match &self.places[*place as usize] {
            Place::Code { frames, .. } => &frames[..],
            Place::Python(frame) => std::slice::from_ref(frame),
        };
        self.items[start..self.ends[stack]].iter().flat_map(frames).cloned().collect()
    }

    /// Replaces the numbers of stacks by those of their sites.
    pub fn give_sites(&self, trace: &mut Trace) {
        let (mut sites, mut known) = (Sites::default(), vec![None; self.count()]);
        let refusals = trace.marks.iter_mut().filter_map(|(_, mark)| match mark {
            Mark::Refused(refusal) => Some(&mut refusal.site),
            _ => None,
        });
        let mut site_of = |stack: SiteId| {
            let stack = stack.get() as usize - 1;
            *known[stack].get_or_insert_with(|| sites.of_stack(self.frames(stack)))
        };
        trace.site_ids.iter_mut().chain(refusals).for_each(|id| *id = id.and_then(&mut site_of));
        trace.sites = sites.finish();
    }
}
