//! `tightfit explain`: a verdict on a recorded job, as text, as JSON and as a page.

mod advice;
mod against;
mod json;
mod map;
mod page;
mod pairs;
mod process;
mod text;
mod timeline;

pub use against::Difference;
use tightfit::explain::{Evidence, Groups};

use crate::analysis::{self, History, Incident, Key, Peak};
use crate::failure::Failure;
use crate::progress;
use crate::script::Script;
use crate::simulate::{self, Fit, Simulation};
use crate::trace::Trace;
use timeline::Scale;

/// What tightfit does with the job, on the mock.
struct Rerun {
    peak_reserved: u64,
    /// The most that it reserved in each column of the timeline.
    reserved: Vec<u64>,
    /// Whether it serves the job and its failed request on the device, if that was tried.
    fits: Option<bool>,
}

pub struct Explanation<'a> {
    trace: &'a Trace,
    capacity: Option<u64>,
    incident: Option<Incident>,
    evidence: Evidence,
    peak: Peak<'a>,
    history: History,
    /// Only a recording lasts until its process ends.
    never_freed: Option<Groups<Key>>,
    /// Or why there is none, if one was wanted.
    rerun: Result<Rerun, String>,
}

fn rerun(trace: &Trace) -> Result<Result<Rerun, String>, Failure> {
    if let Some(why) = simulate::too_large(trace) {
        return Ok(Err(why));
    }
    let scale = Scale::of(trace);
    let mut reserved = vec![0; scale.columns];
    let outcome = Simulation::of(&Script::of(trace)).watch("simulating", |done, runtime| {
        if let Some(column) = scale.column_ending_at(done) {
            reserved[column] = runtime.stats().peak_reserved;
            runtime.reset_peaks();
        }
    })?;
    Ok(match outcome.fit {
        Fit::Yes => Ok(Rerun { peak_reserved: outcome.peak_reserved, reserved, fits: None }),
        Fit::No(stuck) => Err(stuck.report.to_string()),
        Fit::Unknown(why) => Err(why),
    })
}

impl<'a> Explanation<'a> {
    pub fn of(trace: &'a Trace, limit: Option<u64>) -> Result<Self, Failure> {
        analysis::check(trace).map_err(Failure::Input)?;
        let mut rerun = match (&trace.process, limit) {
            // It ran on tightfit, so only another limit leaves something to simulate.
            (Some(_), None) => Err(String::new()),
            _ => rerun(trace)?,
        };
        let mut incident = Incident::find(trace, limit);
        let capacity = analysis::capacity(limit, incident.as_ref());
        if let Ok(rerun) = &mut rerun
            && let Some(size) = capacity
        {
            let fit = Simulation::of(&Script::of(trace)).fit(size, "simulating on the device")?;
            rerun.fits = fit.known();
            // The sizes may add up, and still not fit.
            incident = incident.or(fit.stuck().map(|stuck| Incident::of_tightfit(trace, stuck)));
        }
        let bar = progress::bar("analysing", Some(2));
        let history = History::of(trace, incident.as_ref().map(|incident| incident.done));
        bar.inc(1);
        let peak = Peak::of(trace);
        let evidence = peak.evidence(incident.as_ref(), &history);
        let never_freed = trace.process.as_ref().map(|_| analysis::group(trace, trace.leftovers()));
        Ok(Self { trace, capacity, incident, evidence, peak, history, never_freed, rerun })
    }
}
