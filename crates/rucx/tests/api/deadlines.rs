//! Deadlines and cancelling. Each result must tell truly whether the operation happened.

use std::time::{Duration, Instant};

use rucx::{Access, ErrorKind, Selector};

use crate::rig::*;

#[test]
fn a_receive_that_times_out_gives_its_buffer_back_and_takes_nothing() {
    each_pair(|pair| {
        let deadline = Instant::now() + SHORT;
        let failed = pair.b().receive(1, vec![9; 4]).deadline(deadline).start().wait().unwrap_err();
        assert!(Instant::now() >= deadline);
        assert_eq!((failed.kind(), failed.buffer), (ErrorKind::DeadlineExceeded, Some(vec![9; 4])));
        let mut buffer = [0; 4];
        assert_eq!(
            kind_of(pair.b().receive(1, &mut buffer).timeout(SHORT).wait()),
            ErrorKind::DeadlineExceeded
        );
        pair.to_b.send(1, "late").wait().unwrap();
        assert_eq!(pair.b().receive(1, &mut buffer).wait().unwrap().bytes(), b"late");
    });
}

#[test]
fn everything_that_waits_takes_a_deadline() {
    let _watchdog = watchdog("tcp");
    let pair = Transport::named("tcp").pair();
    let listener = pair.a.listen("127.0.0.1:0").unwrap();
    let short_am = Duration::from_millis(1);
    let kinds = [
        kind_of(pair.a.receive_message(1).timeout(short_am).wait()),
        kind_of(pair.a.probe(1).timeout(Duration::ZERO).wait()),
        kind_of(pair.a.claim(1).timeout(short_am).wait()),
        kind_of(pair.a.receive_active(1).timeout(short_am).wait()),
        kind_of(pair.a.readable().timeout(short_am).wait()),
        kind_of(pair.to_b.read(&mut [0]).timeout(short_am).wait()),
        kind_of(pair.to_b.read_exact(&mut [0]).timeout(Duration::ZERO).wait()),
        kind_of(pair.to_b.closed().timeout(short_am).wait()),
        kind_of(listener.accept().timeout(short_am).wait()),
    ];
    assert_eq!(kinds, [ErrorKind::DeadlineExceeded; 9]);
}

#[test]
fn each_of_several_deadlines_ends_only_its_own_operation() {
    each_pair(|pair| {
        let [patient, second, first] = [Duration::MAX, 2 * SHORT, SHORT]
            .map(|timeout| pair.b().receive(1, vec![0]).timeout(timeout).start());
        assert_eq!(kind_of(second.wait()), ErrorKind::DeadlineExceeded);
        assert!(first.is_finished() && !patient.is_finished());
        pair.to_b.send(1, "x").wait().unwrap();
        assert_eq!(patient.wait().unwrap().bytes(), b"x");
    });
}

#[test]
fn blocking_calls_that_meet_their_deadline_work_as_usual() {
    each_pair(|pair| {
        let region = pair.b().context().register(vec![0; LARGE], Access::ReadWrite).unwrap();
        for &size in SIZES {
            let (data, mut buffer) = (pattern(size, 1), vec![0; size]);
            let receive = pair.b().receive(1, vec![0; size]).start();
            pair.to_b.send(1, &data).timeout(LONG).wait().unwrap();
            pair.to_a.send(2, receive.wait().unwrap().buffer).detach().unwrap();
            assert!(pair.a.receive(2, &mut buffer).timeout(LONG).wait().unwrap().bytes() == data);
            pair.to_b.put(&region.key(), 0, &data).timeout(LONG).wait().unwrap();
            pair.to_b.flush().timeout(LONG).wait().unwrap();
            assert!(
                pair.to_b.get(&region.key(), 0, vec![0; size]).timeout(LONG).wait().unwrap().bytes() == data
            );
        }
    });
}

#[test]
fn a_send_that_times_out_before_it_is_matched_never_happens() {
    each_pair(|pair| {
        for size in [0, 8, LARGE] {
            let send = pair.to_b.send_synchronous(1, vec![0; size]).timeout(SHORT).start();
            let failed = send.wait().unwrap_err();
            assert!(failed.kind() == ErrorKind::DeadlineExceeded && failed.buffer.is_some());
        }
        pair.to_b.send(1, "next").detach().unwrap();
        assert_eq!(pair.b().receive(1, vec![0; LARGE]).wait().unwrap().bytes(), b"next");
    });
}

#[test]
fn an_overdue_write_still_delivers_what_the_buffer_held() {
    each_transport(|transport| {
        let pair = transport.cramped_pair();
        let mut data = pattern(LARGE, 1);
        assert_eq!(kind_of(pair.to_b.write(&data).timeout(SHORT).wait()), ErrorKind::Overdue);
        data.fill(0);
        assert!(pair.to_a.read_exact(&mut data).wait().unwrap().bytes() == pattern(LARGE, 1));

        let pair = transport.cramped_pair();
        let failed = pair.to_b.write(pattern(LARGE, 2)).timeout(SHORT).start().wait().unwrap_err();
        assert!(failed.kind() == ErrorKind::Overdue && failed.buffer.is_none());
        assert!(pair.to_a.read_exact(&mut data).wait().unwrap().bytes() == pattern(LARGE, 2));
    });
}

#[test]
fn a_cancelled_receive_takes_nothing_and_a_finished_one_cannot_be_cancelled() {
    each_pair(|pair| {
        let [mut first, mut second] = [(); 2].map(|()| pair.b().receive(1, vec![0]).start());
        assert!(first.cancel());
        pair.to_b.send(1, "x").wait().unwrap();
        pair.catch_up();
        assert!(!second.cancel());
        let failed = first.wait().unwrap_err();
        assert_eq!((failed.kind(), failed.buffer), (ErrorKind::Cancelled, Some(vec![0])));
        assert_eq!(second.wait().unwrap().bytes(), b"x");
    });
}

#[test]
fn exactly_the_sends_that_could_not_be_cancelled_arrive() {
    each_remote_transport(|transport| {
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        // The receiver makes no progress, so most of these queue up.
        let mut sends: Vec<_> = (0..4000).map(|tag| pair.to_b.send(tag, vec![1; 6000]).start()).collect();
        let cancelled: Vec<_> =
            sends.iter_mut().zip(0..).map(|(send, tag)| tag % 3 != 0 && send.cancel()).collect();
        assert!(cancelled.contains(&true) && !cancelled[1]);
        for ((send, cancelled), tag) in sends.into_iter().zip(cancelled).zip(0..) {
            if cancelled {
                assert_eq!(kind_of(send.wait()), ErrorKind::Cancelled);
            } else {
                assert_eq!(pair.b().receive_message(Selector::ANY).wait().unwrap().tag(), tag);
                send.wait().unwrap();
            }
        }
        pair.catch_up();
        assert_eq!(pair.b().probe(Selector::ANY).now().unwrap(), None);
    });
}

#[test]
fn a_send_that_times_out_before_it_is_connected_never_happens() {
    let _watchdog = watchdog("listener");
    let [client, server] = [(); 2].map(|()| context(&[]).worker().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let to_server = client.connect(listener.local_address()).unwrap();
    assert_eq!(kind_of(to_server.send(1, "never").timeout(SHORT).wait()), ErrorKind::DeadlineExceeded);
    to_server.send(1, "later").detach().unwrap();
    assert_eq!(&*listener.accept().wait().unwrap().receive_message(1).wait().unwrap(), b"later");
}

#[test]
fn a_put_whose_notice_waits_for_room_cannot_be_cancelled() {
    each_transport(|transport| {
        let pair = transport.cramped_pair();
        let region = pair.b().context().register(vec![0; 8], Access::ReadWrite).unwrap();
        (0..100).for_each(|_| pair.to_b.send(1, vec![0; 8000]).detach().unwrap());
        let key = region.key();
        let mut put = pair.to_b.put_and_notify(&key, 0, "landed", 2).start();
        pair.b().probe(2).wait().unwrap();
        assert!(!put.is_finished() && !put.cancel());
        pair.b().receive_message(2).wait().unwrap();
        put.wait().unwrap();
    });
}
