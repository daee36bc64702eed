//! Connecting, closing and failing.

use std::io::{self, Write};
use std::net::TcpListener;
use std::thread;

use rucx::{Address, EndpointOptions, ErrorKind, PathState, Worker};

use crate::rig::*;

fn worker(settings: &[(&str, &str)]) -> Worker {
    context(settings).worker().unwrap()
}

#[test]
fn an_address_works_as_bytes_and_as_text_and_sends_need_not_wait_for_the_connection() {
    each_remote_transport(|transport| {
        let [a, b] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
        let address = b.address().unwrap();
        assert_eq!(Address::from_bytes(address.as_bytes()).unwrap(), address);
        let to_b = a.connect(address.to_string()).unwrap();
        to_b.send(1, "early").detach().unwrap();
        assert_eq!(&*b.receive_message(1).wait().unwrap(), b"early");
        to_b.connected().wait().unwrap();
    });
}

#[test]
fn a_damaged_or_foreign_address_is_an_error() {
    let worker = worker(&[]);
    let address = worker.address().unwrap();
    let bytes = address.as_bytes();
    for index in 0..bytes.len() {
        let mut damaged = bytes.to_vec();
        damaged[index] ^= 0x10;
        assert_eq!(kind_of(Address::from_bytes(&damaged)), ErrorKind::InvalidAddress, "byte {index}");
        assert_eq!(kind_of(Address::from_bytes(&bytes[..index])), ErrorKind::InvalidAddress, "{index} bytes");
    }
    let text = address.to_string();
    for bad in ["", "localhost", "localhost:http", "localhost:70000", ":80", &text[..text.len() - 3]] {
        assert_eq!(kind_of(worker.connect(bad)), ErrorKind::InvalidAddress, "{bad:?}");
    }
    assert_eq!(kind_of(worker.listen("no port")), ErrorKind::InvalidAddress);
}

#[test]
fn a_client_reaches_a_listener_by_name_and_both_know_the_addresses() {
    let _watchdog = watchdog("listener");
    let (client, server) = (worker(&[]), worker(&[]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let name = format!("localhost:{}", listener.local_address().port());
    let to_server = client.connect_with(name, EndpointOptions::new().client_id(99)).unwrap();
    let request = listener.request().wait().unwrap();
    assert_eq!((request.client_id(), request.local()), (Some(99), listener.local_address()));
    assert_eq!(to_server.connected().now().unwrap(), None);
    let to_client = server.accept(request).unwrap();
    to_server.connected().wait().unwrap();
    assert_eq!(to_server.remote_address(), Some(listener.local_address()));
    assert_eq!(to_server.local_address(), to_client.remote_address());
}

#[test]
fn a_request_can_be_accepted_on_another_worker_and_thread() {
    let _watchdog = watchdog("listener");
    let (client, server) = (worker(&[]), worker(&[]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let to_server = client.connect(listener.local_address()).unwrap();
    let (request, helper) = (listener.request().wait().unwrap(), server.context().worker().unwrap());
    let helper = thread::spawn(move || helper.accept(request)?.send_synchronous(1, "welcome").wait());
    assert_eq!(&*to_server.receive_message(1).wait().unwrap(), b"welcome");
    client.wait_timeout(SHORT);
    until(&[&client], || helper.is_finished());
    helper.join().unwrap().unwrap();
}

#[test]
fn a_rejected_client_hears_so_in_all_its_operations() {
    let _watchdog = watchdog("listener");
    let (client, server) = (worker(&[]), worker(&[]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let to_server = client.connect(listener.local_address()).unwrap();
    let send = to_server.send(1, "hello").start();
    listener.request().wait().unwrap().reject();
    assert_eq!(kind_of(to_server.connected().wait()), ErrorKind::Rejected);
    assert_eq!(kind_of(send.wait()), ErrorKind::Rejected);
    assert_eq!(kind_of(to_server.try_send(1, b"")), ErrorKind::Rejected);
    assert_eq!(to_server.failure().unwrap().kind(), ErrorKind::Rejected);
}

#[test]
fn a_port_is_refused_while_nobody_listens_and_can_be_reused_at_once() {
    let _watchdog = watchdog("listener");
    let (client, server) = (worker(&[]), worker(&[]));
    // No other test uses this host, so none takes the port meanwhile.
    let listener = server.listen("127.0.0.77:0").unwrap();
    let address = listener.local_address();
    assert_eq!(kind_of(server.listen(address)), ErrorKind::AddressInUse);
    let (first, accepted) = (client.connect(address).unwrap(), listener.accept().wait().unwrap());
    drop(listener);

    let error = error_of(client.connect(address).unwrap().connected().wait());
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::ConnectionRefused);

    let _listener = server.listen(address).unwrap();
    first.send(1, "still open").detach().unwrap();
    assert_eq!(&*accepted.receive_message(1).wait().unwrap(), b"still open");
}

#[test]
fn a_mute_server_times_out_and_a_foreign_one_is_named() {
    let _watchdog = watchdog("listener");
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = worker(&[("CONNECT_TIMEOUT", "100ms")]).connect(mute.local_addr().unwrap()).unwrap();
    assert_eq!(kind_of(endpoint.connected().wait()), ErrorKind::TimedOut);

    let foreign = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = worker(&[]).connect(foreign.local_addr().unwrap()).unwrap();
    let mut socket = foreign.accept().unwrap().0;
    socket.write_all(&b"HTTP/1.1 400 Bad Request\r\n".repeat(20)).unwrap();
    assert_eq!(kind_of(endpoint.connected().wait()), ErrorKind::Protocol);
}

#[test]
fn a_listener_with_a_secret_admits_only_clients_that_know_it() {
    let _watchdog = watchdog("listener");
    let server = worker(&[("SECRET", "open sesame")]);
    let listener = server.listen("127.0.0.1:0").unwrap();
    for secret in ["", "open barley"] {
        let stranger = worker(&[("SECRET", secret)]).connect(listener.local_address()).unwrap();
        let error = error_of(stranger.connected().wait());
        assert_eq!(error.kind(), ErrorKind::AccessDenied);
        assert!(!error.to_string().contains("open "), "{error}");
    }
    assert!(listener.request().now().unwrap().is_none());
    let friend = worker(&[("SECRET", "open sesame")]).connect(listener.local_address()).unwrap();
    let _accepted = listener.accept().wait().unwrap();
    friend.connected().wait().unwrap();
}

#[test]
fn the_address_of_a_worker_that_is_gone_gives_an_error() {
    each_remote_transport(|transport| {
        let context = transport.context(&[]);
        let address = context.worker().unwrap().address().unwrap();
        let endpoint = transport.context(&[]).worker().unwrap().connect(address).unwrap();
        let error = error_of(endpoint.send(1, "anyone?").wait());
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error:?}");
    });
}

#[test]
fn an_endpoint_says_why_a_better_path_was_passed_over() {
    let _watchdog = watchdog("tcp");
    let (a, b) = (worker(&[("TLS", "tcp")]), worker(&[]));
    let to_b = a.connect(b.address().unwrap()).unwrap();
    to_b.connected().wait().unwrap();
    let paths = to_b.paths();
    let shared_memory = paths.iter().find(|path| path.transport == "shm").unwrap();
    assert!(
        matches!(&shared_memory.state, PathState::PassedOver(why) if why.contains("TLS")),
        "{shared_memory}"
    );
    assert!(Transport::named("tcp").carries(&to_b));
}

#[test]
fn closing_delivers_all_that_was_started() {
    each_remote_pair(|pair| {
        let receives: Vec<_> =
            SIZES.iter().map(|&size| pair.to_a.receive(1, vec![0; size]).start()).collect();
        for &size in SIZES {
            pair.to_b.send(1, pattern(size, 1)).detach().unwrap();
        }
        pair.to_b.send(2, "unexpected").detach().unwrap();
        pair.to_b.close().wait().unwrap();
        assert_eq!(kind_of(pair.to_b.send(1, "").wait()), ErrorKind::Closed);
        pair.to_a.closed().wait().unwrap();
        for (receive, &size) in receives.into_iter().zip(SIZES) {
            assert!(receive.wait().unwrap().buffer == pattern(size, 1));
        }
        assert_eq!(&*pair.to_a.receive_message(2).wait().unwrap(), b"unexpected");
        assert_eq!(kind_of(pair.to_a.receive_message(2).wait()), ErrorKind::PeerClosed);
        assert_eq!(kind_of(pair.to_a.probe(2).wait()), ErrorKind::PeerClosed);
    });
}

#[test]
fn only_a_connection_through_a_listener_closes_as_a_whole() {
    each_remote_transport(|transport| {
        let pair = transport.pair();
        pair.to_b.close().wait().unwrap();
        pair.to_a.closed().wait().unwrap();
        let send = pair.to_a.send(1, "late").wait();
        if transport.meeting == Meeting::Address {
            send.unwrap();
            assert_eq!(&*pair.a.receive_message(1).wait().unwrap(), b"late");
        } else {
            assert_eq!(kind_of(send), ErrorKind::PeerClosed);
        }
    });
}

#[test]
fn dropping_the_last_clone_and_then_the_worker_closes_gracefully() {
    each_remote_transport(|transport| {
        let [a, b] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
        let (original, to_a) = transport.join(&a, &b);
        let clone = original.clone();
        drop(original);
        clone.write(pattern(100_000, 1)).detach().unwrap();
        drop((clone, a));
        assert!(to_a.read_exact(vec![0; 100_000]).wait().unwrap().buffer == pattern(100_000, 1));
        to_a.closed().wait().unwrap();
    });
}

#[test]
fn an_abort_ends_the_operations_of_its_endpoint_and_no_others() {
    each_remote_transport(|transport| {
        let pair = transport.pair();
        let third = transport.context(&[]).worker().unwrap();
        let (third_to_b, _to_third) = transport.join(&third, pair.b());
        let from_anyone = pair.b().receive(1, vec![0; 5]).start();
        let from_a = pair.to_a.receive(2, vec![0]).start();
        let [theirs, ours] =
            [&pair.to_a, &pair.to_b].map(|end| end.send_synchronous(3, vec![0; LARGE]).start());
        pair.catch_up();
        pair.to_b.abort();
        let failed = ours.wait().unwrap_err();
        assert!(failed.kind() == ErrorKind::Cancelled && failed.buffer.is_some());
        assert_eq!([kind_of(theirs.wait()), kind_of(from_a.wait())], [ErrorKind::PeerLost; 2]);
        assert_eq!(kind_of(pair.to_a.closed().wait()), ErrorKind::PeerLost);
        third_to_b.send(1, "third").wait().unwrap();
        assert_eq!(from_anyone.wait().unwrap().bytes(), b"third");
    });
}
