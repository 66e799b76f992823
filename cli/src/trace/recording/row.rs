//! The fields of one row, from left to right.

use std::str::Split;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Pool,
    Driver,
    Mapped,
}

pub struct Row<'a>(Split<'a, char>);

/// Enough of a field to find it by.
pub fn quoted(field: &str) -> String {
    format!("{:?}", field.chars().take(40).collect::<String>())
}

fn parse(what: &str, field: &str) -> Result<u64, String> {
    field.parse().map_err(|_| format!("the {what} {} is not a whole number", quoted(field)))
}

impl<'a> Row<'a> {
    pub fn of(line: &'a [u8]) -> Result<Self, String> {
        Ok(Self(str::from_utf8(line).map_err(|_| "the line is not UTF-8")?.split('\t')))
    }

    pub fn text(&mut self, what: &str) -> Result<&'a str, String> {
        self.0.next().ok_or_else(|| format!("the row has no {what}"))
    }

    pub fn number(&mut self, what: &str) -> Result<u64, String> {
        parse(what, self.text(what)?)
    }

    pub fn source(&mut self) -> Result<Source, String> {
        match self.text("source")? {
            "pool" => Ok(Source::Pool),
            "driver" => Ok(Source::Driver),
            "mapped" => Ok(Source::Mapped),
            other => Err(format!("the source {} is not pool, driver or mapped", quoted(other))),
        }
    }

    /// The index of one of the `count` things that earlier rows have numbered from 1.
    pub fn earlier(&mut self, what: &str, count: usize) -> Result<usize, String> {
        match self.number(what)? {
            number if (1..=count as u64).contains(&number) => Ok(number as usize - 1),
            number => Err(format!("no earlier row describes {what} {number}")),
        }
    }

    /// The row's own number, which follows those `count`.
    pub fn next_in_turn(&mut self, what: &str, count: usize) -> Result<(), String> {
        match self.number(what)? {
            number if number == count as u64 + 1 => Ok(()),
            number => Err(format!("{what} {number} stands where {what} {} belongs", count + 1)),
        }
    }

    /// An editor may have padded the row with empty fields.
    pub fn has_more(&self) -> bool {
        self.0.clone().any(|field| !field.is_empty())
    }

    pub fn end(self) -> Result<(), String> {
        if self.has_more() { Err("the row has too many fields".into()) } else { Ok(()) }
    }
}
