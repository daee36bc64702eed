//! What only RDMA has. These need the four devices of `RDMA_VM_DEVICES=4 scripts/rdma-vm`, and run one at
//! a time, since they pull its cables.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rucx::{Access, Endpoint, EndpointOptions, ErrorKind, PathState, Worker};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::*;

const SERVICES: [&str; 2] = ["rc", "ud"];
const ONE_EACH: [&str; 2] = ["rxe0:1", "rxe1:1"];
const TWO_EACH: [&str; 2] = ["rxe0,rxe1", "rxe2,rxe3"];
/// Long enough for two rails.
const SIZE: usize = (1 << 20) + 3;

struct Hosts {
    to_b: Endpoint,
    to_a: Endpoint,
    a: Worker,
    b: Worker,
    _watchdog: std::sync::mpsc::Sender<()>,
}

fn workers(tls: &str, devices: [&str; 2], settings: &[(&str, &str)]) -> [Worker; 2] {
    devices.map(|devices| {
        context(&[&[("TLS", tls), ("NET_DEVICES", devices)], settings].concat()).worker().unwrap()
    })
}

impl Hosts {
    fn new(tls: &str, devices: [&str; 2], settings: &[(&str, &str)]) -> Self {
        Self::with(workers(tls, devices, settings), EndpointOptions::new)
    }

    fn with([a, b]: [Worker; 2], options: impl Fn() -> EndpointOptions) -> Self {
        let _watchdog = watchdog("RDMA");
        let to_b = a.connect_with(b.address().unwrap(), options()).unwrap();
        to_b.flush().wait().unwrap();
        let to_a = b.connect_with(a.address().unwrap(), options()).unwrap();
        to_a.flush().wait().unwrap();
        Self { to_b, to_a, a, b, _watchdog }
    }

    fn in_use(&self) -> Vec<String> {
        let paths =
            self.to_b.paths().into_iter().filter(|path| !matches!(path.state, PathState::PassedOver(_)));
        paths.map(|path| format!("{}/{}", path.transport, path.device)).collect()
    }

    #[track_caller]
    fn carry(&self, size: usize) {
        for (seed, (from, to)) in (0..).zip([(&self.to_b, &self.b), (&self.to_a, &self.a)]) {
            let receive = to.receive(1, vec![0; size]).start();
            from.send(1, pattern(size, seed)).wait().unwrap();
            assert!(receive.wait().unwrap().buffer == pattern(size, seed), "{size} bytes");
        }
    }
}

/// A change to the switch, which lasts until this is dropped.
struct Fault(String);

impl Fault {
    fn new(begin: &str, end: String) -> Self {
        shell(begin);
        Self(end)
    }

    /// The port stays up, as when a cable is pulled further on.
    fn cut(port: u8) -> Self {
        Self::lose(&format!("{port}"), 100)
    }

    fn pull(port: u8) -> Self {
        Self::new(&format!("ip link set sw{port} down"), format!("ip link set sw{port} up; sleep 1.5"))
    }

    fn lose(ports: &str, percent: u8) -> Self {
        let each = |what: &str| format!("for port in {ports}; do tc qdisc {what}; done");
        Self::new(&each(&format!("add dev sw$port root netem loss {percent}%")), each("del dev sw$port root"))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        shell(&self.0);
    }
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The packets that each device has received.
fn packets() -> [usize; 4] {
    let count = |device| {
        fs::read_to_string(format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/rcvd_pkts"))
    };
    // The kernel keeps the counts for 10 ms.
    thread::sleep(Duration::from_millis(20));
    [0, 1, 2, 3].map(|device| count(device).unwrap().trim().parse().unwrap())
}

fn packets_of(work: impl FnOnce()) -> [usize; 4] {
    let before = packets();
    work();
    let after = packets();
    std::array::from_fn(|device| after[device] - before[device])
}

/// Runs `body` on another thread with a worker of its own, while `target` makes no progress.
fn beside(target: &Worker, body: impl FnOnce(&Endpoint) + Send) {
    let address = target.address().unwrap();
    let initiate = || {
        let _watchdog = watchdog("the initiator");
        let [worker, _] = workers("rc", ONE_EACH, &[]);
        let endpoint = worker.connect(address).unwrap();
        endpoint.flush().wait().unwrap();
        body(&endpoint);
    };
    thread::scope(|scope| scope.spawn(initiate).join().unwrap());
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn the_devices_carry_the_bytes() {
    for service in SERVICES {
        let hosts = Hosts::new(service, ONE_EACH, &[]);
        assert_eq!(hosts.in_use(), [format!("{service}/rxe0:1")]);
        let [first, second, rest @ ..] = packets_of(|| hosts.carry(SIZE));
        assert!(first.min(second) > SIZE / 4096 && rest == [0; 2], "{first} and {second} packets");
    }
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn rdma_beats_tcp_and_datagrams_serve_many_endpoints() {
    let devices = ["rxe0:1,lo", "rxe1:1,lo"];
    let hosts = Hosts::new("^shm", devices, &[]);
    assert_eq!(hosts.in_use(), ["rc/rxe0:1"]);
    assert!(hosts.a.address().unwrap().as_bytes().len() <= 118, "MPICH has no room for it in a port's name");
    assert_eq!(Hosts::new("^shm", devices, &[("NUM_EPS", "1000")]).in_use(), ["ud/rxe0:1"]);
    assert_eq!(Hosts::new("all", devices, &[]).in_use(), ["shm/memory"]);
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn peers_that_share_no_rdma_path_use_tcp_or_say_why_not() {
    let (_fault, settings) = (Fault::cut(1), [("CONNECT_TIMEOUT", "3s")]);
    for service in SERVICES {
        let hosts = Hosts::new(&format!("{service},tcp"), ["rxe0:1,lo", "rxe1:1,lo"], &settings);
        assert_eq!(hosts.in_use(), ["tcp/lo"]);
        hosts.carry(SIZE);
    }
    let [a, b] = workers("rc", ONE_EACH, &settings);
    let error = error_of(a.connect(b.address().unwrap()).unwrap().flush().wait());
    assert!(error.to_string().contains("rc/rxe0:1 to GID 192.0.2.2"), "{error}");
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn workers_connect_with_no_ip_path_between_them() {
    for service in SERVICES {
        let hosts = Hosts::new(service, ["^rxe[1-3],lo,eth*,sw*", "^rxe0,rxe[2-3],lo,eth*,sw*"], &[]);
        assert_eq!(hosts.in_use(), [format!("{service}/rxe0:1")]);
        assert!(hosts.to_b.paths().iter().all(|path| path.transport != "tcp"));
        hosts.carry(SIZE);
        let Hosts { to_b, a: _a, to_a, b, .. } = hosts;
        drop((to_a, b));
        assert!(matches!(
            to_b.closed().wait().map_err(|error| error.kind()),
            Ok(()) | Err(ErrorKind::PeerLost)
        ));
    }
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn everything_arrives_once_through_five_percent_loss() {
    let _fault = Fault::lose("0 1", 5);
    for service in SERVICES {
        let hosts = Hosts::new(service, ONE_EACH, &[("RC_TIMEOUT", "70ms"), ("ATOMIC_MODE", "device")]);
        [8, 5000, 70_000, 300_000].into_iter().for_each(|size| hosts.carry(size));
        let region = hosts.b.context().allocate(50_000, Access::ReadWrite).unwrap();
        let key = region.key();
        for count in 0..60_u64 {
            hosts.to_b.send(2, count.to_le_bytes().to_vec()).detach().unwrap();
            assert_eq!(hosts.to_b.fetch_add(&key, 0, 1_u64).wait().unwrap(), count);
        }
        (0..60_u64)
            .for_each(|count| assert_eq!(*hosts.b.receive_message(2).wait().unwrap(), count.to_le_bytes()));
        let data = hosts.to_b.put(&key, 0, pattern(50_000, 3)).wait().unwrap();
        assert!(hosts.to_b.get(&key, 0, vec![0; 50_000]).wait().unwrap().buffer == data);
    }
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn a_pulled_cable_ends_busy_and_idle_endpoints_within_the_timeout() {
    let all = SERVICES.map(|service| Hosts::new(service, ONE_EACH, &[("PEER_TIMEOUT", "3s")]));
    let (_fault, start) = (Fault::pull(1), Instant::now());
    let sends = all.each_ref().map(|hosts| hosts.to_b.send_synchronous(1, vec![0; SIZE]).start());
    for (hosts, send) in all.iter().zip(sends) {
        assert_eq!([kind_of(send.wait()), kind_of(hosts.to_a.closed().wait())], [ErrorKind::TimedOut; 2]);
    }
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn two_ports_share_a_large_message() {
    for service in SERVICES {
        let hosts = Hosts::new(service, TWO_EACH, &[]);
        hosts.carry(SIZE);
        until(&[&hosts.a, &hosts.b], || {
            hosts.in_use().len() == 2 && hosts.to_a.paths()[1].state == PathState::Rail
        });
        let packets = packets_of(|| hosts.carry(2 * SIZE));
        assert!(packets.iter().all(|&count| count > SIZE / 4096 / 5), "{service}: {packets:?}");
    }
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn two_ports_share_large_puts_and_gets_which_outlast_the_loss_of_one() {
    let hosts = Hosts::new("rc", TWO_EACH, &[("PEER_TIMEOUT", "4s")]);
    // The side that starts them is not the one that dials rails.
    let region = hosts.a.context().allocate(SIZE, Access::ReadWrite).unwrap();
    let (key, mut seed) = (region.key(), 0);
    let mut put_and_get = || {
        seed += 1;
        hosts.a.progress();
        let put = hosts.to_a.put(&key, 0, pattern(SIZE, seed)).start();
        hosts.b.fence();
        hosts.to_a.put(&key, SIZE - 1, vec![seed as u8]).wait().unwrap();
        hosts.b.fence();
        let got = hosts.to_a.get(&key, 0, vec![0; SIZE]).wait().unwrap().buffer;
        assert!(got[..SIZE - 1] == put.wait().unwrap()[..SIZE - 1] && got[SIZE - 1] == seed as u8);
    };
    assert!((0..20).any(|_| packets_of(&mut put_and_get).iter().all(|&count| count > SIZE / 4096 / 3)));
    let _fault = Fault::cut(1);
    put_and_get();
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn a_large_job_brings_connections_up_for_large_messages_and_accesses_even_through_loss() {
    let _fault = Fault::lose("0 1", 2);
    let hosts = Hosts::new("ib", ONE_EACH, &[("NUM_EPS", "1000"), ("RC_TIMEOUT", "70ms")]);
    let connections = || {
        let listing = Command::new("rdma").args(["resource", "show", "qp"]).output().unwrap().stdout;
        String::from_utf8(listing).unwrap().matches("type RC").count()
    };
    hosts.carry(5000);
    let before = connections();
    hosts.carry(300_000);
    assert_eq!((hosts.in_use(), connections() - before), (vec!["ud/rxe0:1".to_owned()], 4));
    let region = hosts.b.context().allocate(50_000, Access::ReadWrite).unwrap();
    let data = hosts.to_b.put(&region.key(), 0, pattern(50_000, 3)).wait().unwrap();
    assert!(hosts.to_b.get(&region.key(), 0, vec![0; 50_000]).wait().unwrap().buffer == data);
    assert_eq!(hosts.a.counters().direct.bytes_sent, 50_000);
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn with_failover_a_pulled_cable_loses_nothing_and_repeats_no_atomic() {
    for service in SERVICES {
        let workers = workers(service, TWO_EACH, &[("PEER_TIMEOUT", "8s"), ("ATOMIC_MODE", "cpu")]);
        let hosts = Hosts::with(workers, || EndpointOptions::new().failover(true));
        let region = hosts.b.context().allocate(8, Access::ReadWrite).unwrap();
        let (key, mut fault) = (region.key(), None);
        for count in 0..40 {
            if count == 20 {
                fault = Some(Fault::pull(0));
            }
            hosts.to_b.send(2, pattern(20_000, count)).detach().unwrap();
            assert_eq!(hosts.to_b.fetch_add(&key, 0, 1_u64).wait().unwrap(), count);
        }
        (0..40)
            .for_each(|count| assert!(*hosts.b.receive_message(2).wait().unwrap() == pattern(20_000, count)));
        assert_eq!(hosts.in_use(), [format!("{service}/rxe1:1")]);
        drop(fault);
    }
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn accesses_finish_while_the_target_computes() {
    let [_, target] = workers("rc", ONE_EACH, &[("ATOMIC_MODE", "device")]);
    let region = target.context().register(vec![0; 1 << 20], Access::ReadWrite).unwrap();
    let key = region.key();
    beside(&target, |endpoint| {
        assert_eq!(endpoint.fetch_add(&key, 0, 5_u64).wait().unwrap(), 0);
        assert_eq!(endpoint.compare_and_swap(&key, 0, 5_u64, 9).wait().unwrap(), 5);
        let data = endpoint.put(&key, 8, pattern(500_000, 1)).wait().unwrap();
        endpoint.flush().wait().unwrap();
        assert!(endpoint.get(&key, 8, vec![0; 500_000]).wait().unwrap().buffer == data);
    });
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn an_offer_is_read_while_its_sender_computes() {
    let hosts = Hosts::new("rc", ONE_EACH, &[]);
    hosts.carry(8);
    let mut send = hosts.to_b.send(1, pattern(SIZE, 1)).start();
    let receive = hosts.b.receive(1, vec![0; SIZE]).start();
    until(&[&hosts.b], || receive.is_finished());
    assert!(receive.wait().unwrap().buffer == pattern(SIZE, 1));
    // The sender has yet to hear of it, but cannot take it back.
    send.cancel();
    send.wait().unwrap();
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn an_offer_that_is_taken_back_as_its_read_begins_leaves_the_receive_posted() {
    let hosts = Hosts::new("rc", ONE_EACH, &[]);
    hosts.carry(SIZE);
    let mut send = hosts.to_b.send(1, pattern(SIZE, 1)).start();
    hosts.b.probe(1).wait().unwrap();
    send.cancel();
    assert_eq!(kind_of(send.wait()), ErrorKind::Cancelled);
    let receive = hosts.b.receive(1, vec![0; SIZE]).start();
    hosts.to_b.send(1, pattern(SIZE, 2)).wait().unwrap();
    assert!(receive.wait().unwrap().buffer == pattern(SIZE, 2));
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn a_device_that_is_the_atomic_domain_does_the_atomics_of_every_path() {
    let [neighbour, target] = workers("rc,shm", ONE_EACH, &[("ATOMIC_MODE", "device")]);
    let region = target.context().allocate(16, Access::ReadWrite).unwrap();
    let (key, to_target) = (region.key(), neighbour.connect(target.address().unwrap()).unwrap());
    let (address, rounds) = (target.address().unwrap(), 40);
    let remote = || {
        let [worker, _] = workers("rc", ONE_EACH, &[]);
        let endpoint = worker.connect(address).unwrap();
        (0..rounds).for_each(|_| _ = endpoint.fetch_add(&key, 0, 1_u64).wait().unwrap());
    };
    thread::scope(|scope| {
        let remote = scope.spawn(remote);
        (0..rounds).for_each(|_| _ = to_target.fetch_add(&key, 4, 1_u32).wait().unwrap());
        until(&[&target], || remote.is_finished());
    });
    assert_eq!(to_target.swap(&key, 0, 0_u64).wait().unwrap(), rounds << 32 | rounds);
    let [.., packets, _, _] =
        packets_of(|| assert_eq!(to_target.fetch_or(&key, 12, 6_u32).wait().unwrap(), 0));
    assert!(packets > 0);
    assert_eq!(to_target.fetch_xor(&key, 8, 1_u64).wait().unwrap(), 6 << 32);
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn a_low_locked_memory_limit_gives_copies_or_an_error_that_names_it() {
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
    // Threads that start from here on lack the right to pass the limit too.
    let (mut rights, before) = (capabilities(None).unwrap(), getrlimit(Resource::Memlock));
    rights.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, rights).unwrap();
    let limit = |bytes| setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..before }).unwrap();

    limit(1 << 20);
    let hosts = Hosts::new("rc", ONE_EACH, &[]);
    hosts.carry(SIZE);
    let region = hosts.b.context().allocate(SIZE, Access::ReadWrite).unwrap();
    let data = hosts.to_b.put(&region.key(), 0, pattern(SIZE, 1)).wait().unwrap();
    assert!(hosts.to_b.get(&region.key(), 0, vec![0; SIZE]).wait().unwrap().buffer == data);

    limit(0);
    let [a, b] = workers("rc", ONE_EACH, &[]);
    let result = a.connect(b.address().unwrap()).and_then(|endpoint| endpoint.flush().wait());
    setrlimit(Resource::Memlock, before).unwrap();
    let error = error_of(result);
    assert!(error.to_string().contains("`ulimit -l`"), "{error}");
}

#[test]
#[ignore = "needs scripts/rdma-vm"]
fn required_encryption_passes_rdma_over() {
    let hosts = Hosts::new("rc,ud,tcp", ["rxe0:1,lo", "rxe1:1,lo"], &[("ENCRYPTION", "required")]);
    hosts.carry(SIZE);
    let paths = hosts.to_b.paths();
    assert!(paths[0].is_encrypted, "{paths:?}");
    assert!(
        paths.iter().any(|path| path.device == "rxe0:1" && path.reason().contains("ENCRYPTION")),
        "{paths:?}"
    );
}
