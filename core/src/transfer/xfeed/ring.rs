//! A bounded FIFO's books. Pure: no lock, no device, nobody is woken.
//!
//! An item takes its room when it is reserved and gives it up when it is released, which may be some
//! time after it is taken. One consumer at a time has the front item, and either keeps it or puts it
//! back, so a failure changes no order.

use alloc::collections::VecDeque;
use core::task::Poll;

use crate::base::error::{Error, Result};

pub(super) struct Ring<T> {
    most_items: usize,
    most_bytes: u64,
    items: usize,
    bytes: u64,
    queue: VecDeque<T>,
    is_checked_out: bool,
    /// What producers get from now on, and consumers once the queue is drained.
    closed: Option<Error>,
}

impl<T> Ring<T> {
    pub fn new(most_items: usize) -> Self {
        Self {
            most_items,
            most_bytes: u64::MAX,
            items: 0,
            bytes: 0,
            queue: VecDeque::new(),
            is_checked_out: false,
            closed: None,
        }
    }

    pub fn set_bounds(&mut self, items: usize, bytes: u64) {
        (self.most_items, self.most_bytes) = (items, bytes);
    }

    pub fn len(&self) -> usize {
        self.queue.len() + usize::from(self.is_checked_out)
    }

    pub fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    pub fn reserve(&mut self, bytes: u64) -> Poll<Result<()>> {
        self.check_open()?;
        if bytes > self.most_bytes {
            return Poll::Ready(Err(Error::ItemTooLarge { size: bytes, bound: self.most_bytes }));
        }
        if self.items >= self.most_items || bytes > self.most_bytes.saturating_sub(self.bytes) {
            return Poll::Pending;
        }
        self.items += 1;
        self.bytes += bytes;
        Poll::Ready(Ok(()))
    }

    pub fn release(&mut self, bytes: u64) {
        self.items -= 1;
        self.bytes -= bytes;
    }

    /// Queues an item that has its room, in a ring that is still open.
    pub fn push(&mut self, item: T) {
        self.queue.push_back(item);
    }

    /// Hands out the front item, until `check_in`.
    pub fn check_out(&mut self) -> Poll<Result<T>> {
        let is_lost = self.closed.as_ref().is_some_and(Error::is_device_lost);
        if is_lost || self.len() == 0 {
            self.check_open()?;
        }
        let front = (!self.is_checked_out).then(|| self.queue.pop_front()).flatten();
        self.is_checked_out |= front.is_some();
        front.map_or(Poll::Pending, |item| Poll::Ready(Ok(item)))
    }

    /// Ends a check-out, with the item if it was not kept.
    pub fn check_in(&mut self, returned: Option<T>) {
        self.is_checked_out = false;
        returned.into_iter().for_each(|item| self.queue.push_front(item));
    }

    /// The first reason stays, except that a lost device outranks it: nothing can be drained then.
    pub fn close(&mut self, reason: Error) {
        if self.closed.is_none() || reason.is_device_lost() {
            self.closed = Some(reason);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OK: Poll<Result<()>> = Poll::Ready(Ok(()));

    #[test]
    fn both_bounds_hold_until_room_is_released() {
        let mut ring = Ring::<()>::new(2);
        ring.most_bytes = 10;
        assert_eq!(
            [6, 5, 4, 0].map(|bytes| ring.reserve(bytes)),
            [OK, Poll::Pending, OK, Poll::Pending]
        );
        assert_eq!(ring.reserve(11), Poll::Ready(Err(Error::ItemTooLarge { size: 11, bound: 10 })));
        ring.release(6);
        assert_eq!([7, 6].map(|bytes| ring.reserve(bytes)), [Poll::Pending, OK]);
    }

    #[test]
    fn a_returned_item_keeps_its_place_and_a_closed_ring_drains() {
        let mut ring = Ring::new(3);
        [1, 2].into_iter().for_each(|item| ring.push(item));
        ring.close(Error::Closed);
        ring.close(Error::Abandoned);
        assert_eq!(
            (ring.check_open(), ring.reserve(0)),
            (Err(Error::Closed), Poll::Ready(Err(Error::Closed)))
        );
        for (expected, returned) in [(1, Some(1)), (1, None), (2, None)] {
            assert_eq!(
                [ring.check_out(), ring.check_out()],
                [Poll::Ready(Ok(expected)), Poll::Pending]
            );
            ring.check_in(returned);
        }
        assert_eq!(ring.check_out(), Poll::Ready(Err(Error::Closed)));
    }
}
