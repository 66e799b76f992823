//! Reads RMM's log format: a row for each allocation and each free.

use super::numbers::{handle, size};
use super::{Builder, Format, Layout, Table, Text};
use crate::trace::build::Event;

pub(super) const LAYOUT: Layout =
    Layout { format: Format::Log, columns: &[&["Action"], &["Pointer"], &["Size"], &["Stream"]] };

#[derive(Clone, Copy)]
enum Action {
    Allocate,
    Free,
    Failure,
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

fn add(table: &Table, builder: &mut Builder, line: u32) -> Result<(), String> {
    let name = table.field(0)?;
    let Some(&(_, action)) = ACTIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))
    else {
        return Err(format!("the action {name:?} is not allocate, free or allocate failure"));
    };
    let pointer = match action {
        Action::Failure => 0,
        _ => handle("Pointer", table.field(1)?)?,
    };
    let size = size(table.field(2)?)?;
    let stream = table.columns[3].map_or(Ok(0), |_| handle("Stream", table.field(3)?))?;
    let event = Event { pointer, size, stream, line, ..Event::default() };
    match action {
        Action::Failure => builder.refuse(event, None),
        _ if pointer == 0 => Ok(()),
        Action::Allocate => builder.allocate(event),
        Action::Free => builder.free(event),
    }
}

pub fn read(table: &mut Table, text: Text<'_>, builder: &mut Builder) -> Result<(), String> {
    if table.columns[3].is_none() {
        builder.warn("the log has no Stream column, so every block counts as one stream's".into());
    }
    table.each_row(text, builder, add)
}
