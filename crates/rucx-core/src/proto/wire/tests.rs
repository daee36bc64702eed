//! The encoding of frames.

use proptest::prelude::*;

use super::{Carriage, Control, Envelope, Frame, Message, Rts, SendMode, Verdict};
use crate::memory::{Atomic, AtomicOp, Denial, Width};
use crate::proto::audit::{check_frame, encode};
use crate::proto::credit::Account;
use crate::transport::Exposure;

#[test]
fn frames_have_the_bytes_that_the_manual_gives() {
    let message = |envelope, carriage| Frame::Message(Message { envelope, header: &[], carriage });
    let rts = |mode, exposure| Carriage::Rts(Rts { id: 2, length: 3, mode, in_pieces: false, exposure });
    let atomic = |op, width, fetch| {
        Frame::Control(Control::Atomic {
            sink: 1,
            region: 2,
            address: 3,
            atomic: Atomic { op, operand: 4, width, fetch },
        })
    };
    let fin = |verdict| Frame::Control(Control::Fin { rts: 1, verdict });
    let (inline, word) = (Carriage::Inline(&[9, 0, 0, 0, 0, 0, 0, 0]), [8, 0, 0, 0, 0, 0, 0, 0]);
    let active =
        Message { envelope: Envelope::Active { id: 0x102, reply: true }, header: &word, carriage: inline };
    let samples: &[(u8, &[u64], Frame<'_>)] = &[
        (0x00, &[1, 9], message(Envelope::Tag(1), inline)),
        (0x01, &[1, 2], message(Envelope::Tag(1), Carriage::Body(2))),
        (0x02, &[1, 2, 3, 1, 0, 0], message(Envelope::Tag(1), rts(SendMode::Synchronous, None))),
        (
            0x02,
            &[1, 2, 3, 6, 4, 5],
            message(Envelope::Tag(1), rts(SendMode::Buffered, Some(Exposure { key: 4, address: 5 }))),
        ),
        (0x03, &[1, 2, 9], message(Envelope::Tag(1), Carriage::Synchronous(2, &[9, 0, 0, 0, 0, 0, 0, 0]))),
        (0x04, &[1], message(Envelope::Notice(1), Carriage::Inline(&[]))),
        (0x08, &[0x1_0008_0102, 8, 9], Frame::Message(active)),
        (0x0c, &[9], message(Envelope::Stream, inline)),
        (0x10, &[1, 2, 9], message(Envelope::Put { region: 1, address: 2 }, inline)),
        (0x15, &[1, 2, 3], message(Envelope::Data { sink: 1, offset: 2 }, Carriage::Body(3))),
        (0x18, &[], message(Envelope::StreamEnd, Carriage::Inline(&[]))),
        (0x40, &[1, 2, 1], Frame::Control(Control::Cts { rts: 1, sink: 2, ordered: true })),
        (0x41, &[1, 0], fin(Verdict::Taken)),
        (0x41, &[1, 1], fin(Verdict::Abandoned)),
        (0x41, &[1, 2], fin(Verdict::Faulted)),
        (0x41, &[1, 0x107], fin(Verdict::Rejected(7))),
        (0x42, &[1, 0], Frame::Control(Control::Withdraw { rts: 1, faulted: false })),
        (0x43, &[1, 2], Frame::Control(Control::Credit { account: Account::Stream, bytes: 2 })),
        (0x44, &[1, 2, 3, 4], Frame::Control(Control::Get { sink: 1, region: 2, address: 3, length: 4 })),
        (0x45, &[1, 2, 3, 0x1_0800, 4, 0], atomic(AtomicOp::Add, Width::Bits64, true)),
        (0x45, &[1, 2, 3, 0x401, 4, 0], atomic(AtomicOp::And, Width::Bits32, false)),
        (0x45, &[1, 2, 3, 0x402, 4, 0], atomic(AtomicOp::Or, Width::Bits32, false)),
        (0x45, &[1, 2, 3, 0x403, 4, 0], atomic(AtomicOp::Xor, Width::Bits32, false)),
        (0x45, &[1, 2, 3, 0x404, 4, 0], atomic(AtomicOp::Swap, Width::Bits32, false)),
        (0x45, &[1, 2, 3, 0x405, 4, 5], atomic(AtomicOp::CompareSwap { expected: 5 }, Width::Bits32, false)),
        (0x46, &[1, 2], Frame::Control(Control::Fetched { sink: 1, value: 2 })),
        (0x47, &[1, 2], Frame::Control(Control::Refused { sink: 1, denial: Denial::OutOfBounds })),
        (0x48, &[1], Frame::Control(Control::Flush { serial: 1 })),
        (0x49, &[1, 2], Frame::Control(Control::Flushed { serial: 1, denial: Some(Denial::OutOfBounds) })),
        (0x4a, &[], Frame::Control(Control::Close)),
        (0x4b, &[2, 9], Frame::Control(Control::RailLost { lane: 2, received: 9 })),
        (0x5a, &[1, 2], Frame::Control(Control::Ready { sink: 1, rts: 2 })),
        (0x4c, &[1], Frame::Control(Control::Ack { position: 1 })),
        (0x4f, &[], Frame::Control(Control::WantsRails)),
    ];
    for &(kind, words, frame) in samples {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        assert_eq!(Frame::decode(kind, &bytes), Some(frame));
        assert_eq!(encode(frame), (kind, bytes));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_are_malformed_or_a_frame_that_survives_encoding(
        kind in prop_oneof![0..0x18_u8, 0x40..0x50_u8, any::<u8>()],
        words in proptest::collection::vec(prop_oneof![any::<u64>(), 0..3_u64, 0x400..0x406_u64, 0..0x10_0000_u64], 0..9),
        cut in 0..8_usize,
    ) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        check_frame(kind, &bytes[..bytes.len().saturating_sub(cut)]);
    }
}
