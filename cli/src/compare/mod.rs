//! `tightfit compare`: a recorded job on every allocator, and the least memory that it needs.
//!
//! Every figure is the result of a run on the mock.

mod search;
mod text;

use serde::Serialize;
use tightfit::AllocatorKind;

use crate::analysis::{self, Incident};
use crate::budget;
use crate::failure::Failure;
use crate::script::Script;
use crate::setup::Setup;
use crate::simulate::{self, Fit, Simulation};
use crate::trace::Trace;

/// As `--slack` takes them.
const SLACKS: [&str; 4] = ["0%", "2%", "10%", "unlimited"];
/// Which of them is the default.
const DEFAULT: usize = 1;

/// The field names are the JSON keys, here and below.
#[derive(Serialize)]
pub struct Comparison {
    peak_requested_bytes: u64,
    device_bytes: Option<u64>,
    /// The last one in the file.
    failed_request_bytes: Option<u64>,
    allocators: Vec<Row>,
    /// With which the default allocator fits the device. Null if it does without.
    overflow_needed_bytes: Option<u64>,
    smallest_limit_bytes: Option<u64>,
    smallest_limit_with_failed_request_bytes: Option<u64>,
    /// If so, what is null may not have been run.
    #[serde(skip)]
    ran_out_of_time: bool,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    allocator: String,
    slack: Option<&'static str>,
    default: bool,
    /// Without a limit. Null if not even the largest mock is enough.
    peak_reserved_bytes: Option<u64>,
    backend_calls: Option<u64>,
    /// On the device, with the failed request. Null if that was not run.
    fits: Option<bool>,
    fails_at: Option<String>,
    #[serde(skip)]
    peak_in_use: u64,
    #[serde(skip)]
    was_run: bool,
}

impl Row {
    fn of(
        script: &Script<'_>,
        allocator: AllocatorKind,
        slack_name: Option<&'static str>,
        device: Option<u64>,
    ) -> Result<Self, Failure> {
        let slack = slack_name.map(str::parse).transpose()?;
        let setup = Setup { allocator, slack, ..Setup::default() };
        let simulation = Simulation { setup, ..Simulation::of(script) };
        let task = format!("{allocator} {}", slack_name.unwrap_or_default());
        let outcome = simulation.run(&task)?;
        let (peak_in_use, was_run) = (outcome.peak_in_use, outcome.fit.known().is_some());
        let unlimited = Some(outcome).filter(|outcome| matches!(outcome.fit, Fit::Yes));
        let fit = device.map(|size| simulation.fit(size, &task)).transpose()?;
        Ok(Self {
            allocator: allocator.to_string(),
            slack: slack_name,
            default: slack == Some(Default::default()),
            peak_reserved_bytes: unlimited.as_ref().map(|outcome| outcome.peak_reserved),
            backend_calls: unlimited.map(|outcome| outcome.backend_calls),
            fits: fit.as_ref().and_then(Fit::known),
            fails_at: fit.as_ref().and_then(Fit::stuck).map(|stuck| stuck.place(script.trace)),
            peak_in_use,
            was_run,
        })
    }
}

impl Comparison {
    pub fn of(trace: Trace, limit: Option<u64>) -> Result<Self, Failure> {
        let peak = trace.peak_requested();
        if let Some(why) = simulate::too_large(&trace) {
            return Err(Failure::Input(format!("{why}. `tightfit explain` can still read it")));
        }
        let device = analysis::capacity(limit, Incident::find(&trace, limit).as_ref());
        let script = Script::of(&trace);
        let best_fit = SLACKS.map(|slack| (AllocatorKind::BestFit, Some(slack)));
        let others = AllocatorKind::ALL.iter().filter(|kind| **kind != AllocatorKind::BestFit);
        let kinds: Vec<_> = best_fit.into_iter().chain(others.map(|kind| (*kind, None))).collect();
        let row = |&(kind, slack): &_| Row::of(&script, kind, slack, device);

        // What matters most is run first, in case time runs out.
        let default = row(&kinds[DEFAULT])?;
        let simulation = Simulation::of(&script);
        let smallest = search::smallest_limit(simulation, default.peak_in_use.max(peak))?;
        let failed = trace.refusals().next_back().map(|(_, refusal)| refusal.size);
        let with_failed = smallest.zip(failed).map(|(smallest, size)| {
            let simulation = Simulation { with_refused: true, ..simulation };
            search::smallest_limit(simulation, smallest.max(size))
        });
        let with_failed = with_failed.transpose()?.flatten();
        let too_small = device.filter(|_| default.fits == Some(false));
        let overflow =
            too_small.map(|size| simulation.overflow_needed(size)).transpose()?.flatten();
        let rest = kinds[..DEFAULT].iter().chain(&kinds[DEFAULT + 1..]);
        let mut allocators = rest.map(row).collect::<Result<Vec<_>, _>>()?;
        allocators.insert(DEFAULT, default);
        let (ran_out_of_time, mut warnings) = (budget::is_late(), trace.warnings.clone());
        warnings
            .extend(ran_out_of_time.then(|| format!("not all was run: {}", budget::why_late())));
        Ok(Self {
            peak_requested_bytes: peak,
            device_bytes: device,
            failed_request_bytes: failed,
            allocators,
            overflow_needed_bytes: overflow,
            smallest_limit_bytes: smallest,
            smallest_limit_with_failed_request_bytes: with_failed,
            ran_out_of_time,
            warnings,
        })
    }
}
