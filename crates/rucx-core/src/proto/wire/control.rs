//! Frames that carry none of the program's data. Each is a few 64-bit words, which one table lays out.

use crate::codec::Fields;
use crate::memory::{Atomic, AtomicOp, Denial, Width};
use crate::proto::credit::Account;

pub(crate) const FIN: u8 = 0x41;
pub(crate) const ATOMIC: u8 = 0x45;
pub(crate) const FETCHED: u8 = 0x46;
pub(crate) const ACK: u8 = 0x4c;

/// Defines [`Control`] with its encoder and its decoder. Fields travel in the order in which they are listed.
macro_rules! controls {
    ($($(#[$doc:meta])* $name:ident = $kind:tt $({ $($field:ident: $type:ty),* })?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Control {
            $($(#[$doc])* $name $({ $($field: $type),* })?,)*
        }

        impl Control {
            #[inline(always)]
            pub fn words(self) -> Words {
                match self {
                    $(Self::$name $({ $($field),* })? => Words::new($kind)$($(.with($field))*)?,)*
                }
            }

            #[inline(always)]
            pub fn decode(kind: u8, frame: &[u8]) -> Option<Self> {
                let fields = &mut Fields(frame);
                match kind {
                    $($kind => Some(Self::$name $({ $($field: Field::decode(fields)?),* })?),)*
                    _ => None,
                }
            }
        }
    };
}

controls! {
    /// Clear to send: asks for an RTS's bytes as `Data`, over the main lane alone if they must come in order.
    Cts = 0x40 { rts: u64, sink: u64, ordered: bool },
    /// Ends an RTS whose bytes were fetched, dropped, or striped over rails.
    Fin = FIN { rts: u64, verdict: Verdict },
    /// Takes an RTS back, or says that its buffer has `faulted`, so that its receive must fail.
    Withdraw = 0x42 { rts: u64, faulted: bool },
    /// With no bytes, says that the receiver's memory is full.
    Credit = 0x43 { account: Account, bytes: usize },
    Get = 0x44 { sink: u64, region: u64, address: u64, length: usize },
    Atomic = ATOMIC { sink: u64, region: u64, address: u64, atomic: Atomic },
    /// The old value for an `Atomic` that fetches.
    Fetched = FETCHED { sink: u64, value: u64 },
    Refused = 0x47 { sink: u64, denial: Denial },
    /// Asks for `Flushed` once the first `serial` accesses have taken effect.
    Flush = 0x48 { serial: u64 },
    /// A denial tells of a put or an atomic that was refused since the last one.
    Flushed = 0x49 { serial: u64, denial: Option<Denial> },
    /// The sender starts nothing more.
    Close = 0x4a,
    /// The sender has given a rail up, having `received` that many bytes of chunks over it.
    RailLost = 0x4b { lane: usize, received: u64 },
    /// In failover mode, how much of this lane has arrived.
    Ack = ACK { position: u64 },
    /// The sender has long accesses that a device does, which rails would speed up.
    WantsRails = 0x4f,
    /// Asks for a `Pong`, which shows that the peer's process runs.
    Ping = 0x50,
    Pong = 0x51,
    /// Stands for the RTS of the bytes that a list of gets has asked for.
    Ready = 0x5a { sink: u64, rts: u64 },
}

/// Why a rendezvous is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Taken,
    /// The receiver has closed the connection, with neither a receive nor room for the message.
    Abandoned,
    /// The buffer at one end or the other is not all mapped.
    Faulted,
    Rejected(u8),
}

/// A control frame, ready to be written.
pub(crate) struct Words {
    pub kind: u8,
    words: [u64; 6],
    count: usize,
}

impl Words {
    #[inline]
    fn new(kind: u8) -> Self {
        Self { kind, words: [0; 6], count: 0 }
    }

    #[inline]
    fn with(self, field: impl Field) -> Self {
        field.encode(self)
    }

    pub fn len(&self) -> usize {
        self.count * 8
    }

    #[inline]
    pub fn encode(&self, frame: &mut [u8]) {
        for (room, word) in frame.as_chunks_mut().0.iter_mut().zip(self.words) {
            *room = word.to_le_bytes();
        }
    }
}

trait Field: Sized {
    fn encode(self, words: Words) -> Words;
    fn decode(fields: &mut Fields<'_>) -> Option<Self>;
}

impl Field for u64 {
    #[inline]
    fn encode(self, mut words: Words) -> Words {
        words.words[words.count] = self;
        words.count += 1;
        words
    }

    #[inline]
    fn decode(fields: &mut Fields<'_>) -> Option<Self> {
        fields.u64()
    }
}

/// Implements [`Field`] for types that are one word, given the conversion each way.
macro_rules! one_word {
    ($($type:ty: $to_word:expr, $from_word:expr;)*) => {$(
        impl Field for $type {
            #[inline]
            fn encode(self, words: Words) -> Words {
                let to_word: fn(Self) -> u64 = $to_word;
                words.with(to_word(self))
            }

            #[inline]
            fn decode(fields: &mut Fields<'_>) -> Option<Self> {
                fields.u64().and_then($from_word)
            }
        }
    )*};
}

one_word! {
    usize: |size| size as u64, |word| word.try_into().ok();
    bool: u64::from, |word| Some(word & 1 != 0);
    Account: |account| account as u64, |word| Account::ALL.get(word as usize).copied();
    Denial: |denial| denial as u64, Denial::from_wire;
    Option<Denial>: |denial| denial.map_or(0, |denial| denial as u64), |word| Some(Denial::from_wire(word));
    Verdict: Verdict::to_word, Verdict::from_word;
}

impl Verdict {
    fn to_word(self) -> u64 {
        match self {
            Self::Taken => 0,
            Self::Abandoned => 1,
            Self::Faulted => 2,
            Self::Rejected(code) => 0x100 | u64::from(code),
        }
    }

    fn from_word(word: u64) -> Option<Self> {
        match word {
            0x100..=0x1ff => Some(Self::Rejected(word as u8)),
            _ => [Self::Taken, Self::Abandoned, Self::Faulted].get(word as usize).copied(),
        }
    }
}

/// The operation, the width and the fetch flag share a word, a byte each. The operand and the expected value follow.
impl Field for Atomic {
    #[inline]
    fn encode(self, words: Words) -> Words {
        let (op, expected) = match self.op {
            AtomicOp::Add => (0, 0),
            AtomicOp::And => (1, 0),
            AtomicOp::Or => (2, 0),
            AtomicOp::Xor => (3, 0),
            AtomicOp::Swap => (4, 0),
            AtomicOp::CompareSwap { expected } => (5, expected),
        };
        words
            .with(op | (self.width as u64) << 8 | u64::from(self.fetch) << 16)
            .with(self.operand)
            .with(expected)
    }

    #[inline]
    fn decode(fields: &mut Fields<'_>) -> Option<Self> {
        use AtomicOp::{Add, And, CompareSwap, Or, Swap, Xor};
        let ([op, width, fetch, ..], operand, expected) =
            (fields.u64()?.to_le_bytes(), fields.u64()?, fields.u64()?);
        let op = *[Add, And, Or, Xor, Swap, CompareSwap { expected }].get(usize::from(op))?;
        let width = [Width::Bits32, Width::Bits64].into_iter().find(|known| *known as u8 == width)?;
        Some(Self { op, operand, width, fetch: fetch & 1 != 0 })
    }
}
