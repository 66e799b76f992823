//! A comparison as a table.

use std::fmt;

use tightfit::{ByteSize, mib};

use super::{Comparison, Row};
use crate::backend::MAX_MOCK;
use crate::budget;

impl Comparison {
    fn times_requested(&self, bytes: u64) -> Option<String> {
        let peak = self.peak_requested_bytes;
        (peak > 0).then(|| format!("{:.3}", bytes as f64 / peak as f64))
    }

    fn cells(&self, row: &Row) -> [String; 6] {
        let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
        let slack = |slack| format!("{slack}{}", if row.default { " (default)" } else { "" });
        let reserved = row.peak_reserved_bytes;
        [
            row.allocator.clone(),
            or_dash(row.slack.map(slack)),
            match reserved {
                Some(bytes) => ByteSize(bytes).to_string(),
                None if row.was_run => format!("over {}", ByteSize(MAX_MOCK)),
                None => "not run".into(),
            },
            or_dash(reserved.and_then(|bytes| self.times_requested(bytes))),
            or_dash(row.backend_calls.map(|calls| calls.to_string())),
            match &row.fails_at {
                Some(place) => format!("fails at {place}"),
                None => row.fits.map_or("", |_| "fits").into(),
            },
        ]
    }

    /// In MiB, so that it can be typed back in exactly.
    fn limit(&self, bytes: Option<u64>) -> String {
        let Some(bytes) = bytes else {
            if self.ran_out_of_time {
                return "none in the time".into();
            }
            return format!("none up to {}, the most that can be simulated", ByteSize(MAX_MOCK));
        };
        let times = self.times_requested(bytes).map(|times| format!(" ({times} times requested)"));
        format!("{} MiB{}", bytes / mib(1), times.unwrap_or_default())
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requested = ByteSize(self.peak_requested_bytes);
        writeln!(f, "Run on a simulated GPU. The job's peak is {requested} requested.\n")?;
        let was_tried = self.allocators.iter().any(|row| row.fits.is_some());
        let device = self.device_bytes.filter(|_| was_tried).map(|b| format!("in {}", ByteSize(b)));
        let device = device.unwrap_or_default();
        let head = ["allocator", "slack", "peak reserved", "ratio", "backend calls", &device];
        let rows = self.allocators.iter().map(|row| self.cells(row));
        for [kind, slack, reserved, ratio, calls, fits] in
            [head.map(String::from)].into_iter().chain(rows)
        {
            let line = format!("{kind:<19}{slack:<13}{reserved:>13} {ratio:>7}{calls:>15}  {fits}");
            writeln!(f, "{}", line.trim_end())?;
        }

        writeln!(
            f,
            "\nThe simulated driver never fragments: a real one may need more for the cuda kinds."
        )?;
        let failed = self.failed_request_bytes.map(ByteSize);
        match (was_tried, self.device_bytes, failed) {
            (true, _, Some(size)) => {
                writeln!(f, "The last column includes the request for {size} that failed.")?;
            }
            (true, _, None) => {}
            (false, Some(_), _) if self.ran_out_of_time => {}
            (false, Some(size), _) => {
                writeln!(f, "A device of {} cannot be simulated.", ByteSize(size))?;
            }
            (false, None, _) => writeln!(f, "To see which would fit a device, give --limit.")?,
        }
        if let Some(mebibytes) = self.overflow_needed_bytes.map(|bytes| bytes / mib(1)) {
            writeln!(
                f,
                "With overflow={mebibytes}MiB the default allocator fits: that much lies on the host."
            )?;
        }
        if self.ran_out_of_time {
            writeln!(f, "Not all was run: {}.", budget::why_late())?;
        }
        let smallest = self.limit(self.smallest_limit_bytes);
        write!(f, "\nSmallest limit found for the default allocator: {smallest}")?;
        if let Some(size) = failed {
            let smallest = self.limit(self.smallest_limit_with_failed_request_bytes);
            write!(f, "\nWith the request for {size} that failed: {smallest}")?;
        }
        Ok(())
    }
}
