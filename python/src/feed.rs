//! The queue behind `prefetch`: an infeed, and beside it each batch's label, in the same order.

use std::collections::VecDeque;
use std::time::Duration;

use pyo3::prelude::*;
use tightfit::{Array, Error, Infeed, Lease, Result, Value};

use crate::error::Raise;
use crate::host::HostBytes;
use crate::memory::Memory;
use crate::relay::{Relay, Side};
use tightfit_capi::gpu::Gpu;

/// How long a waiting consumer goes without looking for signals.
const SIGNAL_PAUSE: Duration = Duration::from_millis(50);

struct Queue {
    labels: VecDeque<Py<PyAny>>,
    is_closed: bool,
}

/// For one producer and one consumer.
#[pyclass(frozen, module = "tightfit._native")]
pub(crate) struct Feed {
    gpu: &'static Gpu,
    infeed: Infeed,
    depth: usize,
    queue: Relay<Queue>,
}

#[pymethods]
impl Feed {
    /// `copies_out` tells whether batches will leave by `pop_into`.
    #[new]
    fn new(py: Python<'_>, device: i32, depth: usize, copies_out: bool) -> PyResult<Self> {
        let make = || {
            let gpu = Gpu::open(device)?;
            let new_infeed = if copies_out { Infeed::for_copying_out } else { Infeed::new };
            let infeed = new_infeed(&gpu.runtime)?;
            // A batch is still in the infeed for a moment after its label has left.
            infeed.set_bounds(depth.saturating_add(1), u64::MAX)?;
            let queue = Relay::new(Queue { labels: VecDeque::new(), is_closed: false });
            Ok(Self { gpu, infeed, depth, queue })
        };
        py.detach(make).raise()
    }

    /// Copies the arrays and queues them. Then waits for room, and returns whether to go on.
    fn put(
        &self,
        py: Python<'_>,
        label: Py<PyAny>,
        arrays: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<bool> {
        // SAFETY: the package makes each tuple from a tensor's own address and size.
        let arrays = arrays.into_iter().map(|array| unsafe { HostBytes::of(array) });
        let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
        let slices: Vec<&[u8]> = arrays.iter().map(HostBytes::as_slice).collect();
        let put = || {
            let arrays = slices.iter().map(|bytes| Array::from_slice(bytes, &[bytes.len()]));
            self.infeed.push(&Value::tuple(arrays.collect::<Result<Vec<_>>>()?)).wait()?;
            self.queue.change(|queue| queue.labels.push_back(label));
            self.queue.wait(Duration::MAX, |q| q.is_closed || q.labels.len() < self.depth);
            Ok(self.queue.look(|queue| !queue.is_closed))
        };
        match self.queue.detach(py, Side::Producer, put) {
            Err(Error::Closed) => Ok(false),
            other => other.raise(),
        }
    }

    /// Queues a last label, which has no batch. It cannot fail, so the consumer always hears of it.
    ///
    /// A closed queue refuses it: an exception holds the producer's frame and so this feed, and the
    /// garbage collector cannot see that cycle.
    fn end(&self, label: Py<PyAny>) {
        let mut label = Some(label);
        self.queue.change(|queue| queue.labels.extend(label.take_if(|_| !queue.is_closed)));
    }

    /// Waits for the next batch, and returns its label. `None` if the queue is closed.
    fn peek(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let is_ready = |queue: &Queue| queue.is_closed || !queue.labels.is_empty();
        while !self.queue.look(is_ready) {
            self.queue.detach(py, Side::Consumer, || self.queue.wait(SIGNAL_PAUSE, is_ready));
            py.check_signals()?;
        }
        Ok(self.queue.look(|queue| queue.labels.front().map(|label| label.clone_ref(py))))
    }

    /// Queues on `stream` a copy of the next batch's arrays, each to an address with room for it.
    fn pop_into(&self, py: Python<'_>, stream: usize, targets: Vec<(u64, usize)>) -> PyResult<()> {
        // SAFETY: the package has just allocated the targets on this stream.
        self.pop(py, stream, |on| unsafe { self.infeed.pop_into_foreign(on, &targets) }.now())
    }

    /// The next batch's arrays, in memory of their own.
    fn pop_memory(&self, py: Python<'_>) -> PyResult<Vec<Memory>> {
        // Their users are not known yet. The default stream keeps the host from running far ahead.
        self.pop(py, 0, |stream| {
            let arrays = self.infeed.pop(stream).now()?.into_arrays();
            arrays.map(|array| Ok(Memory::of(self.gpu, array.into_buffer()?))).collect()
        })
    }

    /// Stops the producer at its next `put`, and frees what is queued.
    fn close(&self, py: Python<'_>) {
        let close = || {
            self.infeed.close();
            while self.infeed.discard().now().is_ok() {}
            self.queue.change(|queue| {
                queue.is_closed = true;
                std::mem::take(&mut queue.labels)
            })
        };
        drop(py.detach(close));
    }
}

impl Feed {
    /// Takes the batch that `peek` has seen. Its label goes first, so that the producer runs Python
    /// while this thread calls the driver.
    fn pop<T: Send>(
        &self,
        py: Python<'_>,
        stream: usize,
        take: impl FnOnce(&Lease) -> Result<T> + Send,
    ) -> PyResult<T> {
        drop(self.queue.change(|queue| queue.labels.pop_front()));
        // SAFETY: it is the caller's current stream, and the lease ends with this call.
        self.queue.detach(py, Side::Consumer, || take(&unsafe { self.gpu.lease(stream) }?)).raise()
    }
}
