//! The Tokio driver and I/O traits.

use std::time::Duration;

use rucx::{Access, Endpoint, ErrorKind, SharedWorker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;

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
