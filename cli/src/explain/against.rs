//! `tightfit explain BEFORE --against AFTER`: two verdicts, and what changed between the two peaks.

use std::cmp::Reverse;
use std::fmt;

use hashbrown::HashMap;
use serde::{Serialize, Serializer};
use serde_json::json;
use tightfit::ByteSize;

use super::{Explanation, pairs};
use crate::analysis::Key;

/// How many changes a report keeps, and how many a terminal shows.
const CHANGES: usize = 100;
const ROWS: usize = 10;

/// What a site, or a size, held at each peak. In every pair, the first is before and the second after.
#[derive(Clone, Copy, Default)]
pub struct Change {
    /// `None` on a side where it held nothing.
    pub keys: [Option<Key>; 2],
    pub blocks: [u64; 2],
    pub bytes: [u64; 2],
}

impl Change {
    pub fn gain(&self) -> i64 {
        self.bytes[1] as i64 - self.bytes[0] as i64
    }
}

/// Such as `+3 MiB`.
pub fn signed(gain: i64) -> String {
    format!("{}{}", ["-", "", "+"][(gain.signum() + 1) as usize], ByteSize(gain.unsigned_abs()))
}

pub struct Difference<'a> {
    pub sides: [Explanation<'a>; 2],
    /// The largest first.
    pub changes: Vec<Change>,
}

impl<'a> Difference<'a> {
    pub fn of(before: Explanation<'a>, after: Explanation<'a>) -> Self {
        let (pairs, sides) = (pairs::of(before.trace, after.trace), [before, after]);
        // By the side that a key belongs to, and the key.
        let mut all: HashMap<(usize, Key), Change> = HashMap::new();
        for (side, Explanation { trace, peak, .. }) in sides.iter().enumerate() {
            for block in peak.walk.blocks() {
                let key = Key::of(trace, block);
                let shared = match key {
                    Key::Site(site) if side == 1 => {
                        pairs.get(&site).map_or((1, key), |old| (0, Key::Site(*old)))
                    }
                    _ => (0, key),
                };
                let change = all.entry(shared).or_default();
                change.keys[side] = Some(key);
                change.blocks[side] += 1;
                change.bytes[side] += trace.ops[block as usize].size;
            }
        }
        let mut changes: Vec<Change> = all.into_values().filter(|row| row.gain() != 0).collect();
        changes.sort_unstable_by_key(|row| (Reverse(row.gain().unsigned_abs()), row.keys));
        changes.truncate(CHANGES);
        Self { sides, changes }
    }

    /// As it is called after, if it is still there.
    pub fn name(&self, change: &Change) -> String {
        let name = |side: usize| Some(self.sides[side].name(&change.keys[side]?));
        match (name(0), name(1)) {
            (Some(old), Some(new))
                if old != new && matches!(change.keys[0], Some(Key::Site(_))) =>
            {
                format!("{new} (was {old})")
            }
            (old, new) => new.or(old).unwrap_or_default(),
        }
    }

    /// All that is outside the first `rows` changes, changed or not.
    pub fn rest(&self, rows: usize) -> Change {
        let shown = &self.changes[..rows.min(self.changes.len())];
        let rests = [0, 1].map(|side| {
            let all = &self.sides[side].peak.groups;
            let less = |(blocks, bytes), row: &Change| {
                (blocks - row.blocks[side], bytes - row.bytes[side])
            };
            shown.iter().fold((all.blocks, all.bytes), less)
        });
        Change {
            keys: [None; 2],
            blocks: rests.map(|rest| rest.0),
            bytes: rests.map(|rest| rest.1),
        }
    }

    pub fn summary(&self) -> String {
        let whole = self.rest(0);
        let [before, after] = whole.bytes.map(ByteSize);
        let peak = match whole.gain() {
            0 => format!("The peak is {before} in both."),
            gain => format!("The peak went from {before} to {after} ({}).", signed(gain)),
        };
        match self.changes.first() {
            Some(most) => {
                format!(
                    "{peak} The largest change is {}: {}.",
                    signed(most.gain()),
                    self.name(most)
                )
            }
            None => format!("{peak} Every site and size holds what it did."),
        }
    }
}

impl fmt::Display for Difference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.summary())?;
        for (label, side) in ["Before", "After"].into_iter().zip(&self.sides) {
            write!(f, "\n\n{label}: {}.\n{}", side.headline(), side.summary())?;
        }
        write!(f, "\n\nWhat to do now:")?;
        self.sides[1].advice().iter().try_for_each(|advice| write!(f, "\n- {advice}"))?;
        write!(
            f,
            "\n\nLive at the peak:\n{:>13}{:>13}{:>13}{:>16}",
            "change", "before", "after", "blocks"
        )?;
        let named = self.changes.iter().take(ROWS).map(|change| (*change, self.name(change)));
        let rest = Some(self.rest(ROWS)).filter(|rest| rest.blocks != [0, 0]);
        for (change, name) in named.chain(rest.map(|rest| (rest, "all others".into()))) {
            let [before, after] = change.bytes.map(|bytes| ByteSize(bytes).to_string());
            let blocks = format!("{} to {}", change.blocks[0], change.blocks[1]);
            write!(
                f,
                "\n{:>13}{before:>13}{after:>13}{blocks:>16}  {name}",
                signed(change.gain())
            )?;
        }
        Ok(())
    }
}

impl Serialize for Difference<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let row = |change: &Change| {
            let site = |side: usize| match change.keys[side]? {
                Key::Site(site) => Some(self.sides[side].trace.site(site).to_string()),
                Key::Size(_) => None,
            };
            let size = change.keys.iter().find_map(|key| match key {
                Some(Key::Size(size)) => Some(size),
                _ => None,
            });
            json!({
                "site": site(1).or_else(|| site(0)),
                "site_before": site(0),
                "block_bytes": size,
                "before_blocks": change.blocks[0],
                "after_blocks": change.blocks[1],
                "before_bytes": change.bytes[0],
                "after_bytes": change.bytes[1],
                "change_bytes": change.gain(),
            })
        };
        let rest = Some(self.rest(CHANGES)).filter(|rest| rest.blocks != [0, 0]);
        let report = json!({
            "summary": self.summary(),
            "peak_change_bytes": self.rest(0).gain(),
            "changes": self.changes.iter().chain(&rest).map(row).collect::<Vec<_>>(),
            "before": self.sides[0],
            "after": self.sides[1],
        });
        report.serialize(serializer)
    }
}
