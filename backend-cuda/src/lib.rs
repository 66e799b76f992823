//! tightfit's backend traits on the CUDA driver, and buffers that cudarc accepts. No policy.
//!
//! It builds without a CUDA toolkit, and leaves to the program how cudarc is linked.
//!
//! ```no_run
//! # mod tightfit { pub use {tightfit_core::Runtime, tightfit_cuda as cuda}; }
//! use tightfit::Runtime;
//! use tightfit::cuda::cudarc::driver::CudaContext;
//! use tightfit::cuda::{Device, Stream};
//!
//! let context = CudaContext::new(0)?;
//! let runtime = Runtime::builder(Device::from_context(&context)?).build()?;
//! let stream = Stream::adopt(&runtime, &context.default_stream())?;
//!
//! let x = stream.upload(&[1.0f32, 2.0])?;
//! assert_eq!(stream.cuda().clone_dtoh(&x)?, [1.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
mod device;
mod driver;
mod driver_stream;
mod error;
mod host_memory;
mod host_pages;
mod library;
mod peers;
mod platform;
mod pointer;
mod pool;
mod stream;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod stub;
mod view;

pub use buffer::Buffer;
/// The version of cudarc that this crate's types work with.
#[doc(no_inline)]
pub use cudarc;
pub use device::Device;
pub use platform::Platform;
pub use pointer::KernelArg;
pub use stream::Stream;
pub use view::{View, ViewMut};
