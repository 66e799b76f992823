//! A GPU memory runtime: a tight, fast, stream-ordered allocator behind safe buffers.
//!
//! Build a [`Runtime`] on a device, take a [`Stream`] from it, and allocate on the stream: typed
//! [`Buffer`]s that free themselves, or raw addresses for a framework.
//!
//! ```
//! use tightfit::{Runtime, gib, mock};
//!
//! let runtime = Runtime::builder(mock::Device::new()).limit(gib(8)).build()?;
//! let stream = runtime.stream()?;
//! let x = stream.upload(&[1.0f32, 2.0])?;
//! assert_eq!(stream.download(&x)?, [1.0, 2.0]);
//! # Ok::<(), tightfit::Error>(())
//! ```
//!
//! | Feature | Gives |
//! |---|---|
//! | `std` (default) | Sleeping instead of spinning, and timed waits. Without it the crate is `no_std` |
//! | `cuda` | The `cuda` module: NVIDIA GPUs through cudarc |
//! | `mock` | The `mock` module: a simulated GPU that catches misuse |
//! | `half` | That crate's `f16` and `bf16` as elements of buffers and arrays |
//! | `float8` | The same for that crate's `F8E4M3` and `F8E5M2` |
//! | `defmt` | Logging on bare metal, and `defmt::Format` for errors and statistics |
//!
//! For another kind of device, implement [`backend::DeviceMemory`].
//!
//! Items that are hidden from this documentation serve tightfit's own crates, and may change.

#![no_std]
#![forbid(unsafe_code)]

#[cfg(any(feature = "cuda", feature = "mock"))]
extern crate std;

#[cfg(any(feature = "cuda", feature = "mock"))]
mod global;

#[cfg(any(feature = "cuda", feature = "mock"))]
pub use global::{init_registry, registry};
pub use tightfit_core::*;
#[cfg(feature = "cuda")]
#[doc(inline)]
pub use tightfit_cuda as cuda;
#[cfg(feature = "mock")]
#[doc(inline)]
pub use tightfit_mock as mock;

/// The examples in the manual run as tests.
#[cfg(all(doctest, feature = "mock"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/explain.md")]
    struct Explain;
    #[doc = include_str!("../docs/cuda.md")]
    struct Cuda;
    #[doc = include_str!("../docs/inference.md")]
    struct Inference;
    #[doc = include_str!("../docs/overflow.md")]
    struct Overflow;
    #[doc = include_str!("../docs/settings.md")]
    struct Settings;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../docs/transfers.md")]
    struct Transfers;
}
