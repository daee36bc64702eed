//! What a link promises of its messages, over both services.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rucx_verbs::ffi::IBV_GID_TYPE_ROCE_V2;
use rucx_verbs::*;

use crate::bench::*;
use crate::fake::{Card, Fabric};

#[test]
fn messages_of_every_size_arrive_in_order_both_ways() {
    SERVICES.into_iter().for_each(|service| Bench::new(service).exchange(1, 1000));
}

#[test]
fn many_links_share_few_buffers() {
    SERVICES.into_iter().for_each(|service| Bench::new(service).exchange(40, 30));
}

#[test]
fn messages_survive_five_percent_loss() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        bench.set_loss(true);
        bench.exchange(2, 100);
        bench.set_loss(false);
    }
}

#[test]
fn a_peer_that_computes_is_alive_and_holds_its_sender_back() {
    let mut benches =
        SERVICES.map(|service| (Bench::new(service), 0)).map(|(bench, sent)| (bench.link(0), bench, sent));
    let start = Instant::now();
    wait_until(|| {
        for ((a, _), bench, sent) in &mut benches {
            while try_send(a, &message(*sent)) {
                *sent += 1;
            }
            bench.a.poll();
        }
        start.elapsed() > PEER_TIMEOUT * 3 / 2
    });
    for ((a, _), bench, sent) in &mut benches {
        assert!(bench.a.seen.is_empty() && (150..=256).contains(sent), "{sent} sent, and {:?}", bench.a.seen);
        (0..*sent).for_each(|index| assert_eq!(bench.b.next(), Seen::Message(message(index))));
        bench.a.send(a, b"more");
        assert_eq!(bench.b.next(), Seen::Message(b"more".into()));
    }
}

#[test]
fn what_was_sent_before_a_close_arrives_though_the_peer_was_not_polling() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let (a, _b) = bench.link(0);
        (0..120).for_each(|index| bench.a.send(&a, &message(index)));
        drop(a);
        bench.a.linger();
        drop(bench.a);
        (0..120).for_each(|index| assert_eq!(bench.b.next(), Seen::Message(message(index))));
        assert_eq!(bench.b.next(), Seen::Closed(Closed::ByPeer));
    }
}

#[test]
fn a_pulled_cable_ends_busy_and_idle_links_alike() {
    let mut benches = SERVICES.map(Bench::new).map(|bench| (bench.link(0), bench));
    for ((a, _), bench) in &mut benches {
        bench.a.send(a, b"before");
        assert_eq!(bench.b.next(), Seen::Message(b"before".into()));
    }
    benches.iter().for_each(|(_, bench)| bench.set_cable(false));
    benches.iter_mut().for_each(|((a, _), bench)| bench.a.send(a, b"after"));
    let ends: Vec<_> = benches.iter_mut().flat_map(|(_, bench)| [bench.a.next(), bench.b.next()]).collect();
    benches.iter().for_each(|(_, bench)| bench.set_cable(true));
    assert!(ends.iter().all(|end| *end == Seen::Closed(Closed::TimedOut)), "{ends:?}");
    benches.iter_mut().for_each(|(_, bench)| bench.exchange(1, 10));
}

#[test]
fn a_closed_liveness_socket_ends_the_link_after_its_messages_and_wakes_the_worker() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let ((a, b), (ours, theirs)) = (bench.link(0), UnixStream::pair().unwrap());
        b.watch_socket(ours).unwrap();
        bench.a.send(&a, b"last words");
        assert_eq!(bench.b.next(), Seen::Message(b"last words".into()));
        bench.b.arm();
        drop(theirs);
        wait_until(|| bench.b.woken.0.load(SeqCst));
        assert_eq!(bench.b.next(), Seen::Closed(Closed::PeerExited));
    }
}

#[test]
fn a_message_wakes_a_worker_that_has_armed_with_or_without_a_channel() {
    let without_channel = |card: &mut Card| card.failing = ("ibv_create_comp_channel", libc::EOPNOTSUPP);
    for mut bench in
        SERVICES.into_iter().flat_map(|service| [Bench::new(service), Bench::faked(service, without_channel)])
    {
        let (a, _b) = bench.link(0);
        for index in 0..10 {
            bench.b.arm();
            bench.a.send(&a, &message(index));
            wait_until(|| bench.b.is_awake());
            assert_eq!(bench.b.next(), Seen::Message(message(index)));
        }
    }
}

#[test]
fn events_wait_until_they_are_enabled() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let (a, b) = (bench.a.iface.open().unwrap(), bench.b.iface.open().unwrap());
        b.connect(&a.address(), false, Some(PEER_TIMEOUT)).unwrap();
        a.connect(&b.address(), true, Some(PEER_TIMEOUT)).unwrap();
        bench.a.send(&a, b"early");
        drop(a);
        bench.a.linger();
        bench.b.poll();
        assert!(bench.b.seen.is_empty());
        b.enable_events(1);
        assert_eq!(
            [bench.b.next(), bench.b.next()],
            [Seen::Message(b"early".into()), Seen::Closed(Closed::ByPeer)]
        );
    }
}

#[test]
fn what_a_pulled_cable_holds_up_never_counts_as_delivered() {
    let mut benches = SERVICES.map(Bench::new).map(|bench| (bench.link(0), bench));
    for ((a, _), bench) in &mut benches {
        bench.a.send(a, b"before");
        wait_until(|| {
            bench.a.poll();
            a.is_delivered()
        });
        bench.set_cable(false);
        (0..10).for_each(|index| _ = try_send(a, &message(index)));
    }
    for ((a, _), bench) in &mut benches {
        wait_until(|| {
            bench.a.poll();
            assert!(!a.is_delivered());
            !bench.a.seen.is_empty()
        });
        assert_eq!(bench.a.next(), Seen::Closed(Closed::TimedOut));
    }
}

#[test]
fn a_dial_opens_one_link_on_infiniband_with_no_exchange_of_addresses() {
    let mut bench = Bench::new(Service::Ud);
    let address = bench.b.iface.open().unwrap().address();
    let caller = bench.a.iface.dial(address.port(), address.qp_number(), PEER_TIMEOUT).unwrap();
    caller.enable_events(0);
    bench.a.send(&caller, b"hello");
    let mut called = None;
    wait_until(|| {
        called = bench.b.iface.accept(PEER_TIMEOUT);
        called.is_some()
    });
    let called = called.unwrap();
    called.enable_events(0);
    bench.b.send(&called, b"welcome");
    assert_eq!(
        [bench.a.next(), bench.b.next()],
        [&b"welcome"[..], b"hello"].map(|bytes| Seen::Message(bytes.into()))
    );
    assert!(bench.b.iface.accept(PEER_TIMEOUT).is_none());
}

#[test]
fn links_work_on_devices_that_refuse_inline_data_and_large_queues() {
    let plain = |card: &mut Card| (card.inline_size, card.completions) = (0, 300);
    let roce = |card: &mut Card| {
        *card = Card::roce(card.name, &[(&format!("::ffff:192.0.2.{}", card.port.lid), IBV_GID_TYPE_ROCE_V2)])
    };
    for service in SERVICES {
        Bench::faked(service, plain).exchange(3, 100);
        Bench::faked(service, roce).exchange(3, 100);
    }
}

#[test]
fn small_messages_go_inline_in_chains_with_few_completions() {
    let mut bench = Bench::faked(Service::Rc, |_| {});
    let (a, _b) = bench.link(0);
    // The peer gives its credits once it has heard from this end.
    bench.b.poll();
    bench.a.poll();
    let counts = |fabric: &Fabric| [fabric.posts, fabric.inlined, fabric.signalled];
    let before = counts(&bench.fabric());
    for _ in 0..4 {
        let mut batch = a.batch();
        (0..8).for_each(|_| assert!(batch.send(8, |room| room.fill(1))));
    }
    assert_eq!(counts(&bench.fabric()), [before[0] + 4, before[1] + 32, before[2] + 2]);
    (0..32).for_each(|_| assert_eq!(bench.b.next(), Seen::Message(vec![1; 8])));
}

#[test]
fn datagram_links_need_no_queue_pairs_and_outlive_a_failed_send() {
    let mut bench = Bench::faked(Service::Ud, |_| {});
    bench.fabric().fail_next_datagram = true;
    let _idle: Vec<_> = (100..200).map(|token| bench.link(token)).collect();
    bench.exchange(3, 50);
    assert_eq!(bench.fabric().pairs.len(), 2);
}

#[test]
fn closed_links_leave_nothing_behind() {
    for service in SERVICES {
        let mut bench = Bench::faked(service, |_| {});
        // The receive buffers that the links have added stay.
        let objects = |fabric: &Fabric| fabric.live - fabric.regions.len();
        let (fabric, idle) = (bench.fabric, objects(&bench.fabric()));
        (0..20).for_each(|_| bench.exchange(5, 10));
        // Each iface's last few datagrams keep their address handle until a later one completes.
        let routes = if service == Service::Ud { 2 } else { 0 };
        wait_until(|| objects(&bench.fabric()) <= idle + routes);
        drop(bench);
        assert_eq!(fabric.lock().unwrap().live, 0);
    }
}

#[test]
fn links_work_where_the_provider_has_only_post_send() {
    for service in SERVICES {
        for is_old in [false, true] {
            let mut bench =
                Bench::faked(service, |card| card.failing.0 = if is_old { "ibv_create_qp_ex" } else { "" });
            bench.exchange(2, 50);
            let Fabric { posts, built_in_place, .. } = *bench.fabric();
            assert_eq!(built_in_place, if is_old { 0 } else { posts });
        }
    }
}

#[test]
fn a_message_goes_inline_up_to_the_size_that_the_device_granted() {
    let bench = Bench::faked(Service::Rc, |card| card.inline_size = 316);
    let (a, _b) = bench.link(0);
    assert!(try_send(&a, &[1; 316]) && try_send(&a, &[1; 317]));
    assert_eq!(bench.fabric().inlined, 1);
}

#[test]
fn datagrams_work_on_a_device_that_signals_every_send_and_completes_them_out_of_order() {
    Bench::faked(Service::Ud, |card| card.failing = ("ibv_create_srq", libc::EOPNOTSUPP)).exchange(3, 200);
}

#[test]
fn datagram_links_to_one_port_share_an_address_handle() {
    let bench = Bench::new(Service::Ud);
    let _links: Vec<_> = (0..20).map(|token| bench.link(token)).collect();
    assert_eq!(bench.fabric().routes.len(), 2);
}

#[test]
fn many_senders_never_find_a_receiver_without_a_buffer() {
    let mut bench = Bench::new(Service::Rc);
    bench.thread = None;
    let (links, mut sent): (Vec<_>, _) = ((0..16).map(|token| bench.link(token)).collect(), [0; 16]);
    let mut read = 0;
    wait_until(|| {
        // The receiver is away for as long as any sender can go on.
        for _ in 0..8 {
            for ((a, _), sent) in links.iter().zip(&mut sent) {
                while *sent < 100 && try_send(a, &[1; 1000]) {
                    *sent += 1;
                }
                bench.a.poll();
            }
        }
        bench.b.poll();
        read += bench.b.seen.drain(..).count();
        read == 16 * 100
    });
    let Fabric { not_ready, .. } = *bench.fabric();
    assert_eq!(not_ready, 0);
}

#[test]
fn a_send_that_the_device_never_completes_ends_its_link_in_time() {
    let mut bench = Bench::new(Service::Rc);
    let ((a, _b), start) = (bench.timed_link(0, None), Instant::now());
    a.set_timeout(Duration::from_secs(1));
    bench.fabric().hung = true;
    bench.a.send(&a, &[1; 1000]);
    assert_eq!(bench.a.next(), Seen::Closed(Closed::TimedOut));
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_stopped_peer_with_too_few_buffers_is_waited_for() {
    // Its device lets it have few more than it starts with.
    let mut bench = Bench::faked(Service::Rc, |card| card.completions = 300);
    let links: Vec<_> =
        (0..40).map(|token| bench.timed_link(token, Some(Duration::from_millis(500)))).collect();
    (0..10).for_each(|_| [&mut bench.a, &mut bench.b].into_iter().for_each(Side::poll));
    bench.thread = None;
    let (start, mut sent) = (Instant::now(), 0);
    wait_until(|| {
        sent += links.iter().filter(|(a, _)| try_send(a, b"short")).count();
        bench.a.poll();
        start.elapsed() > Duration::from_millis(1500)
    });
    assert!(bench.a.seen.is_empty() && bench.fabric().not_ready > 0, "{:?}", bench.a.seen);
    (0..sent).for_each(|_| assert_eq!(bench.b.next(), Seen::Message(b"short".into())));
}

#[test]
fn a_link_with_no_timeout_outlasts_a_pause() {
    for service in SERVICES {
        let mut bench = Bench::new(service);
        let ((a, _b), start) = (bench.timed_link(0, None), Instant::now());
        bench.fabric().hung = true;
        bench.a.send(&a, &[1; 1000]);
        wait_until(|| start.elapsed() > Duration::from_secs(1));
        bench.fabric().hung = false;
        bench.fabric().run();
        assert_eq!(bench.b.next(), Seen::Message(vec![1; 1000]));
    }
}

#[test]
fn a_queue_pair_is_destroyed_only_after_its_last_wqe_event() {
    let mut bench = Bench::new(Service::Rc);
    bench.fabric().withholds_last_wqe = true;
    bench.exchange(1, 10);
    bench.a.linger();
    bench.b.linger();
    std::thread::sleep(Duration::from_millis(200));
    let events: Vec<_> = bench.fabric().pairs.values().map(|pair| (pair.card, pair.object)).collect();
    assert_eq!(events.len(), 2);
    bench.fabric().last_wqes = events;
    wait_until(|| bench.fabric().pairs.is_empty());
}
