//! Writes allocations and frees to a file, in RMM's log format. Tags add rows of their own.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write as _;
use core::sync::atomic::{AtomicU64, Ordering};
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use super::Action;
use crate::base::error::{Error, Result};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const BUFFER: usize = 64 << 10;

pub(crate) struct Trace {
    path: PathBuf,
    /// A forked child has a copy of the rows, and must not write them again.
    process: u32,
    /// The file, until a write fails, and the rows that are not in it yet.
    output: Mutex<(Option<File>, String)>,
}

/// `run.csv`, `run.1.csv`, `run.2.csv` and so on.
fn numbered(path: &Path, number: u32) -> PathBuf {
    if number == 0 {
        return path.into();
    }
    let mut extension = std::ffi::OsString::from(format!("{number}"));
    path.extension().into_iter().for_each(|own| extension.extend([".".as_ref(), own]));
    path.with_extension(extension)
}

/// Opens the first of the numbered names that this process has not used and no other is writing.
fn claim(wanted: &Path) -> io::Result<(PathBuf, File)> {
    static USED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut used = USED.lock().unwrap_or_else(PoisonError::into_inner);
    for path in (0..).map(|number| numbered(wanted, number)).filter(|path| !used.contains(path)) {
        let file = File::options().create(true).append(true).open(&path)?;
        if !file.metadata()?.is_file() {
            return Ok((path, file));
        }
        // A file system without locks is no reason to have no trace.
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            file.set_len(0)?;
            used.push(path.clone());
            return Ok((path, file));
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

impl Trace {
    pub fn create(wanted: &Path) -> Result<Self> {
        let (path, file) = claim(wanted).map_err(|error| {
            Error::BadSetting(format!("cannot write the trace {wanted:?}: {error}").into())
        })?;
        let output = Mutex::new((Some(file), HEADER.into()));
        Ok(Self { path, process: std::process::id(), output })
    }

    /// Fails only once, and then writes no more.
    pub(super) fn log(
        &self,
        action: Action<'_>,
        addr: u64,
        bytes: u64,
        stream: u64,
    ) -> Result<(), String> {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        std::thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        let (name, tag) = match action {
            Action::Allocate(_) => ("allocate", None),
            Action::Free => ("free", None),
            Action::Failure => ("allocate failure", None),
            Action::Sleep(tag) => ("sleep", tag),
            Action::Wake(tag) => ("wake", tag),
        };
        let mut output = self.output.lock().unwrap_or_else(PoisonError::into_inner);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (thread, s, micros) = (THREAD.with(|id| *id), now.as_secs(), now.subsec_micros());
        let (h, m, s) = (s / 3600 % 24, s / 60 % 60, s % 60);
        let mut row = |name: &str, tag: Option<&str>| {
            let _ = write!(output.1, "{thread},{h:02}:{m:02}:{s:02}.{micros:06},{name}");
            output.1.extend(tag.into_iter().flat_map(|tag| [" ", tag]));
            let _ = writeln!(output.1, ",{addr:#x},{bytes},{stream:#x}");
        };
        if let Action::Allocate(tag @ Some(_)) = action {
            row("tag", tag);
        }
        row(name, tag);
        let is_due = action == Action::Failure || output.1.len() >= BUFFER;
        if is_due { self.write(&mut output) } else { Ok(()) }
    }

    pub(super) fn flush(&self) -> Result<(), String> {
        self.write(&mut self.output.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn write(&self, (file, rows): &mut (Option<File>, String)) -> Result<(), String> {
        let own = file.as_mut().filter(|_| self.process == std::process::id());
        let written = own.map_or(Ok(()), |file| file.write_all(rows.as_bytes()));
        rows.clear();
        written.map_err(|error| {
            *file = None;
            format!("the trace {:?} stops early: {error}", self.path)
        })
    }
}
