//! The numbers in a table, as programs write them and as spreadsheets write them again.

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
        let groups: Vec<&str> = whole.split([point, ' ', '\'', '\u{a0}', '\u{202f}']).collect();
        let is_grouped =
            groups.len() == 1 || (groups[0].len() <= 3 && groups[1..].iter().all(|g| g.len() == 3));
        let bytes = groups.concat().parse().ok().filter(|_| is_grouped);
        bytes.ok_or_else(|| bad_number("Size", text, "a whole number of bytes"))
    })
}

/// A moment, in any unit, counted from `origin`: nanoseconds since 1970 would not fit a float.
pub fn time(column: &str, text: &str, origin: i64) -> Result<f64, String> {
    if let Ok(whole) = text.parse::<i64>() {
        return Ok((i128::from(whole) - i128::from(origin)) as f64);
    }
    let plain = match text.split_once(',') {
        Some((whole, rest)) if whole.len() <= 3 && whole != "0" && rest.len() == 3 => {
            return Err(format!(
                "{column} {text:?} is unclear: save the table without thousands separators, and \
                 with decimal points"
            ));
        }
        Some((whole, rest)) if !text.contains('.') && !rest.contains(',') => {
            format!("{whole}.{rest}")
        }
        Some((_, rest)) if !text.contains('.') || rest.contains('.') => text.replace(',', ""),
        _ => text.into(),
    };
    let time = plain.parse::<f64>().ok().filter(|time| time.is_finite());
    time.map(|time| time - origin as f64)
        .ok_or_else(|| format!("{column} {text:?} is not a number"))
}
