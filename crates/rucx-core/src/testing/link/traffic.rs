//! Random traffic for any kind of link, and a receiver that keeps all that it is given.

use std::sync::LazyLock;

use crate::Error;
use crate::buffer::Buffer;
use crate::testing::model::Dice;
use crate::transport::{
    FetchId, Fetched, LARGEST_FRAME, LaneId, LinkId, PollScope, Receiver, Sent, Timing, Transports,
};

/// These look like the headers of a ring's records, so that they could be taken for some on a later lap.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..16_u64 << 10).flat_map(|index| ((index / 8 % 1500) << 32 | 0x801).to_le_bytes()).collect()
});

/// All that a link has delivered, or been given.
#[derive(Default)]
pub(crate) struct Collector {
    pub frames: Vec<(u8, Vec<u8>)>,
    pub body: Vec<u8>,
    /// How many body bytes came before each frame.
    places: Vec<usize>,
    pub writable: bool,
    pub end: Option<Error>,
    pub fetched: Vec<(Buffer, Fetched)>,
}

impl Collector {
    /// One progress call.
    pub fn poll(&mut self, transports: &mut Transports) {
        transports.poll(self, PollScope::Thorough);
        transports.flush(self);
    }
}

impl Receiver for Collector {
    fn frame(&mut self, _: LaneId, kind: u8, bytes: &[u8]) {
        crate::sys::modelled::touch(bytes, false);
        self.frames.push((kind, bytes.to_vec()));
        self.places.push(self.body.len());
    }

    fn body(&mut self, _: LaneId, bytes: &[u8]) {
        self.body.extend(bytes);
    }

    fn place(&mut self, _: LaneId, fill: &mut dyn FnMut(&mut [u8]) -> usize) {
        let mut room = vec![0; self.body.len() % 100_000];
        let count = fill(&mut room);
        self.body.extend(&room[..count]);
    }

    fn writable(&mut self, _: LaneId) {
        self.writable = true;
    }

    fn fetched(&mut self, _: FetchId, buffer: Buffer, outcome: Fetched) {
        self.fetched.push((buffer, outcome));
    }

    fn closed(&mut self, _: LaneId, error: Error) {
        self.end.get_or_insert(error);
    }
}

/// One end of a link, which sends and polls at random.
pub(crate) struct Traffic {
    sent: Collector,
    pub received: Collector,
    /// The part of [`BYTES`] that is the rest of a body.
    unsent: std::ops::Range<usize>,
    largest: usize,
    /// One in how many actions is a poll.
    polls: usize,
}

impl Traffic {
    pub fn new(dice: &mut Dice) -> Self {
        Self {
            sent: Collector::default(),
            received: Collector::default(),
            unsent: 0..0,
            largest: dice.pick(&[40, 300, 3000, 60_000]),
            polls: dice.pick(&[2, 2, 10, 100]),
        }
    }

    pub fn act(&mut self, transports: &mut Transports, link: LinkId, dice: &mut Dice) {
        let (start, length) = (8 * dice.below(8 << 10), dice.up_to(self.largest));
        if dice.one_in(self.polls) {
            self.received.poll(transports);
        } else if !self.unsent.is_empty() {
            let count = transports.send_body(link, &BYTES[self.unsent.clone()]);
            self.sent.body.extend(&BYTES[self.unsent.start..][..count]);
            self.unsent.start += count;
        } else if dice.one_in(10) {
            self.unsent = start..start + length;
        } else {
            let (kind, frame) = (dice.below(0x50) as u8, &BYTES[start..][..(length - 1).min(LARGEST_FRAME)]);
            let timing = dice.pick(&[Timing::Free, Timing::Now, Timing::Soon, Timing::WithBody]);
            let lent = if dice.one_in(4) { transports.lend_frame(link, frame.len()) } else { None };
            let is_sent = match lent.map(|room| room.copy_from_slice(frame)) {
                // What is written to lent room and not sent must leave no trace.
                Some(()) => {
                    dice.one_in(2) && transports.send(link, kind, frame.len(), timing, |_| {}) == Sent::Gone
                }
                None => {
                    transports.send(link, kind, frame.len(), timing, |room| room.copy_from_slice(frame))
                        != Sent::Blocked
                }
            };
            if is_sent {
                self.sent.frames.push((kind, frame.to_vec()));
                self.sent.places.push(self.sent.body.len());
            }
        }
    }

    /// Whether all that the other has sent is here.
    pub fn has_all_from(&self, other: &Self) -> bool {
        self.received.frames.len() >= other.sent.frames.len()
            && self.received.body.len() >= other.sent.body.len()
    }

    pub fn assert_has_exactly_what_was_sent_by(&self, other: &Self) {
        let (received, sent) = (&self.received, &other.sent);
        assert!(received.end.is_none(), "{:?}", received.end);
        assert_eq!((received.frames.len(), received.body.len()), (sent.frames.len(), sent.body.len()));
        assert!(
            received.frames == sent.frames && received.body == sent.body && received.places == sent.places
        );
    }
}
