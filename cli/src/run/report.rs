//! `--report`: has each process of the program record its allocations, and makes pages of them.
//!
//! The recordings go to a folder beside the page, and stay there. They are whole at every moment, so
//! `tightfit explain` opens them even if this command is killed.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::explain::Explanation;
use crate::failure::Failure;
use crate::progress::note;
use crate::trace::{Limits, Symbols, Trace, recording};

/// How many of the other processes and GPUs the summary lists.
const LISTED: usize = 8;
/// More than the zeros that a recording ends in.
const TAIL: u64 = 1 << 20;

pub struct Recording {
    page: PathBuf,
    folder: PathBuf,
    /// Keeps other runs out of the folder.
    _lock: File,
}

/// The page of one process on one GPU.
struct Page {
    path: PathBuf,
    /// The highest is the report: one that ran out of memory, or else the largest.
    rank: (bool, u64),
    title: String,
    summary: Vec<String>,
}

fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Failure {
    move |error| Failure::Input(format!("cannot {verb} {}: {error}", path.display()))
}

/// The files in a folder that are named as a process's recording or pages are.
fn own_files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>, Failure> {
    let is_own = |path: &PathBuf| {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(extension));
        let is_number = |part: &str| part.trim_start_matches("gpu").parse::<u32>().is_ok();
        name.is_some_and(|name| name.split('-').all(is_number))
    };
    let entries = fs::read_dir(folder).map_err(cannot("read", folder))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_own).collect();
    paths.sort();
    Ok(paths)
}

/// Puts `rows` in place of whatever follows the last whole row.
fn seal(file: &File, rows: &str) -> io::Result<()> {
    let length = file.metadata()?.len();
    let mut tail = vec![0; length.min(TAIL) as usize];
    let start = length - tail.len() as u64;
    file.read_exact_at(&mut tail, start)?;
    let end = start + memchr::memrchr(b'\n', &tail).map_or(0, |at| at as u64 + 1);
    file.set_len(end)?;
    file.write_all_at(rows.as_bytes(), end)
}

/// Writes the names of functions into the recording, so that it outlasts the program's next build.
fn traces(path: &Path, symbols: &mut Symbols) -> Result<Vec<Trace>, String> {
    let file = File::options().read(true).write(true).open(path).map_err(|e| e.to_string())?;
    let has_ended = file.try_lock().is_ok();
    // A process that is still running could otherwise keep the reader busy for ever.
    let length = file.metadata().map_err(|error| error.to_string())?.len();
    let mut input = BufReader::new((&file).take(length));
    if input.fill_buf().is_ok_and(|head| head.first().is_none_or(|byte| *byte == 0)) {
        return Ok(Vec::new());
    }
    let mut recording = recording::Recording::read(input, Limits::LIFTED)?;
    let rows = recording.resolve(symbols);
    if has_ended && let Err(error) = seal(&file, &rows) {
        note(&format!("tightfit: cannot add the functions' names to {}: {error}", path.display()));
    }
    recording.into_traces()
}

impl Recording {
    /// Clears away an earlier run's page and recordings, which would pass for this one's.
    pub fn begin(program: &mut Command, page: &Path) -> Result<Self, Failure> {
        // With the name forgotten, the program itself would be taken for it and replaced.
        let extension = page.extension().unwrap_or_default().to_ascii_lowercase();
        if (extension != "html" && extension != "htm") || (page.exists() && !page.is_file()) {
            let page = page.display();
            return Err(Failure::Input(format!("{page} cannot be the report: name an .html file")));
        }
        let folder = page.with_extension("tightfit");
        if !folder.is_dir() {
            fs::create_dir(&folder).map_err(cannot("make", &folder))?;
        }
        let lock = File::open(&folder).map_err(cannot("open", &folder))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let page = page.display();
            return Err(Failure::Input(format!(
                "another run is writing {page}: give another name"
            )));
        }
        File::create(page).and_then(|_| fs::remove_file(page)).map_err(cannot("write", page))?;
        for old in [own_files(&folder, ".tsv")?, own_files(&folder, ".html")?].concat() {
            fs::remove_file(&old).map_err(cannot("remove", &old))?;
        }
        program.env("TIGHTFIT_RECORDINGS", folder.canonicalize().map_err(cannot("find", &folder))?);
        Ok(Self { page: page.into(), folder, _lock: lock })
    }

    fn draw(recording: &Path, trace: &Trace) -> Result<Option<Page>, Failure> {
        let Some(process) = &trace.process else { return Ok(None) };
        let title = format!("{} (process {}) on GPU {}", process.program, process.id, process.gpu);
        let stem = recording.file_stem().unwrap_or_default().display();
        let path = recording.with_file_name(format!("{stem}-gpu{}.html", process.gpu));
        let explanation = Explanation::of(trace, None)?;
        fs::write(&path, explanation.page(&title)).map_err(cannot("write", &path))?;
        let rank = (trace.refusals().next().is_some(), trace.peak_requested());
        Ok(Some(Page { path, rank, title, summary: explanation.brief() }))
    }

    /// After the program has ended, however it ended.
    pub fn finish(self) -> Result<(), Failure> {
        let (mut pages, mut symbols) = (Vec::new(), Symbols::default());
        for path in own_files(&self.folder, ".tsv")? {
            // One damaged recording is no reason to withhold the others.
            let traces = traces(&path, &mut symbols).unwrap_or_else(|why| {
                note(&format!("tightfit: {}: {why}", path.display()));
                Vec::new()
            });
            for trace in traces {
                pages.extend(Self::draw(&path, &trace)?);
            }
        }
        pages.sort_by_key(|page| std::cmp::Reverse(page.rank));
        let Some((main, others)) = pages.split_first() else {
            // It stays if there is anything in it.
            let _ = fs::remove_dir(&self.folder);
            note("tightfit: no allocation on a GPU was recorded, so there is no report");
            return Ok(());
        };
        fs::rename(&main.path, &self.page).map_err(cannot("write", &self.page))?;
        note(&format!("tightfit: {} shows {}", self.page.display(), main.title));
        main.summary.iter().for_each(|line| note(&format!("  {line}")));
        for Page { path, rank: (_, peak), title, .. } in others.iter().take(LISTED) {
            let (path, peak) = (path.display(), tightfit::ByteSize(*peak));
            note(&format!("tightfit: {path} shows {title}, with a peak of {peak}"));
        }
        if let more @ 1.. = others.len().saturating_sub(LISTED) {
            note(&format!("tightfit: {} has {more} more pages", self.folder.display()));
        }
        Ok(())
    }
}
