//! What every other folder uses: sizes, shapes, errors and reports, locks, waiting and logging.
//! Nothing here knows of a device.

pub(crate) mod addr;
pub(crate) mod background;
pub(crate) mod error;
pub(crate) mod log;
pub(crate) mod once;
pub(crate) mod report;
pub(crate) mod shape;
pub(crate) mod sync;
pub(crate) mod text;
pub(crate) mod wait;

/// Keeps other crates from implementing a trait, so that it can grow.
pub trait Sealed {}
