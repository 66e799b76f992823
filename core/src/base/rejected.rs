//! The error of a call that takes a value which the caller must not lose.

use alloc::boxed::Box;
use core::fmt;

use super::error::Error;

/// An error that hands back what the call was given. `?` turns it into the plain [`Error`].
pub struct Rejected<T> {
    error: Error,
    value: Option<Box<T>>,
}

impl<T> Rejected<T> {
    pub(crate) fn new(error: Error, value: Option<T>) -> Self {
        Self { error, value: value.map(Box::new) }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What the call was given. `None` only if the device failed with a copy of it in flight.
    pub fn into_value(self) -> Option<T> {
        self.value.map(|value| *value)
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rejected").field(&self.error).finish()
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> core::error::Error for Rejected<T> {}
