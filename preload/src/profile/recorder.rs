//! Writes the rows of a recording, as docs/files.md describes them. A library, a frame and a stack
//! are each written once, before the first row that needs them, and have a number from then on.

use std::io::{Write, stderr};
use std::sync::Arc;

use hashbrown::HashMap;

use super::file::Appender;
use super::stack::{Library, printable};
use super::tracer::Place;
use super::{FOLDER, Source};

const HEADER: &str = "tightfit recording";
const VERSION: u64 = 1;
/// The command reads 30 million lines, and adds some when the program has ended.
const MAX_ROWS: u64 = 29_000_000;

#[derive(Default)]
pub struct Recorder {
    has_begun: bool,
    /// Until it fails, or is full.
    file: Option<Appender>,
    row: Vec<u8>,
    rows: u64,
    libraries: HashMap<Arc<Library>, u64>,
    frames: HashMap<Place, u64>,
    stacks: u64,
    has_warned: bool,
}

impl Recorder {
    /// The first call makes the file, so a process that never uses a GPU leaves none.
    pub fn is_open(&mut self) -> bool {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.begin();
        }
        self.file.is_some()
    }

    #[cold]
    fn begin(&mut self) {
        match FOLDER.as_deref().map(Appender::create).transpose() {
            Ok(file) => self.file = file,
            Err(error) => return self.stop(&error.to_string()),
        }
        let program = std::env::current_exe().unwrap_or_default();
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        self.row(HEADER, &[VERSION], &[]);
        self.row("process", &[std::process::id().into()], &[&name]);
    }

    #[cold]
    fn stop(&mut self, why: &str) {
        let process = std::process::id();
        let _ =
            writeln!(stderr(), "tightfit: process {process} is not recorded any further: {why}");
        if let Some(file) = self.file.take() {
            file.close_with(format!("warning\tthe recording stops early: {why}").as_bytes());
        }
    }

    fn write(&mut self, words: &[&str], numbers: &[u64], texts: &[&str]) {
        let Self { file: Some(file), row, .. } = self else { return };
        let mut field = |text: &str| {
            row.extend_from_slice(text.as_bytes());
            row.push(b'\t');
        };
        words.iter().for_each(|word| field(word));
        numbers.iter().for_each(|number| field(itoa::Buffer::new().format(*number)));
        texts.iter().for_each(|text| field(&printable(text)));
        let appended = file.append(&row[..row.len() - 1]);
        row.clear();
        self.rows += 1;
        match appended {
            Err(error) => self.stop(&error.to_string()),
            Ok(()) if self.rows == MAX_ROWS => self.stop(&format!("it has {MAX_ROWS} rows")),
            Ok(()) => {}
        }
    }

    pub fn row(&mut self, kind: &str, numbers: &[u64], texts: &[&str]) {
        self.write(&[kind], numbers, texts);
    }

    pub fn block(&mut self, kind: &str, source: Source, numbers: &[u64]) {
        let source = match source {
            Source::Pool => "pool",
            Source::Driver => "driver",
            Source::Mapped => "mapped",
        };
        self.write(&[kind, source], numbers, &[]);
    }

    fn library(&mut self, library: &Arc<Library>) -> u64 {
        let next = self.libraries.len() as u64 + 1;
        let number = *self.libraries.entry(library.clone()).or_insert(next);
        if number == next {
            self.row("library", &[number, library.bytes, library.modified], &[&library.path]);
        }
        number
    }

    fn frame(&mut self, place: Place) -> u64 {
        let next = self.frames.len() as u64 + 1;
        let number = *self.frames.entry(place.clone()).or_insert(next);
        match place {
            _ if number != next => {}
            Place::Python(frame) => {
                self.row("python", &[number, frame.line], &[&frame.name, &frame.file]);
            }
            Place::Code(library, offset) => {
                let library = self.library(&library);
                self.row("code", &[number, library, offset], &[]);
            }
        }
        number
    }

    /// Returns its number. `lack` says why it has no frames of Python.
    #[cold]
    pub fn stack(&mut self, places: Vec<Place>, lack: Option<&str>) -> u64 {
        if let Some(why) = lack.filter(|_| !std::mem::replace(&mut self.has_warned, true)) {
            self.row("warning", &[], &[why]);
        }
        self.stacks += 1;
        let mut numbers = vec![self.stacks];
        numbers.extend(places.into_iter().map(|place| self.frame(place)));
        self.row("stack", &numbers, &[]);
        self.stacks
    }
}
