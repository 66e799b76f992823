//! The kinds of allocator, and their names.

use alloc::format;
use core::fmt;
use core::str::FromStr;

use crate::base::error::Error;
use crate::base::text::{is_spelling_of, suggestion};

/// How a runtime gets and places memory. Every kind has the same interface, statistics and limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AllocatorKind {
    /// Exact best fit with merging, in one growing range whose free pages move.
    #[default]
    BestFit,
    /// A free list for each size class, carved from large regions and never merged.
    Region,
    /// One driver allocation for each request, so that compute-sanitizer sees every buffer.
    CudaMalloc,
    /// The driver's stream-ordered pool.
    CudaMallocAsync,
}

impl AllocatorKind {
    /// Every kind.
    pub const ALL: &[Self] =
        &[Self::BestFit, Self::Region, Self::CudaMalloc, Self::CudaMallocAsync];

    pub(crate) fn allow_visitors(self) -> Result<(), Error> {
        let why = "the allocator cuda-malloc-async has no regions to visit: they are the driver's";
        if self == Self::CudaMallocAsync { Err(Error::Unsupported(why.into())) } else { Ok(()) }
    }

    fn name(self) -> &'static str {
        match self {
            Self::BestFit => "best-fit",
            Self::Region => "region",
            Self::CudaMalloc => "cuda-malloc",
            Self::CudaMallocAsync => "cuda-malloc-async",
        }
    }
}

impl fmt::Display for AllocatorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads the name that a kind displays as. Letter case, spaces, `-` and `_` do not matter.
impl FromStr for AllocatorKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut kinds = Self::ALL.iter().copied();
        kinds.find(|kind| is_spelling_of(text, kind.name())).ok_or_else(|| {
            let hint = suggestion(text, Self::ALL.iter().map(|kind| kind.name()));
            Error::BadSetting(format!("there is no allocator {:?}; {hint}", text.trim()).into())
        })
    }
}
