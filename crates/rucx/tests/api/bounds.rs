//! What peers can make a worker hold, and which sends wait for their receives.

use rucx::{Access, Envelope, ErrorKind, Operation, Selector};

use crate::rig::*;

/// Lets both workers run until they have been quiet for a while.
fn settle(pair: &Pair) {
    let moved = || (pair.a.counters(), pair.b().counters());
    loop {
        let before = moved();
        assert_eq!(kind_of(pair.b().probe(u64::MAX).timeout(3 * SHORT).wait()), ErrorKind::DeadlineExceeded);
        if moved() == before {
            return;
        }
    }
}

fn tags_of_the_next(pair: &Pair, count: u64) -> impl Iterator<Item = u64> {
    let receives: Vec<_> = (0..count).map(|_| pair.b().receive(Selector::ANY, vec![0; 8]).start()).collect();
    receives.into_iter().map(|receive| receive.wait().unwrap().tag)
}

#[test]
fn sends_below_a_mebibyte_end_without_their_receives() {
    each_pair(|pair| {
        for size in [12 << 10, 16_000, 100_000, 262_143, 580_080, (1 << 20) - 1] {
            // Enough rounds for a link in shared memory to move its threshold.
            for round in 0..if size < 200_000 { 30 } else { 2 } {
                let data = pattern(size, round);
                pair.to_b.send(1, &data).wait().unwrap();
                pair.to_a.send_active(2, &data).wait().unwrap();
                assert!(pair.b().receive(1, vec![0; size]).wait().unwrap().buffer == data);
                let mut message = pair.a.receive_active(2).wait().unwrap();
                assert!(message.receive(vec![0; size]).wait().unwrap().buffer == data);
            }
        }
        assert_eq!(pair.b().counters().unexpected_bytes, 0);
    });
}

#[test]
fn longer_sends_and_those_from_the_threshold_on_wait_for_their_receives() {
    for (threshold, size) in [("auto", 1 << 20), ("intra:20000,inter:inf", 20_000)] {
        each_transport(|transport| {
            // The devices of the virtual machine pass for two hosts.
            let threshold =
                if transport.is_rdma() { threshold.replace("inf", "20000") } else { threshold.into() };
            let pair = transport.pair_with(&[("RNDV_THRESH", &threshold)]);
            pair.to_b.send(1, vec![0; size - 1]).wait().unwrap();
            let send = pair.to_b.send(2, vec![0; size]).start();
            settle(&pair);
            assert!(!send.is_finished());
            pair.b().receive_message(2).wait().unwrap();
            send.wait().unwrap();
        });
    }
}

#[test]
fn the_threshold_for_other_hosts_leaves_this_one_alone() {
    let pair = Transport::named("tcp4").pair_with(&[("RNDV_THRESH", "intra:inf,inter:1")]);
    pair.to_b.send(1, vec![0; 100_000]).wait().unwrap();
    assert_eq!(pair.a.counters().rendezvous.messages_sent, 0);
}

#[test]
fn no_threshold_lets_a_message_exceed_the_limit_by_much() {
    each_transport(|transport| {
        let pair = transport.pair_with(&[("RNDV_THRESH", "inf"), ("MAX_UNEXPECTED", "4M")]);
        pair.to_b.send(1, vec![0; LARGE]).wait().unwrap();
        let send = pair.to_b.send(2, vec![0; 4 * LARGE]).start();
        settle(&pair);
        assert!(!send.is_finished() && pair.b().counters().unexpected_bytes < 4 << 20);
        assert_eq!(pair.b().receive_message(2).wait().unwrap().len(), 4 * LARGE);
    });
}

#[test]
fn offers_are_bounded_and_all_arrive_in_order() {
    const COUNT: u64 = 30_000;
    each_transport(|transport| {
        let pair = transport.cramped_pair();
        (0..COUNT).for_each(|tag| pair.to_b.send_synchronous(tag, "").detach().unwrap());
        settle(&pair);
        let held = pair.b().counters().unexpected_messages;
        assert!((1000..COUNT / 3).contains(&held), "{held} offers are held");
        assert!(tags_of_the_next(&pair, COUNT).eq(0..COUNT));
    });
}

#[test]
fn a_sender_that_fills_the_budget_holds_up_no_other_sender() {
    each_remote_transport(|transport| {
        let pair = transport.cramped_pair();
        (0..20_000).for_each(|_| pair.to_b.send(1, "flood").detach().unwrap());
        settle(&pair);
        let third = transport.context(&[]).worker().unwrap();
        let (third_to_b, _to_third) = transport.join(&third, pair.b());
        (0..6000).for_each(|_| third_to_b.send(2, "wanted").detach().unwrap());
        let receives: Vec<_> = (0..6000).map(|_| pair.b().receive(2, vec![0; 6]).start()).collect();
        receives.into_iter().for_each(|receive| assert_eq!(receive.wait().unwrap().bytes(), b"wanted"));
        pair.to_b.abort();
    });
}

#[test]
fn eager_active_messages_are_bounded_while_another_worker_makes_the_progress() {
    const COUNT: u64 = 4000;
    each_remote_transport(|transport| {
        let pair = transport.cramped_pair();
        for number in 0..COUNT {
            pair.to_b.send_active(Envelope::new(1).eager(), pattern(4000, number)).detach().unwrap();
        }
        assert_eq!(kind_of(pair.a.probe(0).timeout(10 * SHORT).wait()), ErrorKind::DeadlineExceeded);
        let (sent, held) = (pair.a.counters().inline.messages_sent, pair.b().counters().unexpected_bytes);
        assert!(sent < COUNT / 10 && held < 1 << 20, "{sent} were sent, and {held} bytes are held");
        for number in 0..COUNT {
            assert!(pair.b().receive_active(1).wait().unwrap().data().unwrap() == pattern(4000, number));
        }
    });
}

#[test]
fn active_messages_go_on_while_tagged_ones_fill_the_budget() {
    each_remote_transport(|transport| {
        let pair = transport.cramped_pair();
        (0..100).for_each(|_| pair.to_b.send(1, vec![0; 8000]).detach().unwrap());
        for _ in 0..500 {
            pair.to_b.send_active(Envelope::new(1).eager(), vec![7; 4000]).wait().unwrap();
            assert_eq!(pair.b().receive_active(1).wait().unwrap().data(), Some(&[7; 4000][..]));
        }
        pair.to_b.abort();
    });
}

#[test]
fn a_reader_that_reads_no_answers_gets_only_a_window_of_them() {
    const COUNT: usize = 3000;
    // In shared memory the reader copies by itself, unless it may not.
    for transport in ["shm-no-cma", "tcp"].map(Transport::named) {
        let _watchdog = watchdog(transport.name);
        let pair = transport.cramped_pair();
        let region = pair.b().context().register(pattern(8192, 1), Access::ReadOnly).unwrap();
        let key = region.key();
        let start = |_| {
            pair.b().progress();
            pair.to_b.get(&key, 0, vec![0; 8192]).start()
        };
        let gets: Vec<_> = (0..COUNT).map(start).collect();
        assert!(pair.a.counters().credit_stalls > 0);
        gets.into_iter().for_each(|get| assert!(get.wait().unwrap().buffer == pattern(8192, 1)));
    }
}

#[test]
fn any_order_of_cancels_leaves_exactly_the_other_sends() {
    const COUNT: u64 = 12_000;
    each_remote_transport(|transport| {
        // Some are offered, and the rest wait for credit.
        let pair = transport.cramped_pair();
        let mut sends: Vec<Operation<_>> =
            (0..COUNT).map(|tag| pair.to_b.send_synchronous(tag, "").start()).collect();
        settle(&pair);
        for tag in (0..COUNT).map(|index| index * 7919 % COUNT).filter(|tag| tag % 3 != 0) {
            assert!(sends[tag as usize].cancel());
        }
        settle(&pair);
        assert!(tags_of_the_next(&pair, COUNT / 3).eq((0..COUNT).step_by(3)));
    });
}
