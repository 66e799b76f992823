//! Reads RMM's log format: a row for each allocation and each free.

use super::numbers::{handle, size};
use super::tags::Tags;
use super::{Builder, Format, Layout, Table, Text};
use crate::trace::Limits;
use crate::trace::build::Event;

pub(super) const LAYOUT: Layout =
    Layout { format: Format::Log, columns: &[&["Action"], &["Pointer"], &["Size"], &["Stream"]] };

#[derive(Clone, Copy)]
enum Action {
    Allocate,
    Free,
    Failure,
    Tag,
    Sleep,
    Wake,
}

const ACTIONS: [(&str, Action); 7] = [
    ("allocate", Action::Allocate),
    ("free", Action::Free),
    ("allocate failure", Action::Failure),
    ("alloc", Action::Allocate),
    ("malloc", Action::Allocate),
    ("deallocate", Action::Free),
    ("dealloc", Action::Free),
];

/// A tag's name may follow these.
const TAGGED: [(&str, Action); 3] =
    [("tag", Action::Tag), ("sleep", Action::Sleep), ("wake", Action::Wake)];

fn find(actions: &[(&str, Action)], name: &str) -> Option<Action> {
    actions.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|found| found.1)
}

fn add(
    table: &Table,
    (builder, tags): (&mut Builder, &mut Tags),
    (line, limits): (u32, Limits),
) -> Result<(), String> {
    let name = table.field(0)?;
    let tagged = || {
        let (verb, tag) =
            name.split_once(' ').map_or((name, None), |(verb, tag)| (verb, Some(tag)));
        Some((find(&TAGGED, verb)?, tag))
    };
    let Some((action, tag)) = find(&ACTIONS, name).map(|action| (action, None)).or_else(tagged)
    else {
        return Err(format!("the action {name:?} is not allocate, free or allocate failure"));
    };
    let pointer = match action {
        Action::Sleep => return tags.sleep(builder, tag, (line, limits)),
        Action::Wake => return tags.wake(builder, tag, (line, limits)),
        Action::Failure => 0,
        _ => handle("Pointer", table.field(1)?)?,
    };
    let size = size(table.field(2)?)?;
    let stream = table.columns[3].map_or(Ok(0), |_| handle("Stream", table.field(3)?))?;
    let event = Event { pointer, size, stream, line, ..Event::default() };
    match action {
        Action::Failure => builder.refuse(event, None),
        _ if pointer == 0 => Ok(()),
        Action::Allocate => tags.allocate(builder, event),
        Action::Free => tags.free(builder, event),
        _ => tags.name_next(pointer, tag),
    }
}

pub fn read(table: &mut Table, text: Text<'_>, builder: &mut Builder) -> Result<(), String> {
    if table.columns[3].is_none() {
        builder.warn("the log has no Stream column, so every block counts as one stream's".into());
    }
    let (mut tags, limits) = (Tags::default(), text.limits);
    table.each_row(text, builder, |row, builder, line| {
        add(row, (builder, &mut tags), (line, limits))
    })?;
    builder.set_sites(tags.finish());
    Ok(())
}
