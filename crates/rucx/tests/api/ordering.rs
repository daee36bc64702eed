//! Flushes and fences.

use rucx::{Access, ErrorKind};

use crate::rig::*;

#[test]
fn a_flush_reports_a_failed_get_once_and_its_buffer_is_untouched() {
    for whole_worker in [false, true] {
        each_pair(|pair| {
            let flush = || if whole_worker { pair.a.flush().wait() } else { pair.to_b.flush().wait() };
            for size in [8, 100_000, LARGE] {
                let region = pair.b().context().register(vec![1; size], Access::ReadWrite).unwrap();
                let key = region.key();
                pair.to_b.get(&key, 0, vec![0; size]).wait().unwrap();
                drop(region);
                let get = pair.to_b.get(&key, 0, vec![7; size]).start();
                assert_eq!(kind_of(flush()), ErrorKind::AccessDenied, "{size} bytes");
                assert!(get.wait().unwrap_err().buffer.unwrap() == vec![7; size], "{size} bytes");
                flush().unwrap();
            }
        });
    }
}

#[test]
fn each_flush_behind_a_failed_atomic_reports_it_and_none_before() {
    each_remote_transport(|transport| {
        // The two flushes must overlap, so the first must not end by itself.
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        let [open, gone] =
            [(); 2].map(|()| pair.b().context().register(vec![0; 8], Access::ReadWrite).unwrap());
        let key = gone.key();
        drop(gone);
        pair.to_b.fetch_add(&open.key(), 0, 1_u64).detach().unwrap();
        let before = pair.to_b.flush().start();
        pair.to_b.fetch_add(&key, 0, 1_u64).detach().unwrap();
        let behind = pair.to_b.flush().start();
        // Where the key is refused at once, the failure has been reported before another flush can begin.
        let overlapping = (!behind.is_finished()).then(|| pair.a.flush().start());
        before.wait().unwrap();
        for flush in [behind].into_iter().chain(overlapping) {
            assert_eq!(kind_of(flush.wait()), ErrorKind::AccessDenied);
        }
        pair.to_b.close().wait().unwrap();
    });
}

#[test]
fn a_close_does_not_repeat_the_failure_of_a_get() {
    each_remote_pair(|pair| {
        let key = pair.b().context().allocate(8, Access::ReadWrite).unwrap().key();
        assert_eq!(kind_of(pair.to_b.get(&key, 0, vec![0; 8]).wait()), ErrorKind::AccessDenied);
        pair.to_b.close().wait().unwrap();
    });
}

#[test]
fn a_flush_reports_a_peer_that_has_gone_since_the_last_progress() {
    for whole_worker in [false, true] {
        each_remote_transport(|transport| {
            let [a, b] = [(); 2].map(|()| transport.context(&[ONLY_IN_CALLS]).worker().unwrap());
            let (to_b, to_a) = transport.join(&a, &b);
            to_a.abort();
            to_b.send(1, "anyone?").detach().unwrap();
            let flush = if whole_worker { a.flush() } else { to_b.flush() };
            assert_eq!(kind_of(flush.wait()), ErrorKind::PeerLost);
        });
    }
}

#[test]
fn a_fence_keeps_every_kind_of_message_behind_a_get() {
    each_remote_pair(|pair| {
        let size = 8 * LARGE;
        let region = pair.b().context().register(vec![0; size], Access::ReadWrite).unwrap();
        let key = region.key();
        for kind in 1..=3 {
            region.write(0, &vec![kind; size]).unwrap();
            let get = pair.to_b.get(&key, 0, vec![0; size]).start();
            pair.a.fence();
            match kind {
                1 => pair
                    .to_b
                    .send(1, "x")
                    .detach()
                    .and_then(|()| pair.b().receive_message(1).wait().map(drop)),
                2 => pair
                    .to_b
                    .send_active(1, "x")
                    .detach()
                    .and_then(|()| pair.b().receive_active(1).wait().map(drop)),
                _ => pair
                    .to_b
                    .write("x")
                    .detach()
                    .and_then(|()| pair.to_a.read_exact(&mut [0]).wait().map(drop)),
            }
            .unwrap();
            region.write(size - 1, &[0]).unwrap();
            assert_eq!(get.wait().unwrap().buffer[size - 1], kind);
        }
    });
}

#[test]
fn accesses_that_begin_before_the_connection_need_no_progress_by_a_neighbour() {
    for transport in ["shm", "shm-no-cma"].map(Transport::named) {
        let _watchdog = watchdog(transport.name);
        for _ in 0..20 {
            let [a, b] = [(); 2].map(|()| transport.context(&[ONLY_IN_CALLS]).worker().unwrap());
            let region = b.context().allocate(64, Access::ReadWrite).unwrap();
            let (to_b, key) = (a.connect(b.address().unwrap()).unwrap(), region.key());
            to_b.put(&key, 0, 5_u64.to_ne_bytes().to_vec()).detach().unwrap();
            let mut cancelled = to_b.put(&key, 0, vec![9; 8]).start();
            assert!(cancelled.cancel());
            let (add, get) = (to_b.fetch_add(&key, 0, 1_u64).start(), to_b.get(&key, 0, vec![0; 8]).start());
            let flush = to_b.flush().start();
            // A blocking call would make progress for the target too.
            until(&[&a], || flush.is_finished());
            assert_eq!((add.wait().unwrap(), get.wait().unwrap().buffer), (5, 6_u64.to_ne_bytes().to_vec()));
            flush.wait().unwrap();
        }
    }
}
