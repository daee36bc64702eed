//! Tagged messages, active messages and streams.

use rucx::{Envelope, ErrorKind};

use crate::harness::{in_two_processes, pattern};
use crate::rig::{Kind, LARGE, SIZES, TRANSPORTS, over, with_every_mix};

#[test]
fn tagged_messages_reach_posted_receives() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            for size in SIZES {
                if peer.is_first {
                    peer.meet();
                    peer.other.send(7, &peer.filled(kind, size, 1)).wait().unwrap();
                    continue;
                }
                let receive = peer.worker.receive(7, peer.blank(kind, size + 9)).start().into_owned();
                peer.meet();
                let received = receive.wait().unwrap();
                assert_eq!((received.tag, received.length), (7, size));
                assert!(peer.contents(&received.buffer) == [pattern(size, 1), vec![0; 9]].concat());
            }
        })
    });
}

#[test]
fn tagged_messages_wait_for_their_receives_and_keep_their_order() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            if peer.is_first {
                let sends = SIZES.map(|size| peer.other.send(1, peer.filled(kind, size, size as u8)).start());
                peer.other.send(2, "sent").wait().unwrap();
                return sends.into_iter().for_each(|send| _ = send.wait().unwrap());
            }
            peer.worker.receive_message(2).wait().unwrap();
            for size in SIZES {
                let mut room = peer.blank(kind, size);
                assert_eq!(peer.worker.receive(1, &mut room).wait().unwrap().length, size);
                peer.check(&room, size as u8);
            }
        })
    });
}

#[test]
fn active_messages_carry_and_fill_any_memory() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            let plain = Envelope::new(3).header(b"header");
            for (envelope, size) in [plain, plain.eager(), plain.rendezvous()]
                .into_iter()
                .flat_map(|envelope| [0, 100, 100_000, 1_200_000].map(|size| (envelope, size)))
            {
                if peer.is_first {
                    peer.other.send_active(envelope, peer.filled(kind, size, 2)).wait().unwrap();
                    continue;
                }
                let mut message = peer.worker.receive_active(3).wait().unwrap();
                assert_eq!((message.header(), message.len()), (&b"header"[..], size));
                peer.check(&message.receive(peer.blank(kind, size)).wait().unwrap().buffer, 2);
            }
        })
    });
}

#[test]
fn streams_are_cut_anywhere() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            let total = SIZES.iter().sum();
            let whole = if peer.is_first { peer.filled(kind, total, 3) } else { peer.blank(kind, total) };
            let (mut sizes, mut start) = (SIZES, 0);
            sizes.rotate_left(if peer.is_first { 0 } else { 5 });
            let parts = sizes.map(|size| {
                start += size;
                whole.slice(start - size..start).unwrap()
            });
            if peer.is_first {
                parts
                    .map(|part| peer.other.write(part).start())
                    .into_iter()
                    .for_each(|write| _ = write.wait().unwrap());
            } else {
                parts
                    .map(|part| peer.other.read_exact(part).start())
                    .into_iter()
                    .for_each(|read| _ = read.wait().unwrap());
                peer.check(&whole, 3);
            }
        })
    });
}

#[test]
fn more_transfers_than_chunks_cross_in_both_directions() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            let size = |tag: u64| [9, 9000, 600_000][tag as usize % 3];
            let rooms =
                (0..120).map(|tag| peer.worker.receive(tag, peer.blank(Kind::Device, size(tag))).start());
            let rooms: Vec<_> = rooms.collect();
            let sends = (0..120)
                .map(|tag| peer.other.send(tag, peer.filled(Kind::Device, size(tag), tag as u8)).start());
            sends.collect::<Vec<_>>().into_iter().for_each(|send| _ = send.wait().unwrap());
            for received in rooms.into_iter().map(|room| room.wait().unwrap()) {
                peer.check(&received.buffer, received.tag as u8);
            }
        })
    });
}

#[test]
fn a_new_allocation_at_an_old_address_is_not_taken_for_the_old_one() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            for round in 0..4 {
                if peer.is_first {
                    peer.other.send(1, peer.filled(Kind::Device, LARGE, round)).wait().unwrap();
                } else {
                    peer.check(
                        &peer.worker.receive(1, peer.blank(Kind::Device, LARGE)).wait().unwrap().buffer,
                        round,
                    );
                }
            }
            assert_eq!(peer.worker.counters().fallbacks, 0);
        })
    });
}

#[test]
fn a_message_that_is_too_long_leaves_the_buffer_and_the_connection_intact() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            for size in [100, 100_000, LARGE] {
                if peer.is_first {
                    peer.other.send(1, peer.filled(Kind::Device, size, 1)).wait().unwrap();
                    continue;
                }
                let mut room = peer.filled(Kind::Device, size - 1, 9);
                let error = peer.worker.receive(1, &mut room).wait().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Truncated { tag: 1, length: size });
                peer.check(&room, 9);
            }
        })
    });
}

#[test]
fn a_cancelled_offer_is_never_received() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            if peer.is_first {
                assert!(peer.other.send(1, peer.filled(Kind::Device, LARGE, 1)).start().cancel());
                peer.meet_idly();
                peer.other.send(1, peer.filled(Kind::Device, LARGE, 2)).wait().unwrap();
            } else {
                // A receive that was posted earlier could take the bytes before the cancel.
                peer.meet_idly();
                let receive = peer.worker.receive(1, peer.blank(Kind::Device, LARGE));
                peer.check(&receive.wait().unwrap().buffer, 2);
            }
        })
    });
}

#[test]
fn a_read_that_the_stream_cannot_fill_gives_its_bytes_back() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            if peer.is_first {
                peer.meet();
                peer.other.write(peer.filled(Kind::Device, 700_000, 4)).wait().unwrap();
                return peer.other.close().wait().unwrap();
            }
            let read = peer.other.read_exact(peer.blank(Kind::Device, LARGE)).start().into_owned();
            peer.meet();
            assert_eq!(read.wait().unwrap_err().kind(), ErrorKind::PeerClosed);
            assert!(peer.other.read_exact(vec![0; 700_000]).wait().unwrap().buffer == pattern(700_000, 4));
        })
    });
}

#[test]
fn an_abort_ends_both_sides_transfers() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            let buffer = peer.blank(Kind::Device, 16 * LARGE);
            if peer.is_first {
                let send = peer.other.send(1, buffer).start().into_owned();
                peer.meet_idly();
                peer.other.abort();
                assert_eq!(send.wait().unwrap_err().kind(), ErrorKind::Cancelled);
                return peer.meet_idly();
            }
            peer.worker.probe(1).wait().unwrap();
            let receive = peer.worker.receive(1, buffer).start().into_owned();
            peer.meet_idly();
            peer.meet_idly();
            assert_eq!(receive.wait().unwrap_err().kind(), ErrorKind::PeerLost);
        })
    });
}
