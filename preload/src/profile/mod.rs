//! Records the process's allocations for `tightfit run --report`.

/// Where a block's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Pool,
    /// A call that was passed on.
    Driver,
    /// Pages that the program maps itself. Their handle stands for the address.
    Mapped,
}

pub fn allocated(_device: i32, _address: u64, _bytes: u64, _stream: usize, _source: Source) {}

/// Called before the memory can be handed out again.
pub fn freed(_device: i32, _address: u64, _source: Source) {}

pub fn failed(_device: i32, _bytes: u64, _stream: usize) {}

/// A sample of what the pool has reserved, and of what the whole GPU has in use.
pub fn held(_device: i32, _pool_reserved: u64, _driver_used: u64) {}

pub fn is_on() -> bool {
    false
}

/// Names the program's line that is allocating.
pub fn site() -> Option<String> {
    None
}
