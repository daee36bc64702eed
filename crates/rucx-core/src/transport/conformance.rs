//! What [`Transport`](super::Transport) promises, checked on every kind of link.
//!
//! A transport joins with a function that makes the two ends of a link, and a line in `suite!` at the end.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::{
    Doorbell, Exposed, Exposure, Fetch, FetchId, Fetched, LARGEST_FRAME, LaneId, Linger, LinkId, NewLink,
    Sent, Timing, Transports, shm, tcp, verbs,
};
use crate::buffer::{Buffer, EndpointId, Pool};
use crate::testing::link::Wire;
use crate::testing::link::traffic::{Collector, Traffic};
use crate::testing::model::Dice;
use crate::{Config, Context, ErrorKind};

/// The kind of a frame that carries data.
const DATA: u8 = 1;

pub(super) static CONTEXT: LazyLock<Context> =
    LazyLock::new(|| Context::with_config(Config::default().with("TLS", "mm").unwrap()).unwrap());

/// Makes the two ends of a link between the workers that have these doorbells.
type Connect = fn(&[Arc<Doorbell>; 2], &mut Dice) -> [NewLink; 2];

/// The tests poll both workers until all has arrived, so nothing is left for later.
struct NoLinger;

impl Linger for NoLinger {
    fn socket(&self, _: Arc<tcp::Socket>) {}

    fn ifaces(&self, _: Vec<rucx_verbs::Iface>) {}
}

/// The transports of one worker, with one link and no protocol.
pub(super) struct Worker {
    pub transports: Transports,
    pub received: Collector,
    link: LinkId,
    doorbell: Arc<Doorbell>,
}

impl Worker {
    pub fn new(doorbell: Arc<Doorbell>, link: NewLink) -> Self {
        let mut transports = Transports::new(&doorbell, Box::new(NoLinger)).unwrap();
        let link = transports.adopt(link, LaneId { endpoint: EndpointId::default(), index: 0 }).unwrap();
        Self { transports, received: Collector::default(), link, doorbell }
    }

    pub fn poll(&mut self) {
        self.received.poll(&mut self.transports);
    }

    fn send(&mut self, bytes: &[u8], timing: Timing) -> Sent {
        self.transports.send(self.link, DATA, bytes.len(), timing, |room| room.copy_from_slice(bytes))
    }

    /// Sends while the peer reads nothing, until the link blocks. Returns how many frames it took.
    fn fill_link(&mut self) -> usize {
        let blocked = (0..100_000).position(|_| self.send(&[7; 4000], Timing::Soon) == Sent::Blocked);
        self.received.writable = false;
        blocked.expect("a link buffers only so much")
    }

    /// Arms as the engine does, and returns whether the worker may sleep.
    fn arm(&mut self) -> bool {
        self.transports.stay_awake();
        self.doorbell.reset();
        self.transports.prepare_to_sleep(&mut self.received);
        self.poll();
        !self.transports.has_work()
    }

    fn is_woken(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(&self.transports, PollFlags::IN)], Some(&Timespec::default()))
            == Ok(1)
    }

    fn start_fetch(&mut self, exposure: Exposure, length: usize) {
        let room = Buffer::from(Pool::default().copy_of(&vec![0; length]).unwrap());
        if let Fetch::Over(buffer, outcome) =
            self.transports.fetch(self.link, FetchId::default(), exposure, length, room)
        {
            self.received.fetched.push((buffer, outcome));
        }
    }
}

pub(super) fn pair(connect: Connect, dice: &mut Dice) -> [Worker; 2] {
    let doorbells = [(); 2].map(|()| Arc::new(Doorbell::new(Some(CONTEXT.regions())).unwrap()));
    let ([here, there], [first, second]) = (connect(&doorbells, dice), doorbells);
    [Worker::new(first, here), Worker::new(second, there)]
}

/// Fresh pairs, since the dice decide how some links behave.
fn pairs(connect: Connect) -> impl Iterator<Item = [Worker; 2]> {
    (0..8).map(move |seed| pair(connect, &mut Dice::seeded(seed)))
}

#[track_caller]
fn repeat_until(mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !step() {
        assert!(Instant::now() < deadline, "the link has stalled");
        std::thread::yield_now();
    }
}

#[track_caller]
fn poll_until(workers: &mut [Worker; 2], mut is_done: impl FnMut(&mut [Worker; 2]) -> bool) {
    repeat_until(|| {
        workers.iter_mut().for_each(Worker::poll);
        is_done(workers)
    });
}

/// Has the first worker send a frame, and waits until it has left that process.
fn send_whole(workers: &mut [Worker; 2], bytes: &[u8]) {
    poll_until(workers, |[sender, _]| sender.send(bytes, Timing::Soon) != Sent::Blocked);
    poll_until(workers, |[sender, _]| !sender.transports.is_gathering(sender.link));
}

/// Both ends send, poll, arm and are `disturb`ed at random. Then each must get just what the other has sent.
pub(super) fn exchange_at_random(
    workers: &mut [Worker; 2],
    dice: &mut Dice,
    disturb: impl Fn(&mut Transports),
) {
    let mut ends = [(); 2].map(|()| Traffic::new(dice));
    for _ in 0..2500 {
        let side = dice.below(2);
        let Worker { transports, link, .. } = &mut workers[side];
        match dice.below(200) {
            0 => disturb(transports),
            1 => transports.prepare_to_sleep(&mut ends[side].received),
            _ => ends[side].act(transports, *link, dice),
        }
    }
    repeat_until(|| {
        (0..2).for_each(|side| ends[side].received.poll(&mut workers[side].transports));
        ends[0].has_all_from(&ends[1]) && ends[1].has_all_from(&ends[0])
    });
    ends[0].assert_has_exactly_what_was_sent_by(&ends[1]);
    ends[1].assert_has_exactly_what_was_sent_by(&ends[0]);
}

fn frames_and_bodies_arrive_whole_and_in_order(connect: Connect) {
    for seed in 0..10 {
        let mut dice = Dice::seeded(seed);
        exchange_at_random(&mut pair(connect, &mut dice), &mut dice, |transports| transports.stay_awake());
    }
}

fn the_shortest_and_the_longest_frames_arrive(connect: Connect) {
    for mut workers in pairs(connect) {
        let frames =
            [0, 1, 24, 25, LARGEST_FRAME - 1, LARGEST_FRAME].map(|length| (DATA, vec![length as u8; length]));
        frames.iter().for_each(|(_, bytes)| send_whole(&mut workers, bytes));
        poll_until(&mut workers, |[_, receiver]| receiver.received.frames.len() >= frames.len());
        assert!(workers[1].received.frames == frames);
    }
}

fn a_blocked_link_becomes_writable_and_loses_nothing(connect: Connect) {
    for mut workers in pairs(connect) {
        let count = workers[0].fill_link();
        poll_until(&mut workers, |[sender, receiver]| {
            sender.received.writable && receiver.received.frames.len() == count
        });
    }
}

fn a_link_that_has_gathered_becomes_writable_once_that_is_gone(connect: Connect) {
    for mut workers in pairs(connect) {
        for timing in [Timing::Soon, Timing::Soon, Timing::WithBody, Timing::Now, Timing::Free] {
            workers[0].received.writable = false;
            if workers[0].send(&[7; 100], timing) == Sent::Gathered {
                assert!(workers[0].transports.is_gathering(workers[0].link) && timing != Timing::Free);
                poll_until(&mut workers, |[sender, _]| sender.received.writable);
            }
            assert!(!workers[0].transports.is_gathering(workers[0].link));
        }
    }
}

fn what_the_peer_has_read_counts_as_delivered(connect: Connect) {
    for mut workers in pairs(connect) {
        send_whole(&mut workers, b"data");
        poll_until(&mut workers, |[Worker { transports, link, .. }, _]| {
            !transports.is_in_flight(*link) && transports.undelivered(*link) == 0
        });
        poll_until(&mut workers, |[_, receiver]| receiver.received.frames.len() == 1);
        assert!(!workers[0].transports.has_hung_up(workers[0].link));
        workers[1].transports.close(workers[1].link, true);
        poll_until(&mut workers, |[sender, _]| sender.received.end.is_some());
        assert!(workers[0].transports.has_delivered_data(workers[0].link));
    }
}

fn the_end_of_a_link_is_reported_after_all_that_was_sent(connect: Connect) {
    for mut workers in pairs(connect) {
        (0..5).for_each(|number| send_whole(&mut workers, &[number; 200]));
        workers[0].transports.close(workers[0].link, true);
        poll_until(&mut workers, |[_, receiver]| receiver.received.end.is_some());
        let Worker { transports, link, received, .. } = &workers[1];
        assert_eq!((received.frames.len(), received.end.as_ref().unwrap().kind()), (5, ErrorKind::PeerLost));
        assert!(transports.has_hung_up(*link));
    }
}

/// Polls the `sleeper` only when it may not sleep or has been woken, and the other all the time.
#[track_caller]
fn sleep_until(sleeper: &mut Worker, mut other: impl FnMut(), is_done: impl Fn(&Collector) -> bool) {
    let mut is_asleep = sleeper.arm();
    repeat_until(|| {
        other();
        if !is_asleep || sleeper.is_woken() {
            is_asleep = sleeper.arm();
        }
        is_done(&sleeper.received)
    });
}

fn an_arrival_wakes_a_sleeping_worker(connect: Connect) {
    for mut workers in pairs(connect) {
        // Enough for a link to be polled, or hot, which it must give up for the sleep.
        for count in 1..=40 {
            send_whole(&mut workers, b"earlier");
            poll_until(&mut workers, |[_, receiver]| receiver.received.frames.len() == count);
        }
        let ([sender, sleeper], mut is_sent) = (&mut workers, false);
        let send = || {
            is_sent = is_sent || sender.send(b"wake up", Timing::Soon) != Sent::Blocked;
            sender.poll();
        };
        sleep_until(sleeper, send, |received| received.frames.len() == 41);
    }
}

fn room_wakes_a_sleeping_writer(connect: Connect) {
    for [mut sleeper, mut reader] in pairs(connect) {
        sleeper.fill_link();
        sleep_until(&mut sleeper, || reader.poll(), |received| received.writable);
    }
}

/// Pairs whose first worker has exposed `bytes`. Some simulated links decline.
fn exposing(connect: Connect, bytes: &[u8]) -> impl Iterator<Item = (Exposed, Exposure, [Worker; 2])> {
    pairs(connect).filter_map(|mut workers| {
        // The protocol sends an RTS first, and an RDMA link is ready only once something has crossed it.
        send_whole(&mut workers, b"RTS");
        poll_until(&mut workers, |[_, receiver]| !receiver.received.frames.is_empty());
        let (exposure, exposed) = workers[0].transports.expose(workers[0].link, bytes)?;
        Some((exposed, exposure, workers))
    })
}

fn fetch_outcome(workers: &mut [Worker; 2]) -> (Buffer, Fetched) {
    poll_until(workers, |[_, receiver]| !receiver.received.fetched.is_empty());
    assert_eq!(workers[1].received.fetched.len(), 1);
    workers[1].received.fetched.remove(0)
}

/// The sender's buffer in the tests of fetches.
static MESSAGE: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..700_001_u32).map(|index| (index % 251) as u8).collect());

fn a_fetch_gives_the_exposed_bytes(connect: Connect) {
    let mut any_done = false;
    for (exposed, exposure, mut workers) in exposing(connect, &MESSAGE) {
        workers[1].start_fetch(exposure, MESSAGE.len());
        match fetch_outcome(&mut workers) {
            (buffer, Fetched::Done) => {
                assert!(buffer.as_slice() == Some(&MESSAGE[..]));
                assert!(!exposed.withdraw(), "a send that was received cannot be cancelled");
                any_done = true;
            }
            (_, outcome) => assert_eq!(outcome, Fetched::Failed),
        }
    }
    assert!(any_done, "a fetch may fail now and then, but not always");
}

fn a_fetch_fails_and_returns_its_buffer(connect: Connect) {
    for mut workers in pairs(connect) {
        let exposed = workers[0].transports.expose(workers[0].link, &MESSAGE);
        let exposure = exposed.as_ref().map_or(Exposure { key: 1, address: 1 }, |(exposure, _)| *exposure);
        workers[1].start_fetch(exposure, MESSAGE.len());
        assert_eq!(fetch_outcome(&mut workers).1, Fetched::Failed);
    }
}

fn a_withdrawn_buffer_cannot_be_fetched(connect: Connect) {
    for (exposed, exposure, mut workers) in exposing(connect, &MESSAGE) {
        assert!(exposed.withdraw());
        workers[1].start_fetch(exposure, MESSAGE.len());
        let (buffer, outcome) = fetch_outcome(&mut workers);
        assert!(matches!(outcome, Fetched::Withdrawn | Fetched::Refused | Fetched::Failed), "{outcome:?}");
        assert!(buffer.as_slice().unwrap().iter().all(|&byte| byte == 0));
    }
}

fn a_fetch_returns_its_buffer_even_if_the_link_closes(connect: Connect) {
    for (_exposed, exposure, mut workers) in exposing(connect, &MESSAGE) {
        workers[1].start_fetch(exposure, MESSAGE.len());
        workers[1].transports.close(workers[1].link, false);
        let (buffer, outcome) = fetch_outcome(&mut workers);
        assert!(outcome == Fetched::Failed || buffer.as_slice() == Some(&MESSAGE[..]));
    }
}

/// Makes a module of tests for each kind of link.
macro_rules! suite {
    ($($kind:ident: $connect:expr, $capability:ident;)*) => {$(
        mod $kind {
            use super::*;

            suite!(@tests $connect;
                frames_and_bodies_arrive_whole_and_in_order
                the_shortest_and_the_longest_frames_arrive
                a_blocked_link_becomes_writable_and_loses_nothing
                a_link_that_has_gathered_becomes_writable_once_that_is_gone
                what_the_peer_has_read_counts_as_delivered
                the_end_of_a_link_is_reported_after_all_that_was_sent
                an_arrival_wakes_a_sleeping_worker
                room_wakes_a_sleeping_writer
            );
            suite!(@$capability $connect);
        }
    )*};
    (@fetches $connect:expr) => {
        suite!(@tests $connect;
            a_fetch_gives_the_exposed_bytes
            a_withdrawn_buffer_cannot_be_fetched
            a_fetch_returns_its_buffer_even_if_the_link_closes
        );
    };
    (@only_sends $connect:expr) => {
        suite!(@tests $connect; a_fetch_fails_and_returns_its_buffer);
    };
    (@tests $connect:expr; $($test:ident)*) => {$(
        #[test]
        fn $test() {
            super::$test($connect);
        }
    )*};
}

fn simulated_link(_: &[Arc<Doorbell>; 2], dice: &mut Dice) -> [NewLink; 2] {
    let wire = Wire::new(dice.word());
    // Without that, a simulated link has no limit on what it buffers.
    wire.block_sometimes();
    [0, 1].map(|side| NewLink::Simulated((wire.clone(), side)))
}

suite! {
    shm_cma: shm::tests::with_cma, fetches;
    shm_rings: shm::tests::without_cma, only_sends;
    tcp_loopback: tcp::tests::over_loopback, only_sends;
    tcp_short_writes: tcp::tests::with_short_writes, only_sends;
    tcp_encrypted: tcp::tests::encrypted, only_sends;
    verbs_rc: verbs::tests::rc, fetches;
    verbs_ud: verbs::tests::ud, only_sends;
    verbs_ud_with_rc: verbs::tests::ud_with_rc, fetches;
    simulated: simulated_link, fetches;
}
