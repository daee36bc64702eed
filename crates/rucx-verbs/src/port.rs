//! Finds the ports that work, and for each the GID, partition and MTU to use.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::address::{FULL_MEMBER, Fabric, PortAddress};
use crate::device::Device;
use crate::ffi::*;
use crate::queue::{AddressHandles, CompletionQueue, QueuePair, SharedReceiveQueue};
use crate::{Error, Result, Speed};

/// The class that lossless RoCE set-ups use by convention: DSCP 26, with ECN.
const LOSSLESS_CLASS: u8 = 106;

/// Choices that apply to every port.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The entry of the GID table to use, instead of the most routable one.
    pub gid_index: Option<u8>,
    /// The partition to use, instead of the first. Its membership bit is ignored.
    pub partition_key: Option<u16>,
    /// The InfiniBand service level, 0 to 15.
    pub service_level: u8,
    /// The traffic class of routed packets, instead of the host's. On RoCE v2 it holds the DSCP in its upper six bits.
    pub traffic_class: Option<u8>,
    /// The most bytes in a packet, if that should be fewer than the port allows.
    pub mtu: Option<usize>,
    /// How long a connection waits before it retransmits a packet, instead of a share of its time-out.
    pub retry_timeout: Option<Duration>,
}

/// How a link carries its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// A reliable connection, `rc`: a queue pair for each link, and remote memory.
    Rc,
    /// Unreliable datagrams, `ud`: one queue pair for all links, made reliable by us.
    Ud,
    /// Messages as with `Ud`. A bounded number of links at a time also get a connection, for remote memory.
    UdWithRc,
}

/// A port that is up, and on which datagram queues can be made.
pub struct Port {
    pub(crate) device: Arc<Device>,
    pub(crate) number: u8,
    pub(crate) options: Options,
    pub(crate) address: PortAddress,
    pub(crate) partition_index: u16,
    pub(crate) longest_transfer: usize,
    pub(crate) handles: AddressHandles,
    traffic_class: u8,
    name: String,
    gid_index: u8,
    fabric: Fabric,
    speed: Speed,
    connections: Result<()>,
}

/// What [`discover`] found.
#[derive(Default)]
#[non_exhaustive]
pub struct Discovery {
    /// The ports that work, in the order of their names.
    pub ports: Vec<Arc<Port>>,
    /// The name of each device or port that does not, and why.
    pub skipped: Vec<(String, Error)>,
}

/// Tries every port that `wanted` accepts. It is asked about a device, before that is opened,
/// with no port number. One device's failure never affects another.
pub fn discover(
    library: Library,
    options: &Options,
    wanted: impl Fn(&str, Option<u8>) -> bool,
) -> Result<Discovery> {
    let mut found = Discovery::default();
    let mut devices = Device::open_all(library, |name| wanted(name, None))?;
    devices.sort_by(|a, b| a.0.cmp(&b.0));
    for (name, device) in devices {
        let Ok(device) = device.map_err(|error| found.skipped.push((name.clone(), error))) else { continue };
        for number in (1..=device.attributes.phys_port_cnt).filter(|&number| wanted(&name, Some(number))) {
            match Port::open(&device, number, options) {
                Ok(port) => found.ports.push(Arc::new(port)),
                Err(error) => found.skipped.push((format!("{name}:{number}"), error)),
            }
        }
    }
    Ok(found)
}

impl Port {
    fn open(device: &Arc<Device>, number: u8, options: &Options) -> Result<Self> {
        let attributes = device.query_port(number)?;
        check_state(&attributes)?;
        let ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
        let (gid_index, gid, gid_type) = choose_gid(device, number, &attributes, options)?;
        let fabric = match gid_type {
            _ if !ethernet => Fabric::InfiniBand,
            IBV_GID_TYPE_ROCE_V2 => Fabric::RoceV2,
            _ => Fabric::RoceV1,
        };
        let (partition_index, partition) = match ethernet {
            true => (0, u16::MAX),
            false => choose_partition(device, number, &attributes, options)?,
        };
        let allowed_mtu = options.mtu.map_or(IBV_MTU_4096, |bytes| (bytes / 128).max(2).ilog2());
        let speed = Speed::new(&attributes);
        let is_global = ethernet || attributes.lid == 0 || attributes.flags & IBV_QPF_GRH_REQUIRED != 0;
        let traffic_class = options.traffic_class.unwrap_or_else(|| {
            let path = format!("/sys/class/infiniband/{}/tc/{number}/traffic_class", device.name());
            usual_class(fabric, &std::fs::read_to_string(path).unwrap_or_default())
        });
        let mut port = Self {
            device: device.clone(),
            number,
            options: options.clone(),
            address: PortAddress {
                gid,
                lid: attributes.lid.into(),
                partition: partition.into(),
                fabric: fabric as u8,
                mtu: attributes.active_mtu.min(allowed_mtu).clamp(IBV_MTU_256, IBV_MTU_4096) as u8,
                read_depth: device.attributes.max_qp_rd_atom.clamp(0, 16) as u8,
                traits: PortAddress::traits(is_global, speed.megabits().unwrap_or(0)),
            },
            partition_index,
            longest_transfer: attributes.max_msg_sz.clamp(crate::MAX_MESSAGE as u32, 1 << 30) as usize,
            handles: AddressHandles::default(),
            traffic_class,
            name: format!("{}:{number}", device.name()),
            gid_index,
            fabric,
            speed,
            connections: Ok(()),
        };
        // What a device claims and what it does can differ, so make one of everything.
        let completions = CompletionQueue::new(device, 4)?;
        port.connections = SharedReceiveQueue::new(device, 1)
            .and_then(|receives| QueuePair::connection(&port, &completions, &receives, 1))
            .map(drop);
        QueuePair::datagram(&port, &completions, 1, 1)?;
        Ok(port)
    }

    /// Its name, such as `mlx5_0:1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// What peers send to.
    pub fn address(&self) -> &PortAddress {
        &self.address
    }

    /// The kind of network that it is on.
    pub fn fabric(&self) -> Fabric {
        self.fabric
    }

    /// Its width and speed.
    pub fn speed(&self) -> Speed {
        self.speed
    }

    /// The entry of the GID table in use.
    pub fn gid_index(&self) -> u8 {
        self.gid_index
    }

    /// The key of the partition in use.
    pub fn partition_key(&self) -> u16 {
        self.address.partition.get()
    }

    /// The most bytes in one packet.
    pub fn mtu(&self) -> usize {
        self.address.packet_size(&self.address)
    }

    /// Whether `service` works here, or else why not.
    pub fn supports(&self, service: Service) -> Result<()> {
        match service {
            Service::Rc | Service::UdWithRc => self.connections.clone(),
            Service::Ud => Ok(()),
        }
    }

    /// The traffic class of its routed packets.
    pub fn traffic_class(&self) -> u8 {
        self.traffic_class
    }

    /// Fails if the port has gone down since it was found.
    pub fn check_active(&self) -> Result<()> {
        self.device.handle_events();
        if self.device.has_lost_port.load(Relaxed) {
            check_state(&self.device.query_port(self.number)?)
        } else {
            Ok(())
        }
    }

    /// Whether every send must be signalled, and may complete out of order. EFA is like that, and has no connections.
    pub(crate) fn is_unordered(&self) -> bool {
        self.connections.is_err()
    }

    pub(crate) fn route_to(&self, peer: &PortAddress) -> ibv_ah_attr {
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid(peer.gid),
                flow_label: 0,
                sgid_index: self.gid_index,
                hop_limit: u8::MAX,
                traffic_class: self.traffic_class,
            },
            dlid: peer.lid.get(),
            sl: self.options.service_level,
            is_global: self.address.needs_global_route(peer).into(),
            port_num: self.number,
            ..Default::default()
        }
    }
}

fn check_state(attributes: &ibv_port_attr) -> Result<()> {
    let reason = match attributes.state {
        IBV_PORT_DOWN => "the port is down; check its cable",
        IBV_PORT_INIT | IBV_PORT_ARMED => "the port is not active; is a subnet manager running?",
        _ => return Ok(()),
    };
    Err(Error::Unusable(reason.into()))
}

/// The class to use unless told otherwise. `configured` is the port's `traffic_class` file, which NVIDIA's driver has.
fn usual_class(fabric: Fabric, configured: &str) -> u8 {
    let global = configured.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok());
    if fabric == Fabric::RoceV2 { global.unwrap_or(LOSSLESS_CLASS) } else { 0 }
}

/// Returns the index, value and type of the first among the most routable GIDs.
fn choose_gid(
    device: &Device,
    port: u8,
    attributes: &ibv_port_attr,
    options: &Options,
) -> Result<(u8, [u8; 16], u32)> {
    let candidates = match options.gid_index {
        Some(index) => index..=index,
        None if attributes.link_layer == IBV_LINK_LAYER_ETHERNET => {
            0..=(attributes.gid_tbl_len - 1).clamp(0, 255) as u8
        }
        None => 0..=0,
    };
    let entries =
        candidates.filter_map(|index| device.query_gid(port, index).map(|(gid, kind)| (index, gid, kind)));
    let drawbacks = |&(_, gid, kind): &(u8, [u8; 16], u32)| {
        let ip = Ipv6Addr::from(gid);
        let link_local = ip.to_ipv4_mapped().map_or(ip.is_unicast_link_local(), |ip| ip.is_link_local());
        (kind != IBV_GID_TYPE_ROCE_V2, link_local, ip.to_ipv4_mapped().is_none())
    };
    entries.min_by_key(drawbacks).ok_or_else(|| {
        Error::Unusable(match options.gid_index {
            Some(index) => format!("entry {index} of its GID table is empty; change IB_GID_INDEX"),
            None => "it has no GID; give its network interface an address, in this network namespace".into(),
        })
    })
}

/// Returns the index and key of the first allowed partition, preferring full membership.
fn choose_partition(
    device: &Device,
    port: u8,
    attributes: &ibv_port_attr,
    options: &Options,
) -> Result<(u16, u16)> {
    let allowed = |key: u16| {
        key & !FULL_MEMBER != 0
            && options.partition_key.is_none_or(|wanted| (wanted ^ key) & !FULL_MEMBER == 0)
    };
    let entries = || {
        let table = (0..attributes.pkey_tbl_len)
            .filter_map(|index| Some((index, device.query_partition(port, index)?)));
        table.filter(|&(_, key)| allowed(key))
    };
    entries().find(|(_, key)| key & FULL_MEMBER != 0).or_else(|| entries().next()).ok_or_else(|| {
        Error::Unusable(match options.partition_key {
            Some(key) => format!("it is not in partition {key:#06x}; change IB_PKEY"),
            None => "it is in no partition; check the subnet manager".into(),
        })
    })
}

#[test]
fn roce_v2_takes_the_class_of_the_host_or_else_the_lossless_one() {
    assert_eq!(usual_class(Fabric::RoceV2, "Global tclass=160\ntclass=8,dst_ip=192.0.2.1\n"), 160);
    assert_eq!(usual_class(Fabric::RoceV2, "Global tclass=0\n"), 0);
    assert_eq!(usual_class(Fabric::RoceV2, "tclass=8,dst_ip=192.0.2.1\n"), 106);
    assert_eq!(usual_class(Fabric::RoceV2, ""), 106);
    assert_eq!(usual_class(Fabric::InfiniBand, "Global tclass=160\n"), 0);
}
