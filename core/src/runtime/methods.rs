//! The methods of streams and queues that need their runtime.

use bytemuck::Pod;

use super::Runtime;
use crate::base::error::Result;
use crate::handles::buffer::Buffer;
use crate::handles::stream::Stream;
use crate::transfer::xfeed::{Infeed, Outfeed};

impl Stream {
    /// The runtime that it belongs to. If every handle to that was dropped, its [state](Runtime::state)
    /// starts empty again.
    pub fn runtime(&self) -> Runtime {
        Runtime::of(&self.shared)
    }

    /// Copies from a buffer of another runtime, on any device and backend. The bytes pass through
    /// pinned host memory, in pieces that overlap. It blocks until `from` has been read, on its
    /// runtime's download stream, and the rest is queued on this stream.
    pub fn copy_from_peer<T: Pod>(&self, to: &mut Buffer<T>, from: &Buffer<T>) -> Result<()> {
        self.copy_through_host(to, from, || from.stream().runtime().download_stream())
    }
}

impl Infeed {
    /// A further queue, apart from the runtime's own, with a stream of its own.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        runtime.side_stream().map(Self::on)
    }

    /// A queue for consumers that copy each item into memory of their own. For bindings.
    #[doc(hidden)]
    pub fn for_copying_out(runtime: &Runtime) -> Result<Self> {
        runtime.side_stream().map(Self::copying_out_on)
    }
}

impl Outfeed {
    /// A further queue, apart from the runtime's own, with a stream of its own.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        runtime.side_stream().map(Self::on)
    }
}
