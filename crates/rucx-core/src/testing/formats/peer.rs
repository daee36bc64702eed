//! One side of a TCP handshake, written from the format's description and sharing no code with the real one.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::codec::WIRE_VERSION;

pub(super) const TIMEOUT: Duration = Duration::from_secs(100);
/// Magic, version, no padding, no wish about encryption, and a nonce.
pub(super) const GREETING: &[u8; 32] = &{
    let mut greeting = *b"rucx_\0\0\0a nonce of some 24 bytes";
    greeting[4] = WIRE_VERSION;
    greeting
};

pub(super) struct Peer {
    pub socket: TcpStream,
    /// The dialler's, then the other.
    pub greetings: [[u8; 32]; 2],
    is_dialler: bool,
    key: [u8; 32],
}

impl Peer {
    pub fn greet(
        mut socket: TcpStream,
        is_dialler: bool,
        ours: &[u8; 32],
        secret: &[u8],
    ) -> io::Result<Self> {
        let mut theirs = [0; 32];
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.write_all(ours)?;
        socket.read_exact(&mut theirs)?;
        let greetings = if is_dialler { [*ours, theirs] } else { [theirs, *ours] };
        Ok(Self { socket, greetings, is_dialler, key: blake3::derive_key("rucx handshake 1", secret) })
    }

    fn proof(&self, by_dialler: bool, body: &[u8]) -> [u8; 32] {
        blake3::keyed_hash(&self.key, &[&[by_dialler.into()], self.greetings.as_flattened(), body].concat())
            .into()
    }

    /// Sends a record with its length and proof.
    pub fn send(&mut self, body: &[u8]) -> io::Result<()> {
        let length = (32 + body.len() as u16).to_le_bytes();
        self.socket.write_all(&[&length[..], &self.proof(self.is_dialler, body), body].concat())
    }

    /// The body of the next record, whose proof must hold.
    #[cfg(test)]
    pub fn receive(&mut self) -> Vec<u8> {
        let length = self.read(2);
        let mut record = self.read(u16::from_le_bytes([length[0], length[1]]).into());
        let body = record.split_off(32);
        assert_eq!(record, self.proof(!self.is_dialler, &body));
        body
    }

    #[cfg(test)]
    pub fn read(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }
}

/// The token and the TCP port in the address of a worker that has only TCP.
pub(super) fn token_and_port(address: &[u8]) -> (&[u8], u16) {
    assert_eq!((&address[..4], address[4], address[48]), (&b"rucA"[..], WIRE_VERSION, 2));
    (&address[32..48], u16::from_le_bytes([address[51], address[52]]))
}
