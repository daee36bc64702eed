//! Regions, put, get and atomics.

use std::sync::atomic::Ordering::SeqCst;

use rucx::{Access, ErrorKind, Region, RemoteKey};

use crate::rig::*;

/// Runs `test` on allocated memory and on the caller's own.
macro_rules! each_region {
    ($pair:ident, $length:expr, $access:expr, |$region:ident, $key:ident| $test:block) => {{
        let $region = $pair.b().context().allocate($length, $access).unwrap();
        let $key = &key_of(&$region);
        $test
        let $region = $pair.b().context().register(vec![0; $length], $access).unwrap();
        let $key = &key_of(&$region);
        $test
    }};
}

fn key_of<M>(region: &Region<M>) -> RemoteKey {
    RemoteKey::from_bytes(&region.key().to_bytes()).unwrap()
}

fn contents<M>(region: &Region<M>) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// A refused put or atomic may fail at once, or in the next flush.
fn refusal<T>(pair: &Pair, result: rucx::Result<T>) -> ErrorKind {
    kind_of(result.and_then(|_| pair.to_b.flush().wait()))
}

#[test]
fn put_and_get_move_every_size() {
    each_pair(|pair| {
        each_region!(pair, LARGE + 4, Access::ReadWrite, |region, key| {
            for &size in SIZES {
                let data = pattern(size, size as u64);
                pair.to_b.put(key, 3, &data).wait().unwrap();
                pair.to_b.flush().wait().unwrap();
                let mut there = vec![1; size + 4];
                region.read(0, &mut there).unwrap();
                assert!(there == [&[0; 3][..], &data, &[0]].concat(), "{size} bytes");
                assert!(pair.to_b.get(key, 3, vec![0; size]).wait().unwrap().bytes() == data, "{size} bytes");
            }
        });
    });
}

#[test]
fn many_short_accesses_keep_their_order_and_reach_their_own_blocks() {
    const BLOCK: usize = 100;
    const COUNT: usize = 700;
    each_pair(|pair| {
        each_region!(pair, BLOCK * COUNT, Access::ReadWrite, |region, key| {
            // Neighbouring blocks and then scattered ones, each put twice, and read back behind a fence.
            for (stride, seed) in [(1, 0), (37, 1)] {
                let data = pattern(BLOCK * COUNT, seed);
                let offsets = || (0..COUNT).map(|index| index * stride % COUNT * BLOCK);
                offsets().for_each(|at| pair.to_b.put(key, at, vec![0xff; BLOCK]).detach().unwrap());
                pair.a.fence();
                offsets()
                    .for_each(|at| pair.to_b.put(key, at, data[at..][..BLOCK].to_vec()).detach().unwrap());
                pair.a.fence();
                let gets: Vec<_> =
                    offsets().map(|at| pair.to_b.get(key, at, vec![0; BLOCK]).start()).collect();
                for (get, at) in gets.into_iter().zip(offsets()) {
                    assert!(get.wait().unwrap().bytes() == &data[at..][..BLOCK], "at {at}");
                }
                pair.to_b.flush().wait().unwrap();
                assert!(contents(&region) == data);
            }
        });
    });
}

#[test]
fn a_flush_reports_short_puts_whose_region_closed_while_they_waited() {
    each_pair(|pair| {
        let region = pair.b().context().register(vec![0; 64], Access::ReadWrite).unwrap();
        let key = &key_of(&region);
        (0..100).for_each(|_| pair.to_b.put(key, 0, "early").detach().unwrap());
        pair.to_b.flush().wait().unwrap();
        drop(region);
        let started = (0..100).try_for_each(|_| pair.to_b.put(key, 0, "late").detach());
        assert_eq!(refusal(pair, started), ErrorKind::AccessDenied);
    });
}

#[test]
fn a_notice_comes_only_once_the_data_is_there() {
    each_pair(|pair| {
        each_region!(pair, LARGE, Access::WriteOnly, |region, key| {
            for size in [0, 8, 100_000, LARGE] {
                let data = pattern(size, size as u64);
                pair.to_b.put_and_notify(key, LARGE - size, data.clone(), 77).detach().unwrap();
                assert!(pair.b().receive_message(77).wait().unwrap().is_empty());
                let mut there = vec![0; size];
                region.read(LARGE - size, &mut there).unwrap();
                assert!(there == data, "{size} bytes");
            }
        });
    });
}

#[test]
fn atomics_yield_the_old_value_and_keep_to_their_width() {
    macro_rules! check {
        ($to:expr, $key:ident, $offset:literal, $word:ty) => {
            let top = <$word>::MAX;
            assert_eq!($to.swap($key, $offset, top).wait().unwrap(), 0);
            assert_eq!($to.fetch_add::<$word>($key, $offset, 13).wait().unwrap(), top);
            assert_eq!($to.fetch_and::<$word>($key, $offset, 0b0110).wait().unwrap(), 0b1100);
            assert_eq!($to.fetch_or::<$word>($key, $offset, 0b0101).wait().unwrap(), 0b0100);
            assert_eq!($to.fetch_xor::<$word>($key, $offset, 0b0011).wait().unwrap(), 0b0101);
            assert_eq!($to.compare_and_swap($key, $offset, 7, top).wait().unwrap(), 0b0110);
            assert_eq!($to.compare_and_swap($key, $offset, 6, top - 2).wait().unwrap(), 0b0110);
            $to.fetch_add::<$word>($key, $offset, 1).without_fetch().wait().unwrap();
        };
    }
    each_pair(|pair| {
        each_region!(pair, 16, Access::ReadWrite, |region, key| {
            check!(pair.to_b, key, 0, u32);
            check!(pair.to_b, key, 8, u64);
            pair.a.flush().wait().unwrap();
            assert_eq!(region.atomic_u32(0).unwrap().load(SeqCst), u32::MAX - 1);
            assert_eq!(region.atomic_u32(4).unwrap().load(SeqCst), 0);
            assert_eq!(region.atomic_u64(8).unwrap().load(SeqCst), u64::MAX - 1);
        });
    });
}

#[test]
fn a_fence_orders_a_small_put_after_a_large_one() {
    each_pair(|pair| {
        each_region!(pair, LARGE, Access::ReadWrite, |region, key| {
            pair.to_b.put(key, 0, vec![1; LARGE]).detach().unwrap();
            pair.a.fence();
            pair.to_b.put(key, LARGE - 1, &[2]).detach().unwrap();
            pair.a.flush().wait().unwrap();
            assert_eq!(contents(&region)[LARGE - 2..], [1, 2]);
        });
    });
}

#[test]
fn an_access_past_the_end_touches_nothing_and_spares_the_endpoint() {
    each_pair(|pair| {
        each_region!(pair, 64, Access::ReadWrite, |region, key| {
            for offset in [57, 64, 4096, usize::MAX] {
                assert_eq!(
                    refusal(pair, pair.to_b.put(key, offset, &[1; 8]).wait()),
                    ErrorKind::AccessDenied
                );
                assert_eq!(kind_of(pair.to_b.get(key, offset, &mut [0; 8]).wait()), ErrorKind::AccessDenied);
            }
            assert_eq!(kind_of(pair.to_b.fetch_add(key, 64, 1_u64).wait()), ErrorKind::AccessDenied);
            assert_eq!(kind_of(pair.to_b.fetch_add(key, 4, 1_u64).wait()), ErrorKind::InvalidInput);
            assert_eq!(contents(&region), [0; 64]);
            assert_eq!(pair.to_b.fetch_add(key, 56, 1_u64).wait().unwrap(), 0);
        });
    });
}

#[test]
fn permissions_are_enforced() {
    each_pair(|pair| {
        each_region!(pair, 8, Access::ReadOnly, |region, key| {
            assert_eq!(refusal(pair, pair.to_b.put(key, 0, &[1]).wait()), ErrorKind::AccessDenied);
            assert_eq!(kind_of(pair.to_b.swap(key, 0, 1_u64).wait()), ErrorKind::AccessDenied);
            assert_eq!(contents(&region), [0; 8]);
        });
        each_region!(pair, 8, Access::WriteOnly, |region, key| {
            region.write(0, b"a secret").unwrap();
            let failed = pair.to_b.get(key, 0, vec![0; 8]).start().wait().unwrap_err();
            assert_eq!((failed.kind(), failed.buffer), (ErrorKind::AccessDenied, Some(vec![0; 8])));
        });
    });
}

#[test]
fn a_key_stops_working_when_its_region_is_dropped() {
    each_pair(|pair| {
        each_region!(pair, 8, Access::ReadWrite, |region, key| {
            pair.to_b.get(key, 0, &mut [0; 8]).wait().unwrap();
            drop(region);
            assert_eq!(refusal(pair, pair.to_b.put(key, 0, &[1]).wait()), ErrorKind::AccessDenied);
            assert_eq!(kind_of(pair.to_b.get(key, 0, &mut [0; 8]).wait()), ErrorKind::AccessDenied);
        });
    });
}

#[test]
fn the_key_of_another_process_is_refused() {
    each_pair(|pair| {
        let region = context(&[]).allocate(8, Access::ReadWrite).unwrap();
        assert_eq!(refusal(pair, pair.to_b.put(&region.key(), 0, &[1]).wait()), ErrorKind::AccessDenied);
        assert_eq!(contents(&region), [0; 8]);
    });
}

#[test]
fn a_damaged_key_is_an_error() {
    let bytes = context(&[]).allocate(8, Access::ReadWrite).unwrap().key().to_bytes();
    for index in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[index] ^= 0x10;
        assert_eq!(kind_of(RemoteKey::from_bytes(&damaged)), ErrorKind::InvalidKey, "byte {index}");
        assert_eq!(kind_of(RemoteKey::from_bytes(&bytes[..index])), ErrorKind::InvalidKey, "{index} bytes");
    }
}

#[test]
fn a_region_checks_local_accesses_and_gives_its_memory_back() {
    let region = context(&[]).register(vec![0; 40], Access::ReadWrite).unwrap();
    region.write(3, &pattern(30, 1)).unwrap();
    assert_eq!(kind_of(region.write(39, &[1; 2])), ErrorKind::InvalidInput);
    assert_eq!(kind_of(region.read(usize::MAX, &mut [0; 2])), ErrorKind::InvalidInput);
    assert_eq!(kind_of(region.atomic_u64(4)), ErrorKind::InvalidInput);
    assert_eq!(kind_of(region.atomic_u32(40)), ErrorKind::InvalidInput);
    assert_eq!(region.into_inner(), [&[0; 3][..], &pattern(30, 1), &[0; 7]].concat());
}

#[test]
#[expect(unsafe_code, reason = "reads through the pointer")]
fn a_neighbour_gets_a_direct_pointer_to_allocated_memory() {
    let _watchdog = watchdog("shm");
    let pair = Transport::named("shm").pair();
    let region = pair.b().context().allocate(8, Access::ReadWrite).unwrap();
    let key = key_of(&region);
    let pointer = key.local_pointer(pair.a.context()).unwrap();
    region.write(0, &[5]).unwrap();
    // SAFETY: the key lives, and nobody is writing.
    assert_eq!(unsafe { pointer.read() }, 5);
}
