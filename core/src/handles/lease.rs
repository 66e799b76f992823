//! The handle by which a binding lends the runtime another library's stream.

use alloc::sync::Arc;
use core::fmt;
use core::ops::Deref;

use crate::base::error::Result;
use crate::device::DeviceStream;
use crate::handles::stream::Stream;
use crate::order::external::ExternalStream;

/// The use of another library's stream for a while. It dereferences to the [`Stream`], and covers the
/// work that is queued there before it ends. One that lies within a single capture covers only what
/// that captures. For bindings.
#[doc(hidden)]
pub struct Lease {
    stream: Stream,
    has_ended: bool,
}

impl Lease {
    /// `stream` is the pool's handle for `own`.
    pub(crate) fn begin(stream: Stream, own: Arc<dyn DeviceStream>) -> Result<Self> {
        if let Some(external) = stream.backend::<ExternalStream>() {
            stream.shared.pool.observe(external.begin_lease(own))?;
        }
        Ok(Self { stream, has_ended: false })
    }

    /// Leaves the stream with the runtime for as long as it wants it, as if adopted.
    pub(crate) fn never_end(mut self) -> Stream {
        self.has_ended = true;
        self.stream.clone()
    }

    /// Like dropping it, but tells if the runtime could not let go. That happens during a capture
    /// that began after the lease, as no event can then be put behind the earlier work, and during a
    /// spoiled one, whose age CUDA does not tell. The stream must stay valid until another lease of it
    /// has ended.
    pub fn end(mut self) -> Result<()> {
        self.leave()
    }

    fn leave(&mut self) -> Result<()> {
        let shared = &self.stream.shared;
        if core::mem::replace(&mut self.has_ended, true) || shared.pool.device.is_inherited() {
            return Ok(());
        }
        self.stream
            .backend::<ExternalStream>()
            .map_or(Ok(()), |external| shared.pool.observe(external.end_lease()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.leave();
    }
}

impl Deref for Lease {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.stream).finish()
    }
}
