//! Infeed and outfeed: bounded queues of values between the host and a device.
//!
//! This file is what the two share: the ring under its lock, who waits for it, and the hooks. Room
//! and the front item are held by guards, so that an error or a panic gives them back.

mod backlog;
mod infeed;
mod operation;
mod outfeed;
mod ring;

use alloc::sync::Arc;
use core::task::{Poll, Waker};

use backlog::Backlog;
pub use infeed::{Infeed, Slot};
pub use operation::Operation;
pub use outfeed::Outfeed;
use ring::Ring;

use crate::base::error::{DeviceError, Error, Result};
use crate::base::opaque_debug;
use crate::base::sync::Lock;
use crate::base::task::outside;
use crate::base::wait::Waiters;
use crate::handles::stream::Stream;
use crate::pool::LossListener;

type Callback = Arc<dyn Fn() + Send + Sync>;

struct State<T> {
    ring: Ring<T>,
    /// Only the infeed has any.
    backlog: Backlog,
    producers: Waiters,
    consumers: Waiters,
    on_empty: Option<Callback>,
    before_pop: Option<Callback>,
}

struct Feed<T> {
    stream: Stream,
    /// The infeed's items are small below this.
    small: u64,
    state: Lock<State<T>>,
}

impl<T: Send + 'static> Feed<T> {
    fn new(stream: Stream, small: u64) -> Arc<Self> {
        let state = State {
            ring: Ring::new(2),
            backlog: Backlog::default(),
            producers: Waiters::default(),
            consumers: Waiters::default(),
            on_empty: None,
            before_pop: None,
        };
        let feed = Arc::new(Self { stream, small, state: Lock::new(state) });
        feed.stream.shared.pool.add_loss_listener(Arc::downgrade(&feed) as _);
        feed
    }
}

impl<T> Feed<T> {
    /// Runs a change that may let either side go on.
    fn change<R>(&self, section: impl FnOnce(&mut State<T>) -> R) -> R {
        let (result, waiters) =
            self.state.with(|s| (section(s), [s.producers.take(), s.consumers.take()]));
        waiters.into_iter().for_each(Waiters::wake);
        result
    }

    fn close(&self, reason: Error) {
        self.change(|state| state.ring.close(reason));
    }

    fn reserve(&self, bytes: u64, waker: Option<&Waker>) -> Poll<Result<Permit<'_, T>>> {
        let reserved = self.state.with(|State { ring, backlog, producers, .. }| {
            ring.check_open()?;
            let reserved = if backlog.is_lagging() { Poll::Pending } else { ring.reserve(bytes) };
            waker.filter(|_| reserved.is_pending()).inspect(|waker| producers.register(waker));
            reserved
        });
        reserved.map_ok(|()| Permit { feed: self, bytes })
    }

    /// The front item. The hook runs once for an operation, however often that polls.
    fn front(&self, has_run_hook: &mut bool, waker: Option<&Waker>) -> Poll<Result<Front<'_, T>>> {
        if !core::mem::replace(has_run_hook, true) {
            self.state.with(|state| state.before_pop.clone()).inspect(|hook| outside(&**hook));
        }
        let front = self.state.with(|State { ring, consumers, .. }| {
            let front = ring.check_out();
            waker.filter(|_| front.is_pending()).inspect(|waker| consumers.register(waker));
            front
        });
        front.map_ok(|item| Front { feed: self, item: Some(item) })
    }
}

impl<T: Send> LossListener for Feed<T> {
    fn device_lost(&self, error: DeviceError) {
        self.close(error.into());
    }
}

/// Room for one item, which is given back unless the item is committed.
struct Permit<'a, T> {
    feed: &'a Feed<T>,
    bytes: u64,
}

impl<T> Permit<'_, T> {
    /// Queues the item that `build` makes of `parts`. If the queue has closed, hands those back.
    fn commit<P>(self, parts: P, build: impl FnOnce(P) -> T) -> Result<(), (Error, P)> {
        // Unused, `build` is dropped outside the lock with whatever it owns.
        let pushed = self.feed.state.with(|state| {
            if let Err(error) = state.ring.check_open() {
                return Err((error, parts, build));
            }
            state.ring.push(build(parts));
            Ok(state.consumers.take())
        });
        let consumers = pushed.map_err(|(error, parts, _)| (error, parts))?;
        core::mem::forget(self);
        consumers.wake();
        Ok(())
    }
}

impl<T> Drop for Permit<'_, T> {
    fn drop(&mut self) {
        self.feed.change(|state| state.ring.release(self.bytes));
    }
}

/// The front item, which is put back unless it is taken.
struct Front<'a, T> {
    feed: &'a Feed<T>,
    /// `None` only once taken.
    item: Option<T>,
}

impl<T> Front<'_, T> {
    fn item(&mut self) -> &mut T {
        self.item.as_mut().expect("taking the item consumes the guard")
    }

    /// Keeps the item. `keep` runs under the lock, and settles what becomes of its room.
    fn take<R>(mut self, keep: impl FnOnce(&mut T, &mut State<T>) -> R) -> (R, T) {
        let mut item = self.item.take().expect("taking the item consumes the guard");
        let (result, hook) = self.feed.change(|state| {
            state.ring.check_in(None);
            (keep(&mut item, state), state.on_empty.clone().filter(|_| state.ring.len() == 0))
        });
        hook.inspect(|hook| outside(&**hook));
        (result, item)
    }
}

impl<T> Drop for Front<'_, T> {
    fn drop(&mut self) {
        if let Some(item) = self.item.take() {
            self.feed.change(|state| state.ring.check_in(Some(item)));
        }
    }
}

/// Closes a queue when dropped, so that the other side never waits for a thread that has gone. After
/// a panic that side gets [`Error::Abandoned`] instead of [`Error::Closed`].
#[must_use = "the queue is closed when the guard is dropped"]
pub struct CloseGuard(alloc::boxed::Box<dyn Fn(Error) + Send + Sync>);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.0(if crate::base::sync::is_panicking() { Error::Abandoned } else { Error::Closed });
    }
}

opaque_debug!(CloseGuard);

/// The methods that both queues have. Each is a tuple struct over its `Arc<Feed<_>>`.
macro_rules! queue_methods {
    ($name:ident) => {
        impl<L: Send + 'static> $name<L> {
            pub(crate) fn on(stream: Stream) -> Self {
                Self(Feed::new(stream, super::backlog::SMALL))
            }

            /// The most items and bytes that it holds. The default is 2 items, of any size. A single
            /// item above `bytes` is refused.
            pub fn set_bounds(&self, items: usize, bytes: u64) -> Result<()> {
                if items == 0 {
                    return Err(Error::BadSetting("a queue must hold at least one item".into()));
                }
                self.0.change(|state| state.ring.set_bounds(items, bytes));
                Ok(())
            }

            /// Calls `hook` on the consumer's thread whenever taking an item leaves the queue empty.
            /// It replaces any earlier one. A hook that owns the queue keeps it alive for good.
            pub fn on_empty(&self, hook: impl Fn() + Send + Sync + 'static) {
                let hook: super::Callback = Arc::new(hook);
                drop(self.0.state.with(|state| state.on_empty.replace(hook)));
            }

            /// Calls `hook` on the consumer's thread at the start of each attempt to take an item,
            /// even if there is none, so it may push one. Otherwise like [`on_empty`](Self::on_empty).
            pub fn before_pop(&self, hook: impl Fn() + Send + Sync + 'static) {
                let hook: super::Callback = Arc::new(hook);
                drop(self.0.state.with(|state| state.before_pop.replace(hook)));
            }

            /// Ends the queue for good. Pushes fail with [`Error::Closed`] from now on, and pops once
            /// the items already in it are taken.
            pub fn close(&self) {
                self.0.close(Error::Closed);
            }

            /// A guard that closes the queue when it is dropped, also by a panic.
            pub fn close_on_drop(&self) -> super::CloseGuard {
                let feed = self.0.clone();
                super::CloseGuard(alloc::boxed::Box::new(move |reason| feed.close(reason)))
            }

            /// The items that wait to be taken.
            pub fn len(&self) -> usize {
                self.0.state.with(|state| state.ring.len())
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The stream that its copies run on.
            pub fn stream(&self) -> &Stream {
                &self.0.stream
            }
        }

        impl<L> Clone for $name<L> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }

        impl<L: Send + 'static> core::fmt::Debug for $name<L> {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

use queue_methods;
