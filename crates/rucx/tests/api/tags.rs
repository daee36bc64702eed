//! Tagged messages.

use rucx::{Endpoint, ErrorKind, Selector};

use crate::rig::*;

#[test]
fn every_size_reaches_a_posted_receive() {
    each_pair(|pair| {
        for &size in SIZES {
            let data = pattern(size, 1);
            let receive = pair.b().receive(5, vec![0; size + 3]).start();
            pair.to_b.send(5, &data).wait().unwrap();
            let received = receive.wait().unwrap();
            assert_eq!((received.tag, received.length), (5, size));
            assert!(received.bytes() == data && received.buffer[size..] == [0; 3], "{size} bytes");
        }
    });
}

#[test]
fn messages_of_mixed_sizes_wait_and_match_in_order() {
    each_pair(|pair| {
        let sizes = || SIZES.iter().chain(SIZES.iter().rev()).zip(0..);
        let sends: Vec<_> =
            sizes().map(|(&size, tag)| pair.to_b.send(tag, pattern(size, tag)).start()).collect();
        pair.catch_up();
        let mut buffer = vec![0; LARGE];
        for (&size, tag) in sizes() {
            let received = pair.b().receive(Selector::ANY, &mut buffer).wait().unwrap();
            assert_eq!(received.tag, tag);
            assert!(received.bytes() == pattern(size, tag), "{size} bytes");
        }
        for send in sends {
            send.wait().unwrap();
        }
    });
}

#[test]
fn a_message_goes_to_the_oldest_receive_that_matches() {
    each_pair(|pair| {
        let selectors = [0x12.into(), Selector::masked(0x1f, 0xf0), Selector::ANY, 0x11.into()];
        let receives = selectors.map(|selector| pair.b().receive(selector, vec![0]).start());
        for (tag, byte) in [(0x11, 1), (0x11, 2), (0x11, 3), (0x12, 0)] {
            pair.to_b.send(tag, &[byte]).wait().unwrap();
        }
        assert_eq!(receives.map(|receive| receive.wait().unwrap().buffer[0]), [0, 1, 2, 3]);
    });
}

#[test]
fn a_synchronous_send_ends_only_once_it_is_matched() {
    each_pair(|pair| {
        let send = pair.to_b.send_synchronous(1, "x").start();
        pair.catch_up();
        pair.to_b.flush().wait().unwrap();
        assert!(!send.is_finished());
        assert_eq!(pair.b().receive(1, &mut [0]).wait().unwrap().bytes(), b"x");
        send.wait().unwrap();
    });
}

#[test]
fn a_short_buffer_gives_the_real_length_and_the_next_message_is_whole() {
    each_pair(|pair| {
        for &size in &SIZES[1..] {
            let send = pair.to_b.send(3, pattern(size, 0)).start();
            pair.to_b.send(3, "next").detach().unwrap();
            let failed = pair.b().receive(3, vec![0; size - 1]).start().wait().unwrap_err();
            assert_eq!(failed.kind(), ErrorKind::Truncated { tag: 3, length: size });
            assert_eq!(failed.buffer.unwrap().len(), size - 1);
            assert_eq!(&*pair.b().receive_message(3).wait().unwrap(), b"next");
            send.wait().unwrap();
        }
    });
}

#[test]
fn a_probe_leaves_its_message_and_a_claim_takes_it() {
    each_pair(|pair| {
        assert_eq!(pair.b().probe(Selector::ANY).now().unwrap(), None);
        for &size in SIZES {
            let send = pair.to_b.send(9, pattern(size, 2)).start();
            let probed = pair.b().probe(Selector::ANY).wait().unwrap();
            assert_eq!((probed.tag, probed.length), (9, size));
            let mut claimed = pair.b().claim(9).now().unwrap().unwrap().into_owned();
            assert_eq!((claimed.tag(), claimed.len()), (9, size));
            assert_eq!(pair.b().probe(9).now().unwrap(), None);
            assert!(claimed.receive(vec![0; size]).wait().unwrap().buffer == pattern(size, 2));
            assert_eq!(kind_of(claimed.receive(vec![0; size]).wait()), ErrorKind::InvalidInput);
            send.wait().unwrap();
        }
    });
}

#[test]
fn dropping_a_claim_frees_its_sender() {
    each_pair(|pair| {
        let send = pair.to_b.send_synchronous(1, vec![0; LARGE]).start();
        drop(pair.b().claim(1).wait().unwrap());
        send.wait().unwrap();
    });
}

#[test]
fn a_message_of_any_size_is_received_whole_without_a_buffer() {
    each_pair(|pair| {
        for &size in SIZES {
            pair.to_b.send(4, pattern(size, 4)).detach().unwrap();
            let message = pair.b().receive_message(Selector::ANY).wait().unwrap().into_owned();
            assert!(message.tag() == 4 && *message == pattern(size, 4), "{size} bytes");
        }
    });
}

#[test]
fn an_endpoint_receives_only_from_its_own_peer() {
    each_remote_transport(|transport| {
        let pair = transport.pair();
        let third = transport.context(&[]).worker().unwrap();
        let (third_to_b, to_third) = transport.join(&third, pair.b());
        let receive = to_third.receive(1, vec![0; 5]).start();
        pair.to_b.send(1, "first").wait().unwrap();
        pair.catch_up();
        assert!(!receive.is_finished() && to_third.probe(1).now().unwrap().is_none());
        third_to_b.send(1, "third").wait().unwrap();
        assert_eq!(receive.wait().unwrap().bytes(), b"third");
        assert_eq!(&*pair.to_a.receive_message(1).wait().unwrap(), b"first");
    });
}

#[test]
fn try_send_sends_at_once_or_leaves_no_trace() {
    each_transport(|transport| {
        let pair = transport.pair_with(&[("MAX_UNEXPECTED", "1M")]);
        let data = [7; Endpoint::TRY_LIMIT + 1];
        assert_eq!(kind_of(pair.to_b.try_send(0, &data)), ErrorKind::InvalidInput);
        let (sent, error) =
            (0..).find_map(|tag| Some((tag, pair.to_b.try_send(tag, &data[1..]).err()?))).unwrap();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        assert!(sent > 0);
        pair.to_b.send(u64::MAX, "end").detach().unwrap();
        for tag in (0..sent).chain([u64::MAX]) {
            assert_eq!(pair.b().receive_message(Selector::ANY).wait().unwrap().tag(), tag);
        }
    });
}

#[test]
fn a_slow_receiver_holds_its_sender_back_and_loses_nothing() {
    const COUNT: u64 = 2000;
    const SIZE: usize = 4000;
    each_transport(|transport| {
        let pair = transport.pair_with(&[("MAX_UNEXPECTED", "1M")]);
        let sends: Vec<_> = (0..COUNT).map(|tag| pair.to_b.send(tag, pattern(SIZE, tag)).start()).collect();
        // The wanted message lies behind all the unwanted ones.
        pair.catch_up();
        let taken = sends.iter().filter(|send| send.is_finished()).count();
        assert!(taken * SIZE < 2 << 20, "{taken} messages were taken");
        for tag in 0..COUNT {
            let received = pair.b().receive(Selector::ANY, vec![0; SIZE]).wait().unwrap();
            assert!(received.tag == tag && received.buffer == pattern(SIZE, tag));
        }
        pair.until(|| sends.iter().all(|send| send.is_finished()));
    });
}

#[test]
#[ignore = "needs over 4 GiB of memory; .ci/steps/20-rust-extras runs it"]
fn a_message_of_more_than_four_gibibytes_arrives() {
    const LENGTH: usize = (4 << 30) + 12_345;
    // Pages that are never written cost the sender nothing.
    let marks = || (0..LENGTH).step_by((64 << 20) - 1).chain([u32::MAX as usize, 1 << 32, LENGTH - 1]);
    let mut data = vec![0; LENGTH];
    marks().for_each(|offset| data[offset] = (offset % 251 + 1) as u8);
    let mut spare = Some(vec![0; LENGTH]);
    each_transport(|transport| {
        let pair = transport.pair();
        let mut buffer = spare.take().unwrap();
        marks().for_each(|offset| buffer[offset] = 0);
        let receive = pair.b().receive(1, buffer).start();
        pair.to_b.send(1, &data).wait().unwrap();
        let received = receive.wait().unwrap();
        assert!(received.bytes() == data);
        spare = Some(received.buffer);
    });
}
