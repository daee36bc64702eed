//! Addresses, keys and conversations as `docs/wire-format.md` describes them, played to the real code.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use rucx::{Address, Config, Context, Endpoint, Worker};

use super::peer::{GREETING, Peer, TIMEOUT, token_and_port};
use crate::codec::WIRE_VERSION;
use crate::{Access, RemoteKey};

/// Worker, context, host and token; a section for shared memory; one for TCP port 4660 at 127.0.0.1 and ::1.
pub(super) fn address() -> Vec<u8> {
    let contents = "0807060504030201 1817161514131211 2827262524232221 303132333435363738393a3b3c3d3e3f \
        01 0400 00000000  02 1800 3412 04 7f000001 06 00000000000000000000000000000001";
    super::wrap(b"rucA", &hex(contents))
}

/// Context, region, address, length and record; read-only, mappable.
pub(super) fn key() -> Vec<u8> {
    let contents =
        "0807060504030201 1817161514131211 00100000007f0000 0020000000000000 4030000000550000 01 01";
    super::wrap(b"rucK", &hex(contents))
}

/// Worker, context, a `PEER_TIMEOUT` of 30 s, and no flags.
const PARAMS: &str = "0100000000000000 0200000000000000 30750000 00";
/// A request on lane 0 of a solo connection, with client id 99.
pub(super) const REQUEST: &str = "03 00 01 01 00000000 6300000000000000 0700000000000000";
/// The first link of a pair, to a worker whose id is to be filled in.
pub(super) const OPEN: &str = "01 00 00 00 01000000 0000000000000000 0000000000000000";
pub(super) const CHOSEN: u8 = 1;
pub(super) const READY: u8 = 2;
const QUEUED: u8 = 5;

fn tcp_context() -> Context {
    let config = Config::default().with("TLS", "tcp").and_then(|config| config.with("NET_DEVICES", "lo"));
    Context::with_config(config.unwrap()).unwrap()
}

pub(super) fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<u8> =
        text.chars().filter_map(|digit| digit.to_digit(16)).map(|digit| digit as u8).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

pub(super) fn hello(fields: &str) -> Vec<u8> {
    [hex(fields), hex(PARAMS)].concat()
}

pub(super) fn answer(verdict: u8) -> Vec<u8> {
    [vec![verdict], hex(PARAMS)].concat()
}

#[test]
fn a_server_an_address_and_a_key_of_another_version_get_an_error_that_names_both() {
    let (mock, worker) =
        (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), tcp_context().worker().unwrap());
    let endpoint = worker.connect(mock.local_addr().unwrap()).unwrap();
    let [mut greeting, mut address, mut key] = [GREETING.to_vec(), address(), key()];
    (greeting[4], address[4], key[4]) = (1, 1, 1);
    let mut socket = mock.accept().unwrap().0;
    socket.write_all(&greeting).unwrap();
    let errors = [
        endpoint.connected().wait().err(),
        Address::from_bytes(&address).err(),
        rucx::RemoteKey::from_bytes(&key).err(),
    ];
    for text in errors.map(|error| error.unwrap().to_string()) {
        assert!(text.contains(&format!("has wire version 1, and this side has {WIRE_VERSION}")), "{text}");
    }
}

#[test]
fn an_address_leads_to_its_port_with_its_token() {
    let (mock, worker) =
        (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), tcp_context().worker().unwrap());
    socket2::SockRef::from(&mock).set_read_timeout(Some(TIMEOUT)).unwrap();
    let (sample, own) = (address(), worker.address().unwrap());
    // The host is this one, the port is the mock's, and IPv6 is left out.
    let port = mock.local_addr().unwrap().port().to_le_bytes();
    let contents =
        [&sample[8..24], &own.as_bytes()[24..32], &sample[32..48], &hex("02 0700"), &port, &sample[60..65]]
            .concat();
    let to_mock = worker.connect(Address::from_bytes(&super::wrap(b"rucA", &contents)).unwrap()).unwrap();
    let mut peer = Peer::greet(mock.accept().unwrap().0, false, GREETING, &sample[32..48]).unwrap();
    let hello = peer.receive();
    assert_eq!(hello[..24], hex("01 00 00 00 01000000 0807060504030201 0000000000000000"));
    peer.send(&[&[CHOSEN], &sample[8..24], &hex("30750000 00")].concat()).unwrap();
    converse(&mut peer, &worker, &to_mock);
}

#[test]
fn a_key_is_read_and_written() {
    let (bytes, key) = (key(), RemoteKey::from_bytes(&key()).unwrap());
    assert_eq!((key.address(), key.len(), key.access()), (0x7f00_0000_1000, 8192, Access::ReadOnly));
    assert_eq!(
        (key.context, key.extent.id, key.record),
        (0x0102_0304_0506_0708, 0x1112_1314_1516_1718, 0x5500_0000_3040)
    );
    assert_eq!(key.to_bytes(), bytes);
}

#[test]
fn a_client_reaches_a_listener() {
    let worker = tcp_context().worker().unwrap();
    let listener = worker.listen((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut peer =
        Peer::greet(TcpStream::connect(listener.local_address()).unwrap(), true, GREETING, b"").unwrap();
    assert_eq!(peer.greetings[1][..5], GREETING[..5]);
    peer.send(&hello(REQUEST)).unwrap();
    assert_eq!(peer.receive()[0], QUEUED);
    let request = listener.request().timeout(TIMEOUT).wait().unwrap();
    assert_eq!(request.client_id(), Some(99));
    let (endpoint, address) = (worker.accept(request).unwrap(), worker.address().unwrap());
    let acceptance = peer.receive();
    assert_eq!((acceptance[0], &acceptance[1..9]), (READY, &address.worker_id().to_le_bytes()[..]));
    assert_eq!((acceptance[22], &acceptance[25..][..address.as_bytes().len()]), (1, address.as_bytes()));
    peer.send(&answer(CHOSEN)).unwrap();
    converse(&mut peer, &worker, &endpoint);
}

#[test]
fn a_worker_reaches_a_worker() {
    let worker = tcp_context().worker().unwrap();
    let address = worker.address().unwrap();
    let (token, port) = token_and_port(address.as_bytes());
    let mut peer =
        Peer::greet(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap(), true, GREETING, token).unwrap();
    let mut hello = hello(OPEN);
    hello[8..16].copy_from_slice(&address.worker_id().to_le_bytes());
    peer.send(&hello).unwrap();
    // The worker with the lower id chooses, and that is the peer.
    assert_eq!(peer.receive()[0], READY);
    peer.send(&answer(CHOSEN)).unwrap();
    peer.socket.write_all(&hex("08 0b0000 0100000001000000 486921")).unwrap();
    let message = worker.receive_active(1).timeout(TIMEOUT).wait().unwrap();
    assert_eq!(message.data(), Some(&b"Hi!"[..]));
    converse(&mut peer, &worker, message.reply_to().unwrap());
}

/// TCP records in both directions: a kind, three bytes of length, and the frame.
fn converse(peer: &mut Peer, worker: &Worker, endpoint: &Endpoint) {
    let say = |peer: &mut Peer, text| peer.socket.write_all(&hex(text)).unwrap();
    let expect = |peer: &mut Peer, text| assert_eq!(peer.read(hex(text).len()), hex(text));
    let receive = |tag| worker.receive(tag, vec![0; 8]).timeout(TIMEOUT).start();

    // Inline, and as a body in two records.
    say(
        peer,
        "00 0a0000 0700000000000000 6869  01 100000 0800000000000000 0300000000000000  f0 020000 6162  f0 010000 63",
    );
    assert_eq!(receive(7).wait().unwrap().bytes(), b"hi");
    assert_eq!(receive(8).wait().unwrap().bytes(), b"abc");

    // An RTS, its CTS and its data.
    let rendezvous = receive(9);
    say(
        peer,
        "02 300000 0900000000000000 0500000000000000 0200000000000000 0100000000000000 0000000000000000 0000000000000000",
    );
    say(peer, "0c 010000 21");
    assert_eq!(endpoint.read_exact(vec![0]).timeout(TIMEOUT).wait().unwrap().bytes(), b"!");
    endpoint.send(1, "ok").timeout(TIMEOUT).wait().unwrap();
    expect(peer, "40 180000 0500000000000000 0000000000000000 0000000000000000");
    expect(peer, "00 0a0000 0100000000000000 6f6b");
    say(peer, "14 120000 0000000000000000 0000000000000000 7879");
    assert_eq!(rendezvous.wait().unwrap().bytes(), b"xy");

    say(peer, "4a 000000");
    endpoint.closed().timeout(TIMEOUT).wait().unwrap();
}

#[test]
fn an_address_and_a_key_are_read_with_their_rdma_ports() {
    // GID, LID, partition key, RoCE v2, MTU, reads, route header; `rc` and `ud`; the queue pair for calls.
    let port = hex("03 1c00 00000000000000000000ffff0a000001 0000 ffff 03 03 10 01  03 110000");
    let with = |port: &[u8]| Address::from_bytes(&super::wrap(b"rucA", &[&address()[8..48], port].concat()));
    assert!(with(&port).is_ok());
    assert!(with(&hex("03 0100 00")).is_err());
    // No other version is understood, so a section of an unknown kind is damage.
    assert!(with(&hex("09 0000")).is_err());
    assert!(
        RemoteKey::from_bytes(&super::wrap(b"rucK", &[&key()[8..50], &hex("09 0000")].concat())).is_err()
    );

    let bytes = super::wrap(b"rucK", &[&key()[8..50], &hex("01 0a00 03 78563412  00 00000000")].concat());
    let key = RemoteKey::from_bytes(&bytes).unwrap();
    let ports = [0, 1, 2].map(|port| crate::transport::verbs::PortKey::find(&key, port));
    assert_eq!(
        ports.map(|port| port.map(|port| (port.key, port.atomics))),
        [Some((0x1234_5678, true)), None, None]
    );
    assert_eq!(key.to_bytes(), bytes);
}

#[test]
fn a_key_to_gpu_memory_is_read_and_written() {
    let bytes = super::wrap(b"rucK", &[&key()[8..49], &[0], &hex("02 0100 01")].concat());
    let key = RemoteKey::from_bytes(&bytes).unwrap();
    assert!(key.gpu.unwrap().is_shared);
    assert_eq!(key.to_bytes(), bytes);
    assert!(
        RemoteKey::from_bytes(&super::wrap(b"rucK", &[&bytes[8..50], &hex("02 0000")].concat())).is_err()
    );
}
