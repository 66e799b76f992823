//! Describes the pool's blocks to compute-sanitizer.

pub fn allocated(_address: u64, _bytes: u64) {}

pub fn freed(_address: u64) {}
