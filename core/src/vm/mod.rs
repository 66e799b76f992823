//! What stands behind addresses.

pub(crate) mod regions;
