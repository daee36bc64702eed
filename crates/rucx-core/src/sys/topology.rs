//! Where devices and processors sit in the machine, as sysfs tells it.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

/// How far apart two [`Place`]s are. Nearer ones come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Distance {
    /// Traffic between them stays below one PCI bridge.
    SameSwitch,
    SameHostBridge,
    SameNode,
    Unknown,
    OtherNode,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    /// A device's folder, from its host bridge on, such as `pci0000:00/0000:00:01.0/0000:01:00.0`.
    pci_path: PathBuf,
    node: Option<u32>,
}

impl Place {
    /// That of the device to which a link such as `/sys/class/net/eth0/device` leads.
    pub fn of_device(link: impl AsRef<Path>) -> Self {
        let folder = fs::canonicalize(link).unwrap_or_default();
        // A virtio device lies one folder below its PCI function. A node of -1 is an unknown one.
        let node = folder.ancestors().take(2).find_map(|own| fs::read_to_string(own.join("numa_node")).ok());
        let pci_path =
            folder.iter().skip_while(|part| !part.as_encoded_bytes().starts_with(b"pci")).collect();
        Self { pci_path, node: node.and_then(|node| node.trim().parse().ok()) }
    }

    /// That of the processors which this process is bound to, if they are all in one node.
    pub fn of_process() -> Self {
        let cpus = sched_getaffinity(Some(rustix::process::getpid())).unwrap_or_default();
        let mut nodes = (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).map(node_of_cpu);
        let first = nodes.next().flatten();
        Self { pci_path: PathBuf::new(), node: first.filter(|_| nodes.all(|node| node == first)) }
    }

    pub fn distance(&self, other: &Self) -> Distance {
        let shared = self.pci_path.iter().zip(&other.pci_path).take_while(|(own, other)| own == other);
        match (shared.count(), self.node.zip(other.node)) {
            (2.., _) => Distance::SameSwitch,
            (1, _) => Distance::SameHostBridge,
            (_, Some((own, other))) if own == other => Distance::SameNode,
            (_, Some(_)) => Distance::OtherNode,
            (_, None) => Distance::Unknown,
        }
    }
}

fn node_of_cpu(cpu: usize) -> Option<u32> {
    let mut entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?.flatten();
    entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[test]
fn distance_grows_from_a_shared_switch_to_another_node() {
    let place = |path: &str, node| Place { pci_path: path.into(), node };
    let card = place("pci0000:00/0000:00:01.0/0000:01:00.0", Some(0));
    let others = [
        (place("pci0000:00/0000:00:01.0/0000:02:00.0", Some(0)), Distance::SameSwitch),
        (place("pci0000:00/0000:00:02.0/0000:03:00.0", Some(0)), Distance::SameHostBridge),
        (place("pci0000:40/0000:40:01.0", Some(0)), Distance::SameNode),
        (place("", Some(0)), Distance::SameNode),
        (Place::of_device("/no/such/device"), Distance::Unknown),
        (place("pci0000:80/0000:80:01.0", Some(1)), Distance::OtherNode),
    ];
    for (other, distance) in others {
        assert_eq!(card.distance(&other), distance, "{other:?}");
    }
}
