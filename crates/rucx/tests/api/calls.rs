//! Calls and their replies.

use std::sync::Arc;

use rucx::ErrorKind;

use crate::rig::*;

const ID: u16 = 5;

#[test]
fn each_reply_finds_its_call_in_any_order() {
    each_pair(|pair| {
        let calls: Vec<_> = SIZES.iter().map(|&size| pair.to_b.call(ID, pattern(size, 1))).collect();
        let requests: Vec<_> =
            SIZES.iter().map(|_| pair.b().receive_call(ID).wait().unwrap().into_owned()).collect();
        for request in requests.into_iter().rev() {
            assert!(request.caller() == &pair.to_a && request.data() == pattern(request.data().len(), 1));
            let reply = pattern(request.data().len(), 2);
            request.reply(reply).unwrap();
        }
        for (call, &size) in calls.into_iter().zip(SIZES) {
            assert!(*call.wait().unwrap() == pattern(size, 2));
        }
    });
}

#[test]
fn a_call_ends_when_the_server_drops_it_or_closes_or_is_late() {
    each_remote_pair(|pair| {
        let dropped = pair.to_b.call(ID, "");
        drop(pair.b().receive_call(ID).wait().unwrap());
        assert_eq!(kind_of(dropped.wait()), ErrorKind::Rejected);
        assert_eq!(kind_of(pair.to_b.call(ID + 1, "").timeout(SHORT).wait()), ErrorKind::Overdue);

        let (answered, unanswered) = (pair.to_b.call(ID, ""), pair.to_b.call(ID + 1, ""));
        pair.b().receive_call(ID).wait().unwrap().reply("last").unwrap();
        pair.to_a.close().wait().unwrap();
        assert_eq!(kind_of(unanswered.wait()), ErrorKind::PeerClosed);
        assert_eq!(&*answered.wait().unwrap(), b"last");
        assert_eq!(kind_of(pair.to_b.call(ID, "").wait()), ErrorKind::PeerClosed);
    });
}

#[test]
fn a_caller_that_has_given_up_leaves_nothing_on_either_side() {
    each_remote_pair(|pair| {
        let reply = Arc::new(vec![0; LARGE]);
        for _ in 0..10 {
            let call = pair.to_b.call(ID, "");
            let request = pair.b().receive_call(ID).wait().unwrap();
            drop(call);
            request.reply(reply.clone()).unwrap();
        }
        pair.until(|| Arc::strong_count(&reply) == 1 && pair.a.counters().unexpected_bytes == 0);
    });
}

#[test]
fn a_caller_that_takes_no_replies_is_passed_over_until_it_does() {
    each_remote_transport(|transport| {
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        let reply = Arc::new(vec![0; 1 << 20]);
        let calls: Vec<_> = (0..60).map(|_| pair.to_b.call(ID, "")).collect();
        pair.catch_up();
        let mut served = 0;
        while let Some(request) = pair.b().receive_call(ID).now().unwrap() {
            request.reply(reply.clone()).unwrap();
            served += 1;
        }
        assert!(served < 30 && Arc::strong_count(&reply) <= 9, "{served} were served");

        let other = transport.context(&[]).worker().unwrap();
        let (to_server, _to_other) = transport.join(&other, pair.b());
        let call = to_server.call(ID, "other");
        until(&[&other, pair.b()], || match pair.b().receive_call(ID).now().unwrap() {
            Some(request) if request.data() == b"other" => request.reply("served").is_ok(),
            Some(request) => {
                served += 1;
                request.reply(reply.clone()).is_err()
            }
            None => false,
        });
        assert!(served < 40);
        pair.until(|| {
            if let Some(request) = pair.b().receive_call(ID).now().unwrap() {
                request.reply(reply.clone()).unwrap();
                served += 1;
            }
            served == calls.len()
        });
        assert_eq!(&*call.wait().unwrap(), b"served");
        assert!(calls.into_iter().all(|call| call.wait().unwrap().len() == reply.len()));
    });
}
