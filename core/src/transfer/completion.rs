//! Work in flight, and what comes back when it is done.

#[cfg(feature = "std")]
use alloc::boxed::Box;
use alloc::sync::Arc;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use crate::base::error::{Error, Result};
use crate::base::opaque_debug;
use crate::handles::shared::Shared;
use crate::order::timeline::Fence;
#[cfg(feature = "std")]
use crate::order::watcher::Action;

/// Work in flight, which gives back a `T` when it is done: the host memory that it uses, or nothing.
///
/// Poll it, wait for it, await it under any executor, or give it a callback. Dropping it neither
/// blocks nor cancels the work: the memory returns to its pool once the work is done. Forgetting it
/// leaks the memory.
#[must_use = "the host memory comes back only from the transfer"]
pub struct Transfer<T> {
    shared: Arc<Shared>,
    fence: Fence,
    /// Its buffers are busy until the fence. `None` once it has been awaited.
    value: Option<T>,
}

impl Shared {
    /// Whether the fence is done. If not, `waker` is woken when it is, or when the device fails.
    pub fn poll_fence(self: &Arc<Self>, fence: &Fence, waker: Option<&Waker>) -> Poll<Result<()>> {
        if self.pool.observe(fence.poll())? {
            return Poll::Ready(Ok(()));
        }
        #[cfg(feature = "std")]
        waker.inspect(|&waker| self.watch(fence, Action::Wake(waker.clone())));
        // With no thread to watch it, the task has to look again.
        #[cfg(not(feature = "std"))]
        waker.inspect(|waker| waker.wake_by_ref());
        Poll::Pending
    }

    #[cfg(feature = "std")]
    fn watch(self: &Arc<Self>, fence: &Fence, action: Action) {
        self.watcher.watch(fence, action, || {
            let shared = self.clone();
            Box::new(move || shared.watcher.run(|fence| shared.pool.observe(fence.poll())))
        });
    }
}

impl<T> Transfer<T> {
    pub(crate) fn new(shared: &Arc<Shared>, fence: Fence, value: T) -> Self {
        Self { shared: shared.clone(), fence, value: Some(value) }
    }

    /// Whether it is done. Does not block.
    pub fn is_done(&self) -> Result<bool> {
        self.shared.pool.observe(self.fence.poll())
    }

    /// Blocks until it is done.
    pub fn wait(mut self) -> Result<T> {
        self.shared.pool.observe(self.fence.synchronize())?;
        self.take()
    }

    /// Blocks until it is done or the time is up, and returns whether it is done.
    #[cfg(feature = "std")]
    pub fn wait_timeout(&self, timeout: core::time::Duration) -> Result<bool> {
        let poll = |waker: &Waker| self.shared.poll_fence(&self.fence, Some(waker));
        Ok(crate::base::wait::Deadline::after(timeout).block_on(poll).transpose()?.is_some())
    }

    /// Calls `callback` when it is done or has failed, never on this thread or the driver's. The
    /// callback may allocate, free and synchronize. Callbacks run one at a time unless the runtime has
    /// an [executor](crate::RuntimeBuilder::callback_executor), so one must not wait for another.
    #[cfg(feature = "std")]
    pub fn on_complete(mut self, callback: impl FnOnce(Result<T>) + Send + 'static)
    where
        T: Send + 'static,
    {
        let value = self.take();
        let call = move |outcome: Result<()>| callback(outcome.and(value));
        self.shared.watch(&self.fence, Action::Call(Box::new(call)));
    }

    fn take(&mut self) -> Result<T> {
        self.value.take().ok_or(Error::AlreadyTaken)
    }
}

// The value is never pinned.
impl<T> Unpin for Transfer<T> {}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        core::task::ready!(self.shared.poll_fence(&self.fence, Some(context.waker())))?;
        Poll::Ready(self.take())
    }
}

opaque_debug!(Transfer<T>);
