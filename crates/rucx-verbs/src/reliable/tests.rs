//! Two pipes on virtual time, joined by a seeded network that loses, repeats and reorders.

use super::*;
use crate::MAX_MESSAGE;

const TIMEOUT: Duration = Duration::from_secs(20);
const STEP: Duration = Duration::from_millis(1);

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }
}

#[derive(Clone, Copy, Default)]
struct Faults {
    loss: usize,
    repetition: usize,
    /// The most steps that a datagram is held back.
    delay: usize,
}

struct Network {
    pipes: [Pipe; 2],
    /// Arrival time, receiving side and bytes.
    flying: Vec<(Instant, usize, Vec<u8>)>,
    segments_sent: usize,
    faults: Faults,
    random: Random,
    pool: VecPool,
    now: Instant,
}

impl Network {
    fn new(seed: u64, packet_size: usize, faults: Faults) -> Self {
        // The numbers wrap around early in every test.
        let pipes = [(); 2].map(|()| Pipe::starting_at(u32::MAX - 100, packet_size, Some(TIMEOUT)));
        let (random, pool, now) = (Random(seed), VecPool::default(), Instant::now());
        Self { pipes, flying: Vec::new(), segments_sent: 0, faults, random, pool, now }
    }

    fn transmit(&mut self, side: usize) {
        let mut datagram = [0; 4096];
        while let Some(length) = self.pipes[side].poll_transmit(0, &mut datagram) {
            self.segments_sent +=
                usize::from(Header::ref_from_prefix(&datagram).unwrap().0.flags.get() & SEGMENT);
            for _ in 0..1 + usize::from(self.random.chance(self.faults.repetition)) {
                let arrival = self.now + STEP * self.random.below(self.faults.delay + 1) as u32;
                if !self.random.chance(self.faults.loss) {
                    self.flying.push((arrival, 1 - side, datagram[..length].to_vec()));
                }
            }
        }
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        let now = self.now;
        for (_, side, datagram) in self.flying.extract_if(.., |flying| flying.0 <= now).collect::<Vec<_>>() {
            let (header, payload) = Header::ref_from_prefix(&datagram).unwrap();
            self.pipes[side].handle_datagram(header, payload, &mut self.pool);
            self.transmit(side);
        }
        for side in 0..2 {
            self.pipes[side].handle_time(now);
            self.transmit(side);
        }
    }

    fn try_send(&mut self, side: usize, message: &[u8]) -> bool {
        let writable = self.pipes[side].outgoing.is_writable();
        if writable {
            self.pipes[side].send(message.len(), |room| room.copy_from_slice(message), &mut self.pool);
            self.transmit(side);
        }
        writable
    }

    /// Sends `count` messages each way to readers that dawdle, then finishes both pipes.
    fn exchange(&mut self, count: usize, longest: usize) {
        let message = |side: usize, index: usize| {
            let length = Random((2 * index + side) as u64 * 0x9e37_79b9).below(longest + 1);
            let mut bytes = (index as u32).to_le_bytes().repeat(length / 4 + 1);
            bytes.truncate(length);
            bytes
        };
        let (mut sent, mut read) = ([0; 2], [0; 2]);
        for _ in 0..1_000_000 {
            for side in 0..2 {
                while sent[side] < count && self.try_send(side, &message(side, sent[side])) {
                    sent[side] += 1;
                    if sent[side] == count {
                        self.pipes[side].outgoing.finish();
                    }
                }
                while let Some(arrived) =
                    self.random.chance(90).then(|| self.pipes[side].incoming.poll_message()).flatten()
                {
                    assert!(arrived == message(1 - side, read[side]), "message {} differs", read[side]);
                    read[side] += 1;
                }
                assert!(!self.pipes[side].has_timed_out());
            }
            if read == [count; 2]
                && self.pipes.iter().all(|pipe| pipe.outgoing.is_empty() && pipe.incoming.is_finished())
            {
                return assert!(self.pipes.iter_mut().all(|pipe| pipe.incoming.poll_message().is_none()));
            }
            self.advance(STEP);
        }
        panic!("stuck after sending {sent:?} and reading {read:?}");
    }
}

#[test]
fn messages_arrive_once_and_in_order_under_loss_repetition_and_reordering() {
    for seed in 0..120 {
        let mut random = Random(seed);
        let faults = Faults { loss: random.below(31), repetition: random.below(31), delay: random.below(30) };
        let longest = [0, 100, MAX_MESSAGE][seed as usize % 3];
        Network::new(seed, 256 << random.below(5), faults)
            .exchange(if longest > 100 { 60 } else { 600 }, longest);
    }
}

#[test]
fn a_clean_network_carries_each_segment_once() {
    let mut network = Network::new(1, 4096, Faults::default());
    network.exchange(2000, 100);
    assert_eq!(network.segments_sent, 2 * 2001);
}

#[test]
fn only_lost_segments_are_repeated() {
    let mut network = Network::new(2, 4096, Faults { loss: 5, ..Faults::default() });
    network.exchange(5000, 100);
    assert!((10_400..10_700).contains(&network.segments_sent), "{} segments", network.segments_sent);
}

#[test]
fn a_reader_that_pauses_for_an_hour_holds_its_sender_back_and_loses_nothing() {
    let mut network = Network::new(3, 4096, Faults { loss: 5, ..Faults::default() });
    let mut sent = 0u32;
    for _ in 0..36_000 {
        while network.try_send(0, &sent.to_le_bytes()) {
            sent += 1;
        }
        network.advance(100 * STEP);
        assert!(!network.pipes.iter().any(Pipe::has_timed_out));
    }
    assert!((WINDOW - 4..WINDOW).contains(&sent), "{sent} sent");
    assert!(network.pipes[0].outgoing.has_delivered());

    network.faults.loss = 100;
    (0..sent)
        .for_each(|index| assert_eq!(network.pipes[1].incoming.poll_message().unwrap(), index.to_le_bytes()));
    network.advance(STEP);
    network.faults.loss = 0;
    (0..2000).for_each(|_| network.advance(STEP));
    assert!(network.pipes[0].outgoing.is_writable(), "the lost news of more room was not asked for");
}

#[test]
fn a_cut_pipe_times_out_on_time_whether_idle_or_busy() {
    let mut network = Network::new(4, 4096, Faults { loss: 100, ..Faults::default() });
    network.try_send(0, b"anyone there?");
    (0..199).for_each(|_| network.advance(100 * STEP));
    assert!(!network.pipes.iter().any(Pipe::has_timed_out));
    (0..2).for_each(|_| network.advance(100 * STEP));
    assert!(network.pipes.iter().all(Pipe::has_timed_out));
}

#[test]
fn a_process_that_was_suspended_does_not_blame_its_peer() {
    let mut network = Network::new(5, 4096, Faults::default());
    network.advance(STEP);
    network.advance(10 * TIMEOUT);
    network.exchange(10, 100);
}

#[test]
fn nonsense_neither_panics_nor_fills_memory() {
    for seed in 0..200 {
        let (mut random, mut pool) = (Random(seed), VecPool::default());
        let mut pipe = Pipe::new(1024, Some(TIMEOUT));
        for round in 0..1000 {
            let mut near = || U32::new((random.below(round / 2 + 70) as u32).wrapping_sub(5));
            let mut header =
                Header { sequence: near(), expected: near(), limit: near(), ..Header::default() };
            header.received = U64::new(random.0.rotate_left(7));
            header.flags = U16::new(random.below(16) as u16 & if seed % 2 == 0 { !FIN } else { !0 });
            pipe.handle_datagram(&header, &[7; 992][..random.below(993)], &mut pool);
            if pipe.outgoing.is_writable() {
                pipe.send(random.below(MAX_MESSAGE), |_| {}, &mut pool);
            }
            while pipe.poll_transmit(0, &mut [0; 1024]).is_some() {}
        }
        let messages: Vec<_> = std::iter::from_fn(|| pipe.incoming.poll_message()).collect();
        assert!(
            messages.len() <= WINDOW as usize && messages.iter().all(|message| message.len() <= MAX_MESSAGE)
        );
    }
}
