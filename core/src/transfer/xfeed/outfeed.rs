//! The queue from the device to the host.

use alloc::sync::Arc;
use core::task::{Poll, Waker, ready};

use super::{Feed, Front, Operation, queue_methods};
use crate::base::error::{Error, Result};
use crate::handles::stream::Stream;
use crate::order::timeline::Fence;
use crate::transfer::value::{Array, DeviceValue, HostValue, Value};
use crate::transfer::{Stores, copy_on_host};

/// A FIFO of values on their way to the host. An item's download is queued when it is pushed, behind
/// the work that writes it, and it holds its room until it is taken. Clones are the same queue.
pub struct Outfeed<L = ()>(Arc<Feed<Item<L>>>);

struct Item<L> {
    label: L,
    /// Not to be read before `arrived`.
    value: HostValue,
    arrived: Fence,
}

queue_methods!(Outfeed);

impl Outfeed {
    /// Queues the download of a value as it stands after the work queued so far. The value may be
    /// written or dropped right afterwards.
    pub fn push<'a>(&'a self, value: &'a DeviceValue) -> Operation<'a, ()> {
        self.push_labelled(value, ())
    }

    /// Takes the next item, in fresh pinned memory, once it has arrived.
    pub fn pop(&self) -> Operation<'_, HostValue> {
        self.take(|item| item.value)
    }
}

impl<L: Send + 'static> Outfeed<L> {
    /// Like [`push`](Outfeed::push), with a label that the pop gives back. It is dropped if this fails.
    pub fn push_labelled<'a>(&'a self, value: &'a DeviceValue, label: L) -> Operation<'a, ()> {
        let mut label = Some(label);
        Operation::new(move |waker| {
            let (room, stream) = (ready!(self.0.reserve(value.size(), waker))?, &self.0.stream);
            let (value, arrived) = (stream.queue_download_value(value)?, stream.record());
            let item = Item { label: label.take().ok_or(Error::AlreadyTaken)?, value, arrived };
            Poll::Ready(room.commit(item, |item| item).map_err(|(error, _)| error))
        })
    }

    /// Like [`pop`](Outfeed::pop), with the item's label.
    pub fn pop_labelled(&self) -> Operation<'_, (HostValue, L)> {
        self.take(|item| (item.value, item.label))
    }

    fn take<'a, T: 'a>(&'a self, finish: fn(Item<L>) -> T) -> Operation<'a, T> {
        let mut has_run_hook = false;
        Operation::new(move |waker| {
            self.arrived(&mut has_run_hook, waker).map_ok(take).map_ok(finish)
        })
    }

    /// Copies the next item into `to`, once it has arrived. If the shapes differ, the item stays.
    /// Returns its label.
    pub fn pop_into<'a, B: AsMut<[u8]> + Send>(
        &'a self,
        to: &'a mut Value<Array<B>>,
    ) -> Operation<'a, L> {
        let mut has_run_hook = false;
        Operation::new(move |waker| {
            let mut front = ready!(self.arrived(&mut has_run_hook, waker))?;
            to.copy_each(&front.item().value, |to, from| {
                copy_on_host(to.bytes_mut(), from.bytes(), Stores::Cached)
            })?;
            Poll::Ready(Ok(take(front).label))
        })
    }

    fn arrived(
        &self,
        has_run_hook: &mut bool,
        waker: Option<&Waker>,
    ) -> Poll<Result<Front<'_, Item<L>>>> {
        let mut front = ready!(self.0.front(has_run_hook, waker))?;
        ready!(self.0.stream.shared.poll_fence(&front.item().arrived, waker))?;
        Poll::Ready(Ok(front))
    }
}

fn take<L>(front: Front<'_, Item<L>>) -> Item<L> {
    front.take(|item, state| state.ring.release(item.value.size())).1
}
