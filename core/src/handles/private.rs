//! Private pools: raw memory that a captured graph may keep using after it is freed.

use alloc::sync::Arc;
use core::fmt;
use core::panic::Location;

use crate::arena::Owner;
use crate::base::addr::{QUANTUM, Span};
use crate::base::error::Result;
use crate::base::report::Caller;
use crate::handles::shared::Shared;
use crate::handles::stream::Stream;
use crate::order::lanes::PrivateKey;
use crate::pool::Request;

/// Raw memory for graphs. Buffers need none: they notice a capture by themselves.
///
/// What is allocated here is freed as usual, with [`Runtime::free`](crate::Runtime::free), but is
/// then reused only by this pool on the same stream, and is never moved or trimmed. It rejoins the
/// runtime once every clone of the pool is dropped and every graph that was being captured during
/// one of its allocations is gone.
///
/// Graphs that share a pool share their temporaries, so they must not run at the same time.
#[derive(Clone)]
pub struct PrivatePool {
    shared: Arc<Shared>,
    id: u64,
    alive: Arc<()>,
}

impl PrivatePool {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { id: shared.pool.private_pools.advance() + 1, shared, alive: Arc::new(()) }
    }

    /// Unique within its runtime, and never 0. For bindings.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Like [`Stream::allocate`], from this pool.
    #[track_caller]
    pub fn allocate(&self, stream: &Stream, bytes: u64) -> Result<u64> {
        self.allocate_aligned(stream, bytes, QUANTUM)
    }

    /// Like [`Stream::allocate_aligned`], from this pool.
    #[track_caller]
    pub fn allocate_aligned(&self, stream: &Stream, bytes: u64, align: u64) -> Result<u64> {
        self.allocate_as(Owner::Raw, stream, (bytes, align), Location::caller())
    }

    pub(crate) fn allocate_as(
        &self,
        owner: Owner,
        stream: &Stream,
        sizes: (u64, u64),
        caller: Caller,
    ) -> Result<u64> {
        stream.check_runtime(&self.shared)?;
        let graph = stream.capture()?.map(|capture| capture.alive);
        let keepers: heapless::Vec<_, 2> =
            graph.into_iter().chain([Arc::downgrade(&self.alive)]).collect();
        stream.allocate_private(owner, (PrivateKey::Named(self.id), &keepers), sizes, caller)
    }

    /// Makes a block again where the stream once had one. It calls nothing of the stream's.
    #[track_caller]
    pub(crate) fn allocate_at(&self, owner: Owner, stream: &Stream, block: Span) -> Result<u64> {
        stream.check_runtime(&self.shared)?;
        let (keepers, caller) = ([Arc::downgrade(&self.alive)], Location::caller());
        let pool = (PrivateKey::Named(self.id), &keepers[..]);
        self.shared.pool.with_lane((stream.tag, Some(pool)), &stream.timeline, |lane| {
            let request = stream.request(owner, Some(lane), (block.len(), QUANTUM));
            self.shared.allocate_fully(Request { address: Some(block.start), ..request }, caller)
        })
    }
}

impl fmt::Debug for PrivatePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrivatePool").field("id", &self.id).finish_non_exhaustive()
    }
}
