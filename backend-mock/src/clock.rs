//! Happens-before, as vector clocks. A queue's operations are counted from 1, so a clock that
//! follows one of them follows all the earlier ones too.
//!
//! A clock is an immutable tree with a node for each queue, and shares with the clocks that it was
//! made from every subtree that did not change. A copy is free, and a tick makes one path anew.
//!
//! Each node names the operation whose clock it was made for. A clock that follows that operation
//! knows all that is in the subtree, so a join passes over it. A join therefore visits only the
//! places where each side has news for the other.

use std::fmt;
use std::sync::Arc;

/// What the host does counts as a queue of its own.
pub(crate) const HOST: usize = 0;

const FANOUT: usize = 4;

/// The `count`-th operation of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch {
    pub queue: usize,
    pub count: u64,
}

/// For each queue, how many of its operations are ordered before some point.
#[derive(Clone, Default)]
pub(crate) struct Clock(Option<Arc<Node>>);

struct Node {
    count: u64,
    /// No count in this subtree is above that in the clock of this operation.
    made_for: Epoch,
    children: [Clock; FANOUT],
}

/// The child under which a tree keeps `index`, and its index there. `None` for the root itself.
fn descend(index: usize) -> Option<(usize, usize)> {
    index.checked_sub(1).map(|rest| (rest % FANOUT, rest / FANOUT))
}

impl Clock {
    fn get(&self, index: usize) -> u64 {
        #[cfg(test)]
        tests::VISITS.set(tests::VISITS.get() + 1);
        match (&self.0, descend(index)) {
            (None, _) => 0,
            (Some(node), None) => node.count,
            (Some(node), Some((child, index))) => node.children[child].get(index),
        }
    }

    /// The last operation of `queue` that it follows.
    pub fn latest(&self, queue: usize) -> Epoch {
        Epoch { queue, count: self.get(queue) }
    }

    pub fn follows(&self, epoch: Epoch) -> bool {
        self.get(epoch.queue) >= epoch.count
    }

    /// Moves the clock of `queue` on to its next operation, which also follows all of `others`.
    pub fn advance<'a>(&mut self, queue: usize, others: impl IntoIterator<Item = &'a Self>) {
        let next = Epoch { queue, count: self.get(queue) + 1 };
        for other in others {
            *self = Join { left: self, right: other, made_for: next }.merge(self, other);
        }
        *self = self.with(queue, next);
    }

    fn with(&self, index: usize, epoch: Epoch) -> Self {
        let (mut count, mut children) =
            self.0.as_ref().map(|node| (node.count, node.children.clone())).unwrap_or_default();
        match descend(index) {
            None => count = epoch.count,
            Some((child, index)) => children[child] = children[child].with(index, epoch),
        }
        Self(Some(Arc::new(Node { count, made_for: epoch, children })))
    }
}

/// Two whole clocks, while their subtrees are merged.
struct Join<'a> {
    left: &'a Clock,
    right: &'a Clock,
    made_for: Epoch,
}

impl Join<'_> {
    fn merge(&self, left: &Clock, right: &Clock) -> Clock {
        match (&left.0, &right.0) {
            (_, None) => left.clone(),
            (None, _) => right.clone(),
            (_, Some(theirs)) if self.left.follows(theirs.made_for) => left.clone(),
            (Some(ours), _) if self.right.follows(ours.made_for) => right.clone(),
            (Some(ours), Some(theirs)) => Clock(Some(Arc::new(Node {
                count: ours.count.max(theirs.count),
                made_for: self.made_for,
                children: std::array::from_fn(|i| {
                    self.merge(&ours.children[i], &theirs.children[i])
                }),
            }))),
        }
    }
}

/// One operation, and how a report names it.
#[derive(Clone)]
pub(crate) struct Operation {
    pub name: Arc<str>,
    pub epoch: Epoch,
    /// The number of its stream. A queue serves one stream after another.
    pub stream: u64,
    /// Its number on that stream, from 1.
    pub number: u64,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, stream, number, .. } = self;
        match self.epoch.queue {
            HOST => write!(f, "`{name}` on the host"),
            _ => write!(f, "`{name}` (operation {number} of stream {stream})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::{Clock, HOST};

    thread_local!(pub static VISITS: Cell<u64> = const { Cell::new(0) });

    #[test]
    fn it_agrees_with_plain_vectors() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let queues = rng.usize(2..40);
            let mut now = vec![(Clock::default(), vec![0u64; queues]); queues];
            let mut past = vec![now[0].clone()];
            for _ in 0..400 {
                let queue = rng.usize(..queues);
                let recent = &past[past.len().saturating_sub(1 << rng.u32(..9))..];
                let others = Vec::from_iter((0..rng.u32(..3)).flat_map(|_| rng.choice(recent)));
                let (clock, plain) = &mut now[queue];
                clock.advance(queue, others.iter().map(|other| &other.0));
                for (_, other) in others {
                    plain.iter_mut().zip(other).for_each(|(own, other)| *own = *other.max(own));
                }
                plain[queue] += 1;
                assert_eq!(Vec::from_iter((0..queues).map(|i| clock.get(i))), *plain, "{seed}");
                past.push(now[queue].clone());
            }
        }
    }

    /// The nodes visited for each stream, in rounds of a fork from queue 1 and a join, while the host
    /// waits for every other stream.
    fn visits_per_stream(streams: usize) -> u64 {
        let (mut host, mut main) = (Clock::default(), Clock::default());
        let mut workers = vec![Clock::default(); streams];
        VISITS.set(0);
        for _ in 0..3 {
            main.advance(1, [&host]);
            for (worker, queue) in workers.iter_mut().zip(2..) {
                worker.advance(queue, [&main, &host]);
                if queue % 2 == 0 {
                    host.advance(HOST, [&*worker]);
                }
            }
            workers.iter().for_each(|worker| main.advance(1, [worker, &host]));
        }
        VISITS.get() / streams as u64
    }

    #[test]
    fn the_cost_of_a_wait_hardly_grows_with_the_streams() {
        let [few, many] = [256, 16_384].map(visits_per_stream);
        assert!(many <= 4 * few, "{few} visits, and {many} with 64 times the streams");
    }
}
