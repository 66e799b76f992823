//! An explanation in words. The page shows the same ones.

use std::fmt;

use tightfit::ByteSize;
use tightfit::explain::{Groups, Growth};

use super::Explanation;
use crate::analysis::Key;

/// Of a table on a terminal.
const ROWS: usize = 10;

impl Explanation<'_> {
    pub(super) fn headline(&self) -> &'static str {
        self.evidence.headline()
    }

    /// What the verdict rests on.
    pub(super) fn summary(&self) -> String {
        let whose = self.incident.as_ref().and_then(|incident| incident.whose.as_ref());
        match whose {
            Some(whose) => format!("{} {}", self.evidence.figures(), whose.remark(self.trace)),
            None => self.evidence.figures(),
        }
    }

    /// A place, in words that cannot be taken for a line of source.
    pub(super) fn within_file(&self, place: &str) -> String {
        let format = self.trace.format;
        let (place, pass) = place.split_at(place.find(',').unwrap_or(place.len()));
        match place.starts_with(format.unit()) {
            true => format!("{place} of {}{pass}", format.source()),
            false => format!("{place}{pass}"),
        }
    }

    pub(super) fn name(&self, key: &Key) -> String {
        match *key {
            Key::Site(site) => self.trace.site(site).to_string(),
            Key::Size(size) if self.trace.is_snapshot || self.trace.process.is_some() => {
                format!("{} each, no call stack", ByteSize(size))
            }
            Key::Size(size) => format!("{} each", ByteSize(size)),
        }
    }

    /// Those that have rows, with their titles. The peak's comes first.
    pub(super) fn tables(&self) -> impl Iterator<Item = (&'static str, &Groups<Key>)> {
        let kept = self.history.growth.iter().map(|(_, kept)| (Growth::TITLE, kept));
        let all = [("Live at the peak", &self.peak.groups)].into_iter().chain(kept);
        let all = all.chain(self.never_freed.iter().map(|groups| ("Never freed", groups)));
        all.filter(|(_, groups)| groups.blocks > 0)
    }

    /// What there is to say about the failure, beyond the verdict.
    pub(super) fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(incident) = &self.incident {
            let verb = if incident.is_recorded { "failed" } else { "would fail" };
            let site = incident.site.map(|site| format!(", from {}", self.trace.site(site)));
            remarks.push(format!(
                "The request {verb} at {}{}.",
                self.within_file(&incident.place),
                site.unwrap_or_default()
            ));
            if self.capacity.is_none() {
                let unknown = "The file does not show how much the job could have: give --limit.";
                remarks.push(unknown.into());
            }
        }
        if let Some((at, last)) = self.trace.refusals().next_back() {
            let count = self.trace.refusals().count();
            let is_explained = self.incident.as_ref().is_some_and(|known| known.is_recorded);
            if count > 1 || !is_explained {
                let (size, place) =
                    (ByteSize(last.size), self.within_file(&self.trace.place(last.line)));
                remarks.push(format!(
                    "Failed requests in the file: {count}. The last is for {size}, at {place}."
                ));
            }
            if is_explained && self.trace.ops[at..].iter().any(|op| !op.is_free) {
                remarks.push("The job went on allocating after it.".into());
            }
        }
        remarks
    }

    /// Each with its label and a comment.
    pub(super) fn figures(&self) -> Vec<[String; 3]> {
        let (walk, mut figures) = (&self.peak.walk, Vec::new());
        let mut add = |label: &str, bytes, comment: String| {
            figures.push([label.into(), ByteSize(bytes).to_string(), comment]);
        };
        let times = |bytes: u64| match walk.requested {
            0 => "with nothing requested".into(),
            peak => format!("{:.2} times requested", bytes as f64 / peak as f64),
        };
        if let Some(capacity) = self.capacity {
            add("device", capacity, "that the job can have".into());
        }
        let blocks = self.peak.groups.blocks;
        let noun = if blocks == 1 { "block" } else { "blocks" };
        add("peak requested", walk.requested, format!("in {blocks} {noun}"));
        if walk.pending > 0 {
            add("pending frees", walk.pending, "of the peak".into());
        }
        if let Some(trapped) = self.peak.trapped {
            add("holes", trapped, "between blocks, at the peak".into());
        }
        if let Some(reserved) = self.peak.most_reserved {
            add(self.reserved_label(), reserved, times(reserved));
        }
        match &self.rerun {
            Ok(rerun) => add("tightfit reserves", rerun.peak_reserved, times(rerun.peak_reserved)),
            Err(why) if why.is_empty() => {}
            Err(why) => figures.push(["tightfit".into(), "not run".into(), why.clone()]),
        }
        if let Some(fits) = self.rerun.as_ref().ok().and_then(|rerun| rerun.fits) {
            let has_failed = self.trace.refusals().next().is_some();
            figures.push([
                "tightfit on the device".into(),
                if fits { "fits" } else { "does not fit" }.into(),
                if has_failed { "with the failed request" } else { "on a simulated GPU" }.into(),
            ]);
        }
        figures.extend(self.gpu_figures());
        figures
    }
}

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.\n{}", self.headline(), self.summary())?;
        self.remarks().iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
        writeln!(f, "\nWhat to do:")?;
        self.advice().iter().try_for_each(|advice| writeln!(f, "- {advice}"))?;
        for [label, value, comment] in self.figures() {
            write!(f, "\n{label:<24}{value} ({comment})")?;
        }
        for (title, groups) in self.tables() {
            write!(f, "\n\n{title}:")?;
            groups.write_table(f, ROWS, |key| self.name(key))?;
        }
        Ok(())
    }
}
