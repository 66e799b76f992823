//! The latest access of each queue to some memory. A clock that follows those follows all.
//!
//! It is a tree that is searched by the bits of the queue's index. Copies share their nodes, so to
//! split a run of bytes costs nothing, however many streams have read it.

use std::sync::Arc;

use crate::clock::{Clock, Operation};

#[derive(Clone, Default)]
pub(crate) struct Accesses(Option<Arc<Node>>);

#[derive(Clone)]
struct Node {
    latest: Operation,
    children: [Accesses; 2],
}

impl Accesses {
    pub fn record(&mut self, operation: &Operation) {
        let (mut link, mut bits) = (&mut self.0, operation.epoch.queue);
        while let Some(node) = link {
            let node = Arc::make_mut(node);
            if node.latest.epoch.queue == operation.epoch.queue {
                node.latest = operation.clone();
                return;
            }
            (link, bits) = (&mut node.children[bits % 2].0, bits / 2);
        }
        *link = Some(Arc::new(Node { latest: operation.clone(), children: Default::default() }));
    }

    /// An access that `clock` does not follow.
    pub fn unordered(&self, clock: &Clock) -> Option<&Operation> {
        let Node { latest, children } = self.0.as_deref()?;
        match clock.follows(latest.epoch) {
            true => children.iter().find_map(|child| child.unordered(clock)),
            false => Some(latest),
        }
    }
}
