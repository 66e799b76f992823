//! An explanation as one HTML file that needs no other.
//!
//! All words, figures and stacks are in the markup, which `maud` escapes, so they need no script.
//! The script draws the charts, from data that is packed into an attribute of each.

mod against;
mod charts;
mod diagnosis;
mod marks;
mod tables;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Explanation;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
const SCRIPT: &str = concat!(
    include_str!("common.js"),
    include_str!("plot.js"),
    include_str!("timeline.js"),
    include_str!("map.js"),
    include_str!("main.js"),
);

/// `name` is the input's, and `verdict` is the class that colours the headline.
fn document(name: &str, verdict: &str, headline: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { (name) ": " (headline) }
                style { (PreEscaped(include_str!("page.css"))) }
                noscript { style { ".scripted { display: none }" } }
            }
            body {
                main {
                    p.quiet { "tightfit explain · " span #name { (name) } }
                    h1 class={ "verdict " (verdict) } { (headline) }
                    (body)
                }
                div #tip hidden {}
                div #status .spoken role="status" {}
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    };
    page.into_string()
}

/// What follows the headline.
fn findings(summary: &str, remarks: &[String], warnings: &[String]) -> Markup {
    html! {
        p.summary { (summary) }
        div.remarks.quiet {
            @if !remarks.is_empty() { p { (remarks.join(" ")) } }
            @for warning in warnings { p { "Warning: " (warning) "." } }
        }
    }
}

fn advice(steps: &[String]) -> Markup {
    html! {
        @if !steps.is_empty() {
            div.advice {
                h2 { "What to do" }
                ul { @for step in steps { li { (step) } } }
            }
        }
    }
}

/// Each figure has a label, a value and a comment.
fn cards(figures: &[[String; 3]]) -> Markup {
    html! {
        dl.cards {
            @for [label, value, comment] in figures {
                div { dt { (label) } dd { (value) small { (comment) } } }
            }
        }
    }
}

/// A key to the colour that `class` names in the style sheet.
fn swatch(class: &str) -> Markup {
    html! { span class={ "swatch " (class) } {} }
}

impl Explanation<'_> {
    /// `name` is the input's.
    pub fn page(&self, name: &str) -> String {
        let _bar = crate::progress::bar("drawing", None);
        let (peak, others): (Vec<_>, Vec<_>) =
            self.tables().partition(|(_, groups)| std::ptr::eq(*groups, &self.peak.groups));
        let body = html! {
            (findings(&self.summary(), &self.remarks(), &self.trace.warnings))
            (advice(&self.advice()))
            (cards(&self.figures()))
            (self.timeline("Memory over time"))
            // What grew belongs to the timeline, and the peak's table is the key to the map.
            @for (title, groups) in others { (self.table(title, groups)) }
            (self.address_map())
            @for (title, groups) in peak { (self.table(title, groups)) }
        };
        document(name, self.verdict_name(), self.headline(), body)
    }
}
