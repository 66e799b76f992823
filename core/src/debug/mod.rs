//! Finds and explains faults in a program: guards, poison, sites, the trace and verdicts.

pub mod explain;
pub(crate) mod guard;
pub(crate) mod inspect;
pub(crate) mod reporter;
