//! What to do about a verdict, and what that would save. Core's advice comes first, and this adds what
//! only a file can tell: the site, the framework's own remedies, and whether tightfit would help.

use tightfit::explain::{Groups, Pattern, Verdict};
use tightfit::{ByteSize, mib};

use super::Explanation;
use crate::analysis::{Incident, Key};

/// With no failure, tightfit is worth a word if it saves this much, and a twentieth of what was
/// reserved.
const MIN_SAVING: u64 = mib(64);

impl Explanation<'_> {
    /// Such as "3 GiB from train.py:7 step".
    fn largest(&self, groups: &Groups<Key>) -> Option<String> {
        let group = groups.top.first()?;
        Some(match group.key {
            Key::Site(_) => format!("{} from {}", ByteSize(group.bytes), self.name(&group.key)),
            Key::Size(size) => format!("{} in blocks of {}", ByteSize(group.bytes), ByteSize(size)),
        })
    }

    fn make_room(&self, incident: &Incident, advice: &mut Vec<String>) {
        let shortage = incident.shortage;
        let live = self.largest(&incident.live(self.trace));
        advice.extend(live.map(|most| format!("The largest part of what is live is {most}.")));
        // What the step under way has taken grows with its batch.
        let pass = self
            .evidence
            .growth
            .filter(|growth| matches!(growth.pattern, Pattern::OnePass | Pattern::Lengthening));
        let base = pass.map(|growth| growth.from).or(self.history.between_steps);
        let step = base.map_or(0, |base| shortage.live.saturating_sub(base));
        if step > 0 && step / 2 + shortage.requested / 2 >= shortage.missing() {
            advice.push(format!(
                "The unfinished step holds {}: half the batch or half the length would save about {}.",
                ByteSize(step),
                ByteSize(step / 2)
            ));
        }
        if shortage.private > 0 {
            advice.push(format!(
                "Delete the graphs or pools that are no longer needed, or let graphs share one pool, \
                 which would save up to {}.",
                ByteSize(shortage.private)
            ));
        }
    }

    fn about_growth(&self, advice: &mut Vec<String>) {
        let Some((growth, kept)) = &self.history.growth else { return };
        advice.extend(self.largest(kept).map(|most| format!("The largest part is {most}.")));
        match (self.trace.is_snapshot, growth.bursts, growth.pattern) {
            (true, 1.., _) => advice.push(
                "If gc.collect() after each step levels it, it is a cycle, and \
                 torch.utils.viz._cycles.warn_tensor_cycles() finds it."
                    .into(),
            ),
            (true, 0, Pattern::Leak) => advice.push(
                "Keep a result as .item() or .detach().cpu(), and not as a tensor on the GPU."
                    .into(),
            ),
            _ => {}
        }
    }

    /// Only where the simulation shows a gain.
    fn about_tightfit(&self) -> Option<String> {
        let rerun = self.rerun.as_ref().ok()?;
        let how = if self.trace.is_snapshot { " (python -m tightfit SCRIPT)" } else { "" };
        match (&self.incident, self.evidence.verdict()) {
            (Some(incident), Verdict::Fragmented) if incident.is_recorded => {
                let device = ByteSize(self.capacity.filter(|_| rerun.fits == Some(true))?);
                Some(format!("Or run on tightfit{how}, which serves this request in {device}."))
            }
            (None, Verdict::Fragmented | Verdict::IdleCache | Verdict::Healthy) => {
                // Without a history, the simulation never sees what made the holes.
                let was = self.peak.most_reserved.filter(|_| self.history.steps > 0)?;
                let saved = was.saturating_sub(rerun.peak_reserved);
                (saved >= MIN_SAVING.max(was / 20))
                    .then(|| format!("On tightfit{how} it would reserve {} less.", ByteSize(saved)))
            }
            _ => None,
        }
    }

    /// In sentences, the most useful first.
    pub(super) fn advice(&self) -> Vec<String> {
        let mut advice = vec![format!("{}.", self.evidence.advice())];
        let (trace, verdict) = (self.trace, self.evidence.verdict());
        // Segments mean that the advice is for PyTorch's own allocator, as it was set up.
        let is_original = self.evidence.shortage.is_none_or(|shortage| shortage.ruling.is_none());
        let is_torch = trace.segments.is_some() && is_original;
        let is_foreign = self.incident.as_ref().is_some_and(|known| known.whose.is_some());
        match (verdict, &self.incident) {
            (Verdict::Full, Some(incident)) => self.make_room(incident, &mut advice),
            (Verdict::Undecided, Some(_)) => advice.push("Give --limit, with its size.".into()),
            (Verdict::Leak | Verdict::Undecided, _) => self.about_growth(&mut advice),
            (Verdict::Fragmented, Some(Incident { whose: Some(whose), .. })) => {
                advice = vec![whose.advice()];
            }
            (Verdict::IdleCache, _) if is_torch => advice.push(
                "torch.cuda.empty_cache() does that. PyTorch does it itself before it fails, so the \
                 cache only harms other programs and libraries on the GPU."
                    .into(),
            ),
            _ => {}
        }
        if verdict == Verdict::Fragmented && is_torch && !trace.is_expandable && !is_foreign {
            advice.push(
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True is such an allocator.".into(),
            );
        }
        advice.extend(self.about_tightfit());
        if is_torch && self.incident.is_none() && trace.early == trace.ops.len() {
            advice.push(
                "For a history, call torch.cuda.memory._record_memory_history() early in the job."
                    .into(),
            );
        }
        advice
    }
}
