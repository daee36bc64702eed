//! A link between two workers of one thread, under random traffic and with its memory scribbled on.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, FromRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::runtime::{Builder, Runtime};

use super::cma::{ASSISTING, Call, TransferId};
use super::{NewLink, PeerContext, PeerWorker, Segment, ShmPeer, Side};
use crate::buffer::Pool;
use crate::sys::fork::Descriptor;
use crate::sys::process::Process;
use crate::sys::shared::SharedMemory;
use crate::testing::link::traffic::{Collector, Traffic};
use crate::testing::model::Dice;
use crate::transport::conformance::{CONTEXT, exchange_at_random, pair};
use crate::transport::{self, Doorbell, Fetch, FetchId, Fetched, LaneId, LinkId, PollScope, Transport};
use crate::{Buffer, Delivery, EndpointId, Engine, ErrorKind, Selector, Started, Token, WorkerOptions};

fn link_ends(doorbells: &[Arc<Doorbell>; 2], process: Option<Process>) -> [transport::NewLink; 2] {
    // It never runs: a test makes the service thread's second checks itself.
    static SERVICE: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());
    let _on_service = SERVICE.enter();
    let (segment, _) = Segment::create().unwrap();
    [(Side::Dialer, 0), (Side::Acceptor, 1)].map(|(side, own)| {
        let theirs = &doorbells[1 - own];
        // Both ends share each mapping, so that a word has one address, as loom needs.
        let status = CONTEXT.regions().status_page().unwrap().memory.clone();
        let context = Arc::new(PeerContext { status, watchable_process: Some(Process::this()) });
        let socket = theirs.shared.as_ref().unwrap().peers_end.as_fd().try_clone_to_owned().unwrap();
        let worker = Arc::new(PeerWorker::new(context, theirs.page.clone(), Descriptor::new(socket)));
        let peer = ShmPeer::new(&segment, side, doorbells[own].clone(), worker);
        transport::NewLink::Shm(NewLink { peer: Arc::new(peer), process })
    })
}

pub(crate) fn with_cma(doorbells: &[Arc<Doorbell>; 2], _: &mut Dice) -> [transport::NewLink; 2] {
    link_ends(doorbells, Some(Process::this()))
}

pub(crate) fn without_cma(doorbells: &[Arc<Doorbell>; 2], _: &mut Dice) -> [transport::NewLink; 2] {
    link_ends(doorbells, None)
}

pub(super) struct Party {
    pub engine: Engine,
    pub endpoint: EndpointId,
    pub link: LinkId,
}

pub(super) fn parties(process: Option<Process>) -> [Party; 2] {
    let mut engines = [(); 2].map(|()| Engine::new(&CONTEXT, WorkerOptions::default()).unwrap());
    let doorbells = engines.each_mut().map(|engine| engine.transports().shm.doorbell.clone());
    let ([first, second], [here, there]) = (engines, link_ends(&doorbells, process));
    [(first, here), (second, there)].map(|(mut engine, link)| {
        let (endpoint, link) = engine.adopt_without_handshake(link);
        Party { engine, endpoint, link }
    })
}

pub(super) fn fall_asleep(engine: &mut Engine) {
    while !engine.arm() {
        engine.progress();
        while engine.next_event().is_some() {}
    }
}

#[test]
fn records_arrive_whole_and_in_order_as_the_ring_grows_wraps_and_shrinks() {
    for seed in 0..40 {
        let mut dice = Dice::seeded(seed);
        let mut workers = pair(without_cma, &mut dice);
        workers[0].transports.shm.ring_budget.0 = 0;
        exchange_at_random(&mut workers, &mut dice, |transports| (0..2).for_each(|_| transports.shm.trim()));
    }
}

#[test]
fn whatever_a_peer_writes_to_the_shared_memory_at_worst_breaks_the_link() {
    for seed in 0..100 {
        let (mut dice, mut parties) = (Dice::seeded(seed), parties(None));
        let mut ends = [(); 2].map(|()| Traffic::new(&mut dice));
        for _ in 0..600 {
            let side = dice.below(2);
            let (link, transports) = (parties[side].link, parties[side].engine.transports());
            match dice.below(50) {
                0 => transports.shm.trim(),
                1 => transports.prepare_to_sleep(&mut Collector::default()),
                2..8 => {
                    // Headers keep their numbers, since a reader would otherwise not look at them.
                    let half = &transports.shm.links[0].writer.half;
                    let word = half.word(dice.up_to(8 << 10) & !dice.pick(&[7, 31, 63, 127]));
                    word.store(word.load(Relaxed) ^ dice.word() >> dice.pick(&[0, 32, 48, 56]), Relaxed);
                }
                _ => ends[side].act(transports, link, &mut dice),
            }
        }
        let mut errors = ends.iter().flat_map(|end| &end.received.end);
        assert!(errors.all(|error| matches!(error.kind(), ErrorKind::Protocol | ErrorKind::PeerLost)));
    }
}

#[test]
#[expect(unsafe_code, reason = "takes pages away from buffers")]
fn only_the_transfer_whose_buffer_is_partly_unmapped_is_faulted() {
    const COUNT: usize = 4;
    // The short ones share a call, and the sender helps with the long ones.
    for (length, bad, is_at_sender, at_end) in [16 << 10, 2 << 20]
        .into_iter()
        .flat_map(|length| (0..4 * COUNT).map(move |case| (length, case / 4, case & 1 == 1, case & 2 == 2)))
    {
        let [mut sender, mut receiver] = parties(Some(Process::this()));
        let [from, to] = [(); 2].map(|()| SharedMemory::private(COUNT * length).unwrap());
        let place = |memory: &SharedMemory, index| memory.start().as_ptr().wrapping_add(index * length);
        let page = rustix::param::page_size();
        let hole = place(if is_at_sender { &from } else { &to }, bad).wrapping_add(if at_end {
            length - page
        } else {
            0
        });
        // SAFETY: the memory is this test's, and from now on only the kernel touches the hole.
        unsafe {
            from.start().write_bytes(7, COUNT * length);
            assert_eq!(libc::mprotect(hole.cast(), page, libc::PROT_NONE), 0);
        }
        let _sources = [0, 1, 2, 3].map(|index| {
            // SAFETY: the memory outlives the transfers.
            let [data, room] =
                [&from, &to].map(|memory| unsafe { Buffer::flat(place(memory, index), length) });
            let (exposure, source) =
                sender.engine.transports().shm.expose(0, data.as_slice().unwrap()).unwrap();
            let started =
                receiver.engine.transports().shm.fetch(0, FetchId::default(), exposure, length, room);
            assert!(matches!(started, Fetch::Started));
            source
        });
        let mut collector = Collector::default();
        for _ in 0..100 {
            sender.engine.transports().poll(&mut Collector::default(), PollScope::Usual);
            receiver.engine.transports().poll(&mut collector, PollScope::Usual);
        }
        assert_eq!(collector.fetched.len(), COUNT);
        for (buffer, outcome) in &collector.fetched {
            let bytes = buffer.as_slice().unwrap();
            if bytes.as_ptr() == place(&to, bad) {
                assert!(*outcome == Fetched::Faulted);
            } else {
                assert!(*outcome == Fetched::Done && bytes == vec![7; length]);
            }
        }
    }
}

#[test]
fn a_reader_that_closes_its_link_leaves_the_writer_no_slot_to_ring() {
    let [mut writer, mut reader] = parties(None);
    fall_asleep(&mut reader.engine);
    let half = writer.engine.transports().shm.links[0].writer.half.clone();
    let slots = || [half.listening.load(Relaxed), half.slot.load(Relaxed)];
    assert_eq!(slots(), [1, 1]);
    reader.engine.abort(reader.endpoint);
    assert_eq!(slots(), [0, 0]);
}

/// A sender has claimed a chunk and is slow with it. Nothing but the worker's own timer can end these sleeps.
#[test]
fn a_receiver_that_waits_for_its_senders_chunk_wakes_from_every_sleep() {
    const LENGTH: usize = 1 << 20;
    let [mut sender, mut receiver] = parties(Some(Process::this()));
    let [data, room] = [1, 0].map(|byte| Buffer::from(Pool::default().copy_of(&vec![byte; LENGTH]).unwrap()));
    let sent = sender.engine.send_tag(sender.endpoint, 1, data, Delivery::Rendezvous, Token(0));
    let posted = receiver.engine.receive_tag(Selector { tag: 1, mask: !0, from: None }, room, Token(0));
    assert_eq!([sent.unwrap(), posted.unwrap()], [Started::Pending; 2]);
    receiver.engine.progress();
    let (link, is_slow) = (&sender.engine.transports().shm.links[0], AtomicBool::new(true));
    let (half, transfers) = (link.writer.half.clone(), link.transfers.clone());
    let mut sleep_once = || {
        fall_asleep(&mut receiver.engine);
        // The chunk is taken back if that thread happens to sleep, as in a page fault.
        let is_over = receiver.engine.transports().shm.fetches.is_empty();
        let mut descriptor = [PollFd::new(&receiver.engine, PollFlags::IN)];
        is_over || rustix::event::poll(&mut descriptor, Some(&Timespec { tv_sec: 30, tv_nsec: 0 })) == Ok(1)
    };
    let (has_claimed, claim) = mpsc::channel();
    let has_always_woken = thread::scope(|scope| {
        scope.spawn(|| {
            let _call = Call::announce(&half, ASSISTING);
            let _ = has_claimed.send(transfers.start_writing(TransferId(0)).is_some());
            // A thread that runs may be inside its call, for all that the receiver can tell.
            while is_slow.load(Relaxed) {
                std::hint::spin_loop();
            }
        });
        let has_always_woken = claim.recv().unwrap() && (0..5).all(|_| sleep_once());
        is_slow.store(false, Relaxed);
        has_always_woken
    });
    assert!(has_always_woken);
    let deadline = Instant::now() + Duration::from_secs(30);
    while !receiver.engine.transports().shm.fetches.is_empty() {
        assert!(Instant::now() < deadline, "the chunk was not taken back");
        receiver.engine.progress();
    }
}

/// Has a worker fetch `length` bytes from itself.
#[expect(unsafe_code, reason = "makes buffers of memory that may not be mapped")]
fn fetch_from_itself(start: *const u8, length: usize) -> Fetched {
    let [mut party, _other] = parties(None);
    let (lane, shm) = (LaneId { endpoint: party.endpoint, index: 0 }, &mut party.engine.transports().shm);
    let (link, mut room) = (shm.loop_back(lane, lane).unwrap().0, vec![0; length]);
    // SAFETY: both outlive the fetch, in which only the kernel touches them.
    let [data, room] = [start, room.as_mut_ptr()].map(|start| unsafe { Buffer::flat(start, length) });
    let (exposure, _source) = shm.expose(link, data.as_slice().unwrap()).unwrap();
    let Fetch::Over(_, outcome) = shm.fetch(link, FetchId::default(), exposure, length, room) else {
        panic!("a worker copies from itself at once");
    };
    outcome
}

#[test]
#[expect(unsafe_code, reason = "takes a page away from a buffer")]
fn a_message_to_oneself_that_is_partly_unmapped_is_faulted() {
    let page = rustix::param::page_size();
    let memory = SharedMemory::private(8 * page).unwrap();
    let start = memory.start().as_ptr();
    // SAFETY: the memory is this test's.
    assert_eq!(unsafe { libc::mprotect(start.add(7 * page).cast(), page, libc::PROT_NONE) }, 0);
    assert!(fetch_from_itself(start, 7 * page) == Fetched::Done);
    assert!(fetch_from_itself(start, 8 * page) == Fetched::Faulted);
}

#[test]
#[expect(unsafe_code, reason = "maps secret memory")]
fn memory_that_only_the_kernel_cannot_reach_is_left_to_the_ring() {
    let length = rustix::param::page_size();
    // SAFETY: it takes no pointer.
    let number = unsafe { libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC) };
    if number < 0 {
        // Not `eprintln`, which the harness would hide.
        return writeln!(std::io::stderr(), "SKIPPED unpinnable memory: this kernel has no memfd_secret")
            .unwrap();
    }
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(number as i32) };
    file.set_len(length as u64).unwrap();
    // SAFETY: the kernel picks the address.
    let memory = unsafe { SharedMemory::map_at(None, Some(file.as_fd()), 0..length) }.unwrap();
    assert!(fetch_from_itself(memory.start().as_ptr(), length) == Fetched::Failed);
}
