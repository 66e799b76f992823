//! `tightfit run`: another program, with the driver's allocation calls answered from the pool.

mod report;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use crate::failure::Failure;
use report::Recording;

#[derive(clap::Args)]
pub struct Run {
    /// Write a page of the program's memory to this file
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Run {
    pub fn run(&self) -> Result<ExitCode, Failure> {
        let mut program = Command::new(&self.command[0]);
        program.args(&self.command[1..]);
        let recording =
            self.report.as_deref().map(|page| Recording::begin(&mut program, page)).transpose()?;
        let status = program.status().map_err(|error| Failure::Input(error.to_string()))?;
        recording.map(Recording::finish).transpose()?;
        Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
    }
}
