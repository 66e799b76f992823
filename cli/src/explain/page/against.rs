//! The page for `--against`: what changed by site, both verdicts, and both timelines on one scale.

use std::cmp::Ordering;

use maud::{Markup, html};
use tightfit::ByteSize;

use super::tables::{count, plain_head, sites};
use super::{advice, document, findings};
use crate::analysis::Key;
use crate::explain::against::{Change, Difference, signed};

const SIDES: [&str; 2] = ["Before", "After"];

impl Difference<'_> {
    /// `widest` is the gain or loss whose bar is drawn in full.
    fn row(&self, change: &Change, widest: u64) -> Markup {
        let name = if change.keys == [None; 2] { "all others".into() } else { self.name(change) };
        let name = html! { span.name { (name) } };
        let latest =
            self.sides.iter().zip(change.keys).rev().find_map(|(side, key)| Some((side, key?)));
        let share = 100.0 * change.gain().unsigned_abs() as f64 / widest.max(1) as f64;
        html! {
            tr {
                @match latest {
                    Some((side, Key::Site(site))) => th scope="row" { (side.stack(site, name)) },
                    _ => (plain_head(name)),
                }
                td.change.more[change.gain() > 0].less[change.gain() < 0] {
                    (signed(change.gain()))
                    span.bar style=(format!("width: {share:.1}%")) {}
                }
                @for side in 0..2 {
                    td {
                        (ByteSize(change.bytes[side]))
                        @let blocks = change.blocks[side];
                        small { (count(blocks)) " block" @if blocks != 1 { "s" } }
                    }
                }
            }
        }
    }

    fn changes(&self) -> Markup {
        let rest = Some(self.rest(self.changes.len())).filter(|rest| rest.blocks != [0, 0]);
        let all = || self.changes.iter().chain(&rest);
        let widest = all().map(|change| change.gain().unsigned_abs()).max().unwrap_or(0);
        let heads = ["Site or size", "Change", SIDES[0], SIDES[1]];
        sites("What changed at the peak", &heads, all().map(|change| self.row(change, widest)))
    }

    /// `names` are those of the inputs.
    pub fn page(&self, names: [String; 2]) -> String {
        let _bar = crate::progress::bar("drawing", None);
        let gain = self.rest(0).gain();
        let amount = ByteSize(gain.unsigned_abs());
        let (tone, headline) = match gain.cmp(&0) {
            Ordering::Less => ("healthy", format!("The peak fell by {amount}")),
            Ordering::Equal => ("undecided", "The peak did not change".into()),
            Ordering::Greater => ("", format!("The peak rose by {amount}")),
        };
        let sides = || SIDES.into_iter().zip(&names).zip(&self.sides);
        let body = html! {
            p { (self.summary()) }
            div.sides {
                @for ((label, name), side) in sides() {
                    div.side {
                        p.quiet { (label) " · " (name) }
                        h2 class={ "verdict " (side.verdict_name()) } { (side.headline()) }
                        (findings(&side.summary(), &side.remarks(), &side.trace.warnings))
                        dl {
                            @for [label, value, comment] in side.figures() {
                                div { dt { (label) } dd title=(comment) { (value) } }
                            }
                        }
                    }
                }
            }
            (advice(&self.sides[1].advice()))
            (self.changes())
            @for ((label, _), side) in sides() {
                (side.timeline(&format!("{label}: memory over time")))
            }
        };
        document(&names.join(" against "), tone, &headline, body)
    }
}
