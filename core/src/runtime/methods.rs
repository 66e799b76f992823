//! The methods of streams and queues that need their runtime.

use bytemuck::Pod;

use super::Runtime;
use crate::base::error::Result;
use crate::handles::buffer::{Buffer, BufferView, BufferViewMut};
use crate::handles::stream::Stream;
use crate::transfer::xfeed::{Infeed, Outfeed};

impl Stream {
    /// The runtime that it belongs to. If every handle to that was dropped, its [state](Runtime::state)
    /// starts empty again.
    pub fn runtime(&self) -> Runtime {
        Runtime::of(&self.shared)
    }

    /// Copies from a buffer of another runtime, on any device and backend. It blocks until `from` has
    /// been read, and the rest is queued on this stream.
    ///
    /// It is like [`BufferViewMut::copy_from_peer`], but up to 96 MiB it does not wait for this stream.
    /// With peer access, the bytes land in a temporary block of this runtime for that. If there is no
    /// room for one without a wait, they pass through the host.
    pub fn copy_from_peer<T: Pod>(&self, to: &mut Buffer<T>, from: &Buffer<T>) -> Result<()> {
        let source = &from.stream().runtime().download_stream()?;
        let landing = || self.runtime().landing_stream();
        self.copy_across_early(&mut to.as_view_mut(), (from.as_view(), source), landing)
    }
}

impl<T: Pod> BufferViewMut<'_, T> {
    /// Copies from a view of another runtime, on `stream`. It blocks until `from` has been read.
    ///
    /// With peer access between the devices the copy is direct, so the call waits for the stream's earlier
    /// work. Without, the bytes pass through pinned host memory, in pieces that overlap.
    pub fn copy_from_peer(&mut self, stream: &Stream, from: BufferView<'_, T>) -> Result<()> {
        stream.copy_across(self, (from, &from.stream().runtime().download_stream()?))
    }
}

impl Infeed {
    /// A further queue, apart from the runtime's own, with a stream of its own.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        runtime.side_stream().map(Self::on)
    }

    /// The same, but each item carries an `L` beside its arrays, such as a request's id.
    pub fn labelled<L: Send + 'static>(runtime: &Runtime) -> Result<Infeed<L>> {
        runtime.side_stream().map(Infeed::on)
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

    /// The same, but each item carries an `L` beside its arrays, such as a request's id.
    pub fn labelled<L: Send + 'static>(runtime: &Runtime) -> Result<Outfeed<L>> {
        runtime.side_stream().map(Outfeed::on)
    }
}
