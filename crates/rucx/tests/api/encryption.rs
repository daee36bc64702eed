//! Encrypted TCP, as a relay between a client and a listener sees it and can spoil it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;

use rucx::{Endpoint, ErrorKind, Worker};

use crate::rig::*;

const SECRET: (&str, &str) = ("SECRET", "open sesame");
const TEXT: &[u8] = b"the quick brown fox";
/// Where a greeting says what its sender wishes.
const WISH: usize = 7;

fn worker(settings: &[(&str, &str)]) -> Worker {
    context(&[&[("TLS", "tcp")], settings].concat()).worker().unwrap()
}

/// Passes one connection on, and keeps all that the server sends. `upstream` carries the client's bytes.
fn relay(
    to: SocketAddr,
    upstream: impl FnOnce(&mut TcpStream, &mut TcpStream) -> io::Result<()> + Send + 'static,
) -> (SocketAddr, Arc<Mutex<Vec<u8>>>) {
    let (listener, seen) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let result = (listener.local_addr().unwrap(), seen.clone());
    thread::spawn(move || {
        let (mut client, mut server) = (listener.accept().unwrap().0, TcpStream::connect(to).unwrap());
        let (mut from, mut back) = (server.try_clone().unwrap(), client.try_clone().unwrap());
        thread::spawn(move || {
            let _ = pass(&mut from, &mut back, &seen);
            back.shutdown(Shutdown::Both)
        });
        let _ = upstream(&mut client, &mut server);
        server.shutdown(Shutdown::Write)
    });
    result
}

fn pass(from: &mut TcpStream, to: &mut TcpStream, seen: &Mutex<Vec<u8>>) -> io::Result<()> {
    let mut room = [0; 1 << 16];
    while let count @ 1.. = from.read(&mut room)? {
        seen.lock().unwrap().extend(&room[..count]);
        to.write_all(&room[..count])?;
    }
    Ok(())
}

fn is_encrypted(endpoint: &Endpoint) -> bool {
    endpoint.connected().wait().unwrap();
    endpoint.paths()[0].is_encrypted
}

#[test]
fn the_network_sees_the_text_only_if_neither_side_wants_encryption() {
    let (off, required) = (("ENCRYPTION", "off"), ("ENCRYPTION", "required"));
    for (client, server, is_hidden) in [
        (&[SECRET][..], &[SECRET][..], true),
        (&[required], &[], true),
        (&[], &[required], true),
        (&[SECRET, off], &[SECRET, off], false),
        (&[], &[off], false),
    ] {
        let (client, server, sent) = (worker(client), worker(server), Arc::<Mutex<Vec<u8>>>::default());
        let (listener, seen) = (server.listen("127.0.0.1:0").unwrap(), sent.clone());
        let (address, answered) = relay(listener.local_address(), move |from, to| pass(from, to, &seen));
        let (to_server, to_client) = (client.connect(address).unwrap(), listener.accept().wait().unwrap());
        for (end, receiver) in [(&to_server, &server), (&to_client, &client)] {
            for message in [TEXT.to_vec(), TEXT.repeat(100_000)] {
                end.send(1, message.clone()).detach().unwrap();
                assert!(*receiver.receive_message(1).wait().unwrap() == message);
            }
            assert_eq!(
                (is_encrypted(end), end.paths()[0].to_string().contains("encrypted")),
                (is_hidden, is_hidden)
            );
        }
        let shows = |bytes: &Mutex<Vec<u8>>, text: &[u8]| {
            bytes.lock().unwrap().windows(text.len()).any(|run| run == text)
        };
        let token = server.address().unwrap().as_bytes()[32..48].to_vec();
        assert_eq!([shows(&sent, TEXT), shows(&answered, TEXT), shows(&answered, &token)], [!is_hidden; 3]);
    }
}

#[test]
fn workers_that_disagree_both_get_the_reason() {
    let [a, b] = [&[("ENCRYPTION", "required")][..], &[("ENCRYPTION", "off")]].map(worker);
    for endpoint in [a.connect(b.address().unwrap()), b.connect(a.address().unwrap())] {
        let error = endpoint.unwrap().connected().wait().unwrap_err();
        assert!(
            error.kind() == ErrorKind::AccessDenied && error.to_string().contains("ENCRYPTION=off"),
            "{error}"
        );
    }
}

#[test]
fn a_relay_cannot_turn_it_off() {
    let (client, server) = (worker(&[("ENCRYPTION", "required")]), worker(&[]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let (address, _) = relay(listener.local_address(), |from, to| {
        let mut greeting = [0; 32];
        from.read_exact(&mut greeting)?;
        assert_ne!(std::mem::take(&mut greeting[WISH]), 0);
        to.write_all(&greeting).and_then(|()| pass(from, to, &Mutex::default()))
    });
    assert_eq!(kind_of(client.connect(address).unwrap().connected().wait()), ErrorKind::AccessDenied);
    assert_eq!(kind_of(listener.request().timeout(SHORT).wait()), ErrorKind::DeadlineExceeded);
}

fn read_record(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut record = vec![0; 5];
    from.read_exact(&mut record)?;
    record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
    from.read_exact(&mut record[5..]).map(|()| record)
}

#[test]
fn a_spoilt_record_fails_its_endpoint_alone_and_delivers_nothing_wrong() {
    type Spoil = fn([Vec<u8>; 3]) -> Vec<Vec<u8>>;
    let ways: [(Spoil, ErrorKind); 6] = [
        (
            |[first, mut second, third]| {
                second[9] ^= 1;
                vec![first, second, third]
            },
            ErrorKind::Protocol,
        ),
        (|[first, second, _]| vec![first.clone(), first, second], ErrorKind::Protocol),
        (|[first, second, third]| vec![first, third, second], ErrorKind::Protocol),
        (|[first, _, third]| vec![first, third], ErrorKind::Protocol),
        (|[first, second, _]| vec![first, second[..12].to_vec()], ErrorKind::PeerLost),
        (|[first, ..]| vec![first], ErrorKind::PeerLost),
    ];
    let (client, server) = (worker(&[SECRET]), worker(&[SECRET]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let (bystander, _its_end) =
        (client.connect(listener.local_address()).unwrap(), listener.accept().wait().unwrap());
    for (spoil, kind) in ways {
        let is_connected = Arc::new(AtomicBool::new(false));
        let has_begun = is_connected.clone();
        let (address, _) = relay(listener.local_address(), move |from, to| {
            let mut room = [0; 4096];
            while from.peek(&mut room)? > 0 && !has_begun.load(SeqCst) {
                let count = from.read(&mut room)?;
                to.write_all(&room[..count])?;
            }
            to.write_all(&spoil([read_record(from)?, read_record(from)?, read_record(from)?]).concat())
        });
        let (to_server, to_client) = (client.connect(address).unwrap(), listener.accept().wait().unwrap());
        assert!(is_encrypted(&to_server) && is_encrypted(&to_client));
        is_connected.store(true, SeqCst);
        for text in ["one", "two", "six"] {
            to_server.send(1, text).wait().unwrap();
        }
        until(&[&server], || to_client.failure().is_some());
        assert_eq!(to_client.failure().unwrap().kind(), kind);
        bystander.send(1, "end").wait().unwrap();
        assert_eq!([(); 2].map(|()| server.receive_message(1).wait().unwrap().to_vec()), [b"one", b"end"]);
    }
}
