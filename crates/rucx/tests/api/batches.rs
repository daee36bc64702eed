//! Puts and gets of many blocks.

use rucx::{Access, Block, ErrorKind, RemoteKey};

use crate::rig::*;

const DONE: u64 = 9;
/// Counts and lengths: few and many, short and long, and more than one list of either.
const SHAPES: &[(usize, usize)] =
    &[(0, 8), (1, 1), (5, 100), (700, 3), (1100, 4096), (40, 70_000), (2, 9 << 20)];

/// Blocks with gaps between them, in two different orders. Both ends need `2 * count * length` bytes.
pub fn scattered(count: usize, length: usize) -> Vec<Block> {
    let place = |index: usize, step: usize| index * step % count * 2 * length;
    (0..count)
        .map(|index| Block { remote: place(index, 10_007), local: place(index, 7919) + length, length })
        .collect()
}

/// What a get of `blocks` from `region` leaves in zeros.
pub fn gathered(region: &[u8], blocks: &[Block]) -> Vec<u8> {
    let mut buffer = vec![0; region.len()];
    for &Block { remote, local, length } in blocks {
        buffer[local..][..length].copy_from_slice(&region[remote..][..length]);
    }
    buffer
}

fn reversed(blocks: &[Block]) -> Vec<Block> {
    blocks.iter().map(|block| Block { remote: block.local, local: block.remote, ..*block }).collect()
}

#[test]
fn blocks_reach_their_places_and_nothing_else_changes() {
    each_pair(|pair| {
        for &(count, length) in SHAPES {
            let (blocks, data) = (scattered(count, length), pattern(2 * count * length, 1));
            let expected = gathered(&data, &blocks);
            let source = pair.b().context().register(data.clone(), Access::ReadOnly).unwrap();
            let got = pair.to_b.get_many(&source.key(), &blocks, vec![0; data.len()]).wait().unwrap();
            assert!(got.bytes() == expected, "a get of {count} blocks of {length}");

            let target = pair.b().context().register(vec![0; data.len()], Access::WriteOnly).unwrap();
            pair.to_b.put_many(&target.key(), &reversed(&blocks), &data).wait().unwrap();
            assert!(target.into_inner() == expected, "a put of {count} blocks of {length}");
        }
    });
}

#[test]
fn allocated_regions_and_their_parts_work_at_both_ends() {
    each_pair(|pair| {
        let (blocks, data) = (scattered(300, 5000), pattern(3_000_000, 2));
        let [there, here] =
            [pair.b(), &pair.a].map(|own| own.context().allocate(data.len(), Access::ReadWrite).unwrap());
        there.write(0, &data).unwrap();
        let got = pair.to_b.get_many(&there.key(), &blocks, vec![0; data.len()]).wait().unwrap();
        assert!(got.buffer == gathered(&data, &blocks));
        pair.to_b.get_many(&there.key(), &blocks, here.part(..).unwrap()).wait().unwrap();
        let mut contents = vec![1; data.len()];
        here.read(0, &mut contents).unwrap();
        assert!(contents == got.buffer);
    });
}

#[test]
fn the_notice_follows_the_blocks_and_precedes_later_messages_and_the_close() {
    each_remote_pair(|pair| {
        let (blocks, data) = (scattered(1500, 3000), pattern(9_000_000, 3));
        let region = pair.b().context().register(vec![0; data.len()], Access::ReadWrite).unwrap();
        let key = region.key();
        pair.to_b.put_many_and_notify(&key, &reversed(&blocks), data.clone(), DONE).detach().unwrap();
        let get = pair
            .to_b
            .get_many_and_notify(&key, &reversed(&blocks), vec![0; data.len()], DONE)
            .start()
            .into_owned();
        pair.to_b.send(DONE, "later").detach().unwrap();
        let close = pair.to_b.close().start().into_owned();

        assert!(pair.to_a.receive_message(DONE).wait().unwrap().is_empty());
        let mut contents = vec![0; data.len()];
        region.read(0, &mut contents).unwrap();
        assert!(contents == gathered(&data, &blocks));
        assert!(pair.to_a.receive_message(DONE).wait().unwrap().is_empty());
        drop(region);
        assert_eq!(&*pair.to_a.receive_message(DONE).wait().unwrap(), b"later");
        assert!(get.wait().unwrap().buffer == gathered(&contents, &reversed(&blocks)));
        close.wait().unwrap();
    });
}

#[test]
fn a_flush_covers_a_batch_that_nobody_waits_for() {
    each_pair(|pair| {
        let (blocks, data) = (scattered(2000, 1024), pattern(4_096_000, 4));
        let region = pair.b().context().register(vec![0; data.len()], Access::ReadWrite).unwrap();
        pair.to_b.put_many(&region.key(), &reversed(&blocks), data.clone()).detach().unwrap();
        pair.to_b.flush().wait().unwrap();
        assert!(region.into_inner() == gathered(&data, &blocks));
    });
}

#[test]
fn a_bad_block_is_named_and_no_byte_moves() {
    each_pair(|pair| {
        let region = pair.b().context().register(vec![1; 2000], Access::ReadWrite).unwrap();
        let cases = [
            (Block { remote: 1991, local: 0, length: 10 }, ErrorKind::AccessDenied),
            (Block { remote: usize::MAX, local: 0, length: 2 }, ErrorKind::AccessDenied),
            (Block { remote: 0, local: 0, length: usize::MAX }, ErrorKind::AccessDenied),
            (Block { remote: 0, local: 1991, length: 10 }, ErrorKind::InvalidInput),
        ];
        for (bad, kind) in cases {
            let (mut blocks, mut buffer) = (scattered(100, 10), vec![2; 2000]);
            blocks[73] = bad;
            for error in [
                error_of(pair.to_b.get_many_and_notify(&region.key(), &blocks, &mut buffer, DONE).wait()),
                error_of(pair.to_b.put_many(&region.key(), &blocks, &buffer).timeout(LONG).wait()),
            ] {
                assert!(error.kind() == kind && error.to_string().contains("block 73"), "{error:?}");
            }
            assert_eq!(buffer, [2; 2000]);
        }
        pair.catch_up();
        assert!(pair.b().probe(DONE).now().unwrap().is_none());
        assert_eq!(region.into_inner(), [1; 2000]);
    });
}

#[test]
fn a_region_that_has_closed_fails_the_batch_and_gets_no_notice() {
    each_pair(|pair| {
        for (count, length) in [(3, 8), (20_000, 64)] {
            let (blocks, size) = (scattered(count, length), 2 * count * length);
            let key: RemoteKey = pair.b().context().register(vec![1; size], Access::ReadWrite).unwrap().key();
            let get =
                pair.to_b.get_many_and_notify(&key, &blocks, vec![2; size], DONE).start().wait().unwrap_err();
            assert_eq!((get.kind(), get.buffer), (ErrorKind::AccessDenied, Some(vec![2; size])));
            let put = pair.to_b.put_many_and_notify(&key, &blocks, vec![2; size], DONE).wait();
            assert_eq!(kind_of(put), ErrorKind::AccessDenied);
        }
        pair.catch_up();
        assert!(pair.b().probe(DONE).now().unwrap().is_none());

        let region = pair.b().context().register(pattern(64, 5), Access::ReadOnly).unwrap();
        let got = pair.to_b.get_many(&region.key(), &scattered(4, 8), [0; 64]).wait().unwrap();
        assert_eq!(got.bytes(), gathered(&pattern(64, 5), &scattered(4, 8)));
    });
}

#[test]
fn a_region_that_closes_halfway_never_passes_for_a_success() {
    each_remote_transport(|transport| {
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        let (blocks, data) = (scattered(4000, 4096), pattern(32_768_000, 6));
        for polls in [0, 2, 4, 8] {
            let region = pair.b().context().register(data.clone(), Access::ReadOnly).unwrap();
            let get = pair.to_b.get_many(&region.key(), &blocks, vec![0; data.len()]).start().into_owned();
            (0..polls).for_each(|_| _ = (pair.b().progress(), pair.a.progress()));
            drop(region);
            match get.wait() {
                Ok(got) => assert!(got.buffer == gathered(&data, &blocks), "after {polls} polls"),
                Err(failed) => assert_eq!(failed.kind(), ErrorKind::AccessDenied),
            }
        }
    });
}

#[test]
fn a_deadline_copies_only_the_blocks_of_a_borrowed_buffer() {
    each_pair(|pair| {
        let (blocks, data) = (scattered(90, 100), pattern(18_000, 7));
        let region = pair.b().context().register(vec![0; data.len()], Access::ReadWrite).unwrap();
        pair.to_b.put_many(&region.key(), &blocks, &data).timeout(LONG).wait().unwrap();
        let mut buffer = vec![0; data.len()];
        pair.to_b.get_many(&region.key(), &blocks, &mut buffer).timeout(LONG).wait().unwrap();
        let contents = region.into_inner();
        assert!(contents == gathered(&data, &reversed(&blocks)) && buffer == gathered(&contents, &blocks));
    });
}

#[test]
fn an_abort_ends_a_batch_and_gives_its_buffer_back() {
    each_remote_transport(|transport| {
        let pair = transport.pair_with(&[ONLY_IN_CALLS]);
        let region = pair.b().context().register(vec![1; 40 << 16], Access::ReadOnly).unwrap();
        let get = pair
            .to_b
            .get_many_and_notify(&region.key(), &scattered(20 << 10, 64), vec![0; 40 << 16], DONE)
            .start()
            .into_owned();
        pair.to_b.abort();
        assert!(get.wait().is_err_and(|failed| failed.buffer.is_some()));
    });
}

#[test]
fn a_batch_may_start_before_the_connection_is_made_and_in_failover_mode() {
    each_remote_transport(|transport| {
        let [a, b] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
        let (blocks, data) = (scattered(600, 3000), pattern(3_600_000, 8));
        let region = b.context().register(data.clone(), Access::ReadOnly).unwrap();
        for failover in [false, true] {
            let to_b = a
                .connect_with(b.address().unwrap(), rucx::EndpointOptions::new().failover(failover))
                .unwrap();
            let got = to_b.get_many(&region.key(), &blocks, vec![0; data.len()]).wait().unwrap();
            assert!(got.buffer == gathered(&data, &blocks));
        }
    });
}
