//! What there is to say about a process that ran under `tightfit run`, beyond its blocks.

use serde_json::{Value, json};
use tightfit::ByteSize;
use tightfit::explain::Groups;

use super::Explanation;
use crate::analysis::Key;
use crate::trace::recording::Sample;

/// How many sites a summary names for each figure.
const SITES: usize = 3;

impl Explanation<'_> {
    fn fullest(&self) -> Option<Sample> {
        self.trace.process.as_ref()?.fullest
    }

    /// What the allocator held that the job ran on.
    pub(super) fn reserved_label(&self) -> &'static str {
        if self.trace.process.is_some() { "reserved" } else { "originally reserved" }
    }

    /// Each with its label and a comment.
    pub(super) fn gpu_figures(&self) -> Vec<[String; 3]> {
        let Some(sample) = self.fullest() else { return Vec::new() };
        let whose = match sample.passed_on {
            0 => "contexts, kernels and other processes".into(),
            own => format!("with {} in this process's blocks", ByteSize(own)),
        };
        let figures = [
            ("GPU in use", sample.used, "at most, by the driver's count".into()),
            ("outside the pool", sample.outside(), whose),
        ];
        figures.map(|(label, bytes, why)| [label.into(), ByteSize(bytes).to_string(), why]).into()
    }

    pub(super) fn process_json(&self) -> Option<Value> {
        let (process, sample) = (self.trace.process.as_ref()?, self.fullest());
        Some(json!({
            "id": process.id,
            "program": process.program,
            "gpu": process.gpu,
            "peak_gpu_used_bytes": sample.map(|sample| sample.used),
            "outside_pool_bytes": sample.map(|sample| sample.outside()),
            "passed_on_bytes": sample.map(|sample| sample.passed_on),
            "never_freed": self.never_freed.as_ref().map(|groups| self.groups(groups)),
        }))
    }

    fn holders(&self, title: &str, groups: &Groups<Key>, lines: &mut Vec<String>) {
        let noun = if groups.blocks == 1 { "block" } else { "blocks" };
        lines.push(format!("{title}: {} in {} {noun}", ByteSize(groups.bytes), groups.blocks));
        for group in groups.top.iter().take(SITES) {
            lines.push(format!(
                "{:>13}  {}",
                ByteSize(group.bytes).to_string(),
                self.name(&group.key)
            ));
        }
    }

    /// A few lines, for the end of a run.
    pub fn brief(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.incident.is_some() || self.verdict_name() == "leak" {
            lines.push(format!("{}. {}", self.headline(), self.summary()));
            lines.extend(self.remarks().into_iter().take(1));
        }
        self.holders("Peak", &self.peak.groups, &mut lines);
        self.never_freed.iter().for_each(|groups| self.holders("Never freed", groups, &mut lines));
        lines.extend(self.fullest().map(|sample| {
            let [used, outside] = [sample.used, sample.outside()].map(ByteSize);
            format!("GPU in use: {used} at most, with {outside} outside the pool")
        }));
        lines.extend(self.trace.warnings.iter().map(|warning| format!("Warning: {warning}")));
        lines
    }
}
