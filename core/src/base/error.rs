//! Every way a call can fail. A message says what happened, with the figures, and what to try.

use alloc::borrow::Cow;
use alloc::boxed::Box;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;

use crate::base::addr::{ByteSize, MAX_ALIGN, mib};
use crate::base::report::Damage;

/// The result of a tightfit call.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why a call failed. Except after a lost device, the runtime works on as before.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// The request could not be served, even after everything possible was reclaimed.
    OutOfMemory(Box<OutOfMemory>),
    /// The host could not provide this many bytes.
    OutOfHostMemory(u64),
    /// The backend failed.
    Device(DeviceError),
    /// No live raw allocation of this runtime starts at the address.
    UnknownAddress(u64),
    /// The size of this many elements does not fit in 64 bits.
    SizeOverflow(usize),
    /// The alignment is not a power of two, or is above 2 MiB.
    BadAlignment(u64),
    /// The two sides of a copy hold different numbers of elements.
    #[non_exhaustive]
    LengthMismatch {
        /// Elements in the source.
        source: usize,
        /// Elements in the destination.
        destination: usize,
    },
    /// A buffer, stream or pool belongs to another runtime, device or backend.
    WrongRuntime,
    /// The call would have to wait for a stream that is capturing a graph.
    Capturing,
    /// A setting is out of range.
    BadSetting(Cow<'static, str>),
    /// The allocator kind, the backend or the settings rule this out.
    Unsupported(Cow<'static, str>),
    /// The registry has no such device.
    #[non_exhaustive]
    UnknownDevice {
        /// The one asked for.
        device: usize,
        /// How many there are.
        count: usize,
    },
    /// A check found guards overwritten.
    Damaged(Vec<Damage>),
    /// An array cannot have this shape.
    BadShape(Cow<'static, str>),
    /// A value does not have the shape that was expected of it. Both are as they display.
    #[non_exhaustive]
    ShapeMismatch {
        /// The destination's, or the one that was declared.
        expected: Box<str>,
        /// The source's, or the data's.
        found: Box<str>,
    },
    /// The item is larger than all that the queue may hold.
    #[non_exhaustive]
    ItemTooLarge {
        /// Its bytes.
        size: u64,
        /// The queue's bound.
        bound: u64,
    },
    /// The queue is full or empty, and the call was not to wait.
    WouldBlock,
    /// The queue stayed full or empty for as long as the call was to wait.
    TimedOut,
    /// The queue is closed and, for a consumer, drained.
    Closed,
    /// The same, but a panic on its other side closed it.
    Abandoned,
    /// The future was polled again after it had given its result.
    AlreadyTaken,
    /// A growable buffer cannot have this many elements.
    #[non_exhaustive]
    PastMaximum {
        /// The length asked for.
        len: usize,
        /// The most that it was made for.
        max_len: usize,
    },
    /// The memory [sleeps](crate::Tag::sleep).
    #[non_exhaustive]
    Asleep {
        /// The name of its tag, if it has one.
        tag: Option<Box<str>>,
    },
}

impl Error {
    /// Whether the device is gone for good, so that every later call will fail too.
    pub fn is_device_lost(&self) -> bool {
        matches!(self, Self::Device(error) if error.kind == DeviceErrorKind::Lost)
    }

    /// Whether the backend had no more memory or addresses to give.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Device(error) if error.kind == DeviceErrorKind::OutOfMemory)
    }

    pub(crate) fn shape_mismatch(expected: &impl fmt::Display, found: &impl fmt::Display) -> Self {
        let (expected, found) = (expected.to_string().into(), found.to_string().into());
        Self::ShapeMismatch { expected, found }
    }
}

pub(crate) fn same_length(source: usize, destination: usize) -> Result<()> {
    if source == destination { Ok(()) } else { Err(Error::LengthMismatch { source, destination }) }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory(report) => report.fmt(f),
            Self::OutOfHostMemory(bytes) => {
                let advice = "Free some host memory, or raise the host pool's limit if it has one";
                write!(f, "out of host memory: {} requested. {advice}", ByteSize(*bytes))
            }
            Self::Device(error) => error.fmt(f),
            Self::UnknownAddress(addr) => write!(
                f,
                "no live raw allocation starts at {addr:#x}: it was freed already, \
                 is owned by a buffer, or did not come from this runtime"
            ),
            Self::SizeOverflow(len) => write!(f, "the size of {len} elements overflows 64 bits"),
            Self::BadAlignment(align) => write!(
                f,
                "cannot align to {align} bytes: use a power of two up to {}, or 256 on the host",
                ByteSize(MAX_ALIGN)
            ),
            Self::LengthMismatch { source, destination } => {
                write!(f, "cannot copy {source} elements into room for {destination}")
            }
            Self::WrongRuntime => f.write_str(
                "this buffer, stream or pool belongs to another runtime, device or backend",
            ),
            Self::Capturing => f.write_str(
                "cannot wait for a stream that is capturing a graph: \
                 synchronize it before the capture, or make this call after it",
            ),
            Self::BadSetting(why) | Self::Unsupported(why) | Self::BadShape(why) => {
                f.write_str(why)
            }
            Self::UnknownDevice { device, count } => {
                write!(f, "there is no device {device}: {count} are visible, numbered from 0")
            }
            Self::Damaged(found) => found.iter().enumerate().try_for_each(|(index, damage)| {
                write!(f, "{}{damage}", if index > 0 { "\n" } else { "" })
            }),
            Self::ShapeMismatch { expected, found } => {
                write!(f, "expected the shape {expected}, but found {found}")
            }
            Self::ItemTooLarge { size, bound } => {
                let (size, bound) = (ByteSize(*size), ByteSize(*bound));
                write!(f, "an item of {size} can never fit a queue of {bound}: raise its bounds")
            }
            Self::WouldBlock => f.write_str("the queue is not ready"),
            Self::TimedOut => f.write_str("the queue did not become ready in time"),
            Self::Closed => f.write_str("the queue is closed"),
            Self::Abandoned => f.write_str("the queue is closed, because its other side panicked"),
            Self::AlreadyTaken => f.write_str("the result was taken already"),
            Self::PastMaximum { len, max_len } => {
                write!(
                    f,
                    "cannot grow to {len} elements: the buffer was made for at most {max_len}"
                )
            }
            Self::Asleep { tag: Some(tag) } => write!(f, "the tag {tag} is asleep: wake it first"),
            Self::Asleep { tag: None } => f.write_str("the pool is asleep: wake it first"),
        }
    }
}

impl core::error::Error for Error {}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

/// Why memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum OutOfMemoryKind {
    /// The request is larger than the limit or the device. No free can help.
    NeverFits,
    /// Fewer bytes are free than were asked for.
    Full,
    /// Enough bytes are free, but they cannot be joined into one block.
    Fragmented,
}

/// The state of the pool when an allocation failed. All figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The verdict.
    pub kind: OutOfMemoryKind,
    /// What was asked for.
    pub requested: u64,
    /// The most that the runtime could reserve: its limit, or less if the device has less to give.
    pub ceiling: u64,
    /// In live allocations, without what of them has overflowed or sleeps.
    pub in_use: u64,
    /// Freed, but out of this request's reach: kept for a graph, a private pool or unfinished work.
    pub held: u64,
    /// The rest of the ceiling.
    pub free: u64,
    /// The largest free block within the request's reach.
    pub largest_free_block: u64,
    /// The driver's own figures, where its pool serves the requests.
    pub driver_pool: Option<DriverPoolUsage>,
    /// The [overflow](crate::RuntimeBuilder::overflow) that would have served this request, if any would.
    pub overflow_needed: Option<u64>,
    pub(crate) remedies: Remedies,
    /// What holds the memory, as sentences that end the message.
    pub(crate) brief: String,
}

/// The changes of settings that are still open, and might have served the request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) struct Remedies {
    pub best_fit: bool,
    pub virtual_memory: bool,
    pub smaller_pages: bool,
    pub higher_limit: bool,
    /// Overflow is on, and its cap was not what stopped it.
    pub more_host_memory: bool,
}

impl OutOfMemory {
    /// What to try, as a sentence without its full stop.
    pub(crate) fn advice(&self) -> String {
        let (open, is_fragmented) = (self.remedies, self.kind == OutOfMemoryKind::Fragmented);
        let first = match self.kind {
            OutOfMemoryKind::NeverFits => "Ask for less",
            OutOfMemoryKind::Full => "Free something",
            OutOfMemoryKind::Fragmented => "Free the blocks between the holes",
        };
        let overflow = self.overflow_needed.map(|bytes| bytes.div_ceil(mib(1)));
        let overflow = overflow.map(|mebibytes| format!("set overflow={mebibytes}MiB or more"));
        let options = [
            (true, first),
            (is_fragmented && open.best_fit, "use the allocator best-fit"),
            (is_fragmented && open.virtual_memory, "turn virtual memory on"),
            (is_fragmented && open.smaller_pages, "set a smaller page size"),
            (open.higher_limit, "raise the limit"),
            (overflow.is_some(), overflow.as_deref().unwrap_or_default()),
            (
                open.more_host_memory,
                "free some host memory, as too little is left to overflow into",
            ),
        ];
        let options = options.into_iter().filter_map(|(applies, words)| applies.then_some(words));
        options.collect::<Vec<_>>().join(", or ")
    }
}

/// What a driver says of its own pool, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct DriverPoolUsage {
    /// Taken from the device.
    pub reserved: u64,
    /// In allocations.
    pub in_use: u64,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [requested, ceiling, in_use, free, largest] =
            [self.requested, self.ceiling, self.in_use, self.free, self.largest_free_block]
                .map(ByteSize);
        write!(f, "out of device memory: {requested} requested, ")?;
        match self.kind {
            OutOfMemoryKind::NeverFits => {
                write!(f, "which can never fit in the {ceiling} available")?
            }
            OutOfMemoryKind::Full => write!(
                f,
                "but the pool is full: {in_use} of {ceiling} in use, \
                 and the {free} free cannot hold {requested}{}",
                if free >= requested { " once blocks are padded" } else { "" }
            )?,
            OutOfMemoryKind::Fragmented => write!(
                f,
                "but the pool is fragmented: {free} of {ceiling} free, largest block {largest}"
            )?,
        }
        if self.held > 0 {
            let held = ByteSize(self.held);
            write!(f, " ({held} more is held for graphs, private pools or capturing streams)")?;
        }
        write!(f, ". {}", self.advice())?;
        if let Some(DriverPoolUsage { reserved, in_use }) = self.driver_pool {
            let (reserved, used) = (ByteSize(reserved), ByteSize(in_use));
            write!(f, ". The driver's pool has {reserved} reserved and {used} in use")?;
        }
        f.write_str(&self.brief)
    }
}

impl core::error::Error for OutOfMemory {}

/// What a backend's failure means for the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum DeviceErrorKind {
    /// There is no driver, or no such device.
    Unavailable,
    /// The device has no more memory, or no more addresses, to give.
    OutOfMemory,
    /// The device is gone for good. The runtime is poisoned and its memory is never reused.
    Lost,
    /// The call failed and changed nothing.
    Failed,
}

/// A failure of the backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceError {
    kind: DeviceErrorKind,
    message: Cow<'static, str>,
}

impl DeviceError {
    /// The message should name the call and the driver's own code.
    pub fn new(kind: DeviceErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What the failure means for the runtime.
    pub fn kind(&self) -> DeviceErrorKind {
        self.kind
    }
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lead = match self.kind {
            DeviceErrorKind::Unavailable => "no usable device",
            DeviceErrorKind::OutOfMemory => "the device is out of memory",
            DeviceErrorKind::Lost => "the device is lost",
            DeviceErrorKind::Failed => "a device call failed",
        };
        write!(f, "{lead}: {}", self.message)
    }
}

impl core::error::Error for DeviceError {}

#[cfg(feature = "defmt")]
impl defmt::Format for DeviceError {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{}: {=str}", self.kind, &*self.message);
    }
}
