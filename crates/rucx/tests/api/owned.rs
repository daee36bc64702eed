//! The kinds of owned buffers, and a message's sender.

use std::sync::Arc;

use rucx::{Access, Element, Pieces, Plain, ReceiveBuffer, SendBuffer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::rig::*;

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Point {
    id: u32,
    x: f32,
}

impl Element for Point {}

/// Both operations are pending while their futures move.
fn pass<D: SendBuffer + Send + 'static, R: ReceiveBuffer + Send + 'static>(
    pair: &Pair,
    data: D,
    room: R,
) -> R {
    let receive = Box::new(pair.b().receive(1, room).start());
    let send = Box::new(pair.to_b.send_synchronous(1, data).start().into_owned());
    let room = receive.wait().unwrap().buffer;
    send.wait().unwrap();
    room
}

#[test]
fn plain_data_is_sent_and_received_in_every_container() {
    each_pair(|pair| {
        assert_eq!(pass(pair, vec![1.5_f32, 2.5], [0_f32; 2]), [1.5, 2.5]);
        assert_eq!(&*pass(pair, *b"abc", Box::<[u8]>::from([0; 3])), b"abc");
        assert_eq!(pass(pair, Box::<[u8]>::from(*b"abc"), [0; 3]), *b"abc");
        assert_eq!(pass(pair, Arc::new(b"abc".to_vec()), vec![0; 3]), b"abc");
        assert_eq!(pass(pair, Pieces(vec![*b"ab", *b"cd"]), Pieces(vec![[0]; 4])).0.concat(), b"abcd");
        assert_eq!(pass(pair, Plain(vec![-1_i64, 2]), Plain(Box::new([0_i64; 2]))).0[..], [-1, 2]);
        let points = [Point { id: 7, x: 0.5 }; 3];
        assert_eq!(pass(pair, points.to_vec(), [Point::default(); 3]), points);
    });
}

#[test]
fn a_vector_of_untyped_integers_is_still_bytes() {
    each_pair(|pair| {
        pair.to_b.send(1, vec![7; 5]).wait().unwrap();
        assert_eq!(pair.b().receive_message(1).wait().unwrap().len(), 5);
    });
}

#[test]
fn a_message_names_its_sender_and_can_be_sent_on() {
    each_remote_transport(|transport| {
        let pair = transport.pair();
        let stranger = transport.context(&[]).worker().unwrap();
        let to_b = stranger.connect(pair.b().address().unwrap()).unwrap();
        for size in [5, LARGE] {
            for endpoint in [&pair.to_b, &to_b] {
                endpoint.send(1, pattern(size, 1)).detach().unwrap();
                let message = pair.b().receive_message(1).wait().unwrap().into_owned();
                let sender = message.sender().unwrap();
                assert_eq!(sender == pair.to_a, endpoint == &pair.to_b);
                sender.send(2, message).detach().unwrap();
                let mut claimed = endpoint.claim(2).wait().unwrap();
                assert_eq!(claimed.sender().as_ref(), Some(endpoint));
                assert!(claimed.receive(vec![0; size]).wait().unwrap().buffer == pattern(size, 1));
            }
        }
    });
}

#[test]
fn a_part_of_a_region_is_a_buffer_for_every_operation() {
    each_pair(|pair| {
        for size in [10, 20_000, LARGE] {
            // Peers may do nothing with it, and the owner all the same.
            let source = Arc::new(pair.a.context().register(pattern(size + 3, 1), Access::None).unwrap());
            let target = Arc::new(pair.b().context().allocate(2 * size, Access::ReadWrite).unwrap());
            pass(pair, source.owned_part(3..).unwrap(), target.owned_part(..size).unwrap());
            pair.to_b.put(&target.key(), size, target.part(..size).unwrap()).wait().unwrap();
            pair.to_b.flush().wait().unwrap();
            let copy = pair.a.context().register(vec![0_u8; size].into_boxed_slice(), Access::None).unwrap();
            pair.to_b.get(&target.key(), size, copy.part(..).unwrap()).wait().unwrap();
            assert!(copy.into_inner()[..] == pattern(size + 3, 1)[3..]);
            assert!(target.part(1..=2 * size).is_err());
        }
    });
}
