//! Puts and gets.

use rucx::{Access, ErrorKind, RemoteKey};

use crate::harness::{in_two_processes, pattern};
use crate::rig::{DIRECT, Kind, LARGE, SIZES, TRANSPORTS, over, with_every_mix};

#[test]
fn puts_are_in_place_after_a_flush_and_gets_read_them_back() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            let memory = peer.blank(kind, LARGE + 7);
            let (_region, key) = peer.share(&memory, Access::ReadWrite);
            for size in SIZES {
                if peer.is_first {
                    peer.other.put(&key, 7, peer.filled(kind, size, size as u8)).wait().unwrap();
                    peer.other.flush().wait().unwrap();
                    peer.meet();
                    peer.check(
                        &peer.other.get(&key, 7, peer.blank(kind, size)).wait().unwrap().buffer,
                        size as u8,
                    );
                } else {
                    peer.meet();
                    peer.check(&memory.slice(7..7 + size).unwrap(), size as u8);
                }
                peer.meet();
            }
        })
    });
}

#[test]
fn a_flush_covers_gets_that_nobody_waits_for() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            let (_region, key) = peer.share(&peer.filled(kind, 700_000, 5), Access::ReadOnly);
            for size in [8, 700_000] {
                let room = peer.blank(kind, size);
                peer.other.get(&key, 0, room.clone()).detach().unwrap();
                peer.other.flush().wait().unwrap();
                peer.check(&room, 5);
            }
            peer.meet();
        })
    });
}

#[test]
fn a_notice_follows_its_data() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            let memory = peer.blank(kind, LARGE);
            let (_region, key) = peer.share(&memory, Access::WriteOnly);
            for size in [8, LARGE] {
                if peer.is_first {
                    peer.other
                        .put_and_notify(&key, 0, peer.filled(kind, size, size as u8), 4)
                        .wait()
                        .unwrap();
                } else {
                    peer.worker.receive_message(4).wait().unwrap();
                    peer.check(&memory.slice(..size).unwrap(), size as u8);
                }
                peer.meet();
            }
        })
    });
}

#[test]
fn a_fence_puts_gpu_data_before_a_flag_in_host_memory_and_a_get_before_a_put() {
    in_two_processes(|line| {
        with_every_mix(line, |peer, kind| {
            let memory = peer.filled(kind, 700_000, 1);
            let (_region, key) = peer.share(&memory, Access::ReadWrite);
            let flag = peer.worker.context().allocate(8, Access::ReadWrite).unwrap();
            let flag_key = RemoteKey::from_bytes(&peer.swap(&flag.key().to_bytes())).unwrap();
            if peer.is_first {
                let (room, data) = (peer.blank(kind, 100), peer.filled(kind, 700_000, 2));
                let get = peer.other.get(&key, 0, room).start();
                peer.worker.fence();
                peer.other.put(&key, 0, data).detach().unwrap();
                peer.worker.fence();
                peer.other.fetch_add(&flag_key, 0, 1u64).wait().unwrap();
                peer.check(&get.wait().unwrap().buffer, 1);
            } else {
                while flag.atomic_u64(0).unwrap().load(std::sync::atomic::Ordering::SeqCst) == 0 {
                    peer.worker.progress();
                }
                peer.check(&memory, 2);
            }
            peer.meet();
        })
    });
}

#[test]
fn a_neighbours_gpu_is_reached_while_it_makes_no_progress() {
    in_two_processes(|line| {
        over(&DIRECT, line, |peer| {
            let memories = [peer.blank(Kind::Device, LARGE), peer.blank(Kind::Device, LARGE)];
            let shared = memories.each_ref().map(|memory| peer.share(memory, Access::ReadWrite));
            if peer.is_first {
                let data = peer.filled(Kind::Device, LARGE, 6);
                for (region, range) in [(0, 0..9), (0, 9..LARGE), (1, 0..LARGE)] {
                    peer.other
                        .put(&shared[region].1, range.start, data.slice(range).unwrap())
                        .detach()
                        .unwrap();
                }
                peer.worker.fence();
                let get = peer.other.get(&shared[1].1, 0, peer.blank(Kind::Device, LARGE)).start();
                peer.other.flush().wait().unwrap();
                assert!(get.is_finished());
                peer.check(&get.wait().unwrap().buffer, 6);
                assert_eq!(peer.worker.counters().direct.bytes_sent, 2 * LARGE as u64);
            }
            peer.meet_idly();
            if !peer.is_first {
                memories.iter().for_each(|memory| peer.check(memory, 6));
            }
        })
    });
}

#[test]
fn closing_a_region_outlasts_a_copy_whose_initiator_makes_no_progress() {
    in_two_processes(|line| {
        over(&DIRECT, line, |peer| {
            let memory = peer.blank(Kind::Device, LARGE);
            let (region, key) = peer.share(&memory, Access::ReadWrite);
            if peer.is_first {
                // This has the region mapped, so that the put starts at once.
                peer.other.get(&key, 0, peer.blank(Kind::Device, 8)).wait().unwrap();
                peer.other.put(&key, 0, peer.filled(Kind::Device, LARGE, 6)).detach().unwrap();
            }
            peer.meet_idly();
            if !peer.is_first {
                peer.check(&region.into_inner(), 6);
            }
            peer.meet_idly();
        })
    });
}

#[test]
fn accesses_that_are_not_allowed_touch_nothing() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            let (memory, data) =
                (peer.filled(Kind::Device, 100_000, 1), peer.filled(Kind::Device, 100_000, 2));
            let denied =
                |result: rucx::Result<()>| assert_eq!(result.unwrap_err().kind(), ErrorKind::AccessDenied);
            let (_region, read_only) = peer.share(&memory, Access::ReadOnly);
            denied(peer.other.put(&read_only, 0, &data).wait().map(drop));
            denied(peer.other.get(&read_only, 1, data.clone()).wait().map(drop));

            let (region, key) = peer.share(&memory, Access::ReadWrite);
            assert_eq!(
                peer.other.fetch_add(&key, 5, 1u64).wait().unwrap_err().kind(),
                ErrorKind::Unsupported
            );
            assert_eq!(region.atomic_u64(5).unwrap_err().kind(), ErrorKind::Unsupported);
            peer.other.get(&key, 0, peer.blank(Kind::Device, 8)).wait().unwrap();
            peer.meet();
            drop(region);
            peer.meet();
            for data in [data.slice(..8).unwrap(), data.clone()] {
                peer.other.put(&key, 0, &data).wait().unwrap();
                denied(peer.other.flush().wait());
                denied(peer.other.put_and_notify(&key, 0, &data, 9).wait().map(drop));
                denied(peer.other.get(&key, 0, data).wait().map(drop));
            }
            peer.meet();
            assert_eq!(peer.worker.counters().unexpected_messages, 0);
            peer.check(&memory, 1);
            peer.check(&data, 2);
        })
    });
}

#[test]
fn a_gpu_buffer_reaches_a_region_that_the_library_allocated() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            let region = peer.worker.context().allocate(LARGE, Access::ReadWrite).unwrap();
            let key = RemoteKey::from_bytes(&peer.swap(&region.key().to_bytes())).unwrap();
            peer.other.put(&key, 0, peer.filled(Kind::Device, LARGE, 8)).wait().unwrap();
            peer.other.flush().wait().unwrap();
            peer.check(&peer.other.get(&key, 0, peer.blank(Kind::Managed, LARGE)).wait().unwrap().buffer, 8);
            peer.meet();
            let mut bytes = vec![0; LARGE];
            region.read(0, &mut bytes).unwrap();
            assert!(bytes == pattern(LARGE, 8));
        })
    });
}
