//! An allocator in a process of its own, which serves many runs so that CUDA starts only once.
//! One that hangs or dies costs a single figure: it is started again for the next.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::Result;
use crate::protocol::{self, Outcome, Plan, Stop};
use crate::workload::{Op, Workload};

const START_UP: Duration = Duration::from_secs(60);
/// Beyond a plan's patience, to make the streams and to give the memory back.
const GRACE: Duration = Duration::from_secs(2);

struct Process {
    child: Child,
    lines: Receiver<String>,
    is_ready: bool,
}

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| format!("cannot start {command:?}: {error}"))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines, is_ready: false })
    }

    /// A first small run keeps the driver's lazy set-up out of the figures.
    fn warm_up(&mut self) -> Result<(), Stop> {
        if self.lines.recv_timeout(START_UP).as_deref() != Ok(protocol::READY) {
            return Err(Stop::Crashed);
        }
        let mut workload = Workload::default();
        workload.allocate(tightfit::kib(1));
        workload.allocate(tightfit::mib(64));
        let plan =
            Plan { threads: 1, passes: 1, setup: 0, trims: false, limit: None, patience: START_UP };
        protocol::parse(&self.ask(plan, workload.ops())?)?;
        self.is_ready = true;
        Ok(())
    }

    fn ask(&mut self, plan: Plan, ops: &[Op]) -> Result<String, Stop> {
        let input = self.child.stdin.as_mut().expect("it is piped");
        plan.send(ops, input).map_err(|_| Stop::Crashed)?;
        self.lines.recv_timeout(plan.patience + GRACE).map_err(|error| match error {
            RecvTimeoutError::Timeout => Stop::OutOfTime,
            RecvTimeoutError::Disconnected => Stop::Crashed,
        })
    }
}

impl Drop for Process {
    /// The driver has its memory back once it is gone. Either call fails only if it is gone already.
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Contender {
    pub name: &'static str,
    pub has_crashed: bool,
    command: Command,
    process: Option<Process>,
}

impl Contender {
    pub fn new(name: &'static str, command: Command) -> Self {
        Self { name, has_crashed: false, command, process: None }
    }

    /// Does not wait, so that several can start at once.
    pub fn start(&mut self) -> Result<()> {
        if self.process.is_none() {
            self.process = Some(Process::start(&mut self.command)?);
        }
        Ok(())
    }

    /// Returns when the process is idle, so that it disturbs nobody's times.
    pub fn get_ready(&mut self) -> Result<(), Stop> {
        self.start().map_err(|_| Stop::Crashed)?;
        let process = self.process.as_mut().expect("it has started");
        if process.is_ready { Ok(()) } else { process.warm_up() }
    }

    pub fn run(&mut self, plan: Plan, workload: &Workload) -> Outcome {
        let answer = self
            .get_ready()
            .and_then(|()| self.process.as_mut().expect("it is ready").ask(plan, workload.ops()));
        let is_lost = answer.is_err();
        let outcome = answer.and_then(|answer| protocol::parse(&answer));
        let has_crashed = matches!(outcome, Err(Stop::Crashed));
        if is_lost || has_crashed {
            self.process = None;
        }
        self.has_crashed |= has_crashed;
        outcome
    }
}
