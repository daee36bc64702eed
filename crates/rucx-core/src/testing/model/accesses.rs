//! The model's remote memory. A fence precedes each access, so the outcome must be that of doing them in order.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;

use super::network::End;
use super::operations::{What, noise};
use super::{STEPS, World};
use crate::AtomicOp;
use crate::{Access, Context, RemoteKey};
use crate::{Atomic, Mapping, Width};

/// A region starts with a word for each operation, which only that operation writes.
const MARKS: usize = 8 * 4 * STEPS;

pub(super) struct Remote {
    mapping: Option<Mapping>,
    memory: Vec<AtomicU64>,
    key: RemoteKey,
    /// What the memory held when it was unmapped.
    last: Vec<u8>,
}

impl Remote {
    pub fn new(context: &Context, largest: usize) -> Self {
        let memory: Vec<AtomicU64> = zerocopy::FromZeros::new_vec_zeroed((MARKS + largest) / 8).unwrap();
        // SAFETY: the memory is dropped after the mapping, and atomics may be written through any reference.
        let mapping = unsafe {
            Mapping::existing(context, memory.as_ptr().cast_mut().cast(), 8 * memory.len(), Access::ReadWrite)
        };
        let mapping = mapping.unwrap();
        Self { key: mapping.key(), mapping: Some(mapping), memory, last: Vec::new() }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: only engines write the memory, and none runs while the world is borrowed.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), 8 * self.memory.len()) }
    }
}

impl End {
    pub fn is_unmapped(&self) -> bool {
        self.remote.mapping.is_none()
    }
}

impl World {
    pub(super) fn access(&mut self, end: usize) {
        let length = self.any_length();
        let offset = MARKS + self.dice.up_to(self.largest - length + 1) - 1;
        match self.dice.below(8) {
            0..2 => _ = self.start_access(end, What::Put { offset, notice: None }, length, true),
            2..4 => _ = self.start_access(end, What::Get { offset }, length, true),
            4 => {
                let what = What::Put { offset: 8 * self.operations.len(), notice: Some(self.next_tag()) };
                self.start_access(end, what, 8, true);
            }
            _ => {
                let ops = [AtomicOp::Add, AtomicOp::And, AtomicOp::Or, AtomicOp::Xor, AtomicOp::Swap];
                let op = if self.dice.one_in(4) {
                    AtomicOp::CompareSwap { expected: 0 }
                } else {
                    self.dice.pick(&ops)
                };
                let (width, fetch) = (self.dice.pick(&[Width::Bits32, Width::Bits64]), self.dice.one_in(2));
                let atomic = Atomic { op, operand: self.dice.word(), width, fetch };
                let offset = MARKS + self.dice.below(4) * width as usize;
                self.start_access(end, What::Atomic { offset, atomic }, 0, true);
            }
        }
    }

    fn start_access(&mut self, end: usize, what: What, length: usize, cancellable: bool) -> usize {
        let index = self.record(end, what, length, self.place(end).filter(|_| cancellable));
        let key = self.ends[end].remote.key.clone();
        let at = |offset| key.address() + offset as u64;
        self.engine(end).fence();
        self.start(index, |engine, id, buffer, token| match what {
            What::Put { offset, notice } => engine.put(id, &key, at(offset), buffer, notice, token),
            What::Get { offset } => engine.get(id, &key, at(offset), buffer, token),
            What::Atomic { offset, atomic } => engine.atomic(id, &key, at(offset), atomic, token),
            _ => unreachable!("{what:?} is no access"),
        });
        index
    }

    pub(super) fn flush(&mut self, end: usize) {
        let put =
            self.start_access(end, What::Put { offset: 8 * self.operations.len(), notice: None }, 8, false);
        // A flush of the worker with two ends could fail for the other's sake.
        let whole = self.ends[end].worker > 0
            && self.operations[put].result.as_ref().is_none_or(Result::is_ok)
            && self.dice.one_in(3);
        let index = self.record(end, What::Flush { put }, 0, self.place(end).filter(|_| !whole));
        self.start(
            index,
            |engine, id, _, token| if whole { engine.flush_all(token) } else { engine.flush(id, token) },
        );
    }

    pub(super) fn unmap(&mut self, end: usize) {
        let remote = &mut self.ends[end].remote;
        if remote.mapping.take().is_some() {
            tracing::trace!("unmapped what end {end} reaches");
            remote.last = remote.bytes().to_vec();
        }
    }

    /// Checks that a put to its own word is there.
    pub(super) fn check_landed(&self, put: usize) {
        let put = &self.operations[put];
        let landed = self.ends[put.end].remote.bytes()[8 * put.index..][..8] == *noise(put.index, 8);
        assert!(
            landed || matches!(put.result, Some(Err(_))) || self.is_forged(put.end),
            "{put:?} was confirmed, and is not there"
        );
    }

    pub(super) fn check_accesses(&self) {
        for (end, End { remote, .. }) in self.ends.iter().enumerate().filter(|&(end, _)| !self.is_forged(end))
        {
            let mut expected = vec![0; remote.bytes().len()];
            let mut all_sent = true;
            for access in self.operations.iter().filter(|access| access.end == end && !access.cancelled) {
                let outcome = access.result.clone().and_then(Result::ok);
                match access.what {
                    What::Put { offset, .. } => expected[offset..][..access.length]
                        .copy_from_slice(noise(access.index, access.length)),
                    What::Get { offset } => {
                        assert!(
                            outcome.is_none() || access.got == expected[offset..][..access.length],
                            "{access:?} is wrong"
                        );
                    }
                    What::Atomic { offset, atomic } => {
                        let old = apply(atomic, &mut expected[offset..][..atomic.width as usize]);
                        assert!(
                            !atomic.fetch || outcome.is_none_or(|outcome| outcome.old_value() == old),
                            "{access:?} is wrong"
                        );
                    }
                    What::Close => {}
                    _ => continue,
                }
                all_sent &= outcome.is_some();
            }
            if remote.mapping.is_none() {
                assert!(remote.bytes() == remote.last, "end {end} wrote to memory that was unmapped");
            } else if all_sent && !self.connections[end / 2].faulty && !self.hazards.closes {
                assert!(remote.bytes() == expected, "end {end} left the wrong bytes");
            }
        }
    }
}

/// Returns the old value.
fn apply(Atomic { op, operand, .. }: Atomic, word: &mut [u8]) -> u64 {
    let old = word.iter().rev().fold(0, |old, &byte| old << 8 | u64::from(byte));
    let new = match op {
        AtomicOp::Add => old.wrapping_add(operand),
        AtomicOp::And => old & operand,
        AtomicOp::Or => old | operand,
        AtomicOp::Xor => old ^ operand,
        AtomicOp::CompareSwap { expected } if old != expected => old,
        AtomicOp::Swap | AtomicOp::CompareSwap { .. } => operand,
    };
    word.copy_from_slice(&new.to_le_bytes()[..word.len()]);
    old
}
