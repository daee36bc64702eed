//! The handshake between same-host peers and its shared memory, played from their description.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rucx::{Address, Config, Context, Worker};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

use super::peer::{GREETING, TIMEOUT};
use super::samples::{CHOSEN, OPEN, READY, answer, hello, hex};
use crate::sys::shared::create_file;

const HALF: usize = (2 << 20) + (64 << 10);
const REPLY_SLOT: u64 = 384;
const RING: u64 = 512;

fn call() -> (Worker, Address, UnixStream) {
    let worker =
        Context::with_config(Config::default().with("TLS", "mm").unwrap()).unwrap().worker().unwrap();
    let address = worker.address().unwrap();
    let context = u64::from_le_bytes(address.as_bytes()[16..24].try_into().unwrap());
    let name = SocketAddr::from_abstract_name(format!("rucx-{context:016x}")).unwrap();
    let socket = UnixStream::connect_addr(&name).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    (worker, address, socket)
}

#[test]
fn a_same_host_peer_reaches_a_worker() {
    let (worker, address, mut socket) = call();
    let key = blake3::derive_key("rucx handshake 1", &address.as_bytes()[32..48]);
    let record = |by_dialler: u8, body: &[u8]| {
        let proof = blake3::keyed_hash(&key, &[&[by_dialler][..], GREETING, &[0; 32], body].concat());
        [&[32 + body.len() as u8, 0][..], proof.as_bytes(), body].concat()
    };
    let [status, bell, memory] = [4096, 4096, 2 * HALF]
        .map(|length| File::from(create_file("mock", length).unwrap().as_fd().try_clone_to_owned().unwrap()));

    let mut hello = hello(OPEN);
    hello[8..16].copy_from_slice(&address.worker_id().to_le_bytes());
    let (_own_end, peers_end) = UnixStream::pair().unwrap();
    let (files, mut space) =
        ([status.as_fd(), bell.as_fd(), peers_end.as_fd(), memory.as_fd()], [MaybeUninit::uninit(); 64]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let bytes = [&GREETING[..], &record(1, &hello)].concat();
    rustix::net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::empty()).unwrap();

    let (mut reply, mut control) = ([0; 256], RecvAncillaryBuffer::new(&mut space));
    let read = rustix::net::recvmsg(
        &socket,
        &mut [IoSliceMut::new(&mut reply)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    );
    let reply = &reply[..read.unwrap().bytes];
    assert_eq!((&reply[..5], &reply[32..], reply[66]), (&GREETING[..5], &record(0, &reply[66..])[..], READY));
    let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { panic!("no doorbell") };
    assert_eq!(files.count(), 3);

    // Active messages that want a reply: kind, length, side and parity, number, and then the frame.
    memory.write_all_at(&hex("08 0b00 80 01000000  0100000001000000 4f6e65"), RING).unwrap();
    memory.write_all_at(&hex("08 0b00 80 02000000  0100000001000000 54776f"), REPLY_SLOT).unwrap();
    memory.write_all_at(&hex("08 0b00 c0 02000000  0100000001000000 536978"), RING + 32).unwrap();
    socket.write_all(&record(1, &answer(CHOSEN))).unwrap();
    let messages = [b"One", b"Two", b"Six"].map(|text| {
        let message = worker.receive_active(1).timeout(TIMEOUT).wait().unwrap();
        assert_eq!(message.data(), Some(&text[..]));
        message
    });

    let endpoint = messages[0].reply_to().unwrap();
    for (offset, stamp) in [(REPLY_SLOT, "00 01000000"), (HALF as u64 + RING, "40 01000000")] {
        endpoint.send(7, "ok").timeout(TIMEOUT).wait().unwrap();
        let mut written = [0; 18];
        memory.read_exact_at(&mut written, offset).unwrap();
        assert_eq!(written[..], hex(&format!("00 0a00 {stamp}  0700000000000000 6f6b")));
    }
}

#[test]
fn a_same_host_peer_of_another_version_is_told_ours() {
    let (_worker, _, mut socket) = call();
    socket.write_all(&[&b"rucx\x01"[..], &GREETING[5..]].concat()).unwrap();
    let mut reply = Vec::new();
    socket.read_to_end(&mut reply).unwrap();
    assert_eq!((reply.len(), &reply[..5]), (32, &GREETING[..5]));
}
