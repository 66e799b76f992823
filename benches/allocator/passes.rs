//! The parts that judge whole passes without a limit, by their memory, time and backend calls.

use tightfit::{gib, mib};

use crate::bench::*;
use crate::protocol::Plan;
use crate::table::{self, Column, FIRST_MS, Judge, RATIO};
use crate::workload::Workload;
use crate::{Device, Result, jobs};

/// As in `tightfit replay`.
const PASSES: u64 = 8;
const ROUNDS_TO_1_02: f64 = 1.025;
const USUAL: [&str; 4] = [OURS, TORCH, EXPANDABLE, DRIVER_POOL];

pub fn jobs(bench: &mut Bench<'_>, judge: &mut Judge, jobs: &[Workload]) -> Result<()> {
    let names = bench.enter(&USUAL)?;
    let targets = ["memory <= expandable's", "time <= fastest peer within 1.5"];
    table::begin("Jobs that never repeat: peak reserved / requested, and ms", &names, &targets);
    let mut races = Vec::new();
    for job in jobs {
        let race = bench.race(&names, job, bench.plan(), bench.options.repeats);
        let ours = race.get(OURS);
        let peers = names[1..].iter().filter_map(|peer| race.get(peer));
        let fastest = peers.filter(|it| it.ratio <= 1.5).map(|it| it.first_ms).reduce(f64::min);
        let mut cells = table::cells(&race, &names, &[RATIO, FIRST_MS]);
        cells.push(judge.at_most(ours.map(|it| it.ratio), race.get(EXPANDABLE).map(|it| it.ratio)));
        cells.push(judge.at_most(ours.map(|it| it.first_ms), fastest));
        table::row(&job.name, cells);
        races.push(race);
    }
    let mut cells = table::means(&races, &names, &[RATIO, FIRST_MS]);
    let verdict = judge.at_most(table::mean(&races, OURS, RATIO), Some(1.04));
    cells.extend([format!("<= 1.04: {verdict}"), String::new()]);
    table::row("geometric mean", cells);
    Ok(())
}

pub fn calls(
    bench: &mut Bench<'_>,
    judge: &mut Judge,
    jobs: &[Workload],
    traces: &[Workload],
) -> Result<()> {
    let names = bench.enter(&[MOCK, MOCK_UNLIMITED])?;
    let columns = [RATIO, Column { figure: &|it| it.backend_calls, digits: 0 }];
    let once = bench.plan_on(Device::Mock);
    let extra = |race: &Race, workload: &Workload| {
        let extra = race.get(MOCK)?.backend_calls - race.get(MOCK_UNLIMITED)?.backend_calls;
        Some(100.0 * extra / workload.ops().len() as f64)
    };

    if !jobs.is_empty() {
        let title = "Jobs on the mock: peak reserved / requested, and backend calls";
        table::begin(title, &names, &["extra calls in 100 operations", "<= 1"]);
        let mut races = Vec::new();
        for job in jobs {
            let race = bench.race(&names, job, once, 1);
            let mut cells = table::cells(&race, &names, &columns);
            let extra = extra(&race, job);
            cells.extend([table::number(extra, 2), judge.at_most(extra, Some(1.0))]);
            table::row(&job.name, cells);
            races.push(race);
        }
        let mut cells = table::means(&races, &names, &columns);
        let verdict = judge.at_most(table::mean(&races, MOCK, RATIO), Some(1.04));
        cells.extend([String::new(), format!("memory <= 1.04: {verdict}")]);
        table::row("geometric mean", cells);
    }

    if !traces.is_empty() {
        let title = "Traces on the mock: peak reserved / requested, and backend calls";
        table::begin(title, &names, &["mock, 8 passes", "memory stays at 1.02"]);
        let (mut firsts, mut wholes) = (Vec::new(), Vec::new());
        for trace in traces {
            let first = bench.race(&names, trace, once, 1);
            let whole = bench.race(&[MOCK], trace, Plan { passes: PASSES, ..once }, 1);
            let mut cells = table::cells(&first, &names, &columns);
            cells.extend(table::cells(&whole, &[MOCK], &columns));
            table::row(&trace.name, cells.into_iter().chain([String::new()]));
            firsts.push(first);
            wholes.push(whole);
        }
        let mut cells = table::means(&firsts, &names, &columns);
        cells.extend(table::means(&wholes, &[MOCK], &columns));
        cells.push(judge.at_most(table::mean(&wholes, MOCK, RATIO), Some(ROUNDS_TO_1_02)));
        table::row("geometric mean", cells);
    }
    Ok(())
}

/// The targets are for the geometric means.
pub fn traces(bench: &mut Bench<'_>, judge: &mut Judge, traces: &[Workload]) -> Result<()> {
    /// Two runs of one program differ by about this much.
    const NOISE: f64 = 1.05;
    let all = [OURS, UNLIMITED, BASELINE, TORCH, EXPANDABLE, DRIVER_POOL, RMM_POOL, RMM_ARENA];
    let names = bench.enter(&all)?;
    let plan = Plan { passes: PASSES, ..bench.plan() };
    let title =
        "Recorded traces: peak reserved / requested, first pass in ms, and warm ns an operation";
    table::begin(title, &names, &[]);
    let mut races = Vec::new();
    for trace in traces {
        let race = bench.race(&names, trace, plan, bench.options.repeats);
        let warm = |it: Medians| it.warm_ms * 1e6 / trace.ops().len() as f64;
        let columns = [RATIO, FIRST_MS, Column { figure: &warm, digits: 1 }];
        table::row(&trace.name, table::cells(&race, &names, &columns));
        races.push(race);
    }
    let logs = traces.iter().map(|trace| (trace.ops().len() as f64).ln());
    let mean_ops = (logs.sum::<f64>() / traces.len() as f64).exp();
    let warm = Column { figure: &|it| it.warm_ms * 1e6 / mean_ops, digits: 1 };
    table::row("geometric mean", table::means(&races, &names, &[RATIO, FIRST_MS, warm]));

    table::begin("Their geometric means", &[OURS], &["bound", "verdict"]);
    let mean = |name, column| table::mean(&races, name, column);
    for (target, column, bound) in [
        ("memory stays at 1.02", RATIO, Some(ROUNDS_TO_1_02)),
        ("first pass <= PyTorch's", FIRST_MS, mean(TORCH, FIRST_MS)),
        ("warm time <= the baseline's + 5%", warm, mean(BASELINE, warm).map(|ns| ns * NOISE)),
    ] {
        let ours = mean(OURS, column);
        let figures = [ours, bound].map(|figure| table::number(figure, column.digits));
        table::row(target, figures.into_iter().chain([judge.at_most(ours, bound)]));
    }
    Ok(())
}

/// `traces` have their sizes divided already.
pub fn small(bench: &mut Bench<'_>, judge: &mut Judge, traces: &[Workload]) -> Result<()> {
    let names = bench.enter(&USUAL)?;
    let title = "Traces with sizes divided by 16: peak reserved / requested, and reserved MiB";
    table::begin(title, &names, &["1.05 x peak + 4 MiB", "verdict"]);
    let in_mib = |bytes: f64| bytes / mib(1) as f64;
    let reserved = Column { figure: &|it| in_mib(it.peak_reserved), digits: 0 };
    for trace in traces {
        let race = bench.race(&names, trace, Plan { passes: PASSES, ..bench.plan() }, 1);
        let bound = Some(1.05 * in_mib(trace.peak() as f64) + 4.0);
        let mut cells = table::cells(&race, &names, &[RATIO, reserved]);
        cells.push(table::number(bound, 1));
        cells.push(judge.at_most(race.get(OURS).map(reserved.figure), bound));
        table::row(&trace.name, cells);
    }
    Ok(())
}

pub fn weights(bench: &mut Bench<'_>, judge: &mut Judge) -> Result<()> {
    let names = bench.enter(&USUAL)?;
    let title = "Allocating 60 GiB of weights: peak reserved / requested, and ms";
    table::begin(title, &names, &["time <= PyTorch's"]);
    let weights = jobs::weights();
    let race = bench.race(&names, &weights, bench.plan(), bench.options.repeats);
    let [ours, torch] = [OURS, TORCH].map(|name| race.get(name).map(FIRST_MS.figure));
    let mut cells = table::cells(&race, &names, &[RATIO, FIRST_MS]);
    cells.push(judge.at_most(ours, torch));
    table::row(&format!("{} tensors", weights.ops().len()), cells);
    Ok(())
}

/// The weights stay live. What is left shows whether the trim did its work within the time.
pub fn trim(bench: &mut Bench<'_>, judge: &mut Judge) -> Result<()> {
    let names = bench.enter(&USUAL)?;
    let title = "A training step that ends with a trim or empty_cache: ms, and GiB left reserved";
    table::begin(title, &names, &["time <= PyTorch's"]);
    let step = Column { figure: &|it| it.warm_ms, digits: 1 };
    let left = Column { figure: &|it| it.reserved / gib(1) as f64, digits: 2 };
    for (model, setup) in jobs::steps(bench.options.seed) {
        let plan = Plan { passes: 3, setup, trims: true, ..bench.plan() };
        let race = bench.race(&names, &model, plan, bench.options.repeats);
        let [ours, torch] = [OURS, TORCH].map(|name| race.get(name).map(step.figure));
        let mut cells = table::cells(&race, &names, &[step, left]);
        cells.push(judge.at_most(ours, torch));
        table::row(&model.name, cells);
    }
    Ok(())
}

/// The peers take a second for a pass on eight threads, so they run once. Ours would take about as long
/// as waking the threads does, so it has the trace several times in a row.
pub fn threads(bench: &mut Bench<'_>, judge: &mut Judge, trace: &Workload) -> Result<()> {
    let names = bench.enter(&USUAL)?;
    let title = "Threads that each replay llama-generate on their own stream: \
                 million operations a second, and GiB reserved";
    table::begin(title, &[], &["1 thread", "8 threads", "times", ">= 4"]);
    let reserved = Column { figure: &|it| it.peak_reserved / gib(1) as f64, digits: 2 };
    let long = trace.repeated(8);
    for name in names {
        let (trace, passes, repeats) =
            if name == OURS { (&long, 8, bench.options.repeats) } else { (trace, 2, 1) };
        let mut cells = Vec::new();
        let [one, eight] = [1, 8].map(|threads| {
            let patience = 3 * bench.plan().patience;
            let plan = Plan { threads, passes, patience, ..bench.plan() };
            let race = bench.race(&[name], trace, plan, repeats);
            let rate =
                |it: Medians| (threads as usize * trace.ops().len()) as f64 / it.warm_ms / 1e3;
            let columns = [Column { figure: &rate, digits: 2 }, reserved];
            cells.extend(table::cells(&race, &[name], &columns));
            race.get(name).map(rate)
        });
        let gain = eight.zip(one).map(|(eight, one)| eight / one);
        cells.push(table::number(gain, 2));
        let holds = gain.is_some_and(|gain| gain >= 4.0);
        cells.push(if name == OURS { judge.verdict(Some(holds)) } else { String::new() });
        table::row(name, cells);
    }
    Ok(())
}
