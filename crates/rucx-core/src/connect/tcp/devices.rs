//! This host's interfaces, and what is known of each for ranking paths.

use std::fmt;
use std::net::IpAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::Result;
use crate::sys::interfaces::Interface;
use crate::sys::topology::{Distance, Place};

/// How the names begin of interfaces that mostly lead to containers and guests of this host.
const VIRTUAL: [&str; 16] = [
    "docker",
    "veth",
    "br-",
    "virbr",
    "vnet",
    "vmnet",
    "vboxnet",
    "cni",
    "cali",
    "lxc",
    "lxdbr",
    "incusbr",
    "podman",
    "kube-",
    "nodelocaldns",
    "dummy",
];

/// An interface's speed, as an index into [`Speed::MEGABITS`]. It fits five bits of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Speed(pub u8);

impl Speed {
    const MEGABITS: [u64; 18] = [
        0, 1, 10, 100, 1000, 2500, 5000, 10_000, 20_000, 25_000, 40_000, 50_000, 56_000, 100_000, 200_000,
        400_000, 800_000, 1_600_000,
    ];
    pub const UNKNOWN: Self = Self(0);
    /// That of a tunnel, or of an interface that seems to lead to no other host, whatever its driver reports.
    pub const LAST_RESORT: Self = Self(1);
    pub const LOOPBACK: Self = Self(Self::MEGABITS.len() as u8);

    fn of(megabits: u64) -> Self {
        Self(Self::MEGABITS.partition_point(|&known| known <= megabits) as u8 - 1)
    }

    /// The speed of a path between two interfaces.
    pub fn with(self, other: Self) -> Self {
        if self == Self::UNKNOWN || other == Self::UNKNOWN {
            Self(self.0.max(other.0))
        } else {
            Self(self.0.min(other.0))
        }
    }

    /// Virtual machines' drivers report none, and are seldom slower than this takes them to be.
    pub fn megabits(self) -> u64 {
        if self == Self::UNKNOWN {
            1000
        } else {
            Self::MEGABITS.get(usize::from(self.0)).map_or(u64::MAX, |known| *known)
        }
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UNKNOWN => f.write_str("no reported speed"),
            Self::LAST_RESORT => f.write_str("a virtual interface"),
            _ if self.megabits() == u64::MAX => f.write_str("loopback"),
            _ => write!(f, "{} Gb/s", self.megabits() as f64 / 1000.0),
        }
    }
}

/// One address of an interface that is up.
pub(crate) struct Device {
    interface: Interface,
    /// A driver can take milliseconds to tell its speed, so it is asked only when there is a choice.
    qualities: OnceLock<(Speed, Distance)>,
}

impl Deref for Device {
    type Target = Interface;

    fn deref(&self) -> &Interface {
        &self.interface
    }
}

impl Device {
    pub fn all() -> Result<Vec<Self>> {
        let working = Interface::all()?.into_iter().filter(|interface| interface.is_up);
        Ok(working.map(|interface| Self { interface, qualities: OnceLock::new() }).collect())
    }

    /// The kernel's name for the interface. An address may have a label of its own, such as `eth0:1`.
    pub fn link_name(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |(name, _)| name)
    }

    fn in_sysfs(&self, entry: &str) -> PathBuf {
        ["/sys/class/net", self.link_name(), entry].iter().collect()
    }

    pub fn is_virtual(&self) -> bool {
        VIRTUAL.iter().any(|prefix| self.name.starts_with(prefix))
    }

    /// Whether what arrives at it goes to a bridge, and never to its own addresses.
    pub fn is_bridge_port(&self) -> bool {
        self.in_sysfs("brport").exists()
    }

    pub fn qualities(&self) -> (Speed, Distance) {
        *self.qualities.get_or_init(|| {
            if self.ip.is_loopback() {
                return (Speed::LOOPBACK, Distance::Unknown);
            }
            if self.is_virtual() || self.in_sysfs("tun_flags").exists() {
                return (Speed::LAST_RESORT, Distance::Unknown);
            }
            let distance = Place::of_device(self.in_sysfs("device")).distance(&Place::of_process());
            (self.speed().map_or(Speed::UNKNOWN, Speed::of), distance)
        })
    }
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

#[test]
fn a_path_is_as_fast_as_its_slower_end_that_is_known() {
    let [slow, odd, fast] = [1000, 12_345, 100_000].map(Speed::of);
    let paths = [slow.with(fast), fast.with(odd), Speed::UNKNOWN.with(fast), fast.with(Speed::LAST_RESORT)];
    assert_eq!(
        paths.map(|speed| speed.to_string()),
        ["1 Gb/s", "10 Gb/s", "100 Gb/s", "a virtual interface"]
    );
    assert!(Speed::of(u64::MAX).megabits() < Speed::LOOPBACK.megabits());
}
