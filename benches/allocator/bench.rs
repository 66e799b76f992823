//! The contenders of one invocation, and the medians of runs in which they take turns.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::contender::Contender;
use crate::protocol::{Figures, Plan, Stop};
use crate::workload::Workload;
use crate::{Device, Options, Result};

pub const OURS: &str = "tightfit";
pub const UNLIMITED: &str = "unlimited slack";
pub const BASELINE: &str = "baseline";
pub const MOCK: &str = "mock";
pub const MOCK_UNLIMITED: &str = "mock, unlimited slack";
pub const TORCH: &str = "PyTorch";
pub const EXPANDABLE: &str = "expandable";
pub const DRIVER_POOL: &str = "cudaMallocAsync";
pub const RMM_POOL: &str = "RMM pool";
pub const RMM_ARENA: &str = "RMM arena";

/// Each with its program, that program's name for it, and PyTorch's setting.
const PEERS: [(&str, &str, &str, &str); 5] = [
    (TORCH, "torch", "torch", ""),
    (EXPANDABLE, "torch", "torch", "expandable_segments:True"),
    (DRIVER_POOL, "torch", "driver", ""),
    (RMM_POOL, "rmm", "pool", ""),
    (RMM_ARENA, "rmm", "arena", ""),
];

/// One contender's medians on one workload.
#[derive(Clone, Copy)]
pub struct Medians {
    pub peak_reserved: f64,
    /// Peak reserved over peak requested.
    pub ratio: f64,
    /// After the last pass.
    pub reserved: f64,
    pub backend_calls: f64,
    pub first_ms: f64,
    /// Of the median pass after the first, or of the only one.
    pub warm_ms: f64,
}

impl Medians {
    fn of(runs: &[Figures], peak_requested: u64) -> Self {
        let middle = |figure: fn(&Figures) -> u64| median(runs.iter().map(figure)) as f64;
        let warm = |run: &Figures| match &run.nanoseconds[..] {
            [only] => *only,
            all => median(all[1..].iter().copied()),
        };
        let peak_reserved = middle(|run| run.peak_reserved);
        Self {
            peak_reserved,
            ratio: peak_reserved / peak_requested as f64,
            reserved: middle(|run| run.reserved),
            backend_calls: middle(|run| run.backend_calls),
            first_ms: middle(|run| run.nanoseconds[0]) / 1e6,
            warm_ms: middle(warm) / 1e6,
        }
    }
}

fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    values[values.len() / 2]
}

/// The results on one workload, by contender.
pub struct Race(Vec<(&'static str, Result<Medians, Stop>)>);

impl Race {
    /// `None` if it did not take part.
    pub fn outcome(&self, name: &str) -> Option<Result<Medians, Stop>> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, outcome)| *outcome)
    }

    /// `None` unless it took part and ended.
    pub fn get(&self, name: &str) -> Option<Medians> {
        self.outcome(name)?.ok()
    }
}

pub struct Bench<'a> {
    pub options: &'a Options,
    contenders: Vec<Contender>,
}

impl<'a> Bench<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let own = std::env::current_exe()?;
        let tightfit = |name, program: &Path, device, slack: &[&str]| {
            let mut command = Command::new(program);
            let device = if device == Device::Mock { "mock" } else { "cuda" };
            command.args(["--serve", "--device", device]).args(slack);
            Contender::new(name, command)
        };
        let unlimited = ["--slack", "unlimited"];
        let slack = options.slack.map(|slack| format!("--slack={slack}"));
        let slack = Vec::from_iter(slack.as_deref());
        let mut contenders = vec![
            tightfit(OURS, &own, options.device, &slack),
            tightfit(UNLIMITED, &own, options.device, &unlimited),
            tightfit(MOCK, &own, Device::Mock, &slack),
            tightfit(MOCK_UNLIMITED, &own, Device::Mock, &unlimited),
        ];
        if let Some(baseline) = &options.baseline {
            contenders.push(tightfit(BASELINE, baseline, options.device, &[]));
        }
        for (name, program, peer, setting) in PEERS {
            let Some(folder) = &options.peers else { break };
            if program != "rmm" || options.every_peer {
                let mut command = Command::new(folder.join(program));
                command.arg(peer).env_remove("PYTORCH_ALLOC_CONF");
                command.env("PYTORCH_CUDA_ALLOC_CONF", setting);
                contenders.push(Contender::new(name, command));
            }
        }
        Ok(Self { options, contenders })
    }

    /// Starts those of the contenders that this invocation has, and returns their names.
    pub fn enter(&mut self, names: &[&'static str]) -> Result<Vec<&'static str>> {
        let has = |name: &&str| self.contenders.iter().any(|known| known.name == *name);
        let names: Vec<_> = names.iter().copied().filter(has).collect();
        for name in &names {
            self.contender(name).start()?;
        }
        for name in &names {
            self.contender(name).get_ready().map_err(|_| format!("{name} did not start"))?;
        }
        Ok(names)
    }

    pub fn contender(&mut self, name: &str) -> &mut Contender {
        self.contenders.iter_mut().find(|known| known.name == name).expect("it has entered")
    }

    pub fn crashed(&self) -> Vec<&'static str> {
        self.contenders.iter().filter(|one| one.has_crashed).map(|one| one.name).collect()
    }

    /// One pass on one thread.
    pub fn plan(&self) -> Plan {
        self.plan_on(self.options.device)
    }

    pub fn plan_on(&self, device: Device) -> Plan {
        let usual = Duration::from_secs(if device == Device::Mock { 20 } else { 2 });
        let patience = self.options.patience.unwrap_or(usual);
        Plan { threads: 1, passes: 1, setup: 0, trims: false, limit: None, patience }
    }

    /// The order rotates, so that drift hits all alike. One that stops is not run again. A peer
    /// makes at most `--peer-passes` passes.
    pub fn race(
        &mut self,
        names: &[&'static str],
        workload: &Workload,
        plan: Plan,
        repeats: u32,
    ) -> Race {
        let mut runs: Vec<_> = names.iter().map(|name| (*name, Ok(Vec::new()))).collect();
        for _ in 0..repeats {
            for (name, so_far) in &mut runs {
                let Ok(figures) = so_far else { continue };
                let is_peer = PEERS.iter().any(|peer| peer.0 == *name);
                let most = if is_peer { self.options.peer_passes } else { u64::MAX };
                let plan = Plan { passes: plan.passes.min(most), ..plan };
                match self.contender(name).run(plan, workload) {
                    Ok(run) => figures.push(run),
                    Err(stop) => *so_far = Err(stop),
                }
            }
            runs.rotate_left(1);
        }
        let peak = workload.peak() * plan.threads;
        let medians = |runs: Vec<Figures>| Medians::of(&runs, peak);
        Race(runs.into_iter().map(|(name, runs)| (name, runs.map(medians))).collect())
    }
}
