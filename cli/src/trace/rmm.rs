//! Reads RMM's log format: a table with the columns Action, Pointer, Size and Stream.
//!
//! Whatever has one meaning is accepted, such as another delimiter or order of columns. Whatever has
//! lost information, such as a number that a spreadsheet rounded, is refused.

use csv_core::ReadRecordResult;

use super::Trace;
use super::build::{Builder, Event};
use super::text::Text;

const COLUMNS: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many lines of titles and other output may stand above the header.
const MAX_PREAMBLE: u32 = 1000;

/// Splits lines into fields. A row is always one line, so a stray quote cannot swallow the file.
struct Splitter {
    parser: csv_core::Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        Self { parser, bytes: Vec::new(), ends: Vec::new() }
    }

    fn split(&mut self, line: &[u8]) {
        self.parser.reset();
        self.bytes.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 1, 0);
        let (_, _, written, fields) =
            self.parser.read_record(line, &mut self.bytes, &mut self.ends);
        let (result, _, _, last) =
            self.parser.read_record(&[], &mut self.bytes[written..], &mut self.ends[fields..]);
        self.ends.truncate(if result == ReadRecordResult::Record { fields + last } else { 0 });
    }

    fn field(&self, index: usize) -> Option<&str> {
        let start =
            index.checked_sub(1).and_then(|before| self.ends.get(before)).map_or(0, |end| *end);
        let text =
            std::str::from_utf8(&self.bytes[start..*self.ends.get(index)?]).unwrap_or("\u{fffd}");
        Some(text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}')))
    }

    fn fields(&self) -> impl Iterator<Item = &str> {
        (0..).map_while(|index| self.field(index))
    }

    /// Where each of `COLUMNS` stands, if this line is a header.
    fn positions(&self) -> [Vec<usize>; 4] {
        let named = |name: &str| {
            let fields = self.fields().enumerate();
            fields.filter(|(_, field)| field.eq_ignore_ascii_case(name)).map(|(at, _)| at).collect()
        };
        COLUMNS.map(named)
    }
}

enum Action {
    Allocate,
    Free,
    Failure,
}

struct Table {
    splitter: Splitter,
    columns: [usize; 4],
    width: usize,
}

impl Table {
    /// Reads up to and including the header.
    fn find(text: &mut Text<'_>, line: &mut Vec<u8>) -> Result<Self, String> {
        let mut splitters = DELIMITERS.map(Splitter::new).into_iter().collect::<Vec<_>>();
        while text.number < MAX_PREAMBLE && text.next_line(line)? {
            if line.contains(&0) {
                return Err("this is not text: give a CSV log or a snapshot, plain or gzip".into());
            }
            splitters.iter_mut().for_each(|splitter| splitter.split(line));
            let is_header =
                |s: &Splitter| s.positions().iter().filter(|at| !at.is_empty()).count() > 2;
            let Some(found) = splitters.iter().position(is_header) else { continue };
            let splitter = splitters.swap_remove(found);
            let mut columns = [0; 4];
            for (i, at) in splitter.positions().iter().enumerate() {
                columns[i] = match at[..] {
                    [only] => only,
                    [] => return Err(format!("the header has no {} column", COLUMNS[i])),
                    _ => return Err(format!("the header has more than one {} column", COLUMNS[i])),
                };
            }
            return Ok(Self { width: splitter.fields().count(), splitter, columns });
        }
        text.number = 1;
        Err(format!(
            "found no header with the columns {}: give a log in RMM's format, or the pickle of a \
             PyTorch snapshot",
            COLUMNS.join(", ")
        ))
    }

    /// Whether the row last parsed stops short, as one does that a crash interrupted.
    fn is_cut_off(&self) -> bool {
        let last = self.splitter.field(self.width - 1);
        last.is_none_or(|text| "0x".starts_with(text) || "(nil".starts_with(text))
    }

    /// Whether that row stops within a value that is read, with further columns still to come.
    fn stops_in_a_value(&self) -> bool {
        let fields = self.splitter.ends.len();
        fields < self.width && self.columns.iter().any(|at| at + 1 == fields)
    }

    /// `None` for a row that holds no operation.
    fn parse(&mut self, line: &[u8], number: u32) -> Result<Option<(Action, Event)>, String> {
        self.splitter.split(line);
        let row = &self.splitter;
        // With the space, as a spreadsheet's `#N/A` may start a real row.
        let is_comment = line.starts_with(b"# ") || line.starts_with(b"```");
        if is_comment || row.fields().all(str::is_empty) {
            return Ok(None);
        }
        // More fields than the header has mean that some value was split, and the rest have moved.
        if (self.width..).map_while(|at| row.field(at)).any(|extra| !extra.is_empty()) {
            return Err(format!(
                "the row has {} fields, but the header has {}",
                row.ends.len(),
                self.width
            ));
        }
        let field = |i: usize| {
            row.field(self.columns[i])
                .filter(|text| !text.is_empty())
                .ok_or_else(|| format!("the row has no {}", COLUMNS[i]))
        };
        let is = |action: &str| field(0).is_ok_and(|text| text.eq_ignore_ascii_case(action));
        let action = match () {
            () if is("allocate") => Action::Allocate,
            () if is("free") => Action::Free,
            () if is("allocate failure") => Action::Failure,
            // The header of a log that was appended to this one.
            () if is(COLUMNS[0]) => return Ok(None),
            () => {
                return Err(format!(
                    "the action {:?} is not allocate, free or allocate failure",
                    field(0)?
                ));
            }
        };
        let pointer = match action {
            Action::Failure => 0,
            _ => handle(COLUMNS[1], field(1)?)?,
        };
        let (size, stream) = (size(field(2)?)?, handle(COLUMNS[3], field(3)?)?);
        Ok(Some((action, Event { pointer, size, stream, line: number, ..Event::default() })))
    }
}

fn bad_number(column: &str, text: &str, expected: &str) -> String {
    let is_rounded = text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok();
    let is_unclear = text.split_once('.').is_some_and(|(_, decimals)| decimals.len() == 3);
    let hint = match () {
        () if is_rounded => ": a spreadsheet has rounded it, so use the original log",
        () if is_unclear && text.parse::<f64>().is_ok() => {
            ": if the point separates thousands, save the log without such points"
        }
        () => "",
    };
    format!("{column} {text:?} is not {expected}{hint}")
}

/// A pointer or a stream. Only its identity matters, so digits without `0x` may be of either base.
fn handle(column: &str, text: &str) -> Result<u64, String> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(hex, 16).map_err(|_| bad_number(column, text, "a hexadecimal address"))
}

/// Bytes, perhaps with thousands separators or a spreadsheet's `.00`. `1.024` could be either.
fn size(text: &str) -> Result<u64, String> {
    text.parse().or_else(|_| {
        let whole = [".0", ".00", ",0", ",00"]
            .iter()
            .find_map(|zeros| text.strip_suffix(zeros))
            .unwrap_or(text);
        // A number has one decimal point at most, so several points must be separators.
        let point = if whole.matches('.').count() > 1 { '.' } else { ',' };
        let groups: Vec<&str> = whole.split([point, ' ', '\'', '\u{a0}', '\u{202f}']).collect();
        let is_grouped =
            groups.len() == 1 || (groups[0].len() <= 3 && groups[1..].iter().all(|g| g.len() == 3));
        let bytes = groups.concat().parse().ok().filter(|_| is_grouped);
        bytes.ok_or_else(|| bad_number(COLUMNS[2], text, "a whole number of bytes"))
    })
}

pub fn read(mut text: Text<'_>) -> Result<Trace, String> {
    let (mut builder, mut line) = (Builder::default(), Vec::new());
    let mut read_rows = || {
        let mut table = Table::find(&mut text, &mut line)?;
        while text.next_line(&mut line)? && !text.truncated {
            let added = table.parse(&line, text.number).and_then(|row| match row {
                None => Ok(()),
                Some(_) if !text.terminated && table.stops_in_a_value() => {
                    Err("its last value may not be whole".into())
                }
                Some((Action::Failure, event)) => builder.refuse(event, None),
                Some((_, event)) if event.pointer == 0 => Ok(()),
                Some((Action::Allocate, event)) => builder.allocate(event),
                Some((Action::Free, event)) => builder.free(event),
            });
            match added {
                Err(why) if !text.terminated && table.is_cut_off() => {
                    builder
                        .warn(format!("line {} is cut off and was left out: {why}", text.number));
                }
                Err(why) if line.iter().filter(|byte| **byte == b'"').count() % 2 == 1 => {
                    return Err(format!("{why}: a quote is left open, but a row must be one line"));
                }
                other => other?,
            }
        }
        Ok(())
    };
    read_rows().map_err(|why: String| format!("line {}: {why}", text.number))?;
    if text.truncated {
        builder.warn(format!(
            "the gzip data is cut off in line {}; the lines before it were read",
            text.number
        ));
    }
    builder.finish()
}
