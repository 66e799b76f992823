//! The `tightfit` command, as a user runs it.

mod against;
mod compare;
mod explain;
mod jobs;
mod json;
mod lifetimes;
#[cfg(target_os = "linux")]
mod limits;
mod log;
mod pasted;
mod pools;
mod profile;
mod recorded;
mod replay;
mod residency;
mod sites;
mod snapshot;
mod support;
#[cfg(unix)]
mod terminal;
mod verdicts;
