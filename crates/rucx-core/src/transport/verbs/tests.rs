//! RDMA links for the conformance suite, on the fabric in memory that `rucx-verbs` has for its own tests.

#[path = "../../../../rucx-verbs/tests/verbs/fake/mod.rs"]
#[allow(
    unsafe_code,
    dead_code,
    unreachable_pub,
    unused_imports,
    reason = "it is written for another crate's tests"
)]
mod fake;

use std::sync::Arc;
use std::time::Duration;

use rucx_verbs::{Options, Port, Service};

use self::fake::Card;
use super::{Devices, NewLink, WorkerIfaces};
use crate::testing::model::Dice;
use crate::transport::{self, Doorbell};

pub(super) fn ports() -> Vec<Arc<Port>> {
    let (library, _) = fake::install(vec![Card::infiniband("a", 1), Card::infiniband("b", 2)]);
    rucx_verbs::discover(library, &Options::default(), |_, _| true).unwrap().ports
}

fn link_ends(doorbells: &[Arc<Doorbell>; 2], service: Service) -> [transport::NewLink; 2] {
    // The cache is the whole process's, and its own tests count what it holds.
    let devices = Devices::new(ports(), false);
    let open = |side: usize| {
        devices.iface(&WorkerIfaces::default(), &doorbells[side], &devices.ports[side], service)
    };
    let [here, there] = [0, 1].map(|side| open(side).unwrap().open().unwrap());
    let timeout = Some(Duration::from_secs(60));
    there.connect(&here.address(), false, timeout).unwrap();
    here.connect(&there.address(), true, timeout).unwrap();
    [(here, 1), (there, 0)].map(|(raw, port)| {
        let (peer, devices) = (*devices.ports[usize::from(port)].address(), devices.clone());
        transport::NewLink::Verbs(NewLink { raw, devices, context: 1, port, peer, timeout, failover: false })
    })
}

pub(crate) fn rc(doorbells: &[Arc<Doorbell>; 2], _: &mut Dice) -> [transport::NewLink; 2] {
    link_ends(doorbells, Service::Rc)
}

pub(crate) fn ud(doorbells: &[Arc<Doorbell>; 2], _: &mut Dice) -> [transport::NewLink; 2] {
    link_ends(doorbells, Service::Ud)
}

pub(crate) fn ud_with_rc(doorbells: &[Arc<Doorbell>; 2], _: &mut Dice) -> [transport::NewLink; 2] {
    link_ends(doorbells, Service::UdWithRc)
}
