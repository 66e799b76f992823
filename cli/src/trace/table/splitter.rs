//! Splits lines into fields. A row is always one line, so a stray quote cannot swallow the file.

use csv_core::ReadRecordResult;

pub struct Splitter {
    pub delimiter: u8,
    parser: csv_core::Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
}

impl Splitter {
    pub fn new(delimiter: u8) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        Self { delimiter, parser, bytes: Vec::new(), ends: Vec::new(), len: 0 }
    }

    pub fn split(&mut self, line: &[u8]) {
        self.parser.reset();
        if self.bytes.len() <= line.len() {
            self.bytes.resize(line.len() + 1, 0);
            self.ends.resize(line.len() + 1, 0);
        }
        let (_, _, written, fields) =
            self.parser.read_record(line, &mut self.bytes, &mut self.ends);
        let (result, _, _, last) =
            self.parser.read_record(&[], &mut self.bytes[written..], &mut self.ends[fields..]);
        self.len = if result == ReadRecordResult::Record { fields + last } else { 0 };
    }

    /// In fields.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn field(&self, index: usize) -> Option<&str> {
        let end = *self.ends[..self.len].get(index)?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let text = std::str::from_utf8(&self.bytes[start..end]).unwrap_or("\u{fffd}");
        Some(text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}')))
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        (0..).map_while(|index| self.field(index))
    }
}
