//! The handles that programs hold, and what those of one runtime share.

pub(crate) mod buffer;
pub(crate) mod lease;
pub(crate) mod private;
pub(crate) mod shared;
pub(crate) mod stream;
pub(crate) mod tag;
