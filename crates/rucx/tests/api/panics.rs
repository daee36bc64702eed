//! Panics of the program's own code, inside a call.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use rucx::{ErrorKind, Memory, Pack, Packed, SharedWorker};
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::rig::*;

/// What a panic carries. Dropping it panics again.
struct Payload;

impl Drop for Payload {
    fn drop(&mut self) {
        resume_unwind(Box::new(()));
    }
}

/// A subscriber, a waker and a buffer, each of which panics and counts how often.
#[derive(Clone, Default)]
struct Faulty(Arc<AtomicUsize>);

impl Faulty {
    fn panic(&self) -> ! {
        self.0.fetch_add(1, Relaxed);
        resume_unwind(Box::new(Payload))
    }

    fn panics(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Subscriber for Faulty {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }

    fn event(&self, _: &Event<'_>) {
        self.panic()
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

impl Wake for Faulty {
    fn wake(self: Arc<Self>) {
        self.panic()
    }
}

impl Pack for Faulty {
    fn packed_length(&self) -> usize {
        100
    }

    fn pack(&mut self, _: usize, _: &mut [u8]) -> usize {
        self.panic()
    }
}

/// Bytes whose destructor panics.
struct Brittle(Vec<u8>, Faulty);

// SAFETY: the bytes are those of a `Vec`.
#[expect(unsafe_code, reason = "a buffer with a destructor of its own")]
unsafe impl Memory for Brittle {
    fn bytes(&self) -> *const [u8] {
        self.0.as_slice()
    }
}

impl Drop for Brittle {
    fn drop(&mut self) {
        self.1.panic()
    }
}

#[test]
fn a_panic_of_the_subscriber_leaves_a_call_only_once_its_buffer_is_free() {
    // With only one subscriber in the process, `tracing` lets the thread that first reaches an event decide for
    // all whether it is wanted, and the threads of other tests have none.
    let _second = tracing::Dispatch::new(Faulty::default());
    each_transport(|transport| {
        // The receiver warns that it is full: as a receive starts, as one waits, or while the sender assists it.
        for way in 0..3 {
            let pair = transport.pair_with(&[("MAX_UNEXPECTED", "4K")]);
            let (subscriber, mut buffer) = (Faulty::default(), vec![0; 4000]);
            let mut round = || {
                pair.to_b.send(7, vec![1; 4000]).detach().unwrap();
                match way {
                    0 => _ = pair.b().probe(7).wait().unwrap(),
                    1 => {}
                    _ => _ = pair.a.receive_message(8).timeout(SHORT / 10).wait().unwrap_err(),
                }
                pair.b().receive(7, &mut buffer).wait().unwrap();
                pair.b().receive_message(8).timeout(SHORT / 100).wait().unwrap_err();
            };
            let unwound = tracing::subscriber::with_default(subscriber.clone(), || {
                pair.to_b.send(99, &[0; 8000]).detach().unwrap();
                catch_unwind(AssertUnwindSafe(|| (0..200).for_each(|_| round())))
            });
            let payload = unwound.unwrap_err().downcast::<Payload>().unwrap();
            std::mem::forget(payload);

            buffer.fill(0);
            pair.to_b.send(7, vec![2; 4000]).detach().unwrap();
            while pair.b().receive_message(7).wait().unwrap()[0] != 2 {}
            assert_eq!(*pair.b().receive_message(99).wait().unwrap(), [0; 8000]);
            assert!(buffer == [0; 4000]);
        }
    });
}

#[test]
fn a_waker_that_panics_keeps_no_other_task_from_being_woken() {
    each_pair(|pair| {
        let faulty = Faulty::default();
        let waker = Waker::from(Arc::new(faulty.clone()));
        let mut receives: Vec<_> = (0..3).map(|_| pair.to_a.receive(1, vec![0; 8]).start()).collect();
        for receive in &mut receives {
            assert!(Pin::new(receive).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        for _ in &receives {
            pair.to_b.send(1, "message").wait().unwrap();
        }
        pair.catch_up();
        assert_eq!(faulty.panics(), 3);
        assert!(receives.into_iter().all(|receive| receive.wait().unwrap().bytes() == b"message"));
    });
}

#[test]
fn a_destructor_that_panics_does_not_end_the_call_that_ran_it() {
    each_transport(|transport| {
        let (pair, faulty) = (transport.cramped_pair(), Faulty::default());
        pair.to_b.write(Brittle(pattern(LARGE, 1), faulty.clone())).detach().unwrap();
        let read = pair.to_a.read_exact(vec![0; 2 * LARGE]).start();
        pair.to_b.write(&pattern(LARGE, 2)).wait().unwrap();
        assert!(read.wait().unwrap().buffer == [pattern(LARGE, 1), pattern(LARGE, 2)].concat());
        assert_eq!(faulty.panics(), 1);
    });
}

#[test]
fn a_second_panic_while_a_blocking_call_unwinds_does_not_end_the_process() {
    each_remote_transport(|transport| {
        let (pair, faulty) = (transport.cramped_pair(), Faulty::default());
        pair.a.set_handler(1, |_| panic!("this panic is part of the test"));
        let mut receive = pair.to_b.receive(1, vec![0; 8]).start();
        let waker = Waker::from(Arc::new(faulty.clone()));
        assert!(Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
        pair.to_a.send_active(1, "").detach().unwrap();
        // The write is under way, so the unwinding aborts its endpoint, which ends the receive.
        assert!(catch_unwind(AssertUnwindSafe(|| drop(pair.to_b.write(&vec![1; LARGE]).wait()))).is_err());
        assert_eq!((kind_of(receive.wait()), faulty.panics()), (ErrorKind::Cancelled, 1));
    });
}

#[test]
fn a_panic_in_pack_fails_its_operation_whatever_it_carries() {
    each_pair(|pair| {
        let faulty = Faulty::default();
        let _receive = pair.b().receive(1, vec![0; 100]).start();
        let result = pair.to_b.send(1, Packed::new(faulty.clone())).wait();
        assert_eq!((kind_of(result), faulty.panics()), (ErrorKind::InvalidInput, 1));
    });
}

#[test]
fn a_packed_length_that_changes_is_taken_as_it_first_was() {
    struct Shrinking(AtomicUsize);

    impl Pack for Shrinking {
        fn packed_length(&self) -> usize {
            self.0.swap(10, Relaxed)
        }

        fn pack(&mut self, _: usize, room: &mut [u8]) -> usize {
            room.fill(1);
            room.len()
        }
    }

    each_pair(|pair| {
        pair.to_b.send(1, Packed::new(Shrinking(AtomicUsize::new(100)))).detach().unwrap();
        assert_eq!(*pair.b().receive_message(1).wait().unwrap(), [1; 100]);
    });
}

#[test]
fn a_sleeping_thread_takes_over_the_messages_of_a_handler_that_panicked() {
    each_remote_transport(|transport| {
        let [a, b] = [(); 2].map(|()| SharedWorker::from(transport.context(&[]).worker().unwrap()));
        let (to_b, to_a) = transport.join(&a, &b);
        let (entered, has_entered) = mpsc::channel();
        let (proceed, may_proceed) = mpsc::channel();
        b.set_handler(1, move |message| {
            if message.is_empty() {
                entered.send(()).unwrap();
                may_proceed.recv().unwrap();
                panic!("this panic is part of the test");
            }
            to_a.send(2, "handled").detach().unwrap();
        });
        to_b.send_active(1, "").wait().unwrap();
        thread::scope(|scope| {
            let first = scope.spawn(|| until(&[&b], || false));
            has_entered.recv().unwrap();
            to_b.send_active(1, "second").wait().unwrap();
            scope.spawn(|| drop(b.receive_message(3).wait().unwrap()));
            // Long enough for that thread to find the handler busy, and to fall asleep.
            thread::sleep(SHORT);
            proceed.send(()).unwrap();
            assert!(first.join().is_err());
            assert_eq!(&*a.receive_message(2).wait().unwrap(), b"handled");
            to_b.send(3, "").wait().unwrap();
        });
    });
}
