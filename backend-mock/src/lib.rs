//! A simulated GPU, for testing GPU code on any machine.
//!
//! A mock that ran work at once would hide every lifetime bug. This one queues work on each stream
//! and runs it only when the host asks about it, in an order that a seed chooses. It tracks which
//! operations are ordered, and names both sides of a race whether or not the race did harm in this
//! run. It refuses what CUDA refuses, counts calls and injects faults. Memory is stored as runs of
//! patterns, so an 80 GiB device costs almost nothing.
//!
//! A [`Device`] goes to the runtime, and its clone stays with the test. A [`Stream`] takes closures
//! that stand in for kernels and see [`Memory`]. [`Device::check`] returns the first [`Violation`].
//!
//! ```
//! # mod tightfit { pub use {tightfit_core::Runtime, tightfit_mock as mock}; }
//! use tightfit::Runtime;
//! use tightfit::mock::Device;
//!
//! let gpu = Device::new();
//! let runtime = Runtime::builder(gpu.clone()).build()?;
//! let queue = gpu.stream();
//! let stream = runtime.adopt(queue.clone())?;
//!
//! let mut x = stream.upload(&[1.0f32, 2.0])?;
//! let addr = x.address_for_write(&stream)?;
//! queue.launch("double", move |memory| {
//!     let doubled: Vec<f32> = memory.read::<f32>(addr, 2).iter().map(|v| v * 2.0).collect();
//!     memory.write(addr, &doubled);
//! })?;
//! assert_eq!(stream.download(&x)?, [2.0, 4.0]);
//! gpu.check()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accesses;
mod capture;
mod clock;
mod contents;
mod device;
mod driver;
mod error;
mod host;
mod kernel;
mod machine;
mod mem_pool;
mod pool;
mod schedule;
mod space;
mod stream;

pub use device::{Builder, Device};
pub use error::Violation;
pub use kernel::Memory;
pub use stream::{Graph, Hold, Stream};
