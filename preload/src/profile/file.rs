//! A file that is appended to through a shared mapping. A row costs no system call, and is the
//! kernel's to keep as soon as it is written, however the process ends.
//!
//! The file grows by zeros that are written in the ordinary way, so a full disk is an error here and
//! not a signal later. No descriptor stays open, since programs close those that they do not know.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering, compiler_fence};

use memmap2::{Advice, MmapMut, MmapOptions};

/// How much is mapped at a time. No row is nearly as long.
const WINDOW: usize = 256 << 10;
/// Left over at all times, for a last row that says why there are no more.
const SPARE: usize = 256;

pub struct Appender {
    path: PathBuf,
    inode: u64,
    window: MmapMut,
    /// Of the window in the file, and of the next row in the window.
    start: u64,
    at: usize,
}

/// Writing past the limit of `ulimit -f` would kill the program.
fn largest_file() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it writes to a valid `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// Maps the window at `start`, where the file has no rows yet.
fn map(file: &File, start: u64) -> io::Result<MmapMut> {
    if start + WINDOW as u64 > largest_file() {
        return Err(ErrorKind::FileTooLarge.into());
    }
    // The mapping keeps the lock, which tells the command to leave the file's length alone. A file
    // system without locks is no reason to have no recording.
    let _ = file.try_lock_shared();
    file.write_all_at(&vec![0; WINDOW], start)?;
    // SAFETY: only this process writes the file, and the command shortens none that is locked.
    let window = unsafe { MmapOptions::new().offset(start).len(WINDOW).map_mut(file) }?;
    window.advise(Advice::DontFork)?;
    Ok(window)
}

impl Appender {
    /// Named after the process. One that has called `exec` may need several.
    pub fn create(folder: &Path) -> io::Result<Self> {
        let (process, mut number) = (std::process::id(), 1);
        let mut path = folder.join(format!("{process}.tsv"));
        let file = loop {
            match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                created => break created?,
            }
            path.set_file_name(format!("{process}-{number}.tsv"));
        };
        Ok(Self { inode: file.metadata()?.ino(), window: map(&file, 0)?, path, start: 0, at: 0 })
    }

    #[cold]
    fn move_window(&mut self) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        if file.metadata()?.ino() != self.inode {
            return Err(ErrorKind::NotFound.into());
        }
        let start = self.start + self.at as u64;
        (self.window, self.start, self.at) = (map(&file, start)?, start, 0);
        Ok(())
    }

    /// Only a whole row has its line feed, whenever the process is stopped.
    fn put(&mut self, row: &[u8]) {
        let end = self.at + row.len();
        self.window[self.at..end].copy_from_slice(row);
        compiler_fence(Ordering::SeqCst);
        self.window[end] = b'\n';
        self.at = end + 1;
    }

    pub fn append(&mut self, row: &[u8]) -> io::Result<()> {
        if self.at + row.len() + SPARE >= WINDOW {
            self.move_window()?;
        }
        self.put(row);
        Ok(())
    }

    pub fn close_with(mut self, row: &[u8]) {
        self.put(&row[..row.len().min(SPARE - 1)]);
    }
}
