//! Two ifaces on simulated cards, and what their tests share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rucx_verbs::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::fake::{self, Card, Fabric};

pub const SERVICES: [Service; 2] = [Service::Rc, Service::Ud];
pub const BUFFERS: usize = 32;
pub const PEER_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Flag(pub AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[derive(Debug, PartialEq)]
pub enum Seen {
    Message(Vec<u8>),
    Transferred(u64, Result<u64, TransferError>),
    Closed(Closed),
}

pub struct Side {
    pub iface: Iface,
    pub woken: Arc<Flag>,
    pub seen: VecDeque<(u64, Seen)>,
    pub writable: bool,
}

impl Side {
    pub fn poll(&mut self) {
        let mut read = None;
        while let Some((token, event)) = self.iface.poll(read.take()) {
            match event {
                Event::Message(message) => {
                    self.seen.push_back((token, Seen::Message(read.insert(message).to_vec())))
                }
                Event::Writable => self.writable = true,
                Event::Transferred { token: which, outcome } => {
                    self.seen.push_back((token, Seen::Transferred(which, outcome)))
                }
                Event::Closed(cause) => self.seen.push_back((token, Seen::Closed(cause))),
            }
        }
    }

    pub fn next(&mut self) -> Seen {
        wait_until(|| {
            self.poll();
            !self.seen.is_empty()
        });
        self.seen.pop_front().unwrap().1
    }

    pub fn send(&mut self, link: &Link, message: &[u8]) {
        while !try_send(link, message) {
            self.writable = false;
            wait_until(|| {
                self.poll();
                self.writable
            });
        }
    }

    pub fn linger(&self) {
        wait_until(|| {
            self.iface.progress();
            !self.iface.is_closing()
        });
    }

    /// Polls until the iface may sleep.
    pub fn arm(&mut self) {
        wait_until(|| {
            self.poll();
            self.woken.0.store(false, SeqCst);
            self.iface.arm()
        });
    }

    pub fn is_awake(&self) -> bool {
        let readable = |descriptor| {
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        };
        self.woken.0.load(SeqCst) || self.iface.descriptor().is_some_and(readable)
    }
}

/// Two ifaces on two ports.
pub struct Bench {
    pub a: Side,
    pub b: Side,
    pub fabric: &'static Mutex<Fabric>,
    /// Dropping it is like stopping the processes of the sides that the test does not poll.
    pub thread: Option<AsyncThread>,
}

impl Bench {
    pub fn new(service: Service) -> Self {
        Self::faked(service, |_| {})
    }

    pub fn faked(service: Service, change: impl Fn(&mut Card)) -> Self {
        let mut cards = vec![Card::infiniband("mlx5_0", 1), Card::infiniband("mlx5_1", 2)];
        cards.iter_mut().for_each(change);
        let (library, fabric) = fake::install(cards);
        let (ports, thread) = (
            discover(library, &Options::default(), |_, _| true).unwrap().ports,
            AsyncThread::start(|| {}).unwrap(),
        );
        let [a, b] = [0, 1].map(|side| {
            let woken = Arc::new(Flag::default());
            let iface = Iface::new(&ports[side], service, BUFFERS, Waker::from(woken.clone())).unwrap();
            thread.add(&iface);
            Side { iface, woken, seen: VecDeque::new(), writable: false }
        });
        Self { a, b, fabric, thread: Some(thread) }
    }

    pub fn link(&self, token: u64) -> (Link, Link) {
        self.timed_link(token, Some(PEER_TIMEOUT))
    }

    pub fn timed_link(&self, token: u64, timeout: Option<Duration>) -> (Link, Link) {
        let (a, b) = (self.a.iface.open().unwrap(), self.b.iface.open().unwrap());
        b.connect(&a.address(), false, timeout).unwrap();
        a.connect(&b.address(), true, timeout).unwrap();
        a.enable_events(token);
        b.enable_events(token);
        (a, b)
    }

    pub fn fabric(&self) -> std::sync::MutexGuard<'_, Fabric> {
        self.fabric.lock().unwrap()
    }

    pub fn set_cable(&self, connected: bool) {
        self.fabric().cut = !connected;
    }

    pub fn set_loss(&self, lossy: bool) {
        self.fabric().lose_one_in = lossy.then_some(20);
    }

    /// Sends `count` messages of all sizes each way on each of `links` links, and checks what arrives.
    pub fn exchange(&mut self, links: usize, count: usize) {
        let pairs: Vec<_> = (0..links).map(|token| <[Link; 2]>::from(self.link(token as u64))).collect();
        let (mut sent, mut read) = (vec![[0; 2]; links], vec![[0; 2]; links]);
        wait_until(|| {
            for (index, side) in [&mut self.a, &mut self.b].into_iter().enumerate() {
                for (pair, sent) in pairs.iter().zip(&mut sent) {
                    while sent[index] < count && try_send(&pair[index], &message(sent[index])) {
                        sent[index] += 1;
                    }
                }
                side.poll();
                for (token, seen) in side.seen.drain(..) {
                    let read = &mut read[token as usize][index];
                    assert!(seen == Seen::Message(message(*read)), "message {read} is {seen:?}");
                    *read += 1;
                }
            }
            read.iter().all(|read| *read == [count; 2])
        });
    }
}

#[track_caller]
pub fn wait_until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_micros(50));
    }
}

pub fn try_send(link: &Link, message: &[u8]) -> bool {
    link.batch().send(message.len(), |room| room.copy_from_slice(message))
}

pub fn patterned(length: usize, seed: usize) -> Vec<u8> {
    let mut bytes = (0..251).map(|index| (index + seed) as u8).collect::<Vec<_>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

pub fn message(index: usize) -> Vec<u8> {
    patterned([0, 1, 8, 188, 220, 221, 4064, 4065, MAX_MESSAGE][index % 9], index)
}
