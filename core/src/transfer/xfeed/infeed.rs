//! The queue from the host to the device.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};
use core::panic::Location;
use core::task::{Poll, Waker, ready};

use super::backlog::{SMALL_IF_COPIED_OUT, Taken};
use super::{Feed, Front, Operation, Permit, State, queue_methods};
use crate::base::error::{Error, Result, same_length};
use crate::base::rejected::Rejected;
use crate::base::report::Caller;
use crate::base::shape::Shape;
use crate::handles::stream::Stream;
use crate::host::HostBuffer;
use crate::transfer::value::{Array, DeviceValue, HostValue, Value};
use crate::transfer::{Direction, Stores, copy_on_host};

/// A FIFO of values on their way to the device. An item's upload starts when it is pushed, and the
/// consumer's stream waits for it while the host does not. Clones are the same queue.
///
/// An item holds its room until the consumer's *stream* has reached it, and not just its thread. So a
/// host that runs ahead of the device cannot fill memory, and at a depth of 2 one item is computed on
/// while the next two arrive.
///
/// An item below 64 KiB waits in pinned memory instead, and the consumer's own stream copies it. It
/// gives up its room when it is taken, until the host is 256 such items ahead of the device.
pub struct Infeed<L = ()>(Arc<Feed<(Item, L)>>);

/// Makes a pop's result of the item's value, if it has or was given one, and of its label.
type Finish<L, T> = fn(Option<DeviceValue>, L) -> T;
const HAS_VALUE: &str = "an item brings a value or is given one";

enum Item {
    Small(HostValue),
    /// Boxed, so that small items do not pay for its size each time they move.
    Large {
        value: Box<DeviceValue>,
        staging: Vec<HostBuffer<u8>>,
    },
}

impl Item {
    fn sizes(&self) -> Vec<usize> {
        match self {
            Self::Small(host) => host.arrays().map(|array| array.bytes.count()).collect(),
            Self::Large { value, .. } => value.arrays().map(|array| array.bytes().len()).collect(),
        }
    }
}

queue_methods!(Infeed);

impl Infeed {
    /// See [`Self::for_copying_out`].
    pub(crate) fn copying_out_on(stream: Stream) -> Self {
        Self(Feed::new(stream, SMALL_IF_COPIED_OUT))
    }

    /// Copies a value to pinned memory, and queues its upload.
    #[track_caller]
    pub fn push<'a, B: AsRef<[u8]> + Sync>(
        &'a self,
        value: &'a Value<Array<B>>,
    ) -> Operation<'a, ()> {
        self.push_labelled(value, ())
    }

    /// Takes the next item's own buffers. Later work on `stream` waits for its upload.
    #[track_caller]
    pub fn pop<'a>(&'a self, stream: &'a Stream) -> Operation<'a, DeviceValue> {
        self.pop_as(stream, |value, ()| value.expect(HAS_VALUE))
    }
}

impl<L: Send + 'static> Infeed<L> {
    fn is_small(&self, bytes: u64) -> bool {
        bytes < self.0.small
    }

    /// Like [`push`](Infeed::push), with a label that the pop gives back. It is dropped if this fails.
    #[track_caller]
    pub fn push_labelled<'a, B: AsRef<[u8]> + Sync>(
        &'a self,
        value: &'a Value<Array<B>>,
        label: L,
    ) -> Operation<'a, ()> {
        let (stream, caller, mut label) = (&self.0.stream, Location::caller(), Some(label));
        Operation::new(move |waker| {
            let room = ready!(self.room(value.size(), waker))?;
            let item = if self.is_small(room.bytes) {
                let mut host = stream.host_value(value)?;
                for (to, from) in host.arrays_mut().zip(value.arrays()) {
                    copy_on_host(to.bytes_mut(), from.bytes(), Stores::Streaming)?;
                }
                Item::Small(host)
            } else {
                let (mut target, mut staging) =
                    (stream.uninit_value_for(caller, value)?, Vec::new());
                for (to, from) in target.arrays_mut().zip(value.arrays()) {
                    // SAFETY: `write_with` orders the stream, and both arrays have the same shape.
                    to.bytes_mut().as_view_mut().write_with(stream, |addr| unsafe {
                        stream.stage_item(addr, from.bytes(), &mut staging)
                    })?;
                }
                stream.record();
                Item::Large { value: target.into(), staging }
            };
            let item = (item, label.take().ok_or(Error::AlreadyTaken)?);
            Poll::Ready(room.commit(item, |item| item).map_err(|(error, _)| error))
        })
    }

    /// Takes room for an item, and pinned memory to fill in place. That saves the copy of
    /// [`push`](Infeed::push). Items are in the order of their commits.
    #[track_caller]
    pub fn reserve<'a>(&'a self, shape: &'a Value<Shape>) -> Operation<'a, Slot<'a, L>> {
        let (stream, caller) = (&self.0.stream, Location::caller());
        Operation::new(move |waker| {
            let room = ready!(self.room(shape.size(), waker))?;
            let target =
                (!self.is_small(room.bytes)).then(|| stream.uninit_value_for(caller, shape));
            let (target, host) = (target.transpose()?, stream.host_value(shape)?);
            Poll::Ready(Ok(Slot { shape, host, target, _watch: PanicWatch(self), room }))
        })
    }

    /// Like [`pop`](Infeed::pop), with the item's label.
    #[track_caller]
    pub fn pop_labelled<'a>(&'a self, stream: &'a Stream) -> Operation<'a, (DeviceValue, L)> {
        self.pop_as(stream, |value, label| (value.expect(HAS_VALUE), label))
    }

    #[track_caller]
    fn pop_as<'a, T: 'a>(&'a self, stream: &'a Stream, finish: Finish<L, T>) -> Operation<'a, T> {
        let caller: Caller = Location::caller();
        let consume = move |item: &mut Item| match item {
            Item::Small(host) => stream.queue_upload_value(caller, host).map(Some),
            Item::Large { value, .. } => value
                .arrays()
                .try_for_each(|a| a.bytes().as_view().order_for_read(stream))
                .map(|()| None),
        };
        self.take(stream, consume, finish)
    }

    /// Queues on `stream` a copy of the next item into `to`. If the shapes differ, the item stays.
    /// Returns its label.
    pub fn pop_into<'a>(&'a self, stream: &'a Stream, to: &'a mut DeviceValue) -> Operation<'a, L> {
        let consume = move |item: &mut Item| match item {
            Item::Small(host) => stream.queue_write_value(to, host).map(|()| None),
            Item::Large { value, .. } => stream.copy_value(to, value).map(|()| None),
        };
        self.take(stream, consume, |_, label| label)
    }

    /// Like [`pop_into`](Self::pop_into), with an address and a size for each array. For bindings.
    ///
    /// # Safety
    ///
    /// Those bytes are the device's, and stay `stream`'s to write until the copy is done.
    #[doc(hidden)]
    pub unsafe fn pop_into_foreign<'a>(
        &'a self,
        stream: &'a Stream,
        to: &'a [(u64, usize)],
    ) -> Operation<'a, ()> {
        let consume = move |item: &mut Item| {
            let sizes = item.sizes();
            same_length(sizes.len(), to.len())?;
            sizes.into_iter().zip(to).try_for_each(|(size, (_, room))| same_length(size, *room))?;
            let targets = to.iter().filter(|(_, size)| *size > 0).map(|(addr, _)| *addr);
            let copied = match item {
                Item::Small(host) => {
                    let sources = host.arrays_mut().filter(|array| array.bytes.count() > 0);
                    // SAFETY: the caller's contract, and `take` has refused a capture.
                    targets.zip(sources).try_for_each(|(addr, from)| unsafe {
                        stream.enqueue(Direction::Up, addr, &mut from.bytes)
                    })
                }
                Item::Large { value, .. } => {
                    let sources = value.arrays().map(|a| a.bytes()).filter(|from| !from.is_empty());
                    targets.zip(sources).try_for_each(|(addr, from)| {
                        from.as_view().read_with(stream, |source| {
                            // SAFETY: the caller's contract, and `read_with` orders the stream.
                            Ok(unsafe { stream.timeline.stream.copy(addr, source, from.size()) }?)
                        })
                    })
                }
            };
            stream.shared.pool.observe(copied).map(|()| None)
        };
        self.take(stream, consume, |_, _| ())
    }

    /// Drops the next item. Unlike a pop, it needs no memory. For bindings.
    #[doc(hidden)]
    pub fn discard(&self) -> Operation<'_, ()> {
        self.take(&self.0.stream, |_| Ok(None), |_, _| ())
    }

    /// `consume` may make a value for an item that has none.
    fn take<'a, T: 'a>(
        &'a self,
        stream: &'a Stream,
        mut consume: impl FnMut(&mut Item) -> Result<Option<DeviceValue>> + Send + 'a,
        finish: Finish<L, T>,
    ) -> Operation<'a, T> {
        let mut has_run_hook = false;
        Operation::new(move |waker| {
            stream.check_runtime(&self.0.stream.shared)?;
            let mut front: Front<'_, (Item, L)> = ready!(self.0.front(&mut has_run_hook, waker))?;
            stream.shared.pool.observe(stream.timeline.refuse_capture())?;
            let made = consume(&mut front.item().0)?;
            let reached = stream.timeline.fence();
            let (needs_event, (item, label)) =
                front.take(|(item, _), State { ring, backlog, .. }| match item {
                    Item::Small(host) => {
                        ring.release(host.size());
                        backlog.add_small(reached, host.size())
                    }
                    Item::Large { value, staging } => {
                        let staging = core::mem::take(staging);
                        backlog.add_large(Taken { reached, bytes: value.size(), staging });
                        true
                    }
                });
            // Now, so that a producer does not also wait for the work that uses the item.
            needs_event.then(|| stream.record());
            Poll::Ready(Ok(match item {
                Item::Small(_) => finish(made, label),
                Item::Large { value, .. } => finish(Some(*value), label),
            }))
        })
    }

    fn room(&self, bytes: u64, waker: Option<&Waker>) -> Poll<Result<Permit<'_, (Item, L)>>> {
        let feed = &*self.0;
        loop {
            if let Poll::Ready(room) = feed.reserve(bytes, waker) {
                return Poll::Ready(room);
            }
            let Some(oldest) = feed.state.with(|state| state.backlog.next_fence()) else {
                return if waker.is_some() { Poll::Pending } else { feed.reserve(bytes, None) };
            };
            ready!(feed.stream.shared.poll_fence(&oldest, waker))?;
            // The pinned memory goes back first, so that whoever gets the room finds it in the pool.
            let (large, _small) = feed.state.with(|state| state.backlog.take_reached());
            let mut sizes = Vec::with_capacity(large.len());
            for Taken { bytes, staging, .. } in large {
                staging.into_iter().for_each(HostBuffer::drop_polling);
                sizes.push(bytes);
            }
            feed.stream.host_pool().collect();
            feed.change(|state| sizes.into_iter().for_each(|bytes| state.ring.release(bytes)));
        }
    }
}

/// Room in an infeed, with pinned memory to fill. It dereferences to that [`HostValue`], whose
/// contents are arbitrary at first.
///
/// Dropping it gives the room back. If a panic drops it, the queue closes with [`Error::Abandoned`].
/// A commit takes the memory along:
///
/// ```compile_fail,E0382
/// # fn f(mut slot: tightfit_core::Slot<'_>) {
/// let _ = slot.commit();
/// slot.arrays_mut().for_each(|array| array.bytes_mut().fill(0));
/// # }
/// ```
#[must_use = "nothing is queued until the slot is committed"]
pub struct Slot<'a, L = ()> {
    shape: &'a Value<Shape>,
    host: HostValue,
    /// `None` for a small item.
    target: Option<DeviceValue>,
    _watch: PanicWatch<'a, L>,
    room: Permit<'a, (Item, L)>,
}

struct PanicWatch<'a, L>(&'a Infeed<L>);

impl<L> Drop for PanicWatch<'_, L> {
    fn drop(&mut self) {
        if crate::base::sync::is_panicking() {
            self.0.0.close(Error::Abandoned);
        }
    }
}

impl Slot<'_> {
    /// Starts the upload and queues the item. It does not wait. On an error the room is given back,
    /// and the error holds the filled memory.
    pub fn commit(self) -> Result<(), Rejected<HostValue>> {
        self.commit_labelled(())
    }
}

impl<L> Slot<'_, L> {
    /// Like [`commit`](Slot::commit), with a label that the pop gives back.
    pub fn commit_labelled(self, label: L) -> Result<(), Rejected<HostValue>> {
        let Self { shape, mut host, mut target, room, .. } = self;
        let stream = &room.feed.stream;
        // Another value may have been put in its place.
        if let Err(error) = shape.accept(&host) {
            return Err(stream.reject(error, host));
        }
        if let Some(target) = &mut target {
            if let Err(error) = stream.queue_write_value(target, &mut host) {
                return Err(stream.reject(error, host));
            }
            stream.record();
        }
        let build = |host: HostValue| match target {
            Some(value) => {
                let staging = host.into_arrays().map(|a| a.bytes).collect();
                Item::Large { value: Box::new(value), staging }
            }
            None => Item::Small(host),
        };
        room.commit(host, |host| (build(host), label))
            .map_err(|(error, host)| stream.reject(error, host))
    }
}

impl<L> Deref for Slot<'_, L> {
    type Target = HostValue;

    fn deref(&self) -> &HostValue {
        &self.host
    }
}

impl<L> DerefMut for Slot<'_, L> {
    fn deref_mut(&mut self) -> &mut HostValue {
        &mut self.host
    }
}

impl<L> core::fmt::Debug for Slot<'_, L> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_tuple("Slot").field(&self.host).finish()
    }
}
