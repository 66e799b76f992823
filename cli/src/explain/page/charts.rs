//! The page's two charts: their keys and controls, and the data that the script draws them from.

use std::collections::HashMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use maud::{Markup, html};
use serde_json::{Value, json};
use tightfit::ByteSize;

use super::marks::Mark;
use super::swatch;
use crate::explain::timeline::{Column, Timeline};
use crate::explain::{Explanation, map};
use crate::trace::SiteId;

/// Of packed data for a timeline. A history that needs more gets fewer columns.
const TIMELINE_BYTES: usize = 1_000_000;
/// Of the names of sites in it, before packing. Sites that appear later go unnamed.
const NAME_BYTES: usize = 200_000;

/// The key in the data and the style sheet, the name, whether it is filled, and its value.
type Series = (&'static str, &'static str, bool, fn(&Column) -> u64);
const SERIES: [Series; 4] = [
    ("most", "requested", true, |column| column.most),
    ("pending", "pending frees", true, |column| column.pending),
    ("reserved", "originally reserved", false, |column| column.reserved),
    ("tightfit", "tightfit reserves", false, |column| column.tightfit),
];

/// JSON, in gzip, in Base64. A job repeats itself, so its history packs well.
fn packed(data: &Value) -> String {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(3));
    let bytes = gzip.write_all(data.to_string().as_bytes()).and_then(|()| gzip.finish());
    BASE64_STANDARD.encode(bytes.expect("a vector takes any bytes"))
}

/// Differences repeat from step to step where the values do not.
fn differences(columns: &[Column], value: impl FnMut(&Column) -> u64) -> String {
    let (mut text, mut last) = (String::new(), 0);
    for value in columns.iter().map(value).map(i128::from) {
        text += &(value - std::mem::replace(&mut last, value)).to_string();
        text.push(',');
    }
    text.pop();
    text
}

impl Explanation<'_> {
    fn timeline_data(&self, timeline: &Timeline, series: &[Series], marks: &[Mark]) -> String {
        let (trace, columns) = (self.trace, &timeline.columns);
        let (mut names, mut numbers, mut bytes) = (Vec::new(), HashMap::new(), 0);
        let mut number = |site: SiteId| {
            *numbers.entry(site).or_insert_with(|| {
                if bytes > NAME_BYTES {
                    return 0;
                }
                let name = trace.site(site).to_string();
                bytes += name.len();
                names.push(name);
                names.len() as u64
            })
        };
        let mut texts = json!({
            "line": differences(columns, |column| column.line.into()),
            "spread": differences(columns, |column| column.most - column.least),
            "site": differences(columns, |column| column.site.map_or(0, &mut number)),
        });
        for (key, .., value) in series {
            texts[key] = differences(columns, value).into();
        }
        let describe = |one: &Series| json!({ "key": one.0, "name": one.1, "isArea": one.2 });
        packed(&json!({
            "operations": trace.ops.len() - trace.early,
            "stride": timeline.stride,
            "unit": trace.format.unit(),
            "source": trace.format.source(),
            "capacity": self.capacity,
            "series": series.iter().map(describe).collect::<Vec<_>>(),
            "columns": texts,
            "sites": names,
            "marks": marks.iter().map(|mark| mark.data(trace)).collect::<Vec<_>>(),
        }))
    }

    /// Nothing for a file without a history, where a flat line would say that memory is level.
    pub(super) fn timeline(&self, title: &str) -> Markup {
        if self.trace.ops.len() == self.trace.early && self.trace.refusals().next().is_none() {
            return html! {};
        }
        let tightfit = self.rerun.as_ref().map_or(&[][..], |rerun| &rerun.reserved);
        let mut timeline = Timeline::of(self.trace, tightfit);
        let is_shown = |(key, .., value): &Series| {
            *key == "most" || timeline.columns.iter().any(|column| value(column) > 0)
        };
        let mut series: Vec<Series> = SERIES.into_iter().filter(is_shown).collect();
        let reserved = series.iter_mut().find(|(key, ..)| *key == "reserved");
        reserved.into_iter().for_each(|(_, name, ..)| *name = self.reserved_label());
        let marks = self.marks();
        let data = loop {
            let data = self.timeline_data(&timeline, &series, &marks);
            match data.len().div_ceil(TIMELINE_BYTES) {
                1 => break data,
                factor => timeline.coarsen(factor),
            }
        };
        html! {
            section.timeline data-packed=(data) {
                div.chart {
                    div.title {
                        h2 { (title) }
                        div.legend.scripted {
                            @for (key, name, ..) in series { span { (swatch(key)) (name) } }
                        }
                    }
                    noscript { p.quiet { "The charts need JavaScript. All else is here." } }
                    (timeline_frame(title, marks.len() > 1))
                }
                div.moments { @for mark in &marks { (self.moment(mark)) } }
            }
        }
    }

    /// Nothing, if the file has no addresses or nothing lay at them.
    pub(super) fn address_map(&self) -> Markup {
        let has_addresses = self.trace.format.has_addresses();
        let cells = if has_addresses { map::cells(&self.peak) } else { Vec::new() };
        if cells.is_empty() {
            return html! {};
        }
        let has_segments = self.trace.segments.is_some();
        let sum = |part: fn(&map::Cell) -> u64| cells.iter().map(part).fold(0, u64::saturating_add);
        let (holes, idle) = (sum(map::Cell::holes), sum(|cell| cell.idle));
        let data = packed(&json!({ "hasSegments": has_segments, "cells": cells }));
        html! {
            section.map.chart.scripted data-packed=(data) {
                div.title {
                    h2 { "Address map of the original run, at the peak" }
                    div.legend {
                        @if has_segments {
                            span { (swatch("hole")) "holes: " (ByteSize(holes)) }
                            @if idle > 0 {
                                span { (swatch("idle")) "empty segments: " (ByteSize(idle)) }
                            }
                            span { (swatch("edge")) "new segment" }
                        } @else {
                            span { (swatch("hole")) "between blocks" }
                            span { (swatch("edge")) "jump in addresses" }
                        }
                        @if cells.iter().any(|cell| cell.pending) {
                            span { (swatch("hatched")) "pending free" }
                        }
                    }
                }
                svg.plot tabindex="0" role="application"
                    aria-label="Address map. Arrow keys read it, and Enter opens a stack." {}
                p.quiet {
                    "Where the job's own allocator put the blocks, not where a replay would. "
                    "Colours are those of the table below."
                }
                p.quiet.help {
                    span.by-mouse {
                        "Click a block to pin its details. Keys: " kbd { "arrows" } " read, "
                        kbd { "Enter" } " opens the stack."
                    }
                    span.by-touch { "Tap a block for its details." }
                }
            }
        }
    }
}

/// The empty chart, with its buttons and its help.
fn timeline_frame(title: &str, has_failure: bool) -> Markup {
    let buttons = [
        ("earlier", "←", "Earlier"),
        ("later", "→", "Later"),
        ("out", "−", "Zoom out"),
        ("in", "+", "Zoom in"),
        ("all", "All", "Show all"),
    ];
    html! {
        div.scripted {
            div.title {
                span.range.quiet role="status" {}
                div.buttons {
                    @for (action, text, label) in buttons {
                        button type="button" data-zoom=(action) aria-label=(label) title=(label) {
                            (text)
                        }
                    }
                }
            }
            div.axes {
                svg.plot tabindex="0" role="application"
                    aria-label={ (title) ". Arrow keys read it, and plus and minus zoom." } {}
                p.quiet { "operations: allocations and frees, in order" }
                svg.overview viewBox="0 0 1 1" preserveAspectRatio="none" aria-hidden="true" {
                    path.area.most {}
                    rect height="1" {}
                }
            }
            p.quiet.help {
                span.by-mouse {
                    "Drag to zoom, click to pin. Keys: " kbd { "←" } " " kbd { "→" } " read, "
                    kbd { "+" } " " kbd { "−" } " zoom, " kbd { "0" } " all, "
                    kbd { "Shift" } " selects and " kbd { "Enter" } " zooms to it, "
                    kbd { "P" } " peak, " @if has_failure { kbd { "F" } " failure, " }
                    kbd { "Esc" } " closes."
                }
                span.by-touch { "Tap to read. Drag or pinch to zoom." }
            }
        }
    }
}
