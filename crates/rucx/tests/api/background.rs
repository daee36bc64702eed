//! Transfers move while one side makes no call, and its code runs on no other thread.
//!
//! These tests never block, since a blocking call makes progress for all the workers of its thread.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::thread::{self, ThreadId};

use rucx::{Access, Endpoint, Error, ErrorKind, Pack, Packed, Unpack, Worker};

use crate::rig::*;

/// Makes progress on this worker alone until an operation ends.
fn finish<F: Future + Unpin>(worker: &Worker, mut operation: F) -> F::Output {
    let mut output = None;
    until(&[worker], || {
        if let Poll::Ready(ready) = poll_once(&mut operation) {
            output = Some(ready);
        }
        output.is_some()
    });
    output.unwrap()
}

/// Counts its calls, its end among them, that come on a thread other than its maker's.
struct Codec {
    bytes: Vec<u8>,
    length: usize,
    home: ThreadId,
    strays: Arc<AtomicUsize>,
}

impl Codec {
    fn new(bytes: Vec<u8>, length: usize, strays: &Arc<AtomicUsize>) -> Packed<Self> {
        Packed::new(Self { bytes, length, home: thread::current().id(), strays: strays.clone() })
    }

    fn note_call(&self) {
        self.strays.fetch_add((thread::current().id() != self.home).into(), SeqCst);
    }
}

impl Pack for Codec {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) -> usize {
        self.note_call();
        room.copy_from_slice(&self.bytes[offset..][..room.len()]);
        room.len()
    }
}

impl Unpack for Codec {
    fn capacity(&self) -> usize {
        self.length
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> rucx::Result<()> {
        self.note_call();
        if offset != self.bytes.len() {
            return Err(Error::new(ErrorKind::InvalidInput, "out of order"));
        }
        self.bytes.extend(bytes);
        Ok(())
    }
}

impl Drop for Codec {
    fn drop(&mut self) {
        self.note_call();
    }
}

#[test]
fn sends_of_any_size_and_number_leave() {
    each_remote_pair(|pair| {
        let sizes = SIZES.iter().copied().chain([8; 3000]).collect::<Vec<_>>();
        sizes.iter().for_each(|&size| pair.to_b.send(1, pattern(size, 1)).detach().unwrap());
        pair.to_b.write(pattern(LARGE, 2)).detach().unwrap();
        for size in sizes {
            assert!(
                finish(pair.b(), pair.b().receive(1, vec![0; size]).start()).unwrap().buffer
                    == pattern(size, 1)
            );
        }
        assert!(
            finish(pair.b(), pair.to_a.read_exact(vec![0; LARGE]).start()).unwrap().buffer
                == pattern(LARGE, 2)
        );
        assert!(pair.a.counters().background_bytes > 0);
    });
}

#[test]
fn posted_receives_fill_and_their_senders_hear_of_it() {
    each_remote_pair(|pair| {
        // The match of the last one shows that all the bytes before it have been read.
        let sizes = [SIZES, &[8]].concat();
        let receives: Vec<_> = sizes.iter().map(|&size| pair.b().receive(1, vec![0; size]).start()).collect();
        for &size in &sizes {
            finish(&pair.a, pair.to_b.send_synchronous(1, pattern(size, 3)).start()).unwrap();
        }
        let counters = pair.b().counters();
        assert!(
            counters.background_bytes >= LARGE as u64 && counters.background_events >= SIZES.len() as u64
        );
        for (receive, &size) in receives.into_iter().zip(&sizes) {
            assert!(finish(pair.b(), receive).unwrap().buffer == pattern(size, 3));
        }
    });
}

#[test]
fn accesses_and_flushes_end_while_their_target_makes_no_call() {
    each_remote_pair(|pair| {
        let region = pair.b().context().register(vec![0; LARGE + 8], Access::ReadWrite).unwrap();
        let (key, to_b) = (&region.key(), &pair.to_b);
        finish(&pair.a, to_b.put(key, 8, pattern(LARGE, 4)).start()).unwrap();
        finish(&pair.a, to_b.flush().start()).unwrap();
        assert!(
            finish(&pair.a, to_b.get(key, 8, vec![0; LARGE]).start()).unwrap().buffer == pattern(LARGE, 4)
        );
        for count in 0..3_u32 {
            assert_eq!(finish(&pair.a, to_b.fetch_add(key, 0, 1_u32).start()).unwrap(), count);
        }
    });
}

#[test]
fn unpacking_waits_for_the_program_and_holds_up_no_other_message() {
    each_remote_pair(|pair| {
        let strays = Arc::default();
        let unpacked: Vec<_> = SIZES
            .iter()
            .map(|&size| pair.b().receive(1, Codec::new(Vec::new(), size, &strays)).start())
            .collect();
        // Its bytes will seem to be out of order.
        let refusing = pair.b().receive(2, Codec::new(vec![0], 8, &strays)).start();
        let plain = pair.b().receive(3, vec![0; LARGE]).start();
        SIZES.iter().for_each(|&size| pair.to_b.send(1, pattern(size, 5)).detach().unwrap());
        pair.to_b.send(2, [0; 8].to_vec()).detach().unwrap();
        finish(&pair.a, pair.to_b.send_synchronous(3, pattern(LARGE, 6)).start()).unwrap();

        assert!(finish(pair.b(), plain).unwrap().buffer == pattern(LARGE, 6));
        assert_eq!(kind_of(finish(pair.b(), refusing)), ErrorKind::InvalidInput);
        for (receive, &size) in unpacked.into_iter().zip(SIZES) {
            assert!(finish(pair.b(), receive).unwrap().buffer.into_inner().bytes == pattern(size, 5));
        }
        assert_eq!(strays.load(SeqCst), 0);
    });
}

#[test]
fn packing_waits_for_the_program_and_holds_up_no_other_message() {
    each_remote_pair(|pair| {
        let strays = Arc::default();
        pair.to_b.send(1, Codec::new(pattern(LARGE, 7), LARGE, &strays)).detach().unwrap();
        pair.to_b.send(2, pattern(LARGE, 8)).detach().unwrap();
        let packed = pair.b().receive(1, vec![0; LARGE]).start();
        assert!(
            finish(pair.b(), pair.b().receive(2, vec![0; LARGE]).start()).unwrap().buffer
                == pattern(LARGE, 8)
        );
        assert!(packed.wait().unwrap().buffer == pattern(LARGE, 7));
        assert_eq!(strays.load(SeqCst), 0);
    });
}

#[test]
fn a_handler_waits_for_the_program() {
    each_remote_pair(|pair| {
        let (sender, calls) = mpsc::channel();
        pair.b().set_handler(1, move |_| sender.send(thread::current().id()).unwrap());
        let _receive = pair.b().receive(2, vec![0; 1]).start();
        pair.to_b.send_active(1, "call").detach().unwrap();
        pair.to_b.send(3, "y").detach().unwrap();
        finish(&pair.a, pair.to_b.send_synchronous(2, "x").start()).unwrap();
        assert!(calls.try_recv().is_err());
        // It runs before the program gets a message that came after its own.
        pair.b().receive(3, vec![0; 1]).wait().unwrap();
        assert_eq!(calls.try_recv(), Ok(thread::current().id()));
    });
}

#[test]
fn a_receive_is_finished_once_the_later_end_of_its_connection_shows() {
    let ways: [fn(&Endpoint) -> bool; 2] =
        [|endpoint| endpoint.failure().is_some(), |endpoint| poll_once(endpoint.closed()).is_ready()];
    for has_ended in ways {
        each_remote_pair(|pair| {
            let receive = pair.b().receive(1, vec![0; 4]).start();
            finish(&pair.a, pair.to_b.send_synchronous(1, "last").start()).unwrap();
            pair.to_b.abort();
            until(&[], || has_ended(&pair.to_a));
            assert!(receive.is_finished());
        });
    }
}

#[test]
fn a_message_that_the_thread_has_taken_in_keeps_the_program_from_sleeping() {
    each_remote_pair(|pair| {
        let region = pair.b().context().register(vec![0; 8], Access::ReadWrite).unwrap();
        until(&[pair.b()], || pair.b().arm());
        pair.b().signal().raise();
        assert!(!pair.b().arm());
        pair.to_b.send(1, "unexpected").detach().unwrap();
        // Its reply shows that the message before it has been read.
        finish(&pair.a, pair.to_b.fetch_xor(&region.key(), 0, 1_u32).start()).unwrap();
        assert!(!pair.b().arm());
    });
}

#[test]
fn with_the_setting_off_nothing_moves_without_a_call() {
    each_remote_transport(|transport| {
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        let receive = pair.b().receive(1, vec![0; 8]).start();
        pair.to_b.send(1, "waits").detach().unwrap();
        for _ in 0..3 {
            pair.a.progress();
            thread::sleep(SHORT);
        }
        let counters = pair.b().counters();
        assert_eq!((counters.posted_receives, counters.background_bytes), (1, 0));
        assert_eq!(receive.wait().unwrap().bytes(), b"waits");
    });
}
