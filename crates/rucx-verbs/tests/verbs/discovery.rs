//! Finding ports on hardware that surprises.

use std::sync::Arc;
use std::task::Waker;

use rucx_verbs::ffi::*;
use rucx_verbs::{Discovery, Error, Fabric, Iface, Options, Port, Service};

use crate::fake::{self, Card};

fn discover(cards: Vec<Card>, options: &Options) -> Discovery {
    rucx_verbs::discover(fake::install(cards).0, options, |_, _| true).unwrap()
}

fn port_of(card: Card, options: &Options) -> Result<Arc<Port>, String> {
    let mut survey = discover(vec![card], options);
    survey.ports.pop().ok_or_else(|| survey.skipped[0].1.to_string())
}

fn usual_port(card: Card) -> Arc<Port> {
    port_of(card, &Options::default()).unwrap()
}

fn speed_of(active_width: u8, active_speed: u8, active_speed_ex: u32) -> (String, Option<u64>) {
    let card = Card::infiniband("mlx5_0", 1);
    let port = ibv_port_attr { active_width, active_speed, active_speed_ex, ..card.port };
    let speed = usual_port(Card { port, ..card }).speed();
    (speed.to_string(), speed.megabits())
}

#[test]
fn a_split_hdr100_cable_is_two_lanes_of_fifty_gigabits() {
    assert_eq!(speed_of(16, 64, 0), ("2X HDR".into(), Some(100_000)));
}

#[test]
fn every_width_and_speed_through_xdr_is_known() {
    let speeds = [
        (1, 2_500),
        (2, 5_000),
        (4, 10_000),
        (8, 10_000),
        (16, 14_000),
        (32, 25_000),
        (64, 50_000),
        (128, 100_000),
    ];
    for (width, lanes) in [(1, 1), (16, 2), (2, 4), (4, 8), (8, 12)] {
        speeds.iter().for_each(|&(code, rate)| assert_eq!(speed_of(width, code, 0).1, Some(lanes * rate)));
        // XDR does not fit the old field, which says NDR.
        assert_eq!(speed_of(width, 128, 256), (format!("{lanes}X XDR"), Some(lanes * 200_000)));
    }
}

#[test]
fn an_unknown_width_or_speed_is_a_note_on_a_working_port() {
    assert_eq!(speed_of(32, 128, 512), ("unknown width code 32, unknown speed code 512".into(), None));
}

#[test]
fn a_failing_device_is_skipped_with_its_call_and_errno_while_the_others_work() {
    for call in ["ibv_open_device", "ibv_alloc_pd", "ibv_query_port", "ibv_create_cq", "ibv_create_qp"] {
        let broken = Card { failing: (call, libc::EINVAL), ..Card::infiniband("mlx5_0", 1) };
        let (library, fabric) = fake::install(vec![broken, Card::infiniband("mlx5_1", 2)]);
        let found = rucx_verbs::discover(library, &Options::default(), |_, _| true).unwrap();
        assert_eq!(found.ports.iter().map(|port| port.name()).collect::<Vec<_>>(), ["mlx5_1:1"]);
        let [(name, error)] = &found.skipped[..] else { panic!("{:?}", found.skipped) };
        assert!(name.starts_with("mlx5_0"));
        assert_eq!(error.to_string(), format!("{call} failed: Invalid argument (os error 22)"));
        drop(found);
        assert_eq!(fabric.lock().unwrap().live, 0, "{call} left objects behind");
    }
}

#[test]
fn an_address_tells_its_speed_closely_enough_to_rank_and_share_by() {
    let at = |active_width, active_speed| {
        let card = Card::infiniband("mlx5_0", 1);
        *usual_port(Card { port: ibv_port_attr { active_width, active_speed, ..card.port }, ..card })
            .address()
    };
    for (port, megabits) in
        [(at(1, 32), 25_000), (at(2, 16), 56_000), (at(2, 128), 400_000), (at(32, 128), 1_000)]
    {
        let told = port.megabits_to(&at(8, 128));
        assert!(told.abs_diff(megabits) <= megabits / 20, "{told} for {megabits}");
    }
}

#[test]
fn a_device_that_is_not_wanted_is_not_opened() {
    let broken = Card { failing: ("ibv_open_device", libc::EIO), ..Card::infiniband("mlx5_0", 1) };
    let library = fake::install(vec![broken, Card::infiniband("mlx5_1", 2)]).0;
    let found = rucx_verbs::discover(library, &Options::default(), |device, _| device == "mlx5_1").unwrap();
    assert_eq!((found.ports.len(), found.skipped.len()), (1, 0));
}

#[test]
fn a_port_that_cannot_be_used_says_why() {
    let card = Card::infiniband("mlx5_0", 1);
    let reason = |card| port_of(card, &Options::default()).err().unwrap();
    let in_state = |state| Card { port: ibv_port_attr { state, ..card.port }, ..card.clone() };
    assert!(reason(in_state(IBV_PORT_DOWN)).contains("cable"));
    assert!(reason(in_state(IBV_PORT_INIT)).contains("subnet manager"));
    assert!(reason(Card { transport: IBV_TRANSPORT_IWARP, ..card.clone() }).contains("iWARP"));
    assert!(reason(Card::roce("mlx5_0", &[])).contains("no GID"));
}

#[test]
fn a_device_without_shared_receive_queues_still_offers_datagrams() {
    let port =
        usual_port(Card { failing: ("ibv_create_srq", libc::EOPNOTSUPP), ..Card::infiniband("efa_0", 1) });
    assert_eq!(
        port.supports(Service::Rc),
        Err(Error::Call { name: "ibv_create_srq", errno: libc::EOPNOTSUPP })
    );
    assert!(Iface::new(&port, Service::Ud, 8, Waker::noop().clone()).is_ok());
}

#[test]
fn too_little_locked_memory_is_an_error_that_names_ulimit() {
    let port = usual_port(Card { locked_memory: 16 << 10, ..Card::infiniband("mlx5_0", 1) });
    for service in [Service::Rc, Service::Ud] {
        let error = Iface::new(&port, service, 256, Waker::noop().clone()).err().unwrap().to_string();
        assert!(
            error.starts_with("ibv_reg_mr failed: Cannot allocate memory") && error.contains("`ulimit -l`"),
            "{error}"
        );
    }
}

#[test]
fn roce_uses_the_gid_that_reaches_farthest_unless_told_otherwise() {
    let (v1, v2) = (IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2);
    let gids = [
        ("::ffff:192.0.2.1", v1),
        ("fe80::1", v2),
        ("::ffff:169.254.0.1", v2),
        ("2001:db8::1", v2),
        ("::ffff:192.0.2.1", v2),
        ("::ffff:192.0.2.2", v2),
    ];
    for (count, index) in [(1, 0), (2, 1), (3, 2), (4, 3), (6, 4)] {
        let port = usual_port(Card::roce("mlx5_0", &gids[..count]));
        assert_eq!(
            (port.gid_index(), port.fabric()),
            (index, if index == 0 { Fabric::RoceV1 } else { Fabric::RoceV2 })
        );
    }
    let mut options = Options::default();
    options.gid_index = Some(1);
    assert_eq!(port_of(Card::roce("mlx5_0", &gids), &options).unwrap().address().to_string(), "GID fe80::1");
    options.gid_index = Some(7);
    assert!(port_of(Card::roce("mlx5_0", &gids), &options).err().unwrap().contains("entry 7"));
}

#[test]
fn the_partition_is_the_first_with_full_membership_unless_told_otherwise() {
    let card = Card { partitions: vec![0, 0x7fff, 0x8012, 0x0034], ..Card::infiniband("mlx5_0", 1) };
    let mut options = Options::default();
    assert_eq!(port_of(card.clone(), &options).unwrap().partition_key(), 0x8012);
    options.partition_key = Some(0x8034);
    assert_eq!(port_of(card.clone(), &options).unwrap().partition_key(), 0x0034);
    options.partition_key = Some(0x56);
    assert!(port_of(card, &options).err().unwrap().contains("partition 0x0056"));
}

#[test]
fn ports_pair_only_within_one_fabric_partition_and_ip_version() {
    let in_partition = |key| Card { partitions: vec![key], ..Card::infiniband("mlx5_0", 1) };
    let at = |ip| Card::roce("mlx5_0", &[(ip, IBV_GID_TYPE_ROCE_V2)]);
    let affinity = |a, b| usual_port(a).address().affinity(usual_port(b).address());
    assert!(affinity(in_partition(0x8001), in_partition(0x0001)).is_some());
    assert!(affinity(in_partition(0x0001), in_partition(0x0001)).is_none());
    assert!(affinity(in_partition(0x8001), in_partition(0x8002)).is_none());
    assert!(affinity(in_partition(0xffff), at("fe80::1")).is_none());
    assert!(affinity(at("::ffff:192.0.2.1"), at("2001:db8::1")).is_none());
    assert!(
        affinity(at("::ffff:192.0.2.1"), at("::ffff:192.0.2.200"))
            > affinity(at("::ffff:192.0.2.1"), at("::ffff:192.0.3.1"))
    );
}

#[test]
fn routes_carry_the_service_level_and_traffic_class_and_are_global_only_where_needed() {
    let mut options = Options::default();
    (options.service_level, options.traffic_class, options.mtu) = (3, Some(96), Some(600));
    let local = Card::infiniband("b", 2);
    let distant = Card { gids: vec![("fec0::2".parse().unwrap(), IBV_GID_TYPE_IB)], ..local.clone() };
    let demanding =
        Card { port: ibv_port_attr { flags: IBV_QPF_GRH_REQUIRED, ..local.port }, ..local.clone() };
    for (peer, global) in [(local, 0), (distant, 1), (demanding, 1)] {
        for service in [Service::Rc, Service::Ud] {
            let (library, fabric) = fake::install(vec![Card::infiniband("a", 1), peer.clone()]);
            let ports = rucx_verbs::discover(library, &options, |_, _| true).unwrap().ports;
            let [a, b] = [0, 1].map(|side| {
                Iface::new(&ports[side], service, 8, Waker::noop().clone()).unwrap().open().unwrap()
            });
            a.connect(&b.address(), false, None).unwrap();
            let route = fabric.lock().unwrap().routes[0];
            assert_eq!((route.dlid, route.sl, route.grh.traffic_class, route.is_global), (2, 3, 96, global));
            assert_eq!(ports[0].mtu(), 512);
        }
    }
}
