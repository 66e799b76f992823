//! All of tightfit's logic, over abstract device traits. Programs use it through the `tightfit`
//! crate; a backend needs only [`backend`].
//!
//! The layers, each using only those before it:
//!
//! | Modules | Job |
//! |---|---|
//! | `addr`, `report`, `error`, `sync`, `log` | Spans and sizes, reports and errors, the loom and defmt switches |
//! | `device` | The backend traits and their contracts |
//! | `heap`, `guard` | Exact best fit and coalescing; masks. Pure: no lock, no device |
//! | `wait`, `guest`, `timeline`, `background` | Wakers and parking; other libraries' streams; tickets and fences; our threads |
//! | `regions`, `pool`, `host` | Device memory: growth, page moves, stream order, trim. Host memory |
//! | `hub`, `inspect` | What a runtime's handles share; guards, poison, leaks and the trace |
//! | `stream`, `buffer`, `private`, `lease` | The handles that programs hold |
//! | `transfer`, `value` | Copies and their completion; shaped values |
//! | `xfeed` | Infeed and outfeed |
//! | `once`, `runtime`, `builder`, `registry` | One runtime per device, and what hangs on it |
//! | `explain` | Verdicts on memory, for a runtime and for the `tightfit` command |
//! | `text`, `settings` | Settings as people type them |

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

mod addr;
mod background;
mod buffer;
mod builder;
mod device;
mod error;
#[doc(hidden)]
pub mod explain;
mod guard;
mod guest;
mod heap;
mod host;
mod hub;
mod inspect;
mod lease;
mod log;
mod once;
mod pool;
mod private;
mod regions;
mod registry;
mod report;
mod runtime;
mod settings;
mod stream;
mod sync;
mod text;
mod timeline;
mod transfer;
mod value;
mod wait;
mod xfeed;

pub use addr::{ByteSize, gib, kib, mib};
pub use buffer::Buffer;
pub use builder::RuntimeBuilder;
#[doc(no_inline)]
pub use bytemuck::Pod;
pub use error::{
    DeviceError, DeviceErrorKind, DriverPoolUsage, Error, OutOfMemory, OutOfMemoryKind, Result,
};
pub use explain::{Explanation, Verdict};
pub use host::{HostBuffer, HostPool, HostPools, HostPoolsBuilder, HostStats};
#[doc(hidden)]
pub use lease::Lease;
pub use pool::{AllocatorKind, Slack, Stats};
#[doc(hidden)]
pub use pool::{Extent, ExtentState};
pub use private::PrivatePool;
pub use regions::{Place, Region, RegionVisitor};
pub use registry::{Registry, RegistryBuilder, VirtualDevice};
pub use report::{Allocation, Damage, Report, Side, Site};
pub use runtime::Runtime;
pub use settings::Settings;
pub use stream::Stream;
pub use transfer::{Rejected, Transfer};
pub use value::{
    Array, DeviceArray, DeviceValue, Element, ElementType, HostArray, HostValue, Shape, Shaped,
    Value,
};
pub use xfeed::{CloseGuard, Infeed, Operation, Outfeed, Slot};

/// What a backend implements. [`DeviceMemory`](backend::DeviceMemory) alone gives a working
/// allocator; the other traits add streams and virtual memory.
pub mod backend {
    pub use crate::device::{
        DeviceEvent, DeviceInfo, DeviceMemory, DeviceResult, DeviceStream, DriverPool, DriverPools,
        GraphToken, HostSpan, PinnedMemory, Platform, Streams, Usage, VirtualMemory,
    };
    #[doc(hidden)]
    pub use crate::sync::lock_is_held;
}

#[cfg(fuzzing)]
pub use heap::shadow::run as check_heap_program;
