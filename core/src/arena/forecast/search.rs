//! Finds the roles that cost least on the host. A block that is written once and read once does, and
//! one that a matrix product reads again and again costs many times more. No allocator sees which is
//! which, so one role after another is put first for a few steps, and stays there if they are faster.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::step::{Role, Step};

/// Only this many roles are tried, each this often: a later winner may leave an earlier one behind
/// that would do better in front of it.
const ROLES: usize = 12;
const ROUNDS: usize = 2;
/// The first step of a trial pays for its pages and views, and is not timed.
const STEPS: u32 = 2;
/// A trial must save this fraction of the time, as less may be noise.
const GAIN: u64 = 100;

/// The roles that go first. With `None` nothing is planned, which is the time to beat.
type Order = Option<Vec<Role>>;

fn plan_for(step: &Step, order: &Order) -> Vec<u64> {
    order.as_ref().map_or_else(|| alloc::vec![0; step.births().len()], |order| step.cover(order))
}

#[derive(Default)]
pub(super) struct Search {
    roles: Vec<Role>,
    untried: VecDeque<Role>,
    /// The best order so far, and the time of its step.
    best: (Order, Option<u64>),
    trial: Order,
    /// How many steps of the trial have begun, and when the last did.
    steps: u32,
    began: u64,
}

impl Search {
    /// Goes on where it was if this is the same job again, as it is after an evaluation.
    pub fn meet(&mut self, step: &Step) {
        let roles: Vec<Role> = step.roles().into_iter().take(ROLES).collect();
        if roles != self.roles {
            let untried = roles.repeat(ROUNDS).into();
            *self = Self { roles, untried, ..Self::default() };
        }
        self.steps = 0;
    }

    /// Changes the plan if a trial ends or begins with this step.
    pub fn begin_step(&mut self, now: u64, step: &Step, plan: &mut Vec<u64>) {
        let took = now.saturating_sub(core::mem::replace(&mut self.began, now));
        if self.steps == STEPS {
            if self.best.1.is_none_or(|best| took < best - best / GAIN) {
                self.best = (self.trial.clone(), Some(took));
            }
            self.choose_trial(step);
        }
        if self.steps == 0 {
            *plan = plan_for(step, &self.trial);
        }
        self.steps = self.steps.saturating_add(1);
    }

    /// The next order that gives another plan than the best; or else the best, for good.
    fn choose_trial(&mut self, step: &Step) {
        let (best, plan) = (&self.best.0, plan_for(step, &self.best.0));
        let in_front = |role| {
            [role].into_iter().chain(best.iter().flatten().copied().filter(move |r| *r != role))
        };
        let mut orders =
            core::iter::from_fn(|| self.untried.pop_front()).map(|r| Some(in_front(r).collect()));
        let next = orders.find(|order| plan_for(step, order) != plan);
        if next.is_some() || self.trial != *best {
            (self.trial, self.steps) = (next.unwrap_or_else(|| best.clone()), 0);
        }
    }
}
