//! What the targets for the command's readers share: a file is refused, or gives a sound trace or
//! an error's figures that the analysis can get through.

use std::collections::HashMap;

use crate::analysis::{self, History, Incident, Layout, Peak};
use crate::pasted::Diagnosis;
use crate::trace::{self, Content, Limits};

pub fn check(file: &[u8]) {
    let limits = Limits { bytes: 1 << 20, ..Limits::STANDARD };
    let trace = match trace::open(file, None, limits) {
        Ok(Content::Trace(trace)) => *trace,
        Ok(Content::Message(message)) => {
            for limit in [None, Some(1 << 30), Some(u64::MAX)] {
                let diagnosis = Diagnosis::of((*message).clone(), limit);
                assert!(diagnosis.to_string().ends_with('.'));
                assert!(serde_json::to_value(&diagnosis).unwrap()["verdict"].is_string());
            }
            return;
        }
        Err(_) => return,
    };
    if analysis::check(&trace).is_ok() {
        let peak = Peak::of(&trace);
        assert_eq!([peak.walk.requested, peak.groups.bytes], [trace.peak_requested(); 2]);
        Layout::of(&peak.walk)
            .for_each(|piece| assert!(piece.start.checked_add(piece.size).is_some()));
        for limit in [None, Some(peak.walk.requested / 2), Some(u64::MAX)] {
            let incident = Incident::find(&trace, limit);
            let history = History::of(&trace, incident.as_ref().map(|incident| incident.done));
            assert!(peak.evidence(incident.as_ref(), &history).to_string().ends_with('.'));
        }
    }

    // A replay's frees are sound only if this holds.
    let mut live = HashMap::new();
    for op in &trace.ops {
        assert!((op.slot as usize) < trace.slots && usize::from(op.stream) < trace.streams);
        if op.is_free {
            assert_eq!(live.remove(&op.slot), Some((op.size, op.stream)));
        } else {
            assert_eq!(live.insert(op.slot, (op.size, op.stream)), None);
        }
    }
    let leftovers = trace.leftovers().into_iter().map(|at| trace.ops[at as usize]);
    assert_eq!(live, leftovers.map(|op| (op.slot, (op.size, op.stream))).collect());
}
