//! An explanation for programs. Every key is always there, and is null where it does not apply.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tightfit::explain::{Groups, Pattern, Verdict};

use super::Explanation;
use crate::analysis::Key;

fn pattern_name(pattern: Pattern) -> &'static str {
    match pattern {
        Pattern::Leak => "leak",
        Pattern::Piles => "piles",
        Pattern::Slight => "slight",
        Pattern::OnePass => "one_pass",
        Pattern::Lengthening => "lengthening",
        Pattern::Irregular => "irregular",
    }
}

impl Explanation<'_> {
    pub(super) fn verdict_name(&self) -> &'static str {
        match self.evidence.verdict() {
            Verdict::NeverFits => "never_fits",
            Verdict::Full => "full",
            Verdict::Fragmented => "fragmented",
            Verdict::PendingFrees => "pending_frees",
            Verdict::IdleCache => "idle_cache",
            Verdict::Leak => "leak",
            Verdict::Healthy => "healthy",
            _ => "undecided",
        }
    }

    /// The last one, with neither a site nor a size, is all the others.
    pub(super) fn groups(&self, groups: &Groups<Key>) -> Vec<Value> {
        let row = |key, (blocks, bytes): (u64, u64)| {
            let (site, size) = match key {
                Some(Key::Site(site)) => (Some(self.trace.site(site).to_string()), None),
                Some(Key::Size(size)) => (None, Some(size)),
                None => (None, None),
            };
            json!({ "site": site, "block_bytes": size, "blocks": blocks, "bytes": bytes })
        };
        let rest = Some(groups.rest(groups.top.len())).filter(|(blocks, _)| *blocks > 0);
        let top = groups.top.iter().map(|group| row(Some(group.key), (group.blocks, group.bytes)));
        top.chain(rest.map(|rest| row(None, rest))).collect()
    }
}

impl Serialize for Explanation<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let failure = self.incident.as_ref().map(|incident| {
            json!({
                "recorded": incident.is_recorded,
                "place": incident.place,
                "site": incident.site.map(|site| self.trace.site(site).to_string()),
                "requested_bytes": incident.shortage.requested,
                "live_bytes": incident.shortage.live,
                "pending_bytes": incident.shortage.pending,
                "largest_free_block_bytes": incident.shortage.largest_free_block,
            })
        });
        let growth = self.history.growth.as_ref().map(|(growth, kept)| {
            json!({
                "pattern": pattern_name(growth.pattern),
                "from_bytes": growth.from,
                "to_bytes": growth.to,
                "rises": growth.rises,
                "bursts": growth.bursts,
                "kept": self.groups(kept),
            })
        });
        let advice = self.advice();
        let rerun = self.rerun.as_ref().ok();
        let report = json!({
            "verdict": self.verdict_name(),
            "summary": format!("{}. {} {}", self.headline(), self.summary(), advice.join(" ")),
            "advice": advice,
            "steps": self.history.steps,
            "device_bytes": self.capacity,
            "failure": failure,
            "failed_requests": self.trace.refusals().count(),
            "growth": growth,
            "peak_requested_bytes": self.peak.walk.requested,
            "pending_at_peak_bytes": self.peak.walk.pending,
            "holes_at_peak_bytes": self.peak.trapped,
            "live_at_peak": self.groups(&self.peak.groups),
            "original_peak_reserved_bytes": self.peak.most_reserved,
            "tightfit_peak_reserved_bytes": rerun.map(|rerun| rerun.peak_reserved),
            "tightfit_fits": rerun.and_then(|rerun| rerun.fits),
            "blocks_before_history": self.trace.early,
            "process": self.process_json(),
            "warnings": self.trace.warnings,
        });
        report.serialize(serializer)
    }
}
