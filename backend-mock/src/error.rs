//! Why a call fails, and what a test is told about misuse.

use std::fmt;

/// A misuse of the device: a race, a stray access, or a call that CUDA would reject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation(pub(crate) String);

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Violation {}

pub(crate) enum CallError {
    /// Of memory or of addresses, which is no fault of the caller's.
    OutOfMemory(String),
    /// A call that the driver would reject.
    Invalid(String),
    /// A call that the driver would accept, and that would pull memory from under running work.
    Hazard(String),
}

impl CallError {
    pub fn reason(&self) -> &str {
        let (Self::OutOfMemory(why) | Self::Invalid(why) | Self::Hazard(why)) = self;
        why
    }
}

pub(crate) type CallResult<T> = Result<T, CallError>;

pub(crate) fn require(holds: bool, rule: impl FnOnce() -> String) -> CallResult<()> {
    if holds { Ok(()) } else { Err(CallError::Invalid(rule())) }
}
