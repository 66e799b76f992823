//! The peak and the failure. A column of the timeline may hold more than their moment, so they
//! carry their own figures.

use maud::{Markup, html};
use serde_json::{Value, json};
use tightfit::ByteSize;

use crate::analysis::Walk;
use crate::explain::Explanation;
use crate::trace::{SiteId, Trace};

/// A moment that is marked on the timeline, with its exact figures.
pub struct Mark {
    /// Its first letter is the key that goes there.
    name: &'static str,
    label: String,
    title: String,
    /// Counted from the start of the history. One more than there are is the end.
    operation: usize,
    /// What was requested then, and what a failed request asked for on top.
    level: u64,
    request: u64,
    facts: Vec<(&'static str, String)>,
    /// Of the request that reached the peak, or failed.
    site: Option<SiteId>,
}

impl Mark {
    pub fn data(&self, trace: &Trace) -> Value {
        json!({
            "name": self.name,
            "label": self.label,
            "title": self.title,
            "operation": self.operation,
            "level": self.level,
            "request": self.request,
            "facts": self.facts,
            "site": self.site.map(|site| trace.site(site).to_string()),
        })
    }
}

/// Those that are known.
fn facts(all: &[(&'static str, Option<u64>)]) -> Vec<(&'static str, String)> {
    all.iter().filter_map(|&(name, bytes)| Some((name, ByteSize(bytes?).to_string()))).collect()
}

impl Explanation<'_> {
    fn peak_mark(&self) -> Mark {
        let (trace, walk) = (self.trace, &self.peak.walk);
        let operation = walk.done.saturating_sub(trace.early);
        let place = match operation {
            0 => "the start".into(),
            _ => self.within_file(&trace.place_of(walk.done - 1)),
        };
        Mark {
            name: "peak",
            label: format!("peak: {}", ByteSize(walk.requested)),
            title: format!("The peak, at {place}"),
            operation,
            level: walk.requested,
            request: 0,
            facts: facts(&[
                ("requested", Some(walk.requested)),
                ("pending frees", Some(walk.pending).filter(|bytes| *bytes > 0)),
                (self.reserved_label(), walk.reserved()),
            ]),
            site: (operation > 0).then(|| trace.site_of(walk.done - 1)).flatten(),
        }
    }

    fn failure_mark(&self) -> Option<Mark> {
        let (trace, incident) = (self.trace, self.incident.as_ref()?);
        let shortage = incident.shortage;
        let reserved =
            self.peak.most_reserved.and_then(|_| Walk::at(trace, incident.position).reserved());
        let what = if incident.is_recorded { "The failure" } else { "Where it would fail" };
        Some(Mark {
            name: "failure",
            label: format!("failure: +{}", ByteSize(shortage.requested)),
            title: format!("{what}, at {}", self.within_file(&incident.place)),
            operation: (incident.done + 1).saturating_sub(trace.early),
            level: shortage.live + shortage.pending,
            request: shortage.requested,
            facts: facts(&[
                ("asked for", Some(shortage.requested)),
                ("live", Some(shortage.live)),
                ("pending frees", Some(shortage.pending).filter(|bytes| *bytes > 0)),
                (self.reserved_label(), reserved),
                ("largest free block", shortage.largest_free_block),
                ("device", self.capacity),
            ]),
            site: incident.site,
        })
    }

    pub(super) fn marks(&self) -> Vec<Mark> {
        [self.peak_mark()].into_iter().chain(self.failure_mark()).collect()
    }

    /// The card below the timeline.
    pub(super) fn moment(&self, mark: &Mark) -> Markup {
        html! {
            div class={ "moment " (mark.name) } {
                div.title {
                    h3 { (mark.title) }
                    button.scripted type="button" data-mark=(mark.name)
                        aria-label={ "Zoom to the " (mark.name) } { "Zoom" }
                }
                dl { @for (name, value) in &mark.facts { div { dt { (name) } dd { (value) } } } }
                @if let Some(site) = mark.site {
                    (self.stack(site, html! { "By " (self.trace.site(site)) }))
                }
            }
        }
    }
}
