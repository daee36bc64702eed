//! What a close promises, and to whom.

use rucx::{ErrorKind, Selector};

use crate::rig::*;

/// Room for one [`LARGE`] message, and not for two.
const ROOM_FOR_ONE: &[(&str, &str)] = &[("MAX_UNEXPECTED", "4M")];

fn send_three_and_a_last(pair: &Pair) {
    for seed in 0..3 {
        pair.to_b.send(1, pattern(LARGE, seed)).detach().unwrap();
    }
    pair.to_b.send(1, "last").detach().unwrap();
}

#[test]
fn a_close_takes_large_messages_to_a_peer_that_has_room_for_them() {
    each_remote_transport(|transport| {
        let [a, b] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
        let (to_b, to_a) = transport.join(&a, &b);
        for seed in 0..3 {
            to_b.send(1, pattern(LARGE, seed)).detach().unwrap();
        }
        to_b.close().wait().unwrap();
        drop((to_b, a));
        for seed in 0..3 {
            assert!(*to_a.receive_message(1).wait().unwrap() == pattern(LARGE, seed));
        }
        assert_eq!(kind_of(to_a.receive_message(1).wait()), ErrorKind::PeerClosed);
    });
}

#[test]
fn a_close_waits_for_a_peer_that_has_no_room_and_loses_nothing() {
    each_remote_transport(|transport| {
        let pair = transport.pair_with(ROOM_FOR_ONE);
        send_three_and_a_last(&pair);
        let close = pair.to_b.close().start();
        assert_eq!(kind_of(pair.a.probe(0).timeout(10 * SHORT).wait()), ErrorKind::DeadlineExceeded);
        assert!(!close.is_finished());
        for seed in 0..3 {
            assert!(pair.to_a.receive(1, vec![0; LARGE]).wait().unwrap().buffer == pattern(LARGE, seed));
        }
        assert_eq!(&*pair.to_a.receive_message(1).wait().unwrap(), b"last");
        close.wait().unwrap();
        assert_eq!(kind_of(pair.to_a.receive_message(1).wait()), ErrorKind::PeerClosed);
    });
}

#[test]
fn a_close_goes_on_after_its_deadline() {
    each_remote_pair(|pair| {
        pair.to_b.send_synchronous(1, "wanted").detach().unwrap();
        assert_eq!(kind_of(pair.to_b.close().timeout(SHORT).wait()), ErrorKind::Overdue);
        assert_eq!(&*pair.to_a.receive_message(1).wait().unwrap(), b"wanted");
        pair.to_a.closed().wait().unwrap();
    });
}

#[test]
fn an_abort_ends_a_close_and_the_receiver_gets_nothing_past_the_gap() {
    for selector in [Selector::from(1), Selector::ANY] {
        each_remote_transport(|transport| {
            let pair = transport.pair_with(ROOM_FOR_ONE);
            for seed in 0..2 {
                pair.to_b.send_synchronous(1, pattern(LARGE, seed)).detach().unwrap();
            }
            pair.to_b.send(1, "last").detach().unwrap();
            pair.to_b.send(2, "apart").detach().unwrap();
            pair.b().probe(2).wait().unwrap();
            let close = pair.to_b.close().start();
            assert!(pair.to_a.receive(1, vec![0; LARGE]).wait().unwrap().buffer == pattern(LARGE, 0));
            pair.to_b.abort();
            assert_eq!(kind_of(close.wait()), ErrorKind::Cancelled);
            pair.until(|| pair.b().counters().posted_receives == 0 && pair.to_a.flush().wait().is_err());

            assert_eq!(kind_of(pair.b().receive(selector, vec![0; LARGE]).wait()), ErrorKind::PeerLost);
            assert_eq!(kind_of(pair.b().receive_message(selector).wait()), ErrorKind::PeerLost);
            // Only a reader of all tags has the other one in its sequence.
            let apart = pair.b().receive_message(2).wait();
            assert_eq!(apart.is_ok(), selector != Selector::ANY);
        });
    }
}

#[test]
fn a_receiver_that_closes_first_fails_the_send_the_close_and_its_own_receive() {
    each_remote_transport(|transport| {
        if transport.meeting == Meeting::Address {
            // That end closes one direction, and goes on receiving.
            return;
        }
        let pair = transport.pair();
        let send = pair.to_b.send(1, pattern(LARGE, 0)).start();
        pair.to_b.send(1, "last").detach().unwrap();
        pair.catch_up();
        pair.to_a.close().wait().unwrap();
        assert_eq!(kind_of(send.wait()), ErrorKind::PeerClosed);
        assert_eq!(kind_of(pair.to_b.close().wait()), ErrorKind::PeerClosed);
        for _ in 0..2 {
            assert_eq!(kind_of(pair.b().receive_message(1).wait()), ErrorKind::Cancelled);
        }
    });
}

#[test]
fn two_closes_do_not_wait_for_each_other_through_a_listener() {
    each_remote_transport(|transport| {
        if transport.meeting == Meeting::Address {
            return;
        }
        let pair = transport.pair();
        let ends = [&pair.to_a, &pair.to_b];
        ends.iter().for_each(|end| end.send_synchronous(1, "unwanted").detach().unwrap());
        for close in ends.map(|end| end.close().start()) {
            assert_eq!(kind_of(close.wait()), ErrorKind::PeerClosed);
        }
    });
}

#[test]
fn a_close_fails_exactly_if_the_peer_went_before_it_had_everything() {
    // After a different number of turns, shared memory puts the last message in a different place.
    for (turns, sends_late) in [(1, false), (1, true), (2, false), (50, false), (50, true)] {
        each_remote_transport(|transport| {
            let [a, b] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
            let (to_b, to_a) = transport.join(&a, &b);
            for _ in 0..turns {
                to_a.send(1, "question").wait().unwrap();
                a.receive_message(1).wait().unwrap();
                to_b.send(1, "answer").wait().unwrap();
                b.receive_message(1).wait().unwrap();
            }
            to_a.abort();
            // A send that fails is known to have, so only one that seems to succeed is left to the close.
            let is_lost = sends_late && to_b.try_send(1, b"late").is_ok();
            assert_eq!(to_b.close().wait().is_err(), is_lost, "after {turns} turns");
        });
    }
}
