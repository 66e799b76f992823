//! A framework's streams. It does not say when it destroys one that a user lent it, so such a stream is
//! leased only where the framework's own allocator would touch it too.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use hashbrown::HashMap;

use crate::base::error::{Error, Result};
use crate::base::sync::Lock;
use crate::device::DeviceStream;
use crate::handles::lease::Lease;
use crate::handles::stream::Stream;
use crate::handles::tag::Tag;
use crate::runtime::Runtime;

#[derive(Clone)]
pub struct FrameworkStream {
    pub(super) stream: Stream,
    /// `None` if it is leased for good.
    own: Option<Arc<dyn DeviceStream>>,
}

/// A lease, and what is needed to take it again.
pub(super) struct Held(Lease, FrameworkStream);

impl FrameworkStream {
    pub(super) fn new(
        runtime: &Runtime,
        own: Arc<dyn DeviceStream>,
        is_permanent: bool,
    ) -> Result<Self> {
        let stream = runtime.external(&own)?;
        runtime.shared.pool.keep_frees(&stream.timeline);
        Ok(match is_permanent {
            true => Self { stream: Lease::begin(stream, own)?.never_end(), own: None },
            false => Self { stream, own: Some(own) },
        })
    }

    /// See [`Stream::tagged`].
    pub fn tagged(&self, tag: &Tag) -> Result<Self> {
        Ok(Self { stream: self.stream.tagged(tag)?, own: self.own.clone() })
    }

    /// `None` if it needs none.
    pub(super) fn lease(&self) -> Result<Option<Held>> {
        let begin = |own| Ok(Held(Lease::begin(self.stream.clone(), own)?, self.clone()));
        self.own.clone().map(begin).transpose()
    }
}

/// The leases that outlast a call.
#[derive(Default)]
pub(super) struct Leases {
    by_block: Lock<HashMap<u64, Vec<Held>>>,
    /// Whether there is any. It saves every other free the lock.
    is_any: AtomicBool,
    /// No event could be put behind their work, since they had begun a capture.
    unended: Lock<Vec<FrameworkStream>>,
}

impl Leases {
    /// Until the block is freed.
    pub fn hold(&self, addr: u64, lease: Held) {
        self.by_block.with(|all| {
            all.entry(addr).or_default().push(lease);
            self.is_any.store(true, Release);
        });
    }

    /// Runs `free`, and then ends the block's leases.
    #[inline]
    pub fn ending_with(&self, addr: u64, free: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.is_any.load(Acquire) {
            return free();
        }
        // First, as the address may be given out again at once.
        let leases = self.by_block.with(|all| {
            let leases = all.remove(&addr);
            self.is_any.store(!all.is_empty(), Release);
            leases
        });
        let freed = free();
        self.end(leases.into_iter().flatten());
        freed
    }

    pub fn end(&self, leases: impl IntoIterator<Item = Held>) {
        for Held(lease, stream) in leases {
            let is_unended = lease.end() == Err(Error::Capturing);
            // Either way the stream leaves the list first, and is not dropped under the lock.
            let _known: Vec<FrameworkStream> = self.unended.with(|all| {
                let known = all.extract_if(.., |other| other.stream == stream.stream).collect();
                all.extend(is_unended.then(|| stream.clone()));
                known
            });
        }
    }

    pub fn retry(&self) {
        let unended = self.unended.with(core::mem::take);
        self.end(unended.iter().filter_map(|stream| stream.lease().ok().flatten()));
    }
}
