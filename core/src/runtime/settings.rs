//! Settings as one line of text, as in the variable `TIGHTFIT`.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::str::FromStr;
use core::time::Duration;

use crate::arena::{AllocatorKind, Slack};
use crate::base::addr::mib;
use crate::base::error::{Error, Result};
use crate::base::text::{is_spelling_of, parse_size, refuse, suggestion};
use crate::host::HostPoolsBuilder;
use crate::runtime::registry::VirtualDevice;

const DEFAULT_QUARANTINE: u64 = mib(64);

/// Reads a value, which is empty for a bare key.
type Parser = fn(&mut Settings, &str) -> Result<()>;

/// Declares each key once, with its type and the function that reads it.
macro_rules! settings {
    ($($key:ident: $type:ty = $parse:expr,)+) => {
        /// Settings read from text such as `allocator=region,limit=6GiB,guard,poison,trace=run.csv`. What
        /// the text does not name is left as it is.
        ///
        /// ```
        /// let error = "gaurd".parse::<tightfit_core::Settings>().unwrap_err();
        /// assert_eq!(error.to_string(), r#"there is no setting "gaurd"; did you mean "guard"?"#);
        /// ```
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Settings {
            $(pub(super) $key: Option<$type>,)+
        }

        const KEYS: &[(&str, Parser)] =
            &[$((stringify!($key), |all, text| $parse(text).map(|value| all.$key = Some(value)))),+];
    };
}

settings! {
    allocator: AllocatorKind = str::parse,
    limit: u64 = size,
    fraction: f64 = fraction,
    overflow: u64 = size,
    slack: Slack = |text| unspaced(text).parse(),
    page_size: u64 = size,
    virtual_memory: bool = switch,
    preallocate: u64 = size,
    wait: Duration = duration,
    single_stream: bool = switch,
    pinning: bool = switch,
    guard: bool = switch,
    poison: bool = switch,
    quarantine: u64 = quarantine,
    leaks: bool = switch,
    sites: bool = switch,
    trace: String = path,
    devices: Vec<usize> = |text| list(text, ordinal),
    virtual_devices: Vec<VirtualDevice> = |text| list(text, virtual_device),
    backend: &'static str = backend,
}

fn list<T>(text: &str, item: fn(&str) -> Result<T>) -> Result<Vec<T>> {
    text.split(',').map(item).collect()
}

fn quarantine(text: &str) -> Result<u64> {
    switch(text).map(|on| if on { DEFAULT_QUARANTINE } else { 0 }).or_else(|_| size(text))
}

fn path(text: &str) -> Result<String> {
    if text.is_empty() { refuse(text, "name a file, as in trace=run.csv") } else { Ok(text.into()) }
}

fn backend(text: &str) -> Result<&'static str> {
    let known = ["cuda", "mock"].into_iter().find(|name| is_spelling_of(text, name));
    known.map_or_else(|| refuse(text, "write cuda or mock"), Ok)
}

fn unspaced(text: &str) -> String {
    text.split_whitespace().collect()
}

fn size(text: &str) -> Result<u64> {
    parse_size(&unspaced(text))
}

/// Reads a [size](crate::ByteSize), a percentage such as `2%`, or `unlimited`.
impl FromStr for Slack {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let slack = match text.trim().strip_suffix('%') {
            Some(number) => {
                let percent = number.trim().parse::<f64>().ok();
                percent.filter(|percent| percent.is_finite() && *percent >= 0.0).map(Slack::Percent)
            }
            None if text.trim().eq_ignore_ascii_case("unlimited") => Some(Slack::Unlimited),
            None => parse_size(text).ok().map(Slack::Bytes),
        };
        slack.map_or_else(|| refuse(text, "write a slack like 256MiB, 2% or unlimited"), Ok)
    }
}

fn switch(text: &str) -> Result<bool> {
    match unspaced(text).to_ascii_lowercase().as_str() {
        "" | "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => refuse(text, "write on or off"),
    }
}

pub(super) fn is_fraction(share: f64) -> bool {
    share > 0.0 && share <= 1.0
}

fn fraction(text: &str) -> Result<f64> {
    let number = unspaced(text);
    let (number, whole) = number.strip_suffix('%').map_or((&*number, 1.0), |rest| (rest, 100.0));
    let share = number.parse::<f64>().ok().map(|n| n / whole).filter(|share| is_fraction(*share));
    share.map_or_else(|| refuse(text, "write a share above 0 and up to 1, like 0.5 or 50%"), Ok)
}

fn duration(text: &str) -> Result<Duration> {
    let time = unspaced(text).to_ascii_lowercase();
    let seconds = [("ms", 1e-3), ("s", 1.0)]
        .into_iter()
        .find_map(|(unit, scale)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.map_or_else(|| refuse(text, "write a time like 500ms or 2s"), Ok)
}

fn ordinal(text: &str) -> Result<usize> {
    text.trim().parse().or_else(|_| refuse(text.trim(), "a device is a number from 0"))
}

fn virtual_device(text: &str) -> Result<VirtualDevice> {
    let (gpu, limit, priority) = match text.split(':').collect::<Vec<_>>()[..] {
        [gpu, limit] => (gpu, limit, "0"),
        [gpu, limit, priority] => (gpu, limit, priority),
        _ => return refuse(text.trim(), "write GPU:LIMIT or GPU:LIMIT:PRIORITY, like 0:4GiB:-1"),
    };
    let priority =
        unspaced(priority).parse().or_else(|_| refuse(priority, "a priority is a whole number"))?;
    Ok(VirtualDevice::new(ordinal(gpu)?, size(limit)?).stream_priority(priority))
}

fn key(text: &str) -> Option<(&'static str, Parser)> {
    KEYS.iter().copied().find(|(name, _)| is_spelling_of(text, name))
}

fn unknown(text: &str) -> String {
    let hint = suggestion(text, KEYS.iter().map(|(name, _)| *name));
    format!("there is no setting {:?}; {hint}", text.trim())
}

impl Settings {
    /// Those of the variable `TIGHTFIT`. None if it is not set.
    #[cfg(feature = "std")]
    pub fn from_env() -> Result<Self> {
        let Some(text) = std::env::var_os("TIGHTFIT") else { return Ok(Self::default()) };
        let read =
            text.to_str().map_or(Err(Error::BadSetting("it is not UTF-8".into())), str::parse);
        read.map_err(|error| Error::BadSetting(format!("in the variable TIGHTFIT: {error}").into()))
    }

    /// For a device of this capacity.
    pub(crate) fn limit_and_overflow(&self, capacity: u64) -> (Option<u64>, u64) {
        let share = self.fraction.map(|share| (capacity as f64 * share) as u64);
        (self.limit.into_iter().chain(share).min(), self.overflow.unwrap_or(0))
    }

    pub(super) fn apply_to_host(&self, host: HostPoolsBuilder) -> HostPoolsBuilder {
        self.pinning.into_iter().fold(host, HostPoolsBuilder::pinning)
    }

    /// Those of the environment, where there is one and it is wanted.
    pub(super) fn ambient(is_wanted: bool) -> Result<Self> {
        #[cfg(feature = "std")]
        if is_wanted {
            return Self::from_env();
        }
        let _ = is_wanted;
        Ok(Self::default())
    }
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: String| Error::BadSetting(why.into());
        if text.matches('"').count() % 2 == 1 {
            return refuse(text, "a quote is never closed");
        }
        let mut is_quoted = false;
        let items = text.split(move |c| {
            is_quoted ^= c == '"';
            c == ',' && !is_quoted
        });
        let (mut items, mut settings) =
            (items.map(str::trim).filter(|item| !item.is_empty()).peekable(), Self::default());
        while let Some(item) = items.next() {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            let (name, read) = key(name).ok_or_else(|| bad(unknown(name)))?;
            let mut value = value.trim().trim_matches('"').to_string();
            // TensorFlow's `memory_guard` is its usual allocator with masks and NaNs.
            if name == "allocator" && is_spelling_of(&value, "memory_guard") {
                (settings.guard, settings.poison) = (Some(true), Some(true));
                value = AllocatorKind::BestFit.to_string();
            }
            // A list runs on to the next key. A word in it may have been meant as one.
            let (mut hint, is_list) = (String::new(), name.ends_with("devices"));
            while let Some(more) =
                items.next_if(|m| is_list && !m.contains('=') && key(m).is_none())
            {
                value.extend([",", more]);
                if hint.is_empty() && more.starts_with(char::is_alphabetic) {
                    hint = format!(", and {}", unknown(more));
                }
            }
            read(&mut settings, &value).map_err(|error| bad(format!("{name}: {error}{hint}")))?;
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slack_is_a_size_a_share_or_unlimited() {
        assert_eq!(Slack::from_str("64MiB"), Ok(Slack::Bytes(64 << 20)));
        assert_eq!(Slack::from_str("2.5 %"), Ok(Slack::Percent(2.5)));
        assert_eq!(Slack::from_str("Unlimited"), Ok(Slack::Unlimited));
        for text in ["%", "-1%", "nan%", "inf%", "lots"] {
            assert!(Slack::from_str(text).is_err(), "{text}");
        }
    }
}
