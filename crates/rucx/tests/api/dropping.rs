//! Dropping and forgetting things at awkward moments. CI runs these under valgrind too.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;

use rucx::{Access, Envelope, ErrorKind};

use crate::rig::*;

const SIZE: usize = 600_000;
/// How many rounds of progress an operation gets before it is given up.
const MOMENTS: [usize; 5] = [0, 1, 2, 3, 8];

fn advance(pair: &Pair, rounds: usize) {
    for _ in 0..rounds {
        pair.a.progress();
        pair.b().progress();
    }
}

/// Runs `test` with a function that drops or forgets an operation, at each moment.
fn each_way_of_giving_up(test: impl Fn(&Pair, &dyn Fn(Box<dyn Any>))) {
    each_pair(|pair| {
        for rounds in MOMENTS {
            for give_up in [drop, std::mem::forget] {
                test(pair, &|operation| {
                    advance(pair, rounds);
                    give_up(operation);
                });
            }
        }
    });
}

#[test]
fn a_send_that_is_given_up_arrives_whole_or_not_at_all() {
    each_way_of_giving_up(|pair, give_up| {
        let receive = pair.b().receive(1, vec![0; SIZE]).start();
        give_up(Box::new(pair.to_b.send(1, pattern(SIZE, 1)).start().into_owned()));
        pair.to_b.send(1, "end").detach().unwrap();
        let first = receive.wait().unwrap();
        if first.bytes() != b"end" {
            assert!(first.bytes() == pattern(SIZE, 1));
            assert_eq!(&*pair.b().receive_message(1).wait().unwrap(), b"end");
        }
    });
}

#[test]
fn a_receive_that_is_given_up_lets_its_sender_finish() {
    each_way_of_giving_up(|pair, give_up| {
        let receive = pair.b().receive(1, vec![0; SIZE]).start().into_owned();
        let send = pair.to_b.send_synchronous(1, pattern(SIZE, 1)).start();
        give_up(Box::new(receive));
        pair.catch_up();
        if let Some(mut claimed) = pair.b().claim(1).now().unwrap() {
            assert!(claimed.receive(vec![0; SIZE]).wait().unwrap().buffer == pattern(SIZE, 1));
        }
        send.wait().unwrap();
    });
}

#[test]
fn accesses_that_are_given_up_leave_the_endpoint_working() {
    each_way_of_giving_up(|pair, give_up| {
        let region = pair.b().context().register(vec![0; SIZE + 8], Access::ReadWrite).unwrap();
        let key = region.key();
        give_up(Box::new(pair.to_b.put(&key, 0, vec![1; SIZE]).start().into_owned()));
        give_up(Box::new(pair.to_b.get(&key, 0, vec![0; SIZE]).start().into_owned()));
        give_up(Box::new(pair.to_b.fetch_add(&key, 0, 1_u64).start().into_owned()));
        give_up(Box::new(pair.to_b.flush().start().into_owned()));
        pair.to_b.flush().wait().unwrap();
        assert_eq!(pair.to_b.swap(&key, SIZE, 1_u64).wait().unwrap(), 0);
    });
}

#[test]
fn the_buffer_of_a_dropped_operation_is_freed_when_that_ends() {
    each_transport(|transport| {
        let (pair, data) = (transport.cramped_pair(), Arc::<[u8]>::from(pattern(LARGE, 1)));
        drop(pair.to_b.send_synchronous(1, data.clone()).start());
        assert_eq!(Arc::strong_count(&data), 1);
        pair.catch_up();
        drop(pair.to_b.write(data.clone()).start());
        assert_eq!(Arc::strong_count(&data), 2);
        assert!(pair.to_a.read_exact(vec![0; LARGE]).wait().unwrap().buffer == *data);
        pair.until(|| Arc::strong_count(&data) == 1);
    });
}

#[test]
fn receive_message_and_read_lose_nothing_when_dropped_again_and_again() {
    each_pair(|pair| {
        for size in [8, 20_000, SIZE] {
            let data = pattern(size, 1);
            pair.to_b.send(1, data.clone()).detach().unwrap();
            pair.to_b.write(data.clone()).detach().unwrap();
            pair.until(|| {
                poll_once(pair.b().receive_message(1)).map(|got| assert!(*got.unwrap() == data)).is_ready()
            });
            let (mut copy, mut filled) = (vec![0; size], 0);
            pair.until(|| {
                if let Poll::Ready(count) = poll_once(pair.to_a.read(&mut copy[filled..])) {
                    filled += count.unwrap();
                }
                filled == size
            });
            assert!(copy == data);
        }
    });
}

#[test]
fn a_panic_leaves_a_blocking_call_only_once_its_buffer_is_free() {
    each_remote_transport(|transport| {
        let pair = transport.cramped_pair();
        pair.a.set_handler(1, |_| panic!("this panic is part of the test"));
        let panics = |call: &dyn Fn()| {
            pair.to_a.send_active(1, "").detach().unwrap();
            assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
        };
        panics(&|| drop(pair.a.receive(1, &mut vec![0; 8]).wait()));
        pair.to_a.send(1, "not lost").detach().unwrap();
        assert_eq!(&*pair.a.receive_message(1).wait().unwrap(), b"not lost");

        panics(&|| drop(pair.to_b.send_synchronous(2, &vec![1; SIZE]).wait()));
        pair.catch_up();
        assert_eq!(pair.b().probe(2).now().unwrap(), None);

        panics(&|| drop(pair.to_b.write(&vec![1; LARGE]).wait()));
        assert_eq!(pair.to_b.failure().unwrap().kind(), ErrorKind::Closed);
        assert_eq!(kind_of(pair.to_a.read_exact(vec![0; LARGE]).wait()), ErrorKind::PeerLost);
    });
}

#[test]
fn any_order_of_teardown_is_safe() {
    each_transport(|transport| {
        for round in 0..12 {
            let pair = transport.pair();
            let data = Arc::<[u8]>::from(vec![1; SIZE]);
            let region = pair.b().context().allocate(SIZE, Access::ReadWrite).unwrap();
            let (captured, held) = (pair.to_a.clone(), data.clone());
            pair.b().set_handler(2, move |_| drop((captured.clone(), held.clone())));
            pair.to_b.send_active(Envelope::new(1).reply(), "kept").detach().unwrap();
            let mut things: Vec<Box<dyn Any>> = vec![
                Box::new(pair.b().receive_active(1).wait().unwrap().into_owned()),
                Box::new(pair.b().receive(1, vec![0; SIZE]).start().into_owned()),
                Box::new(pair.to_b.send(1, data.clone()).start().into_owned()),
                Box::new(pair.to_b.put(&region.key(), 0, data.clone()).start().into_owned()),
                Box::new(pair.to_a.read_exact(vec![0; 8]).start().into_owned()),
                Box::new(pair.a.context().clone()),
                Box::new(region),
            ];
            advance(&pair, round % 3);
            things.extend(pair.into_parts());
            let mut seed = round;
            while !things.is_empty() {
                seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
                things.swap_remove((seed >> 33) % things.len());
            }
            // Another test's blocked thread may hold a worker for a moment.
            until(&[], || Arc::strong_count(&data) == 1);
        }
    });
}
