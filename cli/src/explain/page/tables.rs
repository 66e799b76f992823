//! The page's tables of sites, with a stack to open under each.

use maud::{Markup, html};
use tightfit::ByteSize;
use tightfit::explain::Groups;

use super::swatch;
use crate::analysis::Key;
use crate::explain::Explanation;
use crate::trace::SiteId;

/// Of markup for one stack. Only hundreds of frames with long names need more.
const STACK_BYTES: usize = 64 << 10;

/// With a comma between thousands.
pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// As many of these as fit in half of a stack's room.
fn half(frames: impl Iterator<Item = Markup>) -> Vec<Markup> {
    let within = |bytes: &mut usize, frame: Markup| {
        *bytes += frame.0.len();
        (*bytes <= STACK_BYTES / 2).then_some(frame)
    };
    frames.scan(0, within).collect()
}

impl Explanation<'_> {
    /// A stack that is too long loses its middle, where the reader may have cut it already.
    pub(super) fn stack(&self, site: SiteId, summary: Markup) -> Markup {
        let stack = &self.trace.site(site).stack;
        let frame = |at: usize| html! { li.own[stack[at].is_own()] value=(at + 1) { (stack[at]) } };
        let inner = half((0..stack.len()).map(frame));
        let outer = half((inner.len()..stack.len()).rev().map(frame));
        let missing = stack.len() - inner.len() - outer.len();
        html! {
            details {
                summary { (summary) }
                div.stack {
                    div.title {
                        span.quiet { "One of the site's stacks, from the inside out" }
                        button.copy.scripted type="button" { "Copy" }
                    }
                    ol {
                        @for frame in &inner { (frame) }
                        @if missing > 0 { li.gap { "… at least " (missing) " frames left out" } }
                        @for frame in outer.iter().rev() { (frame) }
                    }
                }
            }
        }
    }

    /// The head of a group's row. It opens to a stack if the group has one.
    fn row_head(&self, key: Option<&Key>, swatch: Markup) -> Markup {
        let name = key.map_or("all others".into(), |key| self.name(key));
        let label = html! { (swatch) span.name { (name) } };
        match key {
            Some(Key::Site(site)) => html! { th scope="row" { (self.stack(*site, label)) } },
            _ => plain_head(label),
        }
    }

    /// A group has the colour of its blocks in the address map, in whichever table it stands.
    pub(super) fn table(&self, title: &str, groups: &Groups<Key>) -> Markup {
        let has_sites = groups.top.iter().any(|group| matches!(group.key, Key::Site(_)));
        let row = |(key, blocks, bytes): (Option<&Key>, u64, u64)| {
            let rank = self.peak.groups.top.iter().position(|group| Some(&group.key) == key);
            let rank = rank.map_or("others".into(), |rank| rank.to_string());
            html! {
                tr data-row=(rank) {
                    (self.row_head(key, swatch(&format!("others c{rank}"))))
                    (figures_of(blocks, bytes, groups.bytes))
                }
            }
        };
        let heads = [if has_sites { "Site" } else { "Size" }, "Blocks", "Memory", "Share"];
        sites(title, &heads, rows(groups).map(row))
    }
}

/// The key, the blocks and the bytes of each group. A last one without a key is all the others.
pub fn rows<K>(groups: &Groups<K>) -> impl Iterator<Item = (Option<&K>, u64, u64)> {
    let (blocks, bytes) = groups.rest(groups.top.len());
    let top = groups.top.iter().map(|group| (Some(&group.key), group.blocks, group.bytes));
    top.chain((blocks > 0).then_some((None, blocks, bytes)))
}

/// The head of a row that has no stack. It takes the focus as those with one do.
pub fn plain_head(label: Markup) -> Markup {
    html! { th scope="row" { div tabindex="0" { (label) } } }
}

/// The cells for a group's blocks, its bytes and their share of `all`.
pub fn figures_of(blocks: u64, bytes: u64, all: u64) -> Markup {
    html! {
        td { (count(blocks)) }
        td title={ (count(bytes)) " bytes" } { (ByteSize(bytes)) }
        td { (format!("{:.1}%", 100.0 * bytes as f64 / all.max(1) as f64)) }
    }
}

/// A section with a table whose first column is a name of any length.
pub fn sites(title: &str, heads: &[&str], rows: impl Iterator<Item = Markup>) -> Markup {
    html! {
        section {
            h2 { (title) }
            table.sites aria-label=(title) {
                thead { tr { @for head in heads { th scope="col" { (head) } } } }
                tbody { @for row in rows { (row) } }
            }
        }
    }
}
