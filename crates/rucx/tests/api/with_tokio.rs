//! The Tokio driver and I/O traits.

use std::time::Duration;

use rucx::{Access, Endpoint, ErrorKind, SharedWorker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::task::coop;

use crate::rig::*;

/// Runs `test` with two driven workers and the ends of their connection, on each kind of runtime.
fn each_runtime(test: impl AsyncFn([SharedWorker; 2], [Endpoint; 2])) {
    each_remote_transport(|transport| {
        for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            builder.worker_threads(2).enable_all().build().unwrap().block_on(async {
                let workers = [(); 2].map(|()| transport.context(&[]).tokio_worker().unwrap());
                let ends = transport.join(&workers[0], &workers[1]).into();
                test(workers, ends).await;
            });
        }
    });
}

#[test]
fn spawned_tasks_can_run_every_kind_of_operation() {
    each_runtime(async |[_a, b], [to_b, to_a]| {
        let region = b.context().register(vec![0; 16], Access::ReadWrite).unwrap();
        let key = region.key();
        let server = tokio::spawn(async move {
            let data = b.receive(1, vec![0; LARGE]).await?.buffer;
            let mut call = b.receive_active(1).await?;
            let header = call.receive(vec![0; 4]).await?.buffer;
            b.receive_message(2).await?;
            to_a.write(header).await?;
            to_a.closed().await?;
            Ok::<_, rucx::Error>(data)
        });
        let client = tokio::spawn(async move {
            to_b.send(1, pattern(LARGE, 1)).await?;
            to_b.send_active(1, b"call").await?;
            to_b.put_and_notify(&key, 8, "put", 2).await?;
            assert_eq!(to_b.read_exact(vec![0; 4]).await?.buffer, b"call");
            assert_eq!(to_b.get(&key, 8, vec![0; 3]).await?.buffer, b"put");
            assert_eq!(to_b.fetch_add(&key, 0, 1_u32).await?, 0);
            assert_eq!(kind_of(to_b.read(&mut [0]).timeout(SHORT).await), ErrorKind::DeadlineExceeded);
            to_b.close().await
        });
        client.await.unwrap().unwrap();
        assert!(server.await.unwrap().unwrap() == pattern(LARGE, 1));
    });
}

#[test]
fn a_sleeping_driver_wakes_for_each_message() {
    each_runtime(async |[a, b], [to_b, to_a]| {
        for round in 0..10 {
            tokio::time::sleep(Duration::from_millis(2)).await;
            let (sent, received) =
                tokio::join!(to_b.send_synchronous(round, "ping"), b.receive_message(round));
            assert_eq!(sent.unwrap().as_bytes(), &*received.unwrap());
            // A blocking call takes the descriptor over, and must hand it back.
            to_a.send(round, "pong").detach().unwrap();
            a.receive_message(round).wait().unwrap();
            b.probe(u64::MAX).timeout(Duration::from_millis(1)).wait().unwrap_err();
        }
    });
}

#[test]
fn select_loses_no_message_and_no_byte() {
    each_runtime(async |[_a, b], [to_b, to_a]| {
        for &size in SIZES {
            to_b.send(1, pattern(size, 1)).detach().unwrap();
            to_b.write(pattern(1000, 2)).detach().unwrap();
        }
        let (mut sizes, mut bytes, mut buffer) = (Vec::new(), Vec::<u8>::new(), [0; 700]);
        while sizes.len() < SIZES.len() || bytes.len() < 1000 * SIZES.len() {
            tokio::select! {
                message = b.receive_message(1) => sizes.push(message.unwrap().len()),
                count = to_a.read(&mut buffer) => bytes.extend(&buffer[..count.unwrap()]),
                () = tokio::task::yield_now() => {}
            }
        }
        assert!(sizes == SIZES && bytes == pattern(1000, 2).repeat(SIZES.len()));
    });
}

#[test]
fn a_stream_is_copied_to_its_end_through_the_async_traits() {
    each_runtime(async |_workers, [to_b, to_a]| {
        let writer = tokio::spawn(async move {
            let mut stream = to_b.stream();
            for &size in SIZES {
                stream.write_all(&pattern(size, 1)).await?;
            }
            stream.flush().await?;
            stream.shutdown().await
        });
        let mut copy = Vec::new();
        to_a.stream().read_to_end(&mut copy).await.unwrap();
        assert!(copy == SIZES.iter().map(|&size| pattern(size, 1)).collect::<Vec<_>>().concat());
        writer.await.unwrap().unwrap();
    });
}

#[test]
fn a_stream_that_is_shut_down_still_reads_the_reply() {
    each_runtime(async |_workers, [to_b, to_a]| {
        let (mut client, mut server, mut text) = (to_b.stream(), to_a.stream(), String::new());
        client.write_all(b"question, ").await.unwrap();
        client.shutdown().await.unwrap();
        server.read_to_string(&mut text).await.unwrap();
        server.write_all(b"answer").await.unwrap();
        server.shutdown().await.unwrap();
        client.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "question, answer");
    });
}

#[test]
fn the_driver_outlives_a_panic_in_a_handler_and_ends_with_the_last_handle() {
    each_runtime(async |[a, b], [to_b, to_a]| {
        b.set_handler(1, |_| panic!("this panic is part of the test"));
        to_b.send_active(1, "").await.unwrap();
        to_b.send(1, "alive").await.unwrap();
        assert_eq!(&*to_a.receive_message(1).await.unwrap(), b"alive");
        drop(b);
        to_b.send_synchronous(1, "without its worker").detach().unwrap();
        assert_eq!(&*to_a.receive_message(1).await.unwrap(), b"without its worker");
        drop((a, to_a, to_b));
        while tokio::runtime::Handle::current().metrics().num_alive_tasks() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
}

#[test]
fn a_driven_worker_needs_a_runtime() {
    assert_eq!(kind_of(context(&[]).tokio_worker()), ErrorKind::Unsupported);
}

/// Several times what a task may do before it has to yield.
const MANY: usize = 1000;

/// Runs `test` in a Tokio task, on a pair that no driver makes progress on.
fn each_pair_in_a_task(test: impl AsyncFn(&Pair)) {
    each_transport(|transport| {
        // A receive of what the progress thread has taken in is ready only after a progress call.
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        Builder::new_current_thread().enable_all().build().unwrap().block_on(test(&pair));
    });
}

async fn spend_the_budget() {
    while coop::has_budget_remaining() {
        coop::consume_budget().await;
    }
}

/// Repeats `step`, which is always ready, until it yields. There it is dropped, as a timeout would drop it.
async fn until_it_yields(mut step: impl AsyncFnMut()) {
    tokio::task::yield_now().await;
    let steps = (0..MANY).take_while(|_| poll_once(step()).is_ready()).count();
    assert!(!coop::has_budget_remaining() && (1..MANY).contains(&steps), "it yielded after {steps} steps");
}

#[test]
fn a_timeout_ends_a_loop_of_sends() {
    each_runtime(async |[_a, b], [to_b, _to_a]| {
        b.set_handler(1, |_| {});
        let sends = async { while to_b.send_active(1, "").await.is_ok() {} };
        tokio::time::timeout(SHORT, sends).await.unwrap_err();
    });
}

#[test]
fn every_future_that_is_always_ready_yields() {
    each_pair_in_a_task(async |pair| {
        pair.catch_up();
        let mut stream = pair.to_b.stream();
        until_it_yields(async || pair.to_b.connected().await.unwrap()).await;
        until_it_yields(async || stream.flush().await.unwrap()).await;
        until_it_yields(async || assert_eq!(stream.write(&[]).await.unwrap(), 0)).await;
        pair.to_b.abort();
        until_it_yields(async || assert!(pair.to_b.send(1, "").await.is_err())).await;
        until_it_yields(async || assert!(pair.to_b.flush().await.is_err())).await;
    });
}

#[test]
fn a_receive_that_is_dropped_where_it_yields_loses_nothing() {
    each_pair_in_a_task(async |pair| {
        let (b, mut stream) = (pair.b(), pair.to_a.stream());
        let numbers = || (0..MANY as u16).map(u16::to_le_bytes);
        for number in numbers() {
            pair.to_b.send(1, number.to_vec()).detach().unwrap();
            pair.to_b.send_active(1, number.to_vec()).detach().unwrap();
            pair.to_b.write(number.to_vec()).detach().unwrap();
        }
        pair.catch_up();

        let mut expected = numbers();
        let mut check = |bytes: &[u8]| assert_eq!(bytes, expected.next().unwrap());
        until_it_yields(async || check(b.receive(1, vec![0; 2]).await.unwrap().bytes())).await;
        until_it_yields(async || check(&b.receive_message(1).await.unwrap())).await;
        until_it_yields(async || {
            check(b.claim(1).await.unwrap().receive(vec![0; 2]).await.unwrap().bytes());
        })
        .await;
        check(&b.receive_message(1).wait().unwrap());

        let mut expected = numbers();
        let mut check = |bytes: &[u8]| assert_eq!(bytes, expected.next().unwrap());
        until_it_yields(async || {
            check(b.receive_active(1).await.unwrap().receive(vec![0; 2]).await.unwrap().bytes());
        })
        .await;
        check(b.receive_active(1).wait().unwrap().data().unwrap());

        let mut expected = numbers();
        let mut check = |bytes: &[u8]| assert_eq!(bytes, expected.next().unwrap());
        until_it_yields(async || check(pair.to_a.read_exact(vec![0; 2]).await.unwrap().bytes())).await;
        until_it_yields(async || check(&stream.read_u16_le().await.unwrap().to_le_bytes())).await;
        check(pair.to_a.read_exact(&mut [0; 2]).wait().unwrap().bytes());
    });
}

#[test]
fn receives_keep_their_order_when_the_budget_is_spent() {
    each_pair_in_a_task(async |pair| {
        (0..102).for_each(|number| pair.to_b.send(1, vec![number]).detach().unwrap());
        pair.catch_up();
        spend_the_budget().await;
        let receives: Vec<_> = (0..100).map(|_| pair.b().receive(1, vec![0]).into_future()).collect();
        assert_eq!(pair.b().receive(1, &mut [0]).wait().unwrap().bytes(), [100]);
        for (number, receive) in (0..100).zip(receives).rev() {
            assert_eq!(receive.await.unwrap().buffer, [number]);
        }
        let _earlier = pair.b().receive(1, vec![0]).into_future();
        assert_eq!(pair.b().probe(1).now().unwrap(), None);
    });
}

#[test]
fn a_receive_that_yielded_and_is_not_polled_again_still_matches() {
    each_runtime(async |[_a, b], [to_b, _to_a]| {
        spend_the_budget().await;
        let mut receive = b.receive(1, vec![0; 4]).into_future();
        assert!(poll_once(&mut receive).is_pending());
        to_b.send_synchronous(1, "late").await.unwrap();
        assert_eq!(receive.await.unwrap().buffer, b"late");
        spend_the_budget().await;
        assert_eq!(kind_of(b.receive(1, vec![0; 4]).timeout(SHORT).await), ErrorKind::DeadlineExceeded);
    });
}

#[test]
fn blocking_calls_and_other_executors_work_in_a_task_whose_budget_is_spent() {
    each_pair_in_a_task(async |pair| {
        spend_the_budget().await;
        pair.to_b.send(1, "wait").wait().unwrap();
        assert_eq!(&*pair.b().receive_message(1).wait().unwrap(), b"wait");
        pair.a.block_on(async {
            coop::consume_budget().await;
            pair.to_b.send(1, "block").await.unwrap();
        });
        let mut receive = pair.b().receive(1, vec![0; 5]).into_future();
        pair.until(|| {
            poll_once(&mut receive).map(|got| assert_eq!(got.unwrap().buffer, b"block")).is_ready()
        });
    });
}
