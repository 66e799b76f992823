//! The order of work on a device: tickets and fences, lanes, other libraries' streams, and what is done
//! once a fence has passed.

pub(crate) mod external;
pub(crate) mod gate;
pub(crate) mod lanes;
pub(crate) mod release;
pub(crate) mod timeline;
#[cfg(feature = "std")]
pub(crate) mod watcher;
