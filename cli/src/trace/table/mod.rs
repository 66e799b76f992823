//! Reads a table of text: finds its header, and hands out its rows.
//!
//! Whatever has one meaning is accepted, such as another delimiter or order of columns. Whatever has
//! lost information, such as a number that a spreadsheet rounded, is refused.

mod lifetimes;
mod numbers;
mod rmm;
mod splitter;
mod tags;

use splitter::Splitter;

use super::build::Builder;
use super::text::Text;
use super::{Format, Trace};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The names that a column may have. Messages use the first.
type Column = &'static [&'static str];

/// A kind of table. Its first three columns must be there.
struct Layout {
    format: Format,
    columns: &'static [Column],
}

/// Tries lines as the header.
pub struct Finder([Splitter; 4]);

impl Finder {
    pub fn new() -> Self {
        Self(DELIMITERS.map(Splitter::new))
    }

    pub fn try_line(&mut self, line: &[u8]) -> Result<Option<Table>, String> {
        self.0.iter_mut().for_each(|splitter| splitter.split(line));
        for layout in [&rmm::LAYOUT, &lifetimes::LAYOUT] {
            for row in &self.0 {
                let positions = |names: &Column| -> Vec<usize> {
                    let is_named =
                        |field: &str| names.iter().any(|n| n.eq_ignore_ascii_case(field));
                    (0..).zip(row.fields()).filter(|(_, f)| is_named(f)).map(|(at, _)| at).collect()
                };
                let found: Vec<_> = layout.columns.iter().map(positions).collect();
                if found.iter().filter(|at| !at.is_empty()).count() >= 3 {
                    return Table::new(layout, row, &found).map(Some);
                }
            }
        }
        Ok(None)
    }
}

pub struct Table {
    layout: &'static Layout,
    header: Vec<String>,
    /// Where each of the layout's stands.
    columns: Vec<Option<usize>>,
    row: Splitter,
}

impl Table {
    fn new(layout: &'static Layout, row: &Splitter, found: &[Vec<usize>]) -> Result<Self, String> {
        let column = |(index, at): (usize, &Vec<usize>)| match at[..] {
            [] if index < 3 => {
                Err(format!("the header has no {} column", layout.columns[index][0]))
            }
            [] | [_] => Ok(at.first().copied()),
            _ => Err(format!("the header has more than one {} column", layout.columns[index][0])),
        };
        Ok(Self {
            layout,
            header: row.fields().map(String::from).collect(),
            columns: found.iter().enumerate().map(column).collect::<Result<_, _>>()?,
            row: Splitter::new(row.delimiter),
        })
    }

    /// Reads the rows below the header.
    pub fn read(mut self, text: Text<'_>) -> Result<Trace, String> {
        let mut builder = Builder::new(self.layout.format);
        match self.layout.format {
            Format::Lifetimes => lifetimes::read(&mut self, text, &mut builder)?,
            _ => rmm::read(&mut self, text, &mut builder)?,
        }
        builder.finish()
    }

    /// As the header spells it.
    fn name(&self, column: usize) -> Option<&str> {
        self.columns[column].map(|at| &*self.header[at])
    }

    /// Of the current row, unless it is empty.
    fn cell(&self, column: usize) -> Option<&str> {
        self.row.field(self.columns[column]?).filter(|text| !text.is_empty())
    }

    fn field(&self, column: usize) -> Result<&str, String> {
        self.cell(column)
            .ok_or_else(|| format!("the row has no {}", self.layout.columns[column][0]))
    }

    /// Whether the row stops short, as one does that a crash interrupted.
    fn is_cut_off(&self) -> bool {
        let last = self.row.field(self.header.len() - 1);
        last.is_none_or(|text| "0x".starts_with(text) || "(nil".starts_with(text))
    }

    /// Makes `line` the current row, and says whether it holds data.
    fn load(&mut self, line: &[u8], text: &Text<'_>) -> Result<bool, String> {
        self.row.split(line);
        let (row, width) = (&self.row, self.header.len());
        // With the space, as a spreadsheet's `#N/A` may start a real row.
        let is_comment = line.starts_with(b"# ") || line.starts_with(b"```");
        let is_data = match self.cell(0).zip(self.name(0)) {
            // The header of a table that was appended to this one, or Markdown's rule below it.
            Some((cell, name)) => !cell.eq_ignore_ascii_case(name) && !cell.contains("---"),
            None => !row.fields().all(str::is_empty),
        };
        if is_comment || !is_data {
            return Ok(false);
        }
        // More fields than the header has mean that some value was split, and the rest have moved.
        if (width..).map_while(|at| row.field(at)).any(|extra| !extra.is_empty()) {
            return Err(format!("the row has {} fields, but the header has {width}", row.len()));
        }
        if !text.terminated && row.len() < width && self.columns.contains(&Some(row.len() - 1)) {
            return Err("its last value may not be whole".into());
        }
        Ok(true)
    }

    /// Calls `visit` for each row of data, with its line.
    fn each_row(
        &mut self,
        mut text: Text<'_>,
        builder: &mut Builder,
        mut visit: impl FnMut(&Self, &mut Builder, u32) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut line = Vec::new();
        let mut read_rows = || {
            while text.next_line(&mut line)? && !text.truncated {
                if line.is_empty() {
                    continue;
                }
                text.check_whole()?;
                let added = match self.load(&line, &text) {
                    Ok(true) => visit(self, builder, text.number),
                    other => other.map(drop),
                };
                match added {
                    Err(why) if !text.terminated && self.is_cut_off() => {
                        let number = text.number;
                        builder.warn(format!("line {number} is cut off and was left out: {why}"));
                    }
                    Err(why) if line.iter().filter(|byte| **byte == b'"').count() % 2 == 1 => {
                        return Err(format!(
                            "{why}: a quote is left open, but a row must be one line"
                        ));
                    }
                    other => other?,
                }
            }
            Ok(())
        };
        read_rows().map_err(|why: String| format!("line {}: {why}", text.number))?;
        text.warning().into_iter().for_each(|warning| builder.warn(warning));
        Ok(())
    }
}
