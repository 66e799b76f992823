//! Unpacks a file, bounds its size, and shows its first bytes.

use std::io::{self, BufReader, Cursor, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use super::Limits;
use super::others::GZIP;

/// Enough to tell any format, and to read in few calls.
const HEAD: usize = 64 * 1024;

/// A file's first bytes, and all of it again.
type Peeked<'a> = (Vec<u8>, BufReader<Box<dyn Read + 'a>>);

struct Bounded<R> {
    input: R,
    seen: u64,
    limits: Limits,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.seen += count as u64;
        self.limits.check_size(self.seen).map_err(io::Error::other)?;
        Ok(count)
    }
}

/// Compressed data that has stopped short. Whether the part before is of use is up to its reader.
struct CutOff;

impl Read for CutOff {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

pub fn peek<'a>(mut input: impl Read + 'a) -> Result<Peeked<'a>, String> {
    let mut head = Vec::new();
    let rest: Box<dyn Read + 'a> = match input.by_ref().take(HEAD as u64).read_to_end(&mut head) {
        Ok(_) => Box::new(input),
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
            return Err(format!("cannot read: {error}"));
        }
        Err(_) if head.is_empty() => return Err("the gzip data is cut off at its start".into()),
        Err(_) => Box::new(CutOff),
    };
    Ok((head.clone(), BufReader::with_capacity(HEAD, Box::new(Cursor::new(head).chain(rest)))))
}

pub fn unpack<'a>(input: impl Read + 'a, limits: Limits) -> Result<Peeked<'a>, String> {
    match peek(Bounded { input, seen: 0, limits })? {
        (head, input) if head.starts_with(GZIP) => {
            peek(Bounded { input: MultiGzDecoder::new(input), seen: 0, limits })
        }
        plain => Ok(plain),
    }
}

#[cfg(test)]
mod tests {
    use std::io::repeat;

    use super::*;
    use crate::trace::open;

    /// Its start, and then its rest for ever.
    struct Endless(&'static [u8], &'static [u8]);

    impl Read for Endless {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0 = if self.0.is_empty() { self.1 } else { self.0 };
            self.0.read(buffer)
        }
    }

    #[test]
    fn endless_input_ends_at_a_limit() {
        const HEADER: &[u8] = b"Action,Pointer,Size,Stream\n";
        let limits = Limits { bytes: 1 << 20, lines: 10_000, footprint: 1 << 19 };
        for (input, message) in [
            (Endless(HEADER, b"\n"), "limit of 10000 lines"),
            (Endless(HEADER, b" "), "longer than 65536 bytes"),
            (Endless(b"", b"no header here "), "limit of 1 MiB"),
            (Endless(b"start,end,size\n", b"1,2,3\n"), "limit of 10000 starts and ends"),
            (
                Endless(b"{\"traceEvents\": [", br#"{"cat":"cpu_op","ts":1,"dur":1},"#),
                "10000 calls",
            ),
            (Endless(b"", b"\x80\x04"), "take more than the limit of 512 KiB"),
            (Endless(b"\x80\x04]", b"]a"), "take more than the limit of 512 KiB"),
            (Endless(b"\x80\x04]", b"\x8c\x01aa"), "take more than the limit of 512 KiB"),
            (Endless(b"\x80\x04]", b"\x85"), "take more than the limit of 512 KiB"),
            (Endless(b"\x80\x04]\x94", b"h\0a"), "take more than the limit of 512 KiB"),
            (Endless(b"\x80\x04]", b"\x94"), "byte 5: the pickle is damaged"),
            (Endless(b"\x80\x04]", b"q\0"), "byte 7: the pickle is damaged"),
            (Endless(b"\x80\x04]\x94", b"h\0"), "100000 objects are open"),
            (Endless(b"\x80\x04", b"("), "nests deeper than the limit of 100"),
            (Endless(b"\x80\x04X\xff\xff\xff\xff", b"a"), "a string is longer"),
        ] {
            let why = open(input, None, limits).err().unwrap();
            assert!(why.contains(message), "{message}: {why}");
        }
        let packed = flate2::read::GzEncoder::new(HEADER.chain(repeat(b'\n')), Default::default());
        let why = open(packed, None, Limits { lines: u32::MAX, ..limits }).err().unwrap();
        assert!(why.contains("limit of 1 MiB"), "{why}");
    }
}
