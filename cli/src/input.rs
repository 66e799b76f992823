//! The file that every command takes.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::failure::Failure;
use crate::progress;
use crate::trace::{self, Limits, Trace, printable};

#[derive(clap::Args)]
pub struct Input {
    /// A log in RMM's CSV format or a PyTorch snapshot, plain or gzip; - for standard input
    file: PathBuf,
    /// Which device to read, of a snapshot that holds several
    #[arg(long, value_name = "N")]
    gpu: Option<u32>,
}

/// The same under every name of a file, hard links included.
#[cfg(unix)]
fn identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().ok().map(|data| (data.dev(), data.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok()
}

impl Input {
    fn is_stdin(&self) -> bool {
        self.file == Path::new("-")
    }

    /// Without its folder, which a page that is passed on should not give away.
    pub fn name(&self) -> String {
        match self.file.file_name().filter(|_| !self.is_stdin()) {
            Some(name) => printable(&name.to_string_lossy()),
            None => "standard input".into(),
        }
    }

    pub fn is_same_file(&self, other: &Path) -> bool {
        let own = if self.is_stdin() { Path::new("/dev/stdin") } else { &self.file };
        identity(own).is_some_and(|own| identity(other) == Some(own))
    }

    /// Reads it, and prints its warnings.
    pub fn load(&self) -> Result<Trace, Failure> {
        let trace =
            self.read().map_err(|why| Failure::Input(format!("{}: {why}", self.file.display())))?;
        trace.warnings.iter().for_each(|warning| progress::note(&format!("warning: {warning}")));
        Ok(trace)
    }

    fn read(&self) -> Result<Trace, String> {
        let limits = Limits::STANDARD;
        if self.is_stdin() {
            let input = progress::bar("reading", None).wrap_read(std::io::stdin().lock());
            return trace::read(input, self.gpu, limits);
        }
        let file = File::open(&self.file).map_err(|error| error.to_string())?;
        let size = file.metadata().ok().filter(|data| data.is_file()).map(|data| data.len());
        limits.check_size(size.unwrap_or(0))?;
        trace::read(progress::bar("reading", size).wrap_read(file), self.gpu, limits)
    }
}
