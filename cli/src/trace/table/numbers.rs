//! The numbers in a table, as programs write them and as spreadsheets write them again.

/// What may separate thousands, and never means anything else.
const SPACES: [char; 4] = [' ', '\'', '\u{a0}', '\u{202f}'];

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
pub fn handle(column: &str, text: &str) -> Result<u64, String> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(hex, 16).map_err(|_| bad_number(column, text, "a hexadecimal address"))
}

/// Bytes, perhaps with thousands separators or a spreadsheet's `.00`. `1.024` could be either.
pub fn size(text: &str) -> Result<u64, String> {
    text.parse().or_else(|_| {
        let whole = [".0", ".00", ",0", ",00"]
            .iter()
            .find_map(|zeros| text.strip_suffix(zeros))
            .unwrap_or(text);
        // A number has one decimal point at most, so several points must be separators.
        let point = if whole.matches('.').count() > 1 { '.' } else { ',' };
        let groups: Vec<&str> = whole.split(|c| c == point || SPACES.contains(&c)).collect();
        let is_grouped =
            groups.len() == 1 || (groups[0].len() <= 3 && groups[1..].iter().all(|g| g.len() == 3));
        let bytes = groups.concat().parse().ok().filter(|_| is_grouped);
        bytes.ok_or_else(|| bad_number("Size", text, "a whole number of bytes"))
    })
}

/// A moment, in any unit, counted from `origin`: nanoseconds since 1970 would not fit a float.
/// `has_semicolons` marks a table from a place where a point may separate thousands.
pub fn time(column: &str, text: &str, origin: i64, has_semicolons: bool) -> Result<f64, String> {
    if let Ok(whole) = text.parse::<i64>() {
        return Ok((i128::from(whole) - i128::from(origin)) as f64);
    }
    let mut plain = text.replace(SPACES, "");
    if let Some(at) = plain.rfind(['.', ',']) {
        let (whole, mark, rest) = (&plain[..at], &plain[at..=at], &plain[at + 1..]);
        let may_group = rest.len() == 3 && (1..=3).contains(&whole.len()) && whole != "0";
        if may_group && (mark == "," || has_semicolons) {
            return Err(format!(
                "{column} {text:?} is unclear: save the table without thousands separators, with \
                 decimal points, and with commas between its columns"
            ));
        }
        // The last mark is the decimal one, unless it comes twice.
        let point = if whole.contains(mark) { "" } else { "." };
        plain = format!("{}{point}{rest}", whole.replace(['.', ','], ""));
    }
    let time = plain.parse::<f64>().ok().filter(|time| time.is_finite());
    time.map(|time| time - origin as f64)
        .ok_or_else(|| format!("{column} {text:?} is not a number"))
}
