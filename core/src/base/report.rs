//! What is known of an allocation, and what the debugging layers have to say about one.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::panic::Location;

use crate::base::addr::ByteSize;

/// Where an allocation was made: a line of Rust, or what the
/// [site hook](crate::RuntimeBuilder::site_hook) said.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site(Origin);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Origin {
    Code(Caller),
    Text(Arc<str>),
}

/// The user's line that asked for memory.
pub(crate) type Caller = &'static Location<'static>;

impl Site {
    pub(crate) fn new(caller: Caller, text: Option<String>) -> Self {
        Self(text.map_or(Origin::Code(caller), |text| Origin::Text(text.into())))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Code(location) => location.fmt(f),
            Origin::Text(text) => f.write_str(text),
        }
    }
}

#[cfg(feature = "defmt")]
impl defmt::Format for Site {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{}", defmt::Display2Format(self));
    }
}

/// Facts about one allocation. Guards show in none of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Allocation {
    /// Unique within its runtime, and rising from 1 in order of allocation.
    pub id: u64,
    /// Where it starts.
    pub address: u64,
    /// The bytes asked for.
    pub requested_size: u64,
    /// The bytes that it takes up.
    pub allocated_size: u64,
    /// The [id](crate::Stream::id) of the stream that it was made on.
    pub stream: u64,
    /// Where it was made, if [sites](crate::RuntimeBuilder::sites) are kept.
    pub site: Option<Site>,
    /// The name of its [tag](crate::Tag), if it has one.
    pub tag: Option<Arc<str>>,
}

impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requested_size, address, stream, .. } = self;
        write!(f, "{requested_size} bytes at {address:#x}, allocated on stream {stream:#x}")?;
        self.site.iter().try_for_each(|site| write!(f, " at {site}"))?;
        self.tag.iter().try_for_each(|tag| write!(f, " with the tag {tag}"))
    }
}

/// Where a stray write landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Side {
    /// In the guard before the allocation.
    Before,
    /// In the guard after its last requested byte.
    After,
    /// Inside it, after it was freed.
    Freed,
}

/// A write where none should be.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Damage {
    /// Where it landed.
    pub side: Side,
    /// Of the wrong byte that is nearest to the allocation's start, counted from there.
    pub offset: i64,
    /// What that byte should be.
    pub expected: u8,
    /// What it is.
    pub found: u8,
    /// How many bytes are wrong on this side.
    pub wrong_bytes: u64,
    /// Whose memory it is.
    pub allocation: Allocation,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, expected, found, wrong_bytes, allocation, .. } = self;
        let what = match self.side {
            Side::Before => "before the start of",
            Side::After => "past the end of",
            Side::Freed => "after the free of",
        };
        write!(
            f,
            "write {what} {allocation}: offset {offset} holds {found:#04x} instead of \
             {expected:#04x} (wrong bytes: {wrong_bytes})"
        )
    }
}

impl core::error::Error for Damage {}

/// The first request of a runtime that got [host pages](crate::RuntimeBuilder::overflow).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overflow {
    /// The bytes asked for.
    pub requested: u64,
    /// Those of them that are on the host.
    pub host: u64,
    /// Where it was made.
    pub site: Site,
}

impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requested, host) = (ByteSize(self.requested), ByteSize(self.host));
        write!(
            f,
            "the device is full: {host} of the {requested} requested at {} overflowed to host \
             memory, where work is slower. Later overflows are not reported",
            self.site
        )
    }
}

/// What goes to a runtime's [handler](crate::RuntimeBuilder::on_report).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report {
    /// A guard or quarantined memory was overwritten.
    Damage(Damage),
    /// These were still live at shutdown, oldest first.
    Leaks(Vec<Allocation>),
    /// Some checks could not be made, or the trace could not be written. The text says why.
    Incomplete(String),
    /// Memory has overflowed to the host for the first time. Nothing is wrong but the speed.
    Overflow(Overflow),
}

/// How many sites a leak report names.
const LEAK_SITES: usize = 20;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let leaks = match self {
            Self::Damage(damage) => return damage.fmt(f),
            Self::Incomplete(why) => return f.write_str(why),
            Self::Overflow(overflow) => return overflow.fmt(f),
            Self::Leaks(leaks) => leaks,
        };
        let mut sorted: Vec<&Allocation> = leaks.iter().collect();
        sorted.sort_unstable_by_key(|leak| (&leak.site, &leak.tag));
        let bytes = |leaks: &[&Allocation]| leaks.iter().map(|l| l.requested_size).sum::<u64>();
        let mut sites: Vec<_> =
            sorted.chunk_by(|a, b| (&a.site, &a.tag) == (&b.site, &b.tag)).collect();
        sites.sort_by_cached_key(|leaks| core::cmp::Reverse(bytes(leaks)));
        write!(f, "never freed: {} (allocations: {})", ByteSize(bytes(&sorted)), leaks.len())?;
        for leaks in sites.iter().take(LEAK_SITES) {
            write!(f, "\n  {} in {}", ByteSize(bytes(leaks)), leaks.len())?;
            leaks[0].site.iter().try_for_each(|site| write!(f, " from {site}"))?;
            leaks[0].tag.iter().try_for_each(|tag| write!(f, " with the tag {tag}"))?;
        }
        match sites.len().saturating_sub(LEAK_SITES) {
            0 => Ok(()),
            more => write!(f, "\n  and smaller amounts from {more} more sites"),
        }
    }
}
