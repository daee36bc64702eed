//! The table of settings. To add one, write its entry here and its row in `docs/settings.md`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::{DeviceFilter, Encryption, Given, Thresholds, Transports, syntax};

/// A row of the table.
pub(super) struct Definition {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    pub takes: &'static str,
    /// Parses a value into the setting's field, which a bad value leaves alone.
    pub assign: fn(&mut Config, &str) -> Option<()>,
}

impl Definition {
    pub fn of(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|definition| definition.name == name)
    }
}

/// Makes [`Config`], its defaults and [`TABLE`] from entries of the form
/// `NAME = "default", SYNTAX => field: Type, "help";`.
macro_rules! settings {
    ($($name:ident = $default:literal, $syntax:ident => $field:ident: $type:ty, $help:literal;)*) => {
        /// The settings of a context.
        ///
        /// [`Config::from_env`] reads the user's, and [`Config::default`] has only the defaults.
        /// `rucx info -c` lists them all.
        #[derive(Clone)]
        pub struct Config {
            $(#[doc = $help] pub(crate) $field: $type,)*
            pub(super) given: BTreeMap<String, Given>,
            pub(super) warnings: Vec<String>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($field: (syntax::$syntax.parse)($default).expect("a default is a valid value"),)*
                    given: BTreeMap::new(),
                    warnings: Vec::new(),
                }
            }
        }

        pub(super) const TABLE: &[Definition] = &[$(Definition {
            name: stringify!($name),
            default: $default,
            help: $help,
            takes: syntax::$syntax.takes,
            assign: |config, text| (syntax::$syntax.parse)(text).map(|value| config.$field = value),
        }),*];
    };
}

settings! {
    TLS = "all", TRANSPORTS => transports: Transports,
        "The transports that may be used.";
    NET_DEVICES = "all", DEVICES => net_devices: DeviceFilter,
        "The network interfaces and RDMA ports that may be used, to listen and to connect.";
    RNDV_THRESH = "auto", THRESHOLDS => rendezvous_thresholds: Thresholds,
        "The size from which a message waits at its sender until it is received.";
    MAX_UNEXPECTED = "128M", SIZE => max_unexpected: usize,
        "How much unmatched data a worker holds before it holds senders back.";
    BACKGROUND_PROGRESS = "y", SWITCH => background_progress: bool,
        "Whether a thread moves transfers on while the program makes no call.";
    CONNECT_TIMEOUT = "10s", TIME => connect_timeout: Duration,
        "How long connecting to a peer may take. Unless it is set, C endpoints without error handling wait longer.";
    PEER_TIMEOUT = "20s", TIME => peer_timeout: Duration,
        "The silence after which a peer counts as dead. Unless it is set, C endpoints without error handling have none.";
    TCP_PORT_RANGE = "0", PORTS => tcp_ports: Option<RangeInclusive<u16>>,
        "The TCP ports on which workers accept their peers.";
    MAX_RNDV_RAILS = "4", LIMIT => max_rails: usize,
        "How many paths one large message may be spread over.";
    SOCKET_DIR = "", PATH => socket_dir: Option<PathBuf>,
        "A directory through which containers with separate network namespaces find each other's \
         shared memory.";
    NUM_EPS = "auto", ESTIMATE => expected_endpoints: Option<usize>,
        "How many endpoints to expect. From 256 on, RDMA connects on demand.";
    IB_GID_INDEX = "auto", BYTE => gid_index: Option<u8>,
        "The entry of an RDMA port's GID table to use.";
    IB_PKEY = "auto", PARTITION => partition_key: Option<u16>,
        "The InfiniBand partition to use.";
    IB_SL = "auto", SERVICE_LEVEL => service_level: Option<u8>,
        "The InfiniBand service level.";
    IB_TRAFFIC_CLASS = "auto", BYTE => traffic_class: Option<u8>,
        "The traffic class of RDMA packets. On RoCE v2 it is four times the DSCP.";
    IB_PATH_MTU = "auto", PACKET_SIZE => path_mtu: Option<usize>,
        "The most bytes in an RDMA packet.";
    RC_TIMEOUT = "auto", RETRY_TIME => retry_timeout: Option<Duration>,
        "How long a reliable connection waits before it repeats a packet. Seven such waits end it.";
    RCACHE_ENABLE = "y", ATTEMPT => registration_cache: bool,
        "Whether buffers stay registered with RDMA devices for their next transfer, where the kernel allows that.";
    ATOMIC_MODE = "guess", DOMAIN => device_atomics: Option<bool>,
        "Whether the processor or an RDMA device does the atomics on this process's regions.";
    SECRET = "", TEXT => secret: Option<String>,
        "A secret that listeners require and their clients prove, and with which TCP is encrypted. It is never printed.";
    ENCRYPTION = "auto", ENCRYPTION => encryption: Encryption,
        "Whether TCP is encrypted only with a secret, always, or never. If it is required, RDMA is not used.";
    STATS = "n", SWITCH => stats: bool,
        "Whether a worker prints its counters when it is destroyed.";
    PROTO_INFO = "n", SWITCH => proto_info: bool,
        "Whether each endpoint prints its paths, and the sizes at which its protocols change.";
    REPORT_DIR = "", PATH => report_dir: Option<PathBuf>,
        "A directory to which workers report what they have carried. `rucx run` sets it.";
    REPORT_RANKS = "16", LIMIT => reporting_ranks: usize,
        "How many of a job's ranks report there.";
    LOG_LEVEL = "warn", LEVEL => log_level: LevelFilter,
        "The least severe events that are logged.";
    LOG_FILE = "stderr", LOG_TARGET => log_file: String,
        "Where the log goes.";
}
