//! Writes, reads, atomics and leases, and the queue pairs that they get.

use std::sync::Arc;
use std::time::Duration;

use rucx_verbs::TransferError::{Denied, Unavailable, Unmapped};
use rucx_verbs::*;

use crate::bench::*;
use crate::fake::{Card, Fabric};

/// Opens `words` to peers as the region `id`. The result must be dropped first.
fn register(side: &Side, words: &mut [u64], id: u64) -> Registration {
    let (device, start) = (side.iface.port().device(), words.as_mut_ptr().cast::<u8>());
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    // SAFETY: the caller keeps the words for long enough.
    unsafe { Registration::at(device, start, size_of_val(words), access, region_address(id, start as u64)) }
        .unwrap()
}

/// Memory of side `b` that its peer may reach.
struct Target {
    registration: Registration,
    words: Vec<u64>,
}

impl Target {
    fn new(bench: &Bench, length: usize) -> Self {
        let mut words = vec![0; length / 8];
        Self { registration: register(&bench.b, &mut words, 1), words }
    }

    fn at(&self, offset: u64) -> RemoteAddress {
        let first = self.registration.remote();
        RemoteAddress { address: first.address + offset, ..first }
    }
}

fn transfer(side: &mut Side, link: &Link, action: Action, remote: RemoteAddress, local: &mut [u8]) -> Seen {
    // SAFETY: `local` is borrowed until the transfer or the link has ended.
    link.transfer(unsafe { Transfer::new(action, remote, local.as_mut_ptr(), local.len(), 9) }, false);
    side.next()
}

fn write_and_read_back(bench: &mut Bench, target: &Target) {
    let (link, _peer) = bench.link(0);
    for length in [0, 1, 220, 257, MAX_MESSAGE + 1, 70_000, 3_000_000] {
        let (mut written, mut read) = (patterned(length, length), vec![0; length]);
        assert_eq!(
            transfer(&mut bench.a, &link, Action::Write, target.at(3), &mut written),
            Seen::Transferred(9, Ok(0))
        );
        assert_eq!(
            transfer(&mut bench.a, &link, Action::Read, target.at(3), &mut read),
            Seen::Transferred(9, Ok(0))
        );
        assert!(read == written, "{length} bytes differ");
    }
}

/// Registers `bytes` for leases. The result must be dropped first.
fn readable(side: &Side, bytes: *const [u8]) -> Result<Arc<Registration>> {
    let (device, start) = (side.iface.port().device(), bytes.cast::<u8>().cast_mut());
    // SAFETY: the caller keeps the bytes for long enough.
    unsafe {
        Registration::at(
            device,
            start,
            bytes.len(),
            Access::REMOTE_READ,
            lease_address(start as u64, bytes.len()),
        )
    }
    .map(Arc::new)
}

fn lease(side: &Side, bytes: &[u8]) -> BufferLease {
    BufferLease::new(&side.iface, readable(side, bytes).unwrap(), bytes.as_ptr()).unwrap()
}

/// Claims and reads 100 bytes of the lease that had this name and key.
fn fetch(side: &mut Side, link: &Link, (name, key): (u64, u32)) -> (Seen, [u8; 100]) {
    let ((number, address), mut room) = (leased_memory(name), [0; 100]);
    // SAFETY: `room` outlives the transfer.
    let read =
        unsafe { Transfer::new(Action::Read, RemoteAddress { address, key }, room.as_mut_ptr(), 100, 9) };
    link.transfer(read.claiming(Some(number)).optional(true), false);
    (side.next(), room)
}

fn named(lease: &BufferLease) -> (u64, u32) {
    (lease.name(), lease.key())
}

#[test]
fn writes_and_reads_of_every_size_finish_while_the_target_computes() {
    for service in [Service::Rc, Service::UdWithRc] {
        let mut bench = Bench::new(service);
        let target = Target::new(&bench, 4 << 20);
        write_and_read_back(&mut bench, &target);
    }
}

#[test]
fn transfers_are_copied_when_their_memory_cannot_be_locked() {
    let low =
        |card: &mut Card| card.locked_memory = if card.name == "mlx5_0" { 130 << 10 } else { usize::MAX };
    let mut bench = Bench::faked(Service::Rc, low);
    let target = Target::new(&bench, 4 << 20);
    write_and_read_back(&mut bench, &target);
}

#[test]
fn atomics_happen_exactly_once_even_under_loss() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, 16), bench.link(0));
    let atomic = |bench: &mut Bench, action| transfer(&mut bench.a, &link, action, target.at(8), &mut []);
    bench.set_loss(true);
    (0..60).for_each(|index| {
        assert_eq!(atomic(&mut bench, Action::FetchAdd(1 << 32)), Seen::Transferred(9, Ok(index << 32)))
    });
    bench.set_loss(false);
    assert_eq!(atomic(&mut bench, Action::CompareSwap(1, 2)), Seen::Transferred(9, Ok(60 << 32)));
    assert_eq!(atomic(&mut bench, Action::CompareSwap(60 << 32, 7)), Seen::Transferred(9, Ok(60 << 32)));
    assert_eq!(target.words, [0, 7]);
}

#[test]
fn one_denial_fails_the_transfers_to_its_region_and_no_others() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, 16), bench.link(0));
    // Only the first is out of bounds, so the device was not asked about the third.
    for (token, (offset, region)) in (0..).zip([(16, 1), (0, 2), (8, 1), (0, 2)]) {
        // SAFETY: an atomic has no local memory.
        let add =
            unsafe { Transfer::new(Action::FetchAdd(1), target.at(offset), std::ptr::null_mut(), 0, token) };
        link.transfer(add.within(Some(region)), false);
    }
    for (token, outcome) in (0..).zip([Err(Denied), Ok(0), Err(Denied), Ok(1)]) {
        assert_eq!(bench.a.next(), Seen::Transferred(token, outcome));
    }
    assert_eq!(target.words, [2, 0]);
}

#[test]
fn a_denied_write_changes_nothing_and_harms_neither_messages_nor_later_atomics() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer), mut bytes) = (Target::new(&bench, 16), bench.link(0), [1; 9]);
    let actions =
        [Action::FetchAdd(1), Action::Write, Action::FetchAdd(1), Action::Read, Action::FetchAdd(1)];
    for (token, action) in (0..).zip(actions) {
        // SAFETY: `bytes` outlives the transfers.
        link.transfer(unsafe { Transfer::new(action, target.at(8), bytes.as_mut_ptr(), 9, token) }, false);
    }
    for (token, outcome) in (0..).zip([Ok(0), Err(Denied), Ok(1), Err(Denied), Ok(2)]) {
        assert_eq!(bench.a.next(), Seen::Transferred(token, outcome));
    }
    assert_eq!((&target.words[..], bytes), (&[0, 3][..], [1; 9]));
    bench.a.send(&link, b"still here");
    assert_eq!(bench.b.next(), Seen::Message(b"still here".into()));
}

#[test]
fn a_lease_is_either_read_or_taken_back_and_never_both() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), bytes) = (bench.link(0), patterned(100, 1));
    for taken_back in [true, false] {
        let lease = lease(&bench.b, &bytes);
        assert!(!taken_back || lease.revoke());
        let (seen, room) = fetch(&mut bench.a, &link, named(&lease));
        assert_eq!(seen, Seen::Transferred(9, if taken_back { Err(Denied) } else { Ok(0) }));
        assert!(taken_back || (!lease.revoke() && room[..] == bytes));
    }
}

#[test]
fn a_late_reader_neither_gets_nor_claims_the_next_lease_of_the_same_buffer() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), mut bytes) = (bench.link(0), patterned(100, 1));
    // A send is either cancelled, or ends with its endpoint.
    for is_withdrawn in [true, false] {
        let first = lease(&bench.b, &bytes);
        let late = named(&first);
        assert!(!is_withdrawn || first.revoke());
        drop(first);
        bytes.fill(7);
        let next = lease(&bench.b, &bytes);
        assert_eq!(next.key(), late.1);
        assert_eq!(fetch(&mut bench.a, &link, late), (Seen::Transferred(9, Err(Denied)), [0; 100]));
        assert!(next.revoke());
    }
}

#[test]
fn a_late_access_does_not_reach_the_next_region_or_lease_in_the_same_memory() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), mut words) = (bench.link(0), [5; 2]);
    let late = register(&bench.b, &mut words, 1).remote();
    let next = register(&bench.b, &mut words, 2);
    assert_eq!(next.remote().key, late.key);
    for action in [Action::Write, Action::Read, Action::FetchAdd(1), Action::CompareSwap(5, 6)] {
        assert_eq!(
            transfer(&mut bench.a, &link, action, late, &mut [1; 8]),
            Seen::Transferred(9, Err(Denied))
        );
    }
    drop(next);
    let lease = readable(&bench.b, std::ptr::slice_from_raw_parts(words.as_ptr().cast(), 16)).unwrap();
    assert_eq!(lease.remote().key, late.key);
    assert_eq!(
        transfer(&mut bench.a, &link, Action::Read, late, &mut [1; 8]),
        Seen::Transferred(9, Err(Denied))
    );
    assert_eq!(words, [5; 2]);
}

#[test]
fn a_region_serves_as_the_local_side_of_a_transfer() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer), mut words) =
        (Target::new(&bench, 800), bench.link(0), Vec::from_iter(0..101));
    let region = Arc::new(register(&bench.a, &mut words, 2));
    // SAFETY: `words` outlives the transfer.
    let write = unsafe { Transfer::new(Action::Write, target.at(0), words[1..].as_mut_ptr().cast(), 800, 9) };
    link.transfer(write.with_registration(Some(region)), false);
    assert_eq!(bench.a.next(), Seen::Transferred(9, Ok(0)));
    assert_eq!(target.words, words[1..]);
}

#[test]
fn a_buffer_with_a_hole_fails_its_transfer_or_lease_and_no_other() {
    const LENGTH: usize = 1 << 20;
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, LENGTH), bench.link(0));
    // SAFETY: the mapping is new, and nothing reads or writes it. It lies far below where other threads get theirs, so none
    // of those fills the hole.
    unsafe {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = libc::mmap((1_usize << 36) as _, LENGTH / 2, rights, flags, -1, 0).cast::<u8>();
        assert_eq!(start.addr(), 1 << 36);
        for action in [Action::Write, Action::Read] {
            link.transfer(Transfer::new(action, target.at(0), start, LENGTH, 9), false);
            assert_eq!(bench.a.next(), Seen::Transferred(9, Err(Unmapped)));
        }
        let lease = readable(&bench.a, std::ptr::slice_from_raw_parts(start, LENGTH));
        assert_eq!(lease.err(), Some(Error::Unmapped));
    }
    assert_eq!(
        transfer(&mut bench.a, &link, Action::Write, target.at(0), &mut [1]),
        Seen::Transferred(9, Ok(0))
    );
}

#[test]
fn leases_of_one_registration_are_claimed_apart_and_revoked_together() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, _peer), bytes) = (bench.link(0), patterned(100, 1));
    let registration = readable(&bench.b, &bytes[..]).unwrap();
    let [read, cancelled, late] =
        [(); 3].map(|()| BufferLease::new(&bench.b.iface, registration.clone(), bytes.as_ptr()).unwrap());
    assert_eq!(fetch(&mut bench.a, &link, named(&read)).0, Seen::Transferred(9, Ok(0)));
    assert_eq!([read.revoke(), cancelled.revoke()], [false, true]);
    assert_eq!(fetch(&mut bench.a, &link, named(&late)).0, Seen::Transferred(9, Err(Denied)));
}

#[test]
fn a_dropped_link_stops_its_peers_reads_of_memory_that_stays_registered() {
    let mut bench = Bench::new(Service::Rc);
    let ((link, peer), bytes) = (bench.link(0), patterned(100, 1));
    let lease = lease(&bench.b, &bytes);
    assert_eq!(fetch(&mut bench.a, &link, named(&lease)).0, Seen::Transferred(9, Ok(0)));
    bench.thread = None;
    drop(peer);
    let (seen, room) = fetch(&mut bench.a, &link, named(&lease));
    assert!(matches!(seen, Seen::Closed(_)) && room == [0; 100], "{seen:?}");
}

#[test]
fn copied_writes_go_inline_with_few_completions_and_are_reported_in_the_end() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, 8 * 40), bench.link(0));
    transfer(&mut bench.a, &link, Action::Write, target.at(0), &mut [1]);
    bench.thread = None;
    let counts = |fabric: &Fabric| [fabric.posts, fabric.inlined, fabric.signalled];
    let before = counts(&bench.fabric());
    for word in 0..40_u64 {
        assert!(link.try_transfer(
            Transfer::copied_write(target.at(8 * word), &word.to_ne_bytes(), word),
            word >= 32
        ));
    }
    link.post();
    assert_eq!(counts(&bench.fabric()), [before[0] + 33, before[1] + 40, before[2] + 2]);
    (0..40).for_each(|word| assert_eq!(bench.a.next(), Seen::Transferred(word, Ok(0))));
    assert_eq!(target.words, Vec::from_iter(0..40));
}

#[test]
fn copied_writes_outlive_a_refused_one_and_their_link() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) = (Target::new(&bench, 16), bench.link(0));
    transfer(&mut bench.a, &link, Action::Write, target.at(0), &mut [1]);
    bench.fabric().hung = true;
    for (token, offset) in [(0, 0), (1, 16), (2, 8)] {
        assert!(
            link.try_transfer(Transfer::copied_write(target.at(offset), &7_u64.to_ne_bytes(), token), false)
        );
    }
    drop(link);
    bench.fabric().hung = false;
    bench.fabric().run();
    bench.a.linger();
    assert_eq!((bench.b.next(), &target.words[..]), (Seen::Closed(Closed::ByPeer), &[7, 7][..]));
}

#[test]
fn a_transfer_that_the_device_never_completes_ends_its_link() {
    let mut bench = Bench::new(Service::Rc);
    let (target, (link, _peer)) =
        (Target::new(&bench, 16), bench.timed_link(0, Some(Duration::from_secs(1))));
    transfer(&mut bench.a, &link, Action::Write, target.at(0), &mut [1]);
    bench.fabric().hung = true;
    assert_eq!(
        transfer(&mut bench.a, &link, Action::Read, target.at(0), &mut [1]),
        Seen::Closed(Closed::TimedOut)
    );
}

#[test]
fn datagram_links_get_a_bounded_number_of_connections_in_turn() {
    let mut bench = Bench::new(Service::UdWithRc);
    let (links, bytes): (Vec<_>, _) =
        ((0..=BUFFERS as u64).map(|token| bench.link(token)).collect(), patterned(100, 1));
    assert_eq!(bench.fabric().pairs.len(), 2);
    let lease = lease(&bench.b, &bytes);
    let (done, ((last, _), served)) = (Seen::Transferred(9, Ok(0)), links.split_last().unwrap());
    for (link, _) in served {
        let (seen, room) = fetch(&mut bench.a, link, named(&lease));
        assert!(seen == done && room[..] == bytes, "{seen:?}");
        served
            .iter()
            .take_while(|(other, _)| !std::ptr::eq(other, link))
            .for_each(|(other, _)| assert!(other.is_open(0)));
    }
    assert_eq!(fetch(&mut bench.a, last, named(&lease)).0, Seen::Transferred(9, Err(Unavailable)));
    assert_eq!(bench.fabric().pairs.len(), 2 + 2 * BUFFERS);
    wait_until(|| fetch(&mut bench.a, last, named(&lease)).0 == done);
    wait_until(|| bench.fabric().pairs.len() < 2 + BUFFERS);
    bench.a.send(&served[0].0, b"still here");
    assert_eq!(bench.b.next(), Seen::Message(b"still here".into()));
}

#[test]
fn a_datagram_link_does_without_a_connection_that_its_peer_cannot_make() {
    let mut bench = Bench::new(Service::UdWithRc);
    let ((link, _peer), bytes) = (bench.link(0), patterned(100, 1));
    let lease = lease(&bench.b, &bytes);
    bench.fabric().cards[1].failing = ("ibv_create_qp", libc::ENOMEM);
    assert_eq!(fetch(&mut bench.a, &link, named(&lease)).0, Seen::Transferred(9, Err(Unavailable)));
    assert!(!link.is_open(0) && !link.has_ended());
}
