//! Sizes and names as people type them, and what a mistyped name may have meant.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::str::FromStr;

use crate::base::addr::ByteSize;
use crate::base::error::{Error, Result};

/// A name without what does not matter in it: letter case, spaces, `-` and `_`.
fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars()
        .filter(|c| !c.is_whitespace() && !"-_".contains(*c))
        .map(|c| c.to_ascii_lowercase())
}

pub(crate) fn is_spelling_of(text: &str, name: &str) -> bool {
    letters(text).eq(letters(name))
}

/// How many letters must be added, dropped or changed.
fn distance(text: &str, name: &str) -> usize {
    let mut row: Vec<usize> = (0..=letters(name).count()).collect();
    for (done, typed) in letters(text).enumerate() {
        let mut diagonal = core::mem::replace(&mut row[0], done + 1);
        for (at, wanted) in letters(name).enumerate() {
            let best = (diagonal + usize::from(typed != wanted)).min(row[at].min(row[at + 1]) + 1);
            diagonal = core::mem::replace(&mut row[at + 1], best);
        }
    }
    row[row.len() - 1]
}

/// Names the nearest of `names`, and lists them all unless it is close.
pub(crate) fn suggestion<'a>(text: &str, names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<&str> = names.collect();
    let distances = names.iter().map(|name| (distance(text, name), *name));
    match distances.min_by_key(|(distance, _)| *distance).unwrap_or_default() {
        (..=2, nearest) => format!("did you mean {nearest:?}?"),
        (_, nearest) => format!("the nearest is {nearest:?}, of {}", names.join(", ")),
    }
}

pub(crate) fn refuse<T>(text: &str, why: &str) -> Result<T> {
    Err(Error::BadSetting(format!("cannot read {text:?}: {why}").into()))
}

/// Reads a size such as `6GiB`, `1.5 gib`, `512M`, `2GB` or `4096`, rounded down to whole bytes.
///
/// `KiB` to `TiB` and the bare letters are powers of 1024; `kB` to `TB` are powers of 1000.
impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_size(text).map(Self)
    }
}

pub(crate) fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
    let (number, unit) = (&lower[..digits], lower[digits..].trim_start());
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let power = unit.chars().next().and_then(|first| "kmgt".find(first)).map(|i| i as u32 + 1);
    let scale = match power.map(|power| (power, &unit[1..])) {
        Some((power, "" | "i" | "ib")) => Some(1024u128.pow(power)),
        Some((power, "b")) => Some(1000u128.pow(power)),
        _ => ["", "b"].contains(&unit).then_some(1),
    };
    let is_number = whole.len() + fraction.len() > 0 && !fraction.contains('.');
    let Some(scale) = scale.filter(|_| is_number) else {
        return refuse(text, "write a size like 6GiB, 1.5GiB, 512MiB or 4096");
    };
    if scale == 1 && !fraction.is_empty() {
        return refuse(text, "a size without a unit is a whole number of bytes");
    }
    // Folding from the last digit keeps the fraction exact without a float.
    let digit = |byte: u8| u128::from(byte - b'0') * scale;
    let part = fraction.bytes().rev().fold(0, |rest, byte| (rest + digit(byte)) / 10);
    let bytes =
        whole.bytes().try_fold(0u128, |sum, byte| sum.checked_mul(10)?.checked_add(digit(byte)));
    let bytes = bytes.and_then(|bytes| u64::try_from(bytes.checked_add(part)?).ok());
    bytes.map_or_else(|| refuse(text, "the size does not fit in 64 bits"), Ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_in_every_usual_spelling() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("7 B", 7),
            ("6GiB", 6 << 30),
            (" 6 gib ", 6 << 30),
            ("6G", 6 << 30),
            ("6Gi", 6 << 30),
            ("6GB", 6_000_000_000),
            ("1.5KiB", 1536),
            (".5MiB", 1 << 19),
            ("0.1kB", 100),
            ("2TiB", 2 << 40),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        let huge = "9".repeat(60);
        for text in [
            "",
            "GiB",
            ".",
            "-1",
            "1,5GiB",
            "1.2.3M",
            "1.500",
            "6GiBs",
            "6é",
            "1e9",
            "16777216TiB",
            &huge,
        ] {
            assert!(matches!(parse_size(text), Err(Error::BadSetting(_))), "{text}");
        }
    }
}
