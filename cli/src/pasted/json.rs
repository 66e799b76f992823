//! A diagnosis for programs. It has the keys of a recorded job's explanation, and `error` besides.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::Diagnosis;
use crate::trace::Speaker;

/// The keys that only a history can fill.
const UNKNOWN: [&str; 10] = [
    "steps",
    "growth",
    "peak_requested_bytes",
    "pending_at_peak_bytes",
    "holes_at_peak_bytes",
    "original_peak_reserved_bytes",
    "tightfit_peak_reserved_bytes",
    "tightfit_fits",
    "blocks_before_history",
    "process",
];

impl Serialize for Diagnosis {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let message = &self.message;
        let groups = self.groups().top.into_iter().map(
            |group| json!({ "block_bytes": group.key, "blocks": group.blocks, "bytes": group.bytes }),
        );
        let mut report = json!({
            "verdict": self.verdict_name(),
            "summary": format!("{}. {} {}", self.headline(), self.summary(), self.advice().join(" ")),
            "advice": self.advice(),
            "device_bytes": self.capacity,
            "failure": {
                "recorded": true,
                "place": format!("line {}", message.line),
                "site": message.operator,
                "requested_bytes": message.requested,
                "live_bytes": message.live,
                "pending_bytes": null,
                "largest_free_block_bytes": message.largest_free,
            },
            "failed_requests": message.count,
            "live_at_peak": [],
            "error": {
                "allocator": match message.speaker {
                    Speaker::PyTorch => "pytorch",
                    Speaker::PyTorchAsync => "pytorch-async",
                    Speaker::Xla => "xla",
                },
                "gpu": message.gpu,
                "total_bytes": message.total,
                "limit_bytes": message.cap,
                "driver_free_bytes": message.device_free,
                "cached_bytes": message.cached,
                "private_idle_bytes": message.private,
                "other_processes_bytes": message.others,
                "live": groups.collect::<Value>(),
                "remarks": self.remarks(),
            },
            "warnings": self.warnings(),
        });
        UNKNOWN.iter().for_each(|key| report[key] = Value::Null);
        report.serialize(serializer)
    }
}
