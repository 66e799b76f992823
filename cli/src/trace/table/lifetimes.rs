//! Reads a table of lifetimes: a row for each block, with its start, its end and its size.
//!
//! A block is gone at its end, so one that starts then may take its place. One that ends as it starts
//! is live for that moment.

use tightfit::ByteSize;

use super::numbers::{size, time};
use super::{Builder, Format, Layout, Table, Text};
use crate::trace::build::Event;

pub(super) const LAYOUT: Layout = Layout {
    format: Format::Lifetimes,
    columns: &[
        &["Start", "lower", "begin", "start_time", "alloc_time"],
        &["End", "upper", "stop", "end_time", "free_time"],
        &["Size", "bytes", "size_bytes"],
    ],
};

/// How a spreadsheet labels its sums, which would pass for one more block.
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "subtotal"];

/// In the order in which they take place at one time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    End,
    Start,
    EndAtOnce,
}

struct Moment {
    time: f64,
    size: u64,
    line: u32,
    edge: Edge,
}

/// The peak as it is read here, and the peak if a block were still live at its end.
fn peaks(moments: &[Moment]) -> (u128, u128) {
    let (mut live, mut peaks) = (0, (0, 0));
    for now in moments.chunk_by(|a, b| a.time == b.time) {
        let sum = |edge| now.iter().filter(|m| m.edge == edge).map(|m| u128::from(m.size)).sum();
        let [ended, started, brief]: [u128; 3] = [Edge::End, Edge::Start, Edge::EndAtOnce].map(sum);
        peaks = (peaks.0.max(live - ended + started), peaks.1.max(live + started));
        live = live + started - ended - brief;
    }
    peaks
}

pub fn read(table: &mut Table, text: Text<'_>, builder: &mut Builder) -> Result<(), String> {
    let (limits, mut moments, mut origin) = (text.limits, Vec::new(), None);
    table.each_row(text, builder, |table, builder, line| {
        if table.row.fields().any(|cell| TOTALS.iter().any(|word| cell.eq_ignore_ascii_case(word)))
        {
            builder.warn("a row of totals was left out".into());
            return Ok(());
        }
        let (start, size) = (table.field(0)?, size(table.field(2)?)?);
        let origin = *origin.get_or_insert_with(|| start.parse().unwrap_or(0));
        let time = |column, text| time(column, text, origin, table.row.delimiter == b';');
        let start = time("Start", start)?;
        let end = table.cell(1).filter(|end| !end.eq_ignore_ascii_case("inf"));
        match end.map(|end| time("End", end)).transpose()? {
            Some(end) if end < start => return Err("the block ends before it starts".into()),
            Some(time) => {
                let edge = if time == start { Edge::EndAtOnce } else { Edge::End };
                moments.push(Moment { time, size, line, edge });
            }
            None => {}
        }
        moments.push(Moment { time: start, size, line, edge: Edge::Start });
        limits.check_count(moments.len(), "starts and ends")
    })?;
    let key = |moment: &Moment| (moment.time, moment.edge, moment.line);
    moments.sort_unstable_by(|a, b| key(a).partial_cmp(&key(b)).expect("times are numbers"));

    // Of the usual names, only `upper` settles whether the end belongs to the lifetime.
    let (peak, inclusive) = peaks(&moments);
    if peak < inclusive && !table.name(1).is_some_and(|name| name.eq_ignore_ascii_case("upper")) {
        builder.warn(format!(
            "a block counts as gone at its end. If it is still live then, the peak is {}: add 1 to \
             each end",
            ByteSize(inclusive.try_into().unwrap_or(u64::MAX))
        ));
    }
    for Moment { size, line, edge, .. } in moments {
        let event = Event { pointer: line.into(), size, line, ..Event::default() };
        if edge == Edge::Start { builder.allocate(event)? } else { builder.free(event)? }
    }
    Ok(())
}
