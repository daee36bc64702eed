//! Damage to the frames of the first connection. Anything may become of that one, and nothing of the other.

use super::World;
use crate::testing::link::Record;
use crate::transport::BODY;

/// Numbers at which the protocol changes its mind.
const EDGES: &[u64] =
    &[0, 1, 2, 3, 8192, 8193, 1 << 20, (1 << 30) + 1, 1 << 62, i64::MAX as u64, u64::MAX - 63, u64::MAX];

impl World {
    pub(super) fn is_forged(&self, end: usize) -> bool {
        self.hazards.forgery && end < 2
    }

    pub(super) fn forge(&mut self) {
        let (dice, lanes) = (&mut self.dice, &self.connections[0].lanes);
        let state = &mut *lanes[dice.below(lanes.len())].wire.state();
        let records = &mut state.under_way[dice.below(2)];
        let place = dice.below(records.len() + 1);
        // Words from true frames lead to real RTSs, sinks and regions.
        let seen = state.history.iter().flat_map(|(_, bytes)| bytes.as_chunks().0.iter().take(6));
        let words: Vec<u64> =
            EDGES.iter().copied().chain(seen.map(|word| u64::from_le_bytes(*word))).collect();
        let (mut kind, mut bytes): Record = match dice.below(4) {
            0 if place < records.len() => records.remove(place).expect("a record is there"),
            1 | 2 if !state.history.is_empty() => state.history[dice.below(state.history.len())].clone(),
            _ => {
                (0x40 + dice.below(13) as u8, (0..6).flat_map(|_| dice.pick(&words).to_le_bytes()).collect())
            }
        };
        for _ in 0..dice.below(3) {
            match (dice.below(8), bytes.as_chunks_mut().0) {
                (0, _) => kind = dice.below(usize::from(BODY) + 1) as u8,
                (1, _) => kind = dice.below(24) as u8,
                (2, _) => bytes.truncate(dice.below(bytes.len() + 1)),
                (3, _) => return,
                (_, []) => {}
                (_, fields) => {
                    let word = dice.pick(&words).wrapping_add(dice.pick(&[0, 0, 1, u64::MAX]));
                    fields[dice.below(fields.len().min(6))] = word.to_le_bytes();
                }
            }
        }
        tracing::trace!("forged a record of kind {kind:#x}: {:x?}", &bytes[..bytes.len().min(48)]);
        if kind != BODY || !bytes.is_empty() {
            records.insert(place, (kind, bytes));
        }
    }
}
