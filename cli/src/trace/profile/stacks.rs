//! Finds the call stack of each allocation: the calls on its thread whose time spans it.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::trace::sites::{Frame, SiteId, Sites};

/// A stack keeps this many of its innermost calls.
const DEEPEST: usize = 512;
const KEPT_CHARS: usize = 400;

/// What a call ran, and from where. Most calls repeat one.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Callee {
    Operator(Arc<str>),
    /// A function is named after the line that defines it. Newer versions add the line that calls it.
    /// Built-in functions and modules have only that.
    Python {
        function: Option<Frame>,
        caller: Option<(Arc<str>, u64)>,
    },
}

struct Call {
    start: f64,
    end: f64,
    thread: u32,
    callee: u32,
}

#[derive(Default)]
pub struct Calls {
    calls: Vec<Call>,
    callees: Vec<Callee>,
    by_name: HashMap<String, u32>,
    key: String,
}

fn kept(text: &str) -> Arc<str> {
    text.char_indices().nth(KEPT_CHARS).map_or(text, |(end, _)| &text[..end]).into()
}

impl Callee {
    /// From `model.py(21): forward` and `train.py:7`.
    fn python(name: &str, caller: &str) -> Self {
        let function = name.split_once("): ").and_then(|(place, name)| {
            let (file, line) = place.rsplit_once('(')?;
            Some(Frame::new(kept(file), line.parse().ok()?, kept(name)))
        });
        let caller = caller.rsplit_once(':');
        let caller = caller.and_then(|(file, line)| Some((kept(file), line.parse().ok()?)));
        Self::Python { function, caller }
    }
}

impl Calls {
    /// `caller` is `None` for an operator, and may be empty for Python.
    pub fn add(&mut self, thread: u32, (start, end): (f64, f64), name: &str, caller: Option<&str>) {
        // A built-in method's name holds its object's address.
        let name = if name.starts_with("<built-in") { "" } else { name };
        self.key.clear();
        self.key.extend([name, caller.map_or("", |_| "\n"), caller.unwrap_or_default()]);
        let callee = *self.by_name.entry_ref(self.key.as_str()).or_insert_with(|| {
            let node = name.trim_start_matches("autograd::engine::evaluate_function: ");
            let operator = || Callee::Operator(kept(node));
            self.callees.push(caller.map_or_else(operator, |caller| Callee::python(name, caller)));
            self.callees.len() as u32 - 1
        });
        self.calls.push(Call { start, end, thread, callee });
    }

    /// From the inside out. Of the operators below the last Python, the outermost says the most.
    fn frames(&self, callees: impl Iterator<Item = u32>) -> Vec<Frame> {
        let (mut frames, mut operator) = (Vec::<Frame>::new(), None);
        for callee in callees {
            match &self.callees[callee as usize] {
                Callee::Operator(name) => operator = operator.or(Some(name)),
                Callee::Python { function, caller } => {
                    if let Some((outer, (file, line))) = frames.last_mut().zip(caller.as_ref())
                        && outer.file == *file
                    {
                        outer.line = *line;
                    }
                    frames.extend(function.clone());
                    operator = None;
                }
            }
        }
        frames.extend(operator.map(|name| Frame::new("".into(), 0, name.clone())));
        frames.reverse();
        frames
    }

    /// The site of each of these threads and times, which must rise.
    pub fn sites(
        mut self,
        moments: impl Iterator<Item = (u32, f64)>,
        sites: &mut Sites,
    ) -> Vec<Option<SiteId>> {
        let mut calls = std::mem::take(&mut self.calls);
        calls.sort_by(|a, b| a.start.total_cmp(&b.start).then(b.end.total_cmp(&a.end)));
        let mut calls = calls.iter().peekable();
        // By thread, from the outside in, each with a number for the whole path up to it.
        let mut open = HashMap::<u32, Vec<(&Call, Option<usize>)>>::new();
        let (mut paths, mut by_path) = (HashMap::new(), HashMap::new());
        let site = |(thread, time): (u32, f64)| {
            while let Some(call) = calls.next_if(|call| call.start <= time) {
                let stack = open.entry(call.thread).or_default();
                while stack.pop_if(|(outer, _)| outer.end < call.end).is_some() {}
                stack.push((call, None));
            }
            let stack = open.get_mut(&thread)?;
            while stack.pop_if(|(call, _)| call.end < time).is_some() {}
            let known = stack.iter().rposition(|(_, path)| path.is_some());
            let mut path = known.and_then(|at| stack[at].1);
            for (call, own) in &mut stack[known.map_or(0, |at| at + 1)..] {
                let next = paths.len();
                path = Some(*paths.entry((path, call.callee)).or_insert(next));
                *own = path;
            }
            *by_path.entry(path?).or_insert_with(|| {
                let inner = &stack[stack.len().saturating_sub(DEEPEST)..];
                sites.of_stack(self.frames(inner.iter().map(|(call, _)| call.callee)))
            })
        };
        moments.map(site).collect()
    }
}
