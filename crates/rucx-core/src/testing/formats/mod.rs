//! Checks of everything that is read from outside. Each takes any bytes, and panics if it finds a fault.
//!
//! The fuzz targets and the property tests share them. Where a checksum or a proof guards a decoder, they
//! supply it, so that the bytes reach what lies behind.

mod handshake;
#[cfg(test)]
mod interception;
mod peer;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod samples;
#[cfg(test)]
mod shm;

pub use self::handshake::handshake;
use crate::codec::Wrapping;
use crate::{Address, ErrorKind, RemoteKey};

fn wrap(magic: &[u8; 4], contents: &[u8]) -> Vec<u8> {
    Wrapping { magic: *magic, what: "", error: ErrorKind::Other }
        .wrap(&contents[..contents.len().min(60_000)])
}

/// Reads the bytes as a worker's address, as its text, and as its contents.
pub fn address(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let packed = [Address::from_bytes(bytes), Address::from_bytes(&wrap(b"rucA", bytes))];
    for result in packed.into_iter().chain([text.parse(), format!("rucx-{text}").parse()]) {
        match result {
            Ok(address) => {
                let bytes = address.as_bytes();
                assert_eq!(Address::packed_length(|index| bytes[index]).ok(), Some(bytes.len()));
                assert_eq!(address.to_string().parse::<Address>().ok().as_ref(), Some(&address));
                assert!(format!("{address:?}").contains(&format!("{:016x}", address.worker_id())));
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidAddress),
        }
    }
}

/// Reads the bytes as a remote key, and as its contents.
pub fn key(bytes: &[u8]) {
    for result in [RemoteKey::from_bytes(bytes), RemoteKey::from_bytes(&wrap(b"rucK", bytes))] {
        match result {
            Ok(key) => {
                let (bytes, end) = (key.to_bytes(), key.address() + key.len() as u64);
                assert_eq!(RemoteKey::packed_length(|index| bytes[index]).ok(), Some(bytes.len()));
                assert_eq!(RemoteKey::from_bytes(&bytes).ok().as_ref(), Some(&key));
                assert!(key.extent.locate(key.address(), key.len(), key.access()).is_ok());
                for outside in [end, key.address().wrapping_sub(1)] {
                    assert!(key.extent.locate(outside, 1, key.access()).is_err());
                }
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidKey),
        }
    }
}

/// Reads the bytes as a frame, and then lets them steer three workers and the damage to their frames.
pub fn frames(bytes: &[u8]) {
    if let Some((&kind, frame)) = bytes.split_first() {
        crate::proto::audit::check_frame(kind, frame);
    }
    crate::testing::model::run_script(bytes);
}
