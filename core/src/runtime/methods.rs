//! The methods of streams and queues that need their runtime.

use bytemuck::Pod;

use super::Runtime;
use crate::base::error::{Result, same_length};
use crate::handles::buffer::{Buffer, View, ViewMut};
use crate::handles::stream::Stream;
use crate::transfer::xfeed::{Infeed, Outfeed};

impl Stream {
    /// The runtime that it belongs to. If every handle to that was dropped, its [state](Runtime::state)
    /// starts empty again.
    pub fn runtime(&self) -> Runtime {
        Runtime::of(&self.shared)
    }

    /// Copies from a buffer of another runtime, on any device and backend. It blocks until `from` has
    /// been read.
    ///
    /// Where this device has peer access to the other, its runtime's copy stream copies directly, behind
    /// the earlier users of `to`. Otherwise the bytes pass through pinned host memory, in pieces that
    /// overlap, and their upload is queued on this stream.
    pub fn copy_from_peer<T: Pod>(&self, to: &mut Buffer<T>, from: &Buffer<T>) -> Result<()> {
        to.as_view_mut().copy_from_peer(self, from.as_view())
    }
}

impl<T: Pod> ViewMut<'_, T> {
    /// See [`Stream::copy_from_peer`].
    pub fn copy_from_peer(&mut self, stream: &Stream, from: View<'_, T>) -> Result<()> {
        same_length(from.len(), self.len())?;
        stream.shared.pool.observe(stream.timeline.refuse_capture())?;
        let source = &from.stream().runtime().download_stream()?;
        match stream.reaches(source)? {
            true => stream.runtime().copy_stream()?.copy_directly(self, (from, source)),
            false => stream.copy_through_host(self, (from, source)),
        }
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
