//! Contiguous, scattered and packed data, mixed freely between the sides.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use rucx::{Access, Error, ErrorKind, Pack, Packed, Pieces, Unpack};

use crate::rig::*;

/// Packs its bytes in awkward amounts, and unpacks by appending.
struct Codec {
    bytes: Vec<u8>,
    capacity: usize,
}

impl Pack for Codec {
    fn packed_length(&self) -> usize {
        self.capacity
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) -> usize {
        let count = room.len().min(5001);
        room[..count].copy_from_slice(&self.bytes[offset..][..count]);
        count
    }
}

impl Unpack for Codec {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> rucx::Result<()> {
        if offset != self.bytes.len() {
            return Err(Error::new(ErrorKind::InvalidInput, "out of order"));
        }
        self.bytes.extend(bytes);
        Ok(())
    }
}

fn packed(bytes: &[u8], capacity: usize) -> Packed<Codec> {
    Packed::new(Codec { bytes: bytes.to_vec(), capacity })
}

fn pieces(bytes: &[u8], first: usize) -> Pieces<Vec<u8>> {
    let (head, rest) = bytes.split_at(first.min(bytes.len()));
    Pieces([head, &[]].into_iter().chain(rest.chunks(70_001)).map(<[u8]>::to_vec).collect())
}

#[test]
fn every_shape_of_data_reaches_every_shape_of_buffer() {
    each_pair(|pair| {
        for size in [0, 20, 6000, 9000, 1 << 20] {
            let data = pattern(size, 1);
            let send_each_shape = || {
                pair.to_b.send(1, data.clone()).detach().unwrap();
                pair.to_b.send(1, pieces(&data, 7)).detach().unwrap();
                pair.to_b.send(1, packed(&data, size)).detach().unwrap();
                0..3
            };
            for _ in send_each_shape() {
                assert!(pair.b().receive(1, vec![0; size]).wait().unwrap().buffer == data);
            }
            for _ in send_each_shape() {
                assert!(
                    pair.b().receive(1, pieces(&vec![0; size], 11)).wait().unwrap().buffer.0.concat() == data
                );
            }
            for _ in send_each_shape() {
                assert!(
                    pair.b().receive(1, packed(&[], size)).wait().unwrap().buffer.into_inner().bytes == data
                );
            }
        }
    });
}

#[test]
fn streams_active_messages_and_remote_memory_take_any_shape() {
    each_pair(|pair| {
        for size in [20, 1 << 20] {
            let data = pattern(size, 2);
            let unpacked = |received: rucx::Received<Packed<Codec>>| received.buffer.into_inner().bytes;
            pair.to_b.write(pieces(&data, 3)).detach().unwrap();
            assert!(unpacked(pair.to_a.read_exact(packed(&[], size)).wait().unwrap()) == data);
            pair.to_b.send_active(1, packed(&data, size)).detach().unwrap();
            let mut message = pair.b().receive_active(1).wait().unwrap();
            assert!(unpacked(message.receive(packed(&[], size)).wait().unwrap()) == data);
            let region = pair.b().context().allocate(size, Access::ReadWrite).unwrap();
            pair.to_b.put(&region.key(), 0, pieces(&data, 3)).wait().unwrap();
            pair.a.fence();
            assert!(unpacked(pair.to_b.get(&region.key(), 0, packed(&[], size)).wait().unwrap()) == data);
        }
    });
}

#[test]
fn unpack_gets_whole_granules() {
    const RECORD: usize = 1001;
    struct Records(usize);

    impl Unpack for Records {
        fn capacity(&self) -> usize {
            usize::MAX
        }

        fn granule(&self) -> usize {
            RECORD
        }

        fn unpack(&mut self, _: usize, bytes: &[u8]) -> rucx::Result<()> {
            self.0 += bytes.len() / RECORD;
            Ok(())
        }
    }

    each_pair(|pair| {
        pair.to_b.send(1, vec![0; 3000 * RECORD]).detach().unwrap();
        assert_eq!(pair.b().receive(1, Packed::new(Records(0))).wait().unwrap().buffer.into_inner().0, 3000);
    });
}

#[test]
fn the_usual_containers_are_buffers() {
    each_pair(|pair| {
        pair.to_b.send(1, String::from("same")).wait().unwrap();
        pair.to_b.send(1, Bytes::from_static(b"same")).wait().unwrap();
        pair.to_b.send(1, Arc::<[u8]>::from(*b"same")).wait().unwrap();
        pair.to_b.send(1, Pieces(vec!["sa", "me"])).wait().unwrap();
        for _ in 0..4 {
            assert_eq!(pair.b().receive(1, BytesMut::zeroed(9)).wait().unwrap().bytes(), b"same");
        }
    });
}

#[test]
fn an_error_in_unpack_ends_only_that_receive() {
    each_pair(|pair| {
        for size in [20, LARGE] {
            pair.to_b.send(1, pattern(size, 1)).detach().unwrap();
            let error = error_of(pair.b().receive(1, packed(b"stale", size)).wait());
            assert!(error.to_string().contains("out of order"), "{error}");
            pair.catch_up();
        }
    });
}

#[test]
fn a_panic_in_pack_ends_the_send_with_an_error() {
    each_pair(|pair| {
        assert_eq!(kind_of(pair.to_b.send(1, packed(b"short", 20)).wait()), ErrorKind::InvalidInput);
    });
}
