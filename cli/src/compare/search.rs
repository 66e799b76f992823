//! Searches for a small limit under which a job completes.
//!
//! A limit changes where blocks go, so a job may fail under one limit and complete under a lower one.
//! The result is therefore always a limit that was run, but need not be the very least.

use tightfit::ByteSize;

use crate::backend::MAX_MOCK;
use crate::failure::Failure;
use crate::replay::PASSES;
use crate::simulate::{GRANULE, Simulation};

/// From `low` to `high`, a number that holds and is `low` or follows one that does not. The answer is
/// usually near `low`, so the steps start small and double.
fn first<E>(
    low: u64,
    high: u64,
    mut holds: impl FnMut(u64) -> Result<bool, E>,
) -> Result<Option<u64>, E> {
    if low > high {
        return Ok(None);
    }
    let (mut untried, mut good, mut step) = (low, low, (low / 256).max(1));
    while !holds(good)? {
        if good == high {
            return Ok(None);
        }
        (untried, good, step) = (good + 1, (good + step).min(high), step * 2);
    }
    while untried < good {
        let middle = untried.midpoint(good);
        if holds(middle)? { good = middle } else { untried = middle + 1 }
    }
    Ok(Some(good))
}

/// Why a search has no end.
enum Stop {
    Late,
    Failed(Failure),
}

/// From `least` up. `None` if not even the largest mock is enough, or if time has run out.
pub fn smallest_limit(simulation: Simulation<'_>, least: u64) -> Result<Option<u64>, Failure> {
    let holds = |granules: u64, is_thorough: bool| {
        let (limit, mut trial) = (granules * GRANULE, simulation);
        let task = format!("trying {}", ByteSize(limit));
        trial.setup.limit = Some(limit);
        let fit = match is_thorough {
            true if trial.with_refused => trial.fit(limit, &task),
            true => Simulation { passes: PASSES, ..trial }.run(&task).map(|outcome| outcome.fit),
            false => trial.run(&task).map(|outcome| outcome.fit),
        };
        fit.map_err(Stop::Failed)?.known().ok_or(Stop::Late)
    };
    let search = || {
        let (low, high) = (least.div_ceil(GRANULE).max(1), MAX_MOCK / GRANULE);
        if low <= high && holds(low, true)? {
            return Ok(Some(low));
        }
        // A limit that only a fresh pool can meet is no use to a job that goes on. One pass finds
        // the neighbourhood cheaply.
        let Some(once) = first(low + 1, high, |n| holds(n, false))? else { return Ok(None) };
        first(once, high, |n| holds(n, true))
    };
    match search() {
        Ok(found) => Ok(found.map(|granules| granules * GRANULE)),
        Err(Stop::Late) => Ok(None),
        Err(Stop::Failed(failure)) => Err(failure),
    }
}

#[cfg(test)]
mod tests {
    use super::first;

    #[test]
    fn every_edge_is_found_in_few_tries() {
        for (low, edge) in [1, 700].into_iter().flat_map(|low| (0..2100).map(move |e| (low, e))) {
            let mut tries = 0;
            let found = first(low, 2000, |number| {
                tries += 1;
                Ok::<_, ()>(number >= edge)
            });
            assert_eq!(found, Ok((edge <= 2000).then_some(edge.max(low))));
            assert!(tries <= 22, "{tries} for {edge}");
        }
        assert_eq!(first(5, 4, |_| Err(())), Ok(None));
    }

    #[test]
    fn an_uneven_edge_still_gives_a_number_that_holds() {
        for period in 2..40 {
            let holds =
                |number: u64| number > 500 || (number > 100 && number.is_multiple_of(period));
            let found = first(10, 2000, |number| Ok::<_, ()>(holds(number))).unwrap().unwrap();
            assert!(holds(found) && !holds(found - 1), "{found} for {period}");
        }
    }
}
