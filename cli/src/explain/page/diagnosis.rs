//! The page for the text of an error, which shows one moment and so has no charts to draw.

use maud::{Markup, html};
use tightfit::ByteSize;

use super::tables::{figures_of, plain_head, rows, sites};
use super::{advice, cards, document, findings, swatch};
use crate::pasted::Diagnosis;

impl Diagnosis {
    /// One bar of the device's parts, or nothing if there is just one.
    fn division(&self) -> Markup {
        let shares = self.shares();
        html! {
            @if shares.len() > 1 {
                section.chart {
                    h2 { "Who had the memory" }
                    div.parts aria-hidden="true" {
                        @for (at, (_, bytes)) in shares.iter().enumerate() {
                            span class={ "c" (at) } style={ "flex-grow: " (bytes) } {}
                        }
                    }
                    div.legend {
                        @for (at, (name, bytes)) in shares.iter().enumerate() {
                            span { (swatch(&format!("c{at}"))) (name) ": " (ByteSize(*bytes)) }
                        }
                    }
                }
            }
        }
    }

    /// `name` is the input's.
    pub fn page(&self, name: &str) -> String {
        let groups = self.groups();
        let row = |(size, blocks, bytes): (Option<&u64>, u64, u64)| {
            let name = size.map_or("all others".into(), |size| format!("{} each", ByteSize(*size)));
            let head = plain_head(html! { (name) });
            html! { tr { (head) (figures_of(blocks, bytes, groups.bytes)) } }
        };
        let heads = ["Size", "Blocks", "Memory", "Share"];
        let body = html! {
            (findings(&self.summary(), &self.remarks(), self.warnings()))
            (advice(&self.advice()))
            (cards(&self.figures()))
            (self.division())
            @if groups.blocks > 0 { (sites("Live at the failure", &heads, rows(&groups).map(row))) }
        };
        document(name, self.verdict_name(), self.headline(), body)
    }
}
