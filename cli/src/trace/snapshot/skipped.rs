//! Makes up for the kinds of event that `skip_actions` left out of a history.
//!
//! A snapshot does not say what was skipped, and a short history may lack a kind by chance. So a kind
//! counts as skipped only if it is absent and the rest of the file contradicts that.

use super::{span, text};
use crate::trace::pickle::Value;
use crate::trace::{Mark, Owner, Ranges, Trace};

/// How to take a history's allocations and frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    AsRecorded,
    /// There is no `free_completed`, so a block ends where its free is asked for.
    FreedAtOnce,
    /// Lifetimes lack their start or their end, so only the segments can be trusted.
    Ignored,
}

impl Blocks {
    /// `idle` is what the segments show as free at the end, if there are any.
    pub fn of(history: &[Value<'_>], idle: Option<&Ranges>) -> Self {
        let is = |entry: &Value<'_>, action| text(*entry, "action") == Ok(action);
        let has = |action| history.iter().any(|entry| is(entry, action));
        // Whether two of these events share addresses, or one shares any with `taken`.
        let collide = |action, mut taken: Ranges| {
            let events = history.iter().filter(|entry| is(entry, action));
            events.filter_map(|entry| span(*entry, "addr", "size").ok()).any(|(start, end)| {
                let before = taken.bytes();
                taken.insert(start, end, Owner::default());
                taken.bytes() - before < end - start
            })
        };
        let none = Ranges::default;
        let is_reused = |action| collide(action, idle.cloned().unwrap_or_default());
        let frees = ["free_completed", "free_requested"];
        match (has("alloc"), has(frees[0]), has(frees[1])) {
            (true, true, _) => Self::AsRecorded,
            (false, ..) if idle.is_some() && frees.iter().any(|free| collide(free, none())) => {
                Self::Ignored
            }
            (_, false, true) if is_reused("alloc") || is_reused(frees[1]) => Self::FreedAtOnce,
            (true, false, false) if idle.is_some() && is_reused("alloc") => Self::Ignored,
            _ => Self::AsRecorded,
        }
    }

    pub fn warning(self) -> Option<&'static str> {
        match self {
            Self::AsRecorded => None,
            Self::FreedAtOnce => Some(
                "the history was recorded without \"free_completed\" (skip_actions), so it cannot \
                 show frees that waited for another stream",
            ),
            Self::Ignored => Some(
                "the history was recorded without its allocations or without its frees \
                 (skip_actions), so only the blocks at its end are read. It cannot show the peak or \
                 a leak: skip \"free_requested\" alone",
            ),
        }
    }
}

/// Where a history has segments that only come or only go, and so misses the state at its `end`,
/// adds what is missing: before a final failure, or else last.
pub fn reconcile(trace: &mut Trace, end: &Ranges) {
    let Some(mut reached) = trace.segments.clone().filter(|_| end.bytes() > 0) else { return };
    let (mut grows, mut shrinks) = (false, false);
    for (_, mark) in &trace.marks {
        grows |= matches!(mark, Mark::Reserve(..));
        shrinks |= matches!(mark, Mark::Release(..));
        reached.apply(mark);
    }
    let missing = match (grows, shrinks) {
        (true, false) => reached.without(end),
        (false, true) => end.without(&reached),
        _ => return,
    };
    if missing.bytes() == 0 {
        return;
    }
    let (mark, action): (fn(_, _, _) -> Mark, _) =
        if grows { (Mark::Release, "segment_free") } else { (Mark::Reserve, "segment_alloc") };
    let (index, at) = match trace.marks.last() {
        Some(&(at, Mark::Refused(_))) => (trace.marks.len() - 1, at),
        _ => (trace.marks.len(), trace.ops.len()),
    };
    let added = missing.owned().map(|(start, end, owner)| (at, mark(start, end, owner)));
    trace.marks.splice(index..index, added);
    trace.warnings.push(format!(
        "the history lacks its {action:?} events (skip_actions), so what was reserved is exact only \
         at its end"
    ));
}
