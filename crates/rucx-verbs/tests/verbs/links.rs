//! What a link promises, over both services.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rucx_verbs::TransferError::{Denied, Unmapped};
use rucx_verbs::ffi::IBV_GID_TYPE_ROCE_V2;
use rucx_verbs::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::fake::{self, Card, Fabric};

const SERVICES: [Service; 2] = [Service::Rc, Service::Ud];
const PEER_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[derive(Debug, PartialEq)]
enum Seen {
    Message(Vec<u8>),
    Transferred(u64, Result<u64, TransferError>),
    Closed(Closed),
}

struct Side {
    iface: Iface,
    woken: Arc<Flag>,
    seen: VecDeque<(u64, Seen)>,
    writable: bool,
}

impl Side {
    fn poll(&mut self) {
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

    fn next(&mut self) -> Seen {
        wait_until(|| {
            self.poll();
            !self.seen.is_empty()
        });
        self.seen.pop_front().unwrap().1
    }

    fn send(&mut self, link: &Link, message: &[u8]) {
        while !try_send(link, message) {
            self.writable = false;
            wait_until(|| {
                self.poll();
                self.writable
            });
        }
    }

    fn linger(&self) {
        wait_until(|| {
            self.iface.progress();
            !self.iface.is_closing()
        });
    }

    /// Polls until the iface may sleep.
    fn arm(&mut self) {
        wait_until(|| {
            self.poll();
            self.woken.0.store(false, SeqCst);
            self.iface.arm()
        });
    }

    fn is_awake(&self) -> bool {
        let readable = |descriptor| {
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        };
        self.woken.0.load(SeqCst) || self.iface.descriptor().is_some_and(readable)
    }
}

/// Two ifaces on two ports.
struct Bench {
    a: Side,
    b: Side,
    fabric: &'static Mutex<Fabric>,
    _thread: AsyncThread,
}

impl Bench {
    fn new(service: Service) -> Self {
        Self::faked(service, |_| {})
    }

    fn faked(service: Service, change: impl Fn(&mut Card)) -> Self {
        let mut cards = vec![Card::infiniband("mlx5_0", 1), Card::infiniband("mlx5_1", 2)];
        cards.iter_mut().for_each(change);
        let (library, fabric) = fake::install(cards);
        let (ports, thread) = (
            discover(library, &Options::default(), |_, _| true).unwrap().ports,
            AsyncThread::start().unwrap(),
        );
        let [a, b] = [0, 1].map(|side| {
            let woken = Arc::new(Flag::default());
            let iface = Iface::new(&ports[side], service, 32, Waker::from(woken.clone())).unwrap();
            thread.add(&iface);
            Side { iface, woken, seen: VecDeque::new(), writable: false }
        });
        Self { a, b, fabric, _thread: thread }
    }

    fn link(&self, token: u64) -> (Link, Link) {
        let (a, b) = (self.a.iface.open().unwrap(), self.b.iface.open().unwrap());
        b.connect(&a.address(), false, PEER_TIMEOUT).unwrap();
        a.connect(&b.address(), true, PEER_TIMEOUT).unwrap();
        a.enable_events(token);
        b.enable_events(token);
        (a, b)
    }

    fn fabric(&self) -> std::sync::MutexGuard<'_, Fabric> {
        self.fabric.lock().unwrap()
    }

    fn set_cable(&self, connected: bool) {
        self.fabric().cut = !connected;
    }

    fn set_loss(&self, lossy: bool) {
        self.fabric().lose_one_in = lossy.then_some(20);
    }

    /// Sends `count` messages of all sizes each way on each of `links` links, and checks what arrives.
    fn exchange(&mut self, links: usize, count: usize) {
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
fn wait_until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_micros(50));
    }
}

fn try_send(link: &Link, message: &[u8]) -> bool {
    link.batch().send(message.len(), |room| room.copy_from_slice(message))
}

fn patterned(length: usize, seed: usize) -> Vec<u8> {
    let mut bytes = (0..251).map(|index| (index + seed) as u8).collect::<Vec<_>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

fn message(index: usize) -> Vec<u8> {
    patterned([0, 1, 8, 188, 220, 221, 4064, 4065, MAX_MESSAGE][index % 9], index)
}

/// Opens `words` to peers as the region `id`. The result must be dropped first.
fn register(side: &Side, words: &mut [u64], id: u64) -> Registration {
    let (device, start) = (side.iface.port().device(), words.as_mut_ptr().cast::<u8>());
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    // SAFETY: the caller keeps the words for long enough.
    unsafe { Registration::at(device, start, size_of_val(words), access, region_address(id, start as u64)) }
        .unwrap()
}

/// Memory of side `b` that its peer may reach.
struct Target {
    registration: Registration,
    words: Vec<u64>,
}

impl Target {
    fn new(bench: &Bench, length: usize) -> Self {
        let mut words = vec![0; length / 8];
        Self { registration: register(&bench.b, &mut words, 1), words }
    }

    fn at(&self, offset: u64) -> RemoteAddress {
        let first = self.registration.remote();
        RemoteAddress { address: first.address + offset, ..first }
    }
}

fn transfer(side: &mut Side, link: &Link, action: Action, remote: RemoteAddress, local: &mut [u8]) -> Seen {
    // SAFETY: `local` is borrowed until the transfer or the link has ended.
    link.transfer(unsafe { Transfer::new(action, remote, local.as_mut_ptr(), local.len(), 9) });
    side.next()
}

fn write_and_read_back(bench: &mut Bench, target: &Target) {
    let (link, _peer) = bench.link(0);
    for length in [0, 1, 220, 257, MAX_MESSAGE + 1, 70_000, 3_000_000] {
        let (mut written, mut read) = (patterned(length, length), vec![0; length]);
        assert_eq!(
            transfer(&mut bench.a, &link, Action::Write, target.at(3), &mut written),
            Seen::Transferred(9, Ok(0))
        );
        assert_eq!(
            transfer(&mut bench.a, &link, Action::Read, target.at(3), &mut read),
            Seen::Transferred(9, Ok(0))
        );
        assert!(read == written, "{length} bytes differ");
    }
}

#[test]
fn messages_of_every_size_arrive_in_order_both_ways() {
    SERVICES.into_iter().for_each(|service| Bench::new(service).exchange(1, 1000));
}

#[test]
fn many_links_share_few_buffers() {
    SERVICES.into_iter().for_each(|service| Bench::new(service).exchange(40, 30));
}

#[test]
fn messages_survive_five_percent_loss() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        bench.set_loss(true);
        bench.exchange(2, 100);
        bench.set_loss(false);
    }
}

#[test]
fn a_peer_that_computes_is_alive_and_holds_its_sender_back() {
    let mut benches =
        SERVICES.map(|service| (Bench::new(service), 0)).map(|(bench, sent)| (bench.link(0), bench, sent));
    let start = Instant::now();
    wait_until(|| {
        for ((a, _), bench, sent) in &mut benches {
            while try_send(a, &message(*sent)) {
                *sent += 1;
            }
            bench.a.poll();
        }
        start.elapsed() > PEER_TIMEOUT * 3 / 2
    });
    for ((a, _), bench, sent) in &mut benches {
        assert!(bench.a.seen.is_empty() && (150..=256).contains(sent), "{sent} sent, and {:?}", bench.a.seen);
        (0..*sent).for_each(|index| assert_eq!(bench.b.next(), Seen::Message(message(index))));
        bench.a.send(a, b"more");
        assert_eq!(bench.b.next(), Seen::Message(b"more".into()));
    }
}

#[test]
fn what_was_sent_before_a_close_arrives_though_the_peer_was_not_polling() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let (a, _b) = bench.link(0);
        (0..120).for_each(|index| bench.a.send(&a, &message(index)));
        drop(a);
        bench.a.linger();
        drop(bench.a);
        (0..120).for_each(|index| assert_eq!(bench.b.next(), Seen::Message(message(index))));
        assert_eq!(bench.b.next(), Seen::Closed(Closed::ByPeer));
    }
}

#[test]
fn a_pulled_cable_ends_busy_and_idle_links_alike() {
    let mut benches = SERVICES.map(Bench::new).map(|bench| (bench.link(0), bench));
    for ((a, _), bench) in &mut benches {
        bench.a.send(a, b"before");
        assert_eq!(bench.b.next(), Seen::Message(b"before".into()));
    }
    benches.iter().for_each(|(_, bench)| bench.set_cable(false));
    benches.iter_mut().for_each(|((a, _), bench)| bench.a.send(a, b"after"));
    let ends: Vec<_> = benches.iter_mut().flat_map(|(_, bench)| [bench.a.next(), bench.b.next()]).collect();
    benches.iter().for_each(|(_, bench)| bench.set_cable(true));
    assert!(ends.iter().all(|end| *end == Seen::Closed(Closed::TimedOut)), "{ends:?}");
    benches.iter_mut().for_each(|(_, bench)| bench.exchange(1, 10));
}

#[test]
fn a_closed_liveness_socket_ends_the_link_after_its_messages_and_wakes_the_worker() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let ((a, b), (ours, theirs)) = (bench.link(0), UnixStream::pair().unwrap());
        b.watch_socket(ours).unwrap();
        bench.a.send(&a, b"last words");
        assert_eq!(bench.b.next(), Seen::Message(b"last words".into()));
        bench.b.arm();
        drop(theirs);
        wait_until(|| bench.b.woken.0.load(SeqCst));
        assert_eq!(bench.b.next(), Seen::Closed(Closed::PeerExited));
    }
}

#[test]
fn a_message_wakes_a_worker_that_has_armed_with_or_without_a_channel() {
    let without_channel = |card: &mut Card| card.failing = ("ibv_create_comp_channel", libc::EOPNOTSUPP);
    for mut bench in
        SERVICES.into_iter().flat_map(|service| [Bench::new(service), Bench::faked(service, without_channel)])
    {
        let (a, _b) = bench.link(0);
        for index in 0..10 {
            bench.b.arm();
            bench.a.send(&a, &message(index));
            wait_until(|| bench.b.is_awake());
            assert_eq!(bench.b.next(), Seen::Message(message(index)));
        }
    }
}

#[test]
fn events_wait_until_they_are_enabled() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let (a, b) = (bench.a.iface.open().unwrap(), bench.b.iface.open().unwrap());
        b.connect(&a.address(), false, PEER_TIMEOUT).unwrap();
        a.connect(&b.address(), true, PEER_TIMEOUT).unwrap();
        bench.a.send(&a, b"early");
        drop(a);
        bench.a.linger();
        bench.b.poll();
        assert!(bench.b.seen.is_empty());
        b.enable_events(1);
        assert_eq!(
            [bench.b.next(), bench.b.next()],
            [Seen::Message(b"early".into()), Seen::Closed(Closed::ByPeer)]
        );
    }
}

#[test]
fn writes_and_reads_of_every_size_finish_while_the_target_computes() {
    let mut bench = Bench::new(Service::Rc);
    let target = Target::new(&bench, 4 << 20);
    write_and_read_back(&mut bench, &target);
}

#[test]
fn transfers_are_copied_when_their_memory_cannot_be_locked() {
    let low =
        |card: &mut Card| card.locked_memory = if card.name == "mlx5_0" { 110 << 10 } else { usize::MAX };
    let mut bench = Bench::faked(Service::Rc, low);
    let target = Target::new(&bench, 4 << 20);
    write_and_read_back(&mut bench, &target);
}

#[test]
fn atomics_happen_exactly_once_even_under_loss() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, 16), bench.link(0));
    let atomic = |bench: &mut Bench, action| transfer(&mut bench.a, &link, action, target.at(8), &mut []);
    bench.set_loss(true);
    (0..60).for_each(|index| {
        assert_eq!(atomic(&mut bench, Action::FetchAdd(1 << 32)), Seen::Transferred(9, Ok(index << 32)))
    });
    bench.set_loss(false);
    assert_eq!(atomic(&mut bench, Action::CompareSwap(1, 2)), Seen::Transferred(9, Ok(60 << 32)));
    assert_eq!(atomic(&mut bench, Action::CompareSwap(60 << 32, 7)), Seen::Transferred(9, Ok(60 << 32)));
    assert_eq!(target.words, [0, 7]);
}

#[test]
fn a_denied_write_changes_nothing_and_harms_neither_messages_nor_later_atomics() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer), mut bytes) = (Target::new(&bench, 16), bench.link(0), [1; 9]);
    let actions =
        [Action::FetchAdd(1), Action::Write, Action::FetchAdd(1), Action::Read, Action::FetchAdd(1)];
    for (token, action) in (0..).zip(actions) {
        // SAFETY: `bytes` outlives the transfers.
        link.transfer(unsafe { Transfer::new(action, target.at(8), bytes.as_mut_ptr(), 9, token) });
    }
    for (token, outcome) in (0..).zip([Ok(0), Err(Denied), Ok(1), Err(Denied), Ok(2)]) {
        assert_eq!(bench.a.next(), Seen::Transferred(token, outcome));
    }
    assert_eq!((&target.words[..], bytes), (&[0, 3][..], [1; 9]));
    bench.a.send(&link, b"still here");
    assert_eq!(bench.b.next(), Seen::Message(b"still here".into()));
}

#[test]
fn a_lease_is_either_read_or_taken_back_and_never_both() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), bytes) = (bench.link(0), patterned(100, 1));
    for taken_back in [true, false] {
        // SAFETY: `bytes` outlives the lease.
        let lease = unsafe { BufferLease::new(&bench.b.iface, &bytes[..]) }.unwrap();
        assert!(!taken_back || lease.revoke());
        let (at, mut room) = (lease.remote(), [0; 100]);
        // SAFETY: `room` outlives the transfer.
        link.transfer(unsafe { Transfer::new(Action::Read, at, room.as_mut_ptr(), 100, 9) }.claiming(true));
        assert_eq!(bench.a.next(), Seen::Transferred(9, if taken_back { Err(Denied) } else { Ok(0) }));
        assert!(taken_back || (!lease.revoke() && room[..] == bytes));
    }
}

#[test]
fn a_late_reader_neither_gets_nor_claims_the_next_lease_of_the_same_buffer() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), mut bytes) = (bench.link(0), patterned(100, 1));
    // A send is either cancelled, or ends with its endpoint.
    for is_withdrawn in [true, false] {
        // SAFETY: `bytes` outlives the lease.
        let first = unsafe { BufferLease::new(&bench.b.iface, &bytes[..]) }.unwrap();
        let (at, mut room) = (first.remote(), [0; 100]);
        assert!(!is_withdrawn || first.revoke());
        drop(first);
        bytes.fill(7);
        // SAFETY: as above.
        let next = unsafe { BufferLease::new(&bench.b.iface, &bytes[..]) }.unwrap();
        assert_eq!(next.remote().key, at.key);
        // SAFETY: `room` outlives the transfer.
        link.transfer(unsafe { Transfer::new(Action::Read, at, room.as_mut_ptr(), 100, 9) }.claiming(true));
        assert_eq!((bench.a.next(), room), (Seen::Transferred(9, Err(Denied)), [0; 100]));
        assert!(next.revoke());
    }
}

#[test]
fn a_late_access_does_not_reach_the_next_region_or_lease_in_the_same_memory() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), mut words) = (bench.link(0), [5; 2]);
    let late = register(&bench.b, &mut words, 1).remote();
    let next = register(&bench.b, &mut words, 2);
    assert_eq!(next.remote().key, late.key);
    for action in [Action::Write, Action::Read, Action::FetchAdd(1), Action::CompareSwap(5, 6)] {
        assert_eq!(
            transfer(&mut bench.a, &link, action, late, &mut [1; 8]),
            Seen::Transferred(9, Err(Denied))
        );
    }
    drop(next);
    // SAFETY: `words` outlives the lease.
    let lease = unsafe {
        BufferLease::new(&bench.b.iface, std::ptr::slice_from_raw_parts(words.as_ptr().cast(), 16))
    }
    .unwrap();
    assert_eq!(lease.remote().key, late.key);
    assert_eq!(
        transfer(&mut bench.a, &link, Action::Read, late, &mut [1; 8]),
        Seen::Transferred(9, Err(Denied))
    );
    assert_eq!(words, [5; 2]);
}

#[test]
fn a_region_serves_as_the_local_side_of_a_transfer() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer), mut words) =
        (Target::new(&bench, 800), bench.link(0), Vec::from_iter(0..101));
    let region = Arc::new(register(&bench.a, &mut words, 2));
    // SAFETY: `words` outlives the transfer.
    let write = unsafe { Transfer::new(Action::Write, target.at(0), words[1..].as_mut_ptr().cast(), 800, 9) };
    link.transfer(write.with_registration(Some(region)));
    assert_eq!(bench.a.next(), Seen::Transferred(9, Ok(0)));
    assert_eq!(target.words, words[1..]);
}

#[test]
fn a_buffer_with_a_hole_fails_its_transfer_or_lease_and_no_other() {
    const LENGTH: usize = 1 << 20;
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, LENGTH), bench.link(0));
    // SAFETY: the mapping is new, and nothing reads or writes it. It lies far below where other threads get theirs, so none
    // of those fills the hole.
    unsafe {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = libc::mmap((1_usize << 36) as _, LENGTH / 2, rights, flags, -1, 0).cast::<u8>();
        assert_eq!(start.addr(), 1 << 36);
        for action in [Action::Write, Action::Read] {
            link.transfer(Transfer::new(action, target.at(0), start, LENGTH, 9));
            assert_eq!(bench.a.next(), Seen::Transferred(9, Err(Unmapped)));
        }
        let lease = BufferLease::new(&bench.a.iface, std::ptr::slice_from_raw_parts(start, LENGTH));
        assert_eq!(lease.err(), Some(Error::Unmapped));
    }
    assert_eq!(
        transfer(&mut bench.a, &link, Action::Write, target.at(0), &mut [1]),
        Seen::Transferred(9, Ok(0))
    );
}

#[test]
fn what_a_pulled_cable_holds_up_never_counts_as_delivered() {
    let mut benches = SERVICES.map(Bench::new).map(|bench| (bench.link(0), bench));
    for ((a, _), bench) in &mut benches {
        bench.a.send(a, b"before");
        wait_until(|| {
            bench.a.poll();
            a.is_delivered()
        });
        bench.set_cable(false);
        (0..10).for_each(|index| _ = try_send(a, &message(index)));
    }
    for ((a, _), bench) in &mut benches {
        wait_until(|| {
            bench.a.poll();
            assert!(!a.is_delivered());
            !bench.a.seen.is_empty()
        });
        assert_eq!(bench.a.next(), Seen::Closed(Closed::TimedOut));
    }
}

#[test]
fn a_dial_opens_one_link_on_infiniband_with_no_exchange_of_addresses() {
    let mut bench = Bench::new(Service::Ud);
    let address = bench.b.iface.open().unwrap().address();
    let caller = bench.a.iface.dial(address.port(), address.qp_number(), PEER_TIMEOUT).unwrap();
    caller.enable_events(0);
    bench.a.send(&caller, b"hello");
    let mut called = None;
    wait_until(|| {
        called = bench.b.iface.accept(PEER_TIMEOUT);
        called.is_some()
    });
    let called = called.unwrap();
    called.enable_events(0);
    bench.b.send(&called, b"welcome");
    assert_eq!(
        [bench.a.next(), bench.b.next()],
        [&b"welcome"[..], b"hello"].map(|bytes| Seen::Message(bytes.into()))
    );
    assert!(bench.b.iface.accept(PEER_TIMEOUT).is_none());
}

#[test]
fn links_work_on_devices_that_refuse_inline_data_and_large_queues() {
    let plain = |card: &mut Card| (card.inline_size, card.completions) = (0, 80);
    let roce = |card: &mut Card| {
        *card = Card::roce(card.name, &[(&format!("::ffff:192.0.2.{}", card.port.lid), IBV_GID_TYPE_ROCE_V2)])
    };
    for service in SERVICES {
        Bench::faked(service, plain).exchange(3, 100);
        Bench::faked(service, roce).exchange(3, 100);
    }
}

#[test]
fn small_messages_go_inline_in_chains_with_few_completions() {
    let mut bench = Bench::faked(Service::Rc, |_| {});
    let (a, _b) = bench.link(0);
    let counts = |fabric: &Fabric| [fabric.posts, fabric.inlined, fabric.signalled];
    let before = counts(&bench.fabric());
    for _ in 0..6 {
        let mut batch = a.batch();
        (0..8).for_each(|_| assert!(batch.send(8, |room| room.fill(1))));
    }
    assert_eq!(counts(&bench.fabric()), [before[0] + 6, before[1] + 48, before[2] + 3]);
    (0..48).for_each(|_| assert_eq!(bench.b.next(), Seen::Message(vec![1; 8])));
}

#[test]
fn datagram_links_need_no_queue_pairs_and_outlive_a_failed_send() {
    let mut bench = Bench::faked(Service::Ud, |_| {});
    bench.fabric().fail_next_datagram = true;
    let _idle: Vec<_> = (100..200).map(|token| bench.link(token)).collect();
    bench.exchange(3, 50);
    assert_eq!(bench.fabric().pairs.len(), 2);
}

#[test]
fn closed_links_leave_nothing_behind() {
    for service in SERVICES {
        let mut bench = Bench::faked(service, |_| {});
        let (fabric, idle) = (bench.fabric, bench.fabric().live);
        (0..20).for_each(|_| bench.exchange(5, 10));
        // Each iface's last few datagrams keep their routes until a later one completes.
        let routes = if service == Service::Ud { 2 * 15 } else { 0 };
        wait_until(|| bench.fabric().live <= idle + routes);
        drop(bench);
        assert_eq!(fabric.lock().unwrap().live, 0);
    }
}
