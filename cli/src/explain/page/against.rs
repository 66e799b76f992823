//! The page for two recordings of a job.

use maud::html;
use tightfit::ByteSize;

use super::tables::{count, sites};
use super::{document, findings};
use crate::explain::against::{Change, Difference, signed};

impl Difference<'_> {
    /// `names` are the inputs'.
    pub fn page(&self, names: [String; 2]) -> String {
        let _bar = crate::progress::bar("drawing", None);
        let row = |change: &Change| {
            // Its stack is the later one, if it is still there.
            let side = usize::from(change.keys[1].is_some());
            html! {
                tr {
                    (self.sides[side].row_head(change.keys[side].as_ref(), html! {}))
                    td { (signed(change.gain())) }
                    @for side in 0..2 {
                        td title={ "blocks: " (count(change.blocks[side])) } {
                            (ByteSize(change.bytes[side]))
                        }
                    }
                }
            }
        };
        let rest = Some(self.rest(self.changes.len())).filter(|rest| rest.blocks != [0, 0]);
        let (heads, rows) =
            (["Site", "Change", "Before", "After"], self.changes.iter().chain(&rest));
        let after = &self.sides[1];
        let body = html! {
            (findings(&self.summary(), &[], &[], &after.advice()))
            (sites("Live at the peak", &heads, rows.map(row)))
            @for ((label, name), side) in ["Before", "After"].iter().zip(&names).zip(&self.sides) {
                h2 { (label) ": " (side.headline()) }
                p { (side.summary()) }
                @for warning in &side.trace.warnings { p.quiet { "Warning: " (warning) "." } }
                (side.timeline(name))
            }
        };
        document(&names.join(" against "), after.verdict_name(), "What changed", body)
    }
}
