//! All of tightfit's logic, over abstract device traits. Programs use it through the `tightfit`
//! crate; a backend needs only [`backend`].
//!
//! Each folder imports only from those above it, and `tests/layers.rs` fails otherwise:
//!
//! | Folder | Job |
//! |---|---|
//! | `base` | Sizes, shapes, errors and reports; locks, waiting and our threads; the loom and defmt switches |
//! | `device` | The backend traits and their contracts |
//! | `heap` | Exact best fit and coalescing. Pure: no lock, no device |
//! | `order` | Tickets, fences and lanes; other libraries' streams; what is done once a fence has passed |
//! | `vm` | The page table, and the mapper that calls the driver |
//! | `arena` | One heap over one source of memory: where blocks go, and when pages move. Pure |
//! | `pool` | The limit, the table of live blocks, the out-of-memory ladder, and shards for busy threads |
//! | `host` | Host memory, pinned and plain |
//! | `debug` | Guards, poison, leaks and the trace; verdicts, for a runtime and for the `tightfit` command |
//! | `handles` | Streams, buffers, leases and private pools, and what they share |
//! | `transfer` | Copies and their completion; shaped values; infeed and outfeed |
//! | `runtime` | One runtime per device, its builder and settings, and the registry |
//! | `framework` | The runtime as PyTorch's allocator: its stream rules, figures, checkpoints and sharing |

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

mod arena;
mod base;
mod debug;
mod device;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod framework;
mod handles;
mod heap;
mod host;
mod order;
mod pool;
mod runtime;
mod transfer;
mod vm;

pub use arena::{AllocatorKind, Slack};
pub use base::addr::{ByteSize, gib, kib, mib};
pub use base::error::{
    DeviceError, DeviceErrorKind, DriverPoolUsage, Error, OutOfMemory, OutOfMemoryKind, Result,
};
pub use base::rejected::Rejected;
pub use base::report::{Allocation, Damage, Overflow, Report, Side, Site};
pub use base::shape::{Element, ElementType, Shape};
#[doc(no_inline)]
pub use bytemuck::Pod;
#[doc(hidden)]
pub use debug::explain;
pub use debug::explain::{Explanation, Verdict};
pub use handles::buffer::{Buffer, BufferView, BufferViewMut};
#[doc(hidden)]
pub use handles::lease::Lease;
pub use handles::private::PrivatePool;
pub use handles::stream::Stream;
pub use handles::tag::{Contents, Tag};
pub use host::{HostBuffer, HostPool, HostPools, HostPoolsBuilder, HostStats};
pub use pool::{Counters, Stats};
#[doc(hidden)]
pub use pool::{Extent, ExtentState};
pub use runtime::Runtime;
pub use runtime::builder::RuntimeBuilder;
pub use runtime::registry::{Registry, RegistryBuilder, VirtualDevice};
pub use runtime::settings::Settings;
pub use transfer::Transfer;
pub use transfer::value::{Array, DeviceArray, DeviceValue, HostArray, HostValue, Shaped, Value};
pub use transfer::xfeed::{CloseGuard, Infeed, Operation, Outfeed, Slot};
pub use vm::regions::{Place, Region, RegionVisitor};

/// What a backend implements. [`DeviceMemory`](backend::DeviceMemory) alone gives a working
/// allocator; the other traits add streams and virtual memory.
pub mod backend {
    #[doc(hidden)]
    pub use crate::base::sync::lock_is_held;
    pub use crate::device::{
        DeviceEvent, DeviceInfo, DeviceMemory, DeviceResult, DeviceStream, DriverPool, DriverPools,
        GraphToken, HostPages, HostSpan, PinnedMemory, Platform, Streams, Usage, VirtualMemory,
    };
}

#[cfg(fuzzing)]
pub use heap::shadow::run as check_heap_program;
