//! Sharing a worker, and sleeping on one.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, mpsc};
use std::task::Poll;
use std::{future, thread};

use rucx::{Access, Endpoint, Listener, Operation, Region, SharedWorker, Stream, Worker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::*;

const _: () = {
    const fn can_move<T: Send>() {}
    const fn can_share<T: Send + Sync>() {}
    can_move::<(Worker, Stream, Operation<'_, Vec<u8>>)>();
    can_share::<(SharedWorker, Endpoint, Listener, Region)>();
};

/// Two shared workers, which are one on loopback, and the ends of their connection.
fn shared_pair(transport: &Transport) -> ([SharedWorker; 2], [Endpoint; 2]) {
    let a = transport.context(&[]).shared_worker().unwrap();
    if transport.meeting == Meeting::Loopback {
        let end = a.connect(a.address().unwrap()).unwrap();
        return ([a.clone(), a], [end.clone(), end]);
    }
    let b = transport.context(&[]).shared_worker().unwrap();
    let ends = transport.join(&a, &b).into();
    ([a, b], ends)
}

fn is_readable(worker: &Worker, seconds: i64) -> bool {
    let limit = Timespec { tv_sec: seconds, tv_nsec: 0 };
    poll(&mut [PollFd::new(worker, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

#[test]
fn threads_that_block_on_shared_workers_each_get_their_own_messages() {
    each_transport(|transport| {
        let ([a, b], [to_b, to_a]) = &shared_pair(transport);
        let size = |round| if round % 20 == 0 { 300_000 } else { 8 };
        thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    for round in 0..100 {
                        let data = pattern(size(round), round + tag);
                        to_b.send(tag, &data).wait().unwrap();
                        assert!(a.receive(tag + 10, vec![0; data.len()]).wait().unwrap().buffer == data);
                    }
                });
                scope.spawn(move || {
                    for _ in 0..100 {
                        to_a.send(tag + 10, &b.receive_message(tag).wait().unwrap()).wait().unwrap();
                    }
                });
            }
        });
    });
}

#[test]
fn both_peers_can_flush_at_once() {
    each_transport(|transport| {
        let (workers, ends) = shared_pair(transport);
        let regions = workers
            .each_ref()
            .map(|worker| worker.context().register(vec![0; 8], Access::ReadWrite).unwrap());
        let barrier = Barrier::new(2);
        thread::scope(|scope| {
            for (end, region) in ends.iter().zip(regions.iter().rev()) {
                scope.spawn(|| {
                    barrier.wait();
                    for _ in 0..100 {
                        end.fetch_add(&region.key(), 0, 1_u64).without_fetch().detach().unwrap();
                        end.flush().wait().unwrap();
                    }
                    end.send(1, "done").wait().unwrap();
                    end.receive_message(1).wait().unwrap();
                });
            }
        });
        assert_eq!(regions.map(|region| region.atomic_u64(0).unwrap().load(SeqCst)), [100; 2]);
    });
}

#[test]
fn a_call_on_one_thread_wakes_a_sleeper_on_another() {
    each_remote_transport(|transport| {
        let ([_a, _b], [to_b, _to_a]) = shared_pair(transport);
        thread::scope(|scope| {
            let sleepers = [(); 3].map(|()| scope.spawn(|| kind_of(to_b.read(&mut [0]).wait())));
            thread::sleep(SHORT);
            to_b.abort();
            assert_eq!(sleepers.map(|sleeper| sleeper.join().unwrap()), [rucx::ErrorKind::Closed; 3]);
        });
    });
}

#[test]
fn block_on_is_woken_by_a_future_that_has_nothing_to_do_with_the_worker() {
    let _watchdog = watchdog("no transport");
    let worker = context(&[]).worker().unwrap();
    let (sender, receiver) = mpsc::channel();
    let mut sender = Some(sender);
    let value = worker.block_on(future::poll_fn(|context| {
        if let Some(sender) = sender.take() {
            let waker = context.waker().clone();
            thread::spawn(move || {
                thread::sleep(SHORT);
                sender.send(7).unwrap();
                waker.wake();
            });
        }
        receiver.try_recv().map_or(Poll::Pending, Poll::Ready)
    }));
    assert_eq!(value, 7);
}

#[test]
fn an_armed_descriptor_becomes_readable_when_a_message_comes() {
    each_pair(|pair| {
        for round in 0..50 {
            let receive = pair.b().receive(round, vec![0; 4]).start();
            pair.until(|| pair.b().arm());
            pair.to_b.send(round, "wake").detach().unwrap();
            if pair.to_a != pair.to_b {
                pair.a.progress();
            }
            while !receive.is_finished() {
                assert!(is_readable(pair.b(), 60));
                while pair.b().progress() || !(receive.is_finished() || pair.b().arm()) {}
            }
        }
    });
}

#[test]
fn an_idle_worker_stays_asleep() {
    each_pair(|pair| {
        pair.catch_up();
        pair.until(|| {
            let armed = pair.b().arm();
            thread::sleep(SHORT);
            armed && !is_readable(pair.b(), 0)
        });
    });
}

#[test]
fn a_signal_ends_a_wait_even_if_it_came_first() {
    let _watchdog = watchdog("no transport");
    let worker = context(&[]).worker().unwrap();
    let signal = worker.signal();
    signal.raise();
    worker.probe(1).timeout(SHORT).wait().unwrap_err();
    worker.wait();

    until(&[&worker], || worker.arm());
    signal.raise();
    assert!(is_readable(&worker, 0) && !worker.arm());

    let raiser = thread::spawn(move || {
        thread::sleep(SHORT);
        signal.raise();
    });
    worker.wait();
    raiser.join().unwrap();
}
