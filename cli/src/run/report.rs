//! `--report`: has the program record its allocations, and makes a page of them.

use std::path::Path;
use std::process::Command;

use crate::failure::Failure;

pub struct Recording;

impl Recording {
    pub fn begin(_program: &mut Command, _page: &Path) -> Result<Self, Failure> {
        Ok(Self)
    }

    /// After the program has ended, however it ended.
    pub fn finish(self) -> Result<(), Failure> {
        Ok(())
    }
}
