//! The library to preload. It is part of this command, and is written to the user's cache on first use.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::fs::StatVfsMountFlags;

use crate::failure::Failure;

static LIBRARY: &[u8] = tightfit_embed::preloaded_library!();

/// What the loader splits `LD_PRELOAD` at.
const SEPARATORS: &[u8] = b" :";

/// The folder that the Python package uses too.
fn cache() -> Option<PathBuf> {
    let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let shared = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let own = folder("TIGHTFIT_CACHE").or_else(|| Some(shared()?.join("tightfit")));
    std::path::absolute(own?).ok()
}

/// The loader would only warn of a library that it cannot use, and run the program without it.
fn install(folder: &Path) -> io::Result<PathBuf> {
    if folder.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot hold a space or a colon"));
    }
    fs::create_dir_all(folder)?;
    if rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted with noexec"));
    }
    let mut sum = flate2::Crc::new();
    sum.update(LIBRARY);
    let path = folder.join(format!("libtightfit_preload-{:08x}.so", sum.sum()));
    if !fs::read(&path).is_ok_and(|found| found == LIBRARY) {
        // Under another name first, as other runs may be loading it.
        let readable = fs::Permissions::from_mode(0o755);
        let mut fresh = tempfile::Builder::new().permissions(readable).tempfile_in(folder)?;
        fresh.write_all(LIBRARY)?;
        fresh.persist(&path)?;
    }
    Ok(path)
}

/// The value for `LD_PRELOAD`. What is there stays in front, where a sanitizer's runtime must be.
pub fn preload() -> Result<OsString, Failure> {
    if LIBRARY.is_empty() {
        let why =
            "`run` needs a tightfit with the feature cuda, built for glibc on x86-64 or AArch64";
        return Err(Failure::Input(why.into()));
    }
    let advice = "Set TIGHTFIT_CACHE to a folder that you can write to";
    let folder =
        cache().ok_or_else(|| Failure::Input(format!("there is no home folder. {advice}")))?;
    let library = install(&folder).map_err(|error| {
        Failure::Input(format!(
            "cannot keep tightfit's library in {}: {error}. {advice}",
            folder.display()
        ))
    })?;
    let mut all = env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut known = all.as_bytes().split(|byte| SEPARATORS.contains(byte));
    if !known.any(|path| path == library.as_os_str().as_bytes()) {
        all.push(if all.is_empty() { "" } else { ":" });
        all.push(library);
    }
    Ok(all)
}
