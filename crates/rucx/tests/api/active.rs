//! Active messages.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use rucx::{Envelope, ErrorKind};

use crate::rig::*;

#[test]
fn header_and_data_of_every_size_arrive_however_they_are_sent() {
    each_pair(|pair| {
        for (&size, header) in SIZES.iter().zip([0, 3, Envelope::MAX_HEADER].into_iter().cycle()) {
            let (data, header) = (pattern(size, 1), pattern(header, 2));
            let plain = Envelope::new(700).header(&header);
            for (envelope, along) in
                [(plain, None), (plain.eager(), Some(true)), (plain.rendezvous(), Some(false))]
            {
                let send = pair.to_b.send_active(envelope, data.clone()).start();
                let mut message = pair.b().receive_active(700).wait().unwrap();
                assert_eq!((message.id(), message.len()), (700, size));
                assert!(
                    along.is_none_or(|along| along == message.data().is_some()),
                    "{size} bytes, {along:?}"
                );
                assert!(message.data().is_none_or(|bytes| bytes == data));
                assert!(message.receive(vec![0; size]).wait().unwrap().bytes() == data);
                assert!(message.header() == header && message.reply_to().is_none());
                send.wait().unwrap();
            }
        }
    });
}

#[test]
fn a_header_over_the_limit_is_refused() {
    each_pair(|pair| {
        let header = [0; Envelope::MAX_HEADER + 1];
        let result = pair.to_b.send_active(Envelope::new(1).header(&header), "").wait();
        assert_eq!(kind_of(result), ErrorKind::InvalidInput);
    });
}

#[test]
fn a_handler_gets_its_own_id_in_order_from_before_it_was_set_until_it_is_removed() {
    each_pair(|pair| {
        let (sender, seen) = mpsc::channel();
        pair.to_b.try_send_active(1, &[0]).unwrap();
        pair.to_b.send_active(2, &[9]).wait().unwrap();
        pair.catch_up();
        pair.b().set_handler(1, move |message| sender.send(message.data().unwrap()[0]).unwrap());
        pair.to_b.send_active(1, &[1]).wait().unwrap();
        pair.catch_up();
        pair.b().remove_handler(1);
        pair.to_b.send_active(1, &[2]).wait().unwrap();
        assert_eq!(seen.iter().collect::<Vec<_>>(), [0, 1]);
        assert_eq!(pair.b().receive_active(1).wait().unwrap().data(), Some(&[2][..]));
        assert_eq!(pair.b().receive_active(2).wait().unwrap().data(), Some(&[9][..]));
    });
}

#[test]
fn a_handler_that_blocks_still_sees_its_messages_one_at_a_time() {
    each_pair(|pair| {
        pair.b().set_handler(1, |mut message| {
            let data = message.receive(vec![0; message.len()]).wait().unwrap().buffer;
            message.reply_to().unwrap().send(2, data).detach().unwrap();
        });
        for &size in SIZES.iter().rev() {
            pair.to_b.send_active(Envelope::new(1).reply(), pattern(size, 3)).detach().unwrap();
        }
        let replies: Vec<_> = SIZES.iter().map(|_| pair.to_b.receive(2, vec![0; LARGE]).start()).collect();
        pair.until(|| replies.iter().all(|reply| reply.is_finished()));
        for (reply, &size) in replies.into_iter().zip(SIZES.iter().rev()) {
            assert!(reply.wait().unwrap().bytes() == pattern(size, 3));
        }
    });
}

#[test]
fn a_handler_can_keep_messages_for_later() {
    each_pair(|pair| {
        let (sender, kept) = mpsc::channel();
        pair.b().set_handler(1, move |message| sender.send(message.into_owned()).unwrap());
        for &size in SIZES {
            pair.to_b.send_active(1, pattern(size, size as u64)).detach().unwrap();
        }
        pair.catch_up();
        for &size in SIZES {
            let received = pair.b().block_on(kept.try_recv().unwrap().receive(vec![0; size])).unwrap();
            assert!(received.bytes() == pattern(size, size as u64));
        }
    });
}

#[test]
fn a_worker_can_keep_a_reply_endpoint_that_it_never_opened() {
    each_remote_transport(|transport| {
        let [client, server] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
        let to_server = client.connect(server.address().unwrap()).unwrap();
        for _ in 0..2 {
            to_server.send_active(Envelope::new(1).reply(), "").detach().unwrap();
            let to_client = server.receive_active(1).wait().unwrap().reply_to().unwrap().clone();
            to_client.send(1, "answer").wait().unwrap();
            // That handle is not the server's to close, so the second round works too.
            drop(to_client);
            assert_eq!(&*to_server.receive_message(1).wait().unwrap(), b"answer");
        }
    });
}

#[test]
fn a_sender_hears_of_a_rejection_but_not_of_a_discard_or_a_truncation() {
    each_pair(|pair| {
        let [rejected, dropped, cut] =
            [(); 3].map(|()| pair.to_b.send_active(Envelope::new(1).rendezvous(), "data").start());
        let next = || pair.b().receive_active(1).wait().unwrap();
        next().reject(42);
        drop(next());
        assert_eq!(kind_of(next().receive(&mut [0; 3]).wait()), ErrorKind::Truncated { tag: 0, length: 4 });
        let error = error_of(rejected.wait());
        assert_eq!((error.kind(), error.code()), (ErrorKind::Rejected, Some(42)));
        dropped.wait().unwrap();
        cut.wait().unwrap();
    });
}

#[test]
fn messages_that_nobody_takes_hold_their_sender_back() {
    each_transport(|transport| {
        let pair = transport.cramped_pair();
        let send = |seed| {
            let send = pair.to_b.send_active(1, pattern(4000, seed)).start();
            pair.b().progress();
            send
        };
        let sends: Vec<_> = (0..300).map(send).collect();
        pair.catch_up();
        let taken = sends.iter().filter(|send| send.is_finished()).count();
        assert!(taken * 4000 < 600 << 10, "{taken} messages were taken");
        for seed in 0..300 {
            let mut message = pair.b().receive_active(1).wait().unwrap();
            assert!(message.receive(vec![0; 4000]).wait().unwrap().buffer == pattern(4000, seed));
        }
    });
}

#[test]
fn a_handler_survives_its_own_panic() {
    each_pair(|pair| {
        let (sender, seen) = mpsc::channel();
        pair.b().set_handler(1, move |message| {
            assert!(!message.is_empty(), "this panic is part of the test");
            sender.send(message.len()).unwrap();
        });
        pair.to_b.send_active(1, "").detach().unwrap();
        pair.to_b.send_active(1, "abc").detach().unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pair.until(|| false))).is_err());
        pair.catch_up();
        assert_eq!(seen.try_recv(), Ok(3));
    });
}

#[test]
fn waiting_messages_count_as_unexpected_until_they_are_taken() {
    each_pair(|pair| {
        let held = || pair.b().counters().unexpected_bytes;
        pair.catch_up();
        let idle = held();
        for (envelope, each) in [(Envelope::new(1).eager(), 1000), (Envelope::new(1).rendezvous(), 256)] {
            (0..20).for_each(|_| pair.to_b.send_active(envelope, vec![1; 1000]).detach().unwrap());
            pair.catch_up();
            assert!(held() - idle >= 20 * each, "{} bytes for {envelope:?}", held() - idle);
            (0..20).for_each(|_| drop(pair.b().receive_active(1).wait().unwrap()));
            assert_eq!(held(), idle);
        }
    });
}

#[test]
fn a_worker_that_is_full_of_one_id_still_gets_other_ids_and_replies() {
    each_transport(|transport| {
        let pair = transport.cramped_pair();
        (0..150).for_each(|seed| pair.to_b.send_active(1, pattern(4000, seed)).detach().unwrap());
        // Far more than a sender has credit for.
        for seed in 0..150 {
            pair.to_b.send_active(2, pattern(4000, seed)).detach().unwrap();
            let mut call = pair.b().receive_active(2).wait().unwrap();
            assert!(call.receive(vec![0; 4000]).wait().unwrap().buffer == pattern(4000, seed));
            pair.to_b.send(3, pattern(4000, seed)).detach().unwrap();
            assert!(*pair.b().receive_message(3).wait().unwrap() == pattern(4000, seed));
        }
        for seed in 0..150 {
            let mut message = pair.b().receive_active(1).wait().unwrap();
            assert!(message.receive(vec![0; 4000]).wait().unwrap().buffer == pattern(4000, seed));
        }
    });
}

#[test]
fn handlers_that_make_progress_nest_only_so_deep_and_all_of_them_run() {
    const IDS: u16 = 300;
    each_remote_transport(|transport| {
        let [a, b] = [(); 2].map(|()| transport.context(&[]).shared_worker().unwrap());
        let (to_b, _to_a) = transport.join(&a, &b);
        (0..IDS).for_each(|id| to_b.send_active(id, "").detach().unwrap());
        to_b.send(1, "").detach().unwrap();
        b.receive_message(1).wait().unwrap();
        let (steps, seen) = mpsc::channel();
        for id in 0..IDS {
            let (worker, steps) = (b.clone(), steps.clone());
            b.set_handler(id, move |_| {
                steps.send(1).unwrap();
                worker.progress();
                worker.remove_handler(id);
                steps.send(-1).unwrap();
            });
        }
        b.progress();
        let (mut depth, mut deepest, mut runs) = (0, 0, 0);
        for step in seen.try_iter() {
            depth += step;
            deepest = deepest.max(depth);
            runs += u16::from(step == 1);
        }
        assert_eq!((deepest, runs), (32, IDS));
    });
}
