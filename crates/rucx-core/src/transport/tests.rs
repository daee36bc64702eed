//! Random traffic for any kind of link, and the records of TCP.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{
    FetchId, Fetched, LARGEST_FRAME, LaneId, LinkId, NewLink, PollScope, Receiver, Sent, Timing, Transports,
    tcp,
};
use crate::sys::fork::Descriptor;
use crate::testing::model::Dice;
use crate::{Buffer, Engine, WorkerOptions};
use crate::{Config, Context, Error, ErrorKind};

/// These look like the headers of a ring's records, so that they could be taken for some on a later lap.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..16_u64 << 10).flat_map(|index| ((index / 8 % 1500) << 32 | 0x801).to_le_bytes()).collect()
});

/// All that a link has delivered, or been given.
#[derive(Default)]
pub(super) struct Collector {
    pub frames: Vec<(u8, Vec<u8>)>,
    body: Vec<u8>,
    /// How many body bytes came before each frame.
    places: Vec<usize>,
    pub end: Option<Error>,
    pub fetched: Vec<(Buffer, Fetched)>,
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

    fn writable(&mut self, _: LaneId) {}

    fn fetched(&mut self, _: FetchId, buffer: Buffer, outcome: Fetched) {
        self.fetched.push((buffer, outcome));
    }

    fn closed(&mut self, _: LaneId, error: Error) {
        self.end.get_or_insert(error);
    }
}

/// One end of a link, which sends and polls at random.
pub(super) struct Talker {
    said: Collector,
    pub heard: Collector,
    /// The part of [`BYTES`] that is the rest of a body.
    unsent: std::ops::Range<usize>,
    largest: usize,
    /// One in how many actions is a poll.
    polls: usize,
}

impl Talker {
    pub fn new(dice: &mut Dice) -> Self {
        Self {
            said: Collector::default(),
            heard: Collector::default(),
            unsent: 0..0,
            largest: dice.pick(&[40, 300, 3000, 60_000]),
            polls: dice.pick(&[2, 2, 10, 100]),
        }
    }

    pub fn act(&mut self, transports: &mut Transports, link: LinkId, dice: &mut Dice) {
        let (start, length) = (8 * dice.below(8 << 10), dice.up_to(self.largest));
        if dice.one_in(self.polls) {
            self.poll(transports);
        } else if !self.unsent.is_empty() {
            let count = transports.send_body(link, &BYTES[self.unsent.clone()]);
            self.said.body.extend(&BYTES[self.unsent.start..][..count]);
            self.unsent.start += count;
        } else if dice.one_in(10) {
            self.unsent = start..start + length;
        } else {
            let (kind, frame) = (dice.below(0x50) as u8, &BYTES[start..][..(length - 1).min(LARGEST_FRAME)]);
            let timing = dice.pick(&[Timing::Now, Timing::Soon, Timing::WithBody]);
            if transports.send(link, kind, frame.len(), timing, |room| room.copy_from_slice(frame))
                != Sent::Blocked
            {
                self.said.frames.push((kind, frame.to_vec()));
                self.said.places.push(self.said.body.len());
            }
        }
    }

    fn poll(&mut self, transports: &mut Transports) -> bool {
        transports.poll(&mut self.heard, PollScope::Thorough).moved | transports.flush(&mut self.heard)
    }

    /// Lets everything arrive, and checks that each end has heard just what the other said.
    pub fn compare([mut first, mut second]: [Self; 2], [here, there]: [&mut Transports; 2]) {
        while (0..2).fold(false, |moved, _| moved | first.poll(here) | second.poll(there)) {}
        for (said, heard) in [(&first.said, &second.heard), (&second.said, &first.heard)] {
            assert!(heard.end.is_none(), "{:?}", heard.end);
            assert_eq!((heard.frames.len(), heard.body.len()), (said.frames.len(), said.body.len()));
            assert!(heard.frames == said.frames && heard.body == said.body && heard.places == said.places);
        }
    }
}

/// A Unix socket with a small buffer stands in for TCP, since it delivers at once and cuts writes short.
fn over_socket(socket: UnixStream) -> (Engine, LinkId) {
    let context = Context::with_config(Config::default().with("TLS", "self").unwrap()).unwrap();
    let mut engine = Engine::new(&context, WorkerOptions::default()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let socket = tcp::Socket::new(Descriptor::new(socket), Duration::MAX);
    let (_, link) = engine.adopt_without_handshake(NewLink::Tcp(Arc::new(socket)));
    (engine, link)
}

#[test]
fn tcp_records_arrive_whole_and_in_order_wherever_the_socket_cuts_them() {
    for seed in 0..30 {
        let (mut dice, sockets) = (Dice::seeded(seed), UnixStream::pair().unwrap());
        socket2::SockRef::from(&sockets.0).set_send_buffer_size(dice.up_to(100_000)).unwrap();
        let mut ends = [sockets.0, sockets.1].map(over_socket);
        let mut talkers = [(); 2].map(|()| Talker::new(&mut dice));
        for _ in 0..2000 {
            let side = dice.below(2);
            let (engine, link) = &mut ends[side];
            talkers[side].act(engine.transports(), *link, &mut dice);
        }
        Talker::compare(talkers, ends.each_mut().map(|(engine, _)| engine.transports()));
    }
}

#[test]
fn any_bytes_on_a_socket_give_the_same_records_however_they_are_cut() {
    for seed in 0..60 {
        let mut dice = Dice::seeded(seed);
        let bytes: Vec<u8> =
            (0..3000).map(|_| dice.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 5, 0xf0])).collect();
        let [whole, cut] = [bytes.len(), dice.up_to(50)].map(|piece| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            let ((mut engine, _), mut heard) = (over_socket(ours), Collector::default());
            for piece in bytes.chunks(piece) {
                if heard.end.is_none() {
                    theirs.write_all(piece).unwrap();
                    engine.transports().poll(&mut heard, PollScope::Thorough);
                }
            }
            (heard.frames, heard.body, heard.end.map(|error| error.kind()))
        });
        assert!(whole == cut && matches!(whole.2, None | Some(ErrorKind::Protocol)), "seed {seed}");
    }
}
