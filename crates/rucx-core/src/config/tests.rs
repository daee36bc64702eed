//! Values, names and precedence. `tests/settings.rs` has what needs a real environment.

mod typed;

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::load::Assignment;
use super::*;

fn with(name: &str, value: &str) -> Config {
    Config::default().with(name, value).unwrap()
}

fn refusal(name: &str, value: &str) -> String {
    let error = Config::default().with(name, value).expect_err(value);
    assert_eq!(error.kind(), ErrorKind::InvalidSetting);
    error.to_string()
}

/// The settings under the prefix `MPI`, given a `ucx.conf` and then `NAME=value` variables.
fn loaded(text: impl AsRef<[u8]>, variables: &[&str]) -> Result<Config> {
    let mut config = Config::default();
    let mut assignments = file::parse(text.as_ref(), "ucx.conf".as_ref(), &mut config.warnings)?;
    assignments.extend(variables.iter().map(|variable| {
        let (name, value) = variable.split_once('=').unwrap();
        Assignment { name: name.into(), value: value.into(), source: Source::Variable(name.into()) }
    }));
    config.apply("MPI", assignments).map(|()| config)
}

fn manual() -> String {
    std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md")).unwrap()
}

#[test]
fn the_file_in_the_manual_loads() {
    let config =
        loaded(manual().split("```").find_map(|block| block.strip_prefix("ini")).unwrap(), &[]).unwrap();
    assert!(config.warnings.is_empty() && !config.net_devices.allows("docker0"));
    assert_eq!(config.peer_timeout, Duration::from_secs(60));
}

#[test]
fn the_manual_has_the_table_of_the_code() {
    let rows = TABLE.iter().map(|Definition { name, default, help, takes, .. }| {
        let default = if default.is_empty() { "none".to_owned() } else { format!("`{default}`") };
        format!("| `{name}` | {default} | {help} | {takes} |\n")
    });
    let table: String = rows.collect();
    assert!(manual().contains(&format!("--- |\n{table}\n")), "docs/settings.md needs:\n{table}");
}

fn thresholds(text: &str) -> (Option<usize>, Option<usize>) {
    let Thresholds { intra, inter } = with("RNDV_THRESH", text).rendezvous_thresholds;
    (intra, inter)
}

#[test]
fn each_rendezvous_threshold_keeps_its_own_value() {
    assert_eq!(thresholds("intra:8k,inter:64k"), (Some(8 << 10), Some(64 << 10)));
    assert_eq!(thresholds("intra:8k,inter:auto"), (Some(8 << 10), None));
    assert_eq!(thresholds("inter:1m,4k"), (Some(4 << 10), Some(1 << 20)));
    for text in ["intra:1 k inter:2k", "intra:1k; inter:2k;", "'intra:1k','inter:2k'", "inter=2k,\tintra=1k"]
    {
        assert_eq!(thresholds(text), (Some(1024), Some(2048)), "{text}");
    }
    assert_eq!(thresholds("inter:inf"), (None, Some(usize::MAX)));
}

#[test]
fn sizes_take_the_spellings_of_ucx() {
    let inf = Some(usize::MAX);
    for (text, expected) in [
        ("0", Some(0)),
        ("100b", Some(100)),
        ("8k", Some(8192)),
        (" 8 KB ", Some(8192)),
        ("2GiB", Some(2 << 30)),
        ("1.5G", Some(3 << 29)),
        (".25 kb", Some(256)),
        ("INF", inf),
        ("-1", inf),
        ("99999999999999999999999t", inf),
        ("Auto", None),
        ("1k,intra:inf,inter:inf", inf),
        ("intra:auto,inter:auto", None),
    ] {
        assert_eq!(thresholds(text), (expected, expected), "{text}");
    }
    for text in ["k", "8x", "-5", "-1.5k", "8.192", "1,5k", "8,192", "8inf", "near:1k", ","] {
        assert!(refusal("RNDV_THRESH", text).contains("it takes a size"));
    }
    assert_eq!(Config::default().max_unexpected, 128 << 20);
    assert_eq!(with("MAX_UNEXPECTED", "inf").max_unexpected, usize::MAX);
}

#[test]
fn times_are_above_zero_and_fit_an_instant() {
    for (text, millis) in [("3", 3000), ("2.5S", 2500), ("500ms", 500), ("1m", 60_000), ("1e6us", 1000)] {
        assert_eq!(with("PEER_TIMEOUT", text).peer_timeout, Duration::from_millis(millis), "{text}");
    }
    for text in ["inf", "1e300"] {
        let time = with("CONNECT_TIMEOUT", text).connect_timeout;
        assert!(time.as_secs() > 365 * 86_400 && Instant::now().checked_add(4 * time).is_some());
    }
    for text in ["0", "-1s", "nan", "nan s", "0.1ns", "2,5s", "soon"] {
        assert!(refusal("PEER_TIMEOUT", text).contains("above zero"));
    }
}

#[test]
fn ports_counts_and_switches_are_parsed() {
    assert_eq!(Config::default().tcp_ports, None);
    assert_eq!(with("TCP_PORT_RANGE", "5000").tcp_ports, Some(5000..=5000));
    assert_eq!(with("PORT_RANGE", "0-9").tcp_ports, Some(1..=9));
    for text in ["9-8", "70000", "1-", "any"] {
        assert!(refusal("TCP_PORT_RANGE", text).contains("a range"));
    }
    assert_eq!(with("MAX_RNDV_LANES", "0").max_rails, 1);
    assert_eq!(with("NUM_EPS", "64").expected_endpoints, Some(64));
    assert!(with("STATS", "Yes").stats && !with("STATS", "off").stats);
}

#[test]
fn every_log_level_of_ucx_has_one_of_ours() {
    let levels = "FATAL ERROR WARN DIAG INFO DEBUG TRACE REQ DATA ASYNC FUNC POLL".split(' ');
    let ours: Vec<_> = levels.map(|level| with("LOG_LEVEL", level).log_level.to_string()).collect();
    assert_eq!(ours.join(" "), "off error warn info info debug trace trace trace trace trace trace");
}

#[test]
fn transports_go_by_the_names_of_ucx() {
    for (text, expected) in [
        ("all", "self shm cma tcp rc ud cuda_copy cuda_ipc"),
        ("SM, Self", "self shm cma"),
        ("mm", "shm"),
        ("\\posix,knem", "shm cma"),
        ("rc_x,ud:aux,gdr_copy", "rc"),
        ("dc_mlx5", "rc ud"),
        ("ib,cuda,rocm,ugni", "rc ud cuda_copy cuda_ipc"),
        ("rocm", ""),
        ("^shm,cuda,ud,ud:aux", "self tcp rc"),
        ("^posix,sysv,ib,cuda_ipc", "self cma tcp cuda_copy"),
        ("^xpmem,knem,sysv,dc,gdr_copy,ud:aux", "self shm cma tcp rc ud cuda_copy cuda_ipc"),
    ] {
        let config = with("TLS", text);
        let Transports { loopback, shm, cma, tcp, rc, ud, device_copy, device_ipc } = config.transports;
        let flags = [loopback, shm, cma, tcp, rc, ud, device_copy, device_ipc];
        let names = "self shm cma tcp rc ud cuda_copy cuda_ipc".split(' ').zip(flags);
        let on: Vec<_> = names.filter_map(|(name, on)| on.then_some(name)).collect();
        assert_eq!((on.join(" ").as_str(), config.warnings()), (expected, &[][..]), "{text}");
    }
}

#[test]
fn an_unknown_transport_is_a_warning_beside_a_known_one_and_an_error_alone() {
    assert!(with("TLS", "shm,tpc").warnings()[0].ends_with("no transport \"tpc\"; the nearest is tcp"));
    assert!(refusal("TLS", "tpc").contains("`tcp`"));
}

#[test]
fn devices_are_chosen_by_name_pattern_and_range() {
    let devices = ["lo", "eth0", "eth1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1"];
    for (text, expected) in [
        ("ALL", "lo eth0 eth1 mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("lo, mlx5_1", "lo mlx5_1:1 mlx5_1:2"),
        ("mlx5_1:2", "mlx5_1:2"),
        ("eth*", "eth0 eth1"),
        ("^eth?,mlx5_1", "lo mlx5_10:1"),
        ("^lo,^eth*,^*:1", "mlx5_1:2"),
        ("mlx5_[8-11]:1", "mlx5_10:1"),
        ("*_[0-2]:[2-3]", "mlx5_1:2"),
    ] {
        let filter = with("NET_DEVICES", text).net_devices;
        let allowed: Vec<_> = devices.into_iter().filter(|device| filter.allows(device)).collect();
        assert_eq!((allowed.join(" ").as_str(), filter.is_restricted()), (expected, text != "ALL"));
    }
}

#[test]
fn settings_that_only_ucx_has_are_remembered() {
    let of_clients = "AF_PRIO MEMTYPE_COPY_ENABLE SOCKADDR_TLS_PRIORITY ADDRESS_VERSION MAX_RMA_RAILS \
                      MAX_COMPONENT_MDS IB_PCI_RELAXED_ORDERING RC_GDA_NUM_CHANNELS CUDA_COPY_MAX_REG_RATIO";
    for name in of_clients.split_whitespace() {
        let config = with(&format!("ucx_{name}"), "x");
        assert_eq!(config.get(name), Some("x"));
        assert_eq!(config.ignored().map(|setting| setting.name).collect::<Vec<_>>(), [name]);
    }
}

#[test]
fn rdma_settings_take_the_values_that_ucx_does() {
    let variables = ["UCX_GID_INDEX=3", "UCX_IB_PKEY=0x8001", "UCX_SL=15", "UCX_IB_TRAFFIC_CLASS=106"];
    let config =
        loaded("UCX_PATH_MTU=1024\nUCX_RC_TIMEOUT=50ms\nUCX_ATOMIC_MODE=device", &variables).unwrap();
    assert_eq!((config.gid_index, config.partition_key), (Some(3), Some(0x8001)));
    assert_eq!(
        (config.service_level, config.traffic_class, config.path_mtu),
        (Some(15), Some(106), Some(1024))
    );
    assert_eq!((config.retry_timeout, config.device_atomics), (Some(Duration::from_millis(50)), Some(true)));
    assert_eq!(with("IB_PATH_MTU", "default").path_mtu, None);
    for (name, value) in
        [("IB_SL", "16"), ("IB_GID_INDEX", "256"), ("IB_PKEY", "0x18001"), ("IB_PATH_MTU", "1500")]
    {
        assert!(refusal(name, value).contains(name));
    }
}

#[test]
fn an_unknown_name_is_refused_with_the_nearest() {
    assert!(refusal("NO_SUCH_SETTING", "1").contains("no setting \"NO_SUCH_SETTING\""));
    for (name, nearest) in [
        ("rucx_tsl", "TLS"),
        ("TCP_PORT_RNGE", "TCP_PORT_RANGE"),
        ("RNDV_THRESHOLD", "RNDV_THRESH"),
        ("MEMTYPE_CACH", "MEMTYPE_CACHE"),
    ] {
        assert!(refusal(name, "1").ends_with(&format!("the nearest is {nearest}")), "{name}");
    }
}

#[test]
fn a_bad_value_changes_nothing_and_an_empty_one_restores_the_default() {
    let mut config = with("MAX_RNDV_RAILS", "2");
    assert!(config.set("MAX_RNDV_RAILS", "many").is_err());
    assert_eq!((config.max_rails, config.get("MAX_RNDV_RAILS")), (2, Some("2")));
    config.set("MAX_RNDV_RAILS", "").unwrap();
    assert_eq!((config.max_rails, config.get("MAX_RNDV_RAILS")), (4, Some("4")));
}

#[test]
fn the_secret_is_never_shown() {
    let text = "RUCX_SECRET hunter2\nRUCX_SECRET hunter2==\nRUCX_SECRT=hunter2\nRUCX_SECRET='hunter2 #1'";
    let config = loaded(text, &[]).unwrap();
    assert_eq!((config.secret.as_deref(), config.get("secret")), (Some("hunter2 #1"), Some(MASK)));
    let shown = format!("{config:?} {:?} {:?}", config.settings().collect::<Vec<_>>(), config.warnings());
    assert!(config.warnings().len() == 3 && !shown.to_lowercase().contains("hunter"), "{shown}");
    assert!(!refusal("SECRET", "hunter\u{fffd}").contains("hunter"));
}

#[test]
fn the_environment_beats_files_a_prefix_none_and_rucx_ucx() {
    let strongest_first = ["MPI_RUCX_NUM_EPS=0", "MPI_UCX_NUM_EPS=1", "RUCX_NUM_EPS=2", "UCX_NUM_EPS=3"];
    for first in 0..=4 {
        let config = loaded("MPI_RUCX_NUM_EPS=9\nMPI_RUCX_NUM_EPS=4", &strongest_first[first..]).unwrap();
        assert_eq!(config.expected_endpoints, Some(first));
    }
    assert_eq!(loaded("", &["OSHMEM_UCX_NUM_EPS=1"]).unwrap().expected_endpoints, None);
    assert_eq!(loaded("", &["UCX_MAX_RNDV_RAILS=1", "UCX_MAX_RNDV_LANES=2"]).unwrap().max_rails, 1);
}

#[test]
fn a_bad_value_names_its_source_unless_it_is_overridden() {
    let error = |text, variables| loaded(text, variables).unwrap_err().to_string();
    assert_eq!(error("\nUCX_STATS=7", &[]), "STATS (ucx.conf:2) cannot be \"7\": it takes `y` or `n`");
    assert!(error("", &["MPI_UCX_STATS=7"]).contains("environment variable MPI_UCX_STATS"));
    assert!(loaded("UCX_STATS=7", &["UCX_STATS=y"]).unwrap().stats);
}

#[test]
fn rdma_settings_take_the_words_of_ucx_for_no_value_and_no_wait() {
    for unset in ["inf", "INF", "-1", "auto"] {
        let variables =
            ["IB_GID_INDEX", "IB_SL", "IB_TRAFFIC_CLASS"].map(|name| format!("RUCX_{name}={unset}"));
        let config = loaded(variables.join("\n"), &[]).unwrap();
        assert_eq!((config.gid_index, config.service_level, config.traffic_class), (None, None, None));
        assert_eq!(config.warnings, [""; 0]);
    }
    let wait = |text| with("RC_TIMEOUT", text).retry_timeout.unwrap();
    assert_eq!([wait("0"), wait("0.00us"), wait("-1")], [Duration::ZERO, Duration::ZERO, wait("inf")]);
    assert_eq!(wait("1000000.00us"), Duration::from_secs(1));
}

#[test]
fn a_bad_value_that_ucx_runs_with_means_the_same_under_its_name_and_gets_a_warning() {
    for (name, value, meaning) in [
        ("RNDV_THRESH", "8kbytes", "8k"),
        ("RNDV_THRESH", "8,192", "192"),
        ("RNDV_THRESH", "-5", "inf"),
        ("RNDV_THRESH", "1k,inter:2mbyte,4k", "intra:4k,inter:2m"),
        ("MAX_RNDV_RAILS", "2.0", "2"),
        ("MAX_RNDV_RAILS", "-3", "inf"),
        ("NUM_EPS", "64 ranks", "64"),
        ("NUM_EPS", "-2", "auto"),
        ("TCP_PORT_RANGE", "4000-4100,5000", "4000-4100"),
        ("TCP_PORT_RANGE", "70000", "0"),
        ("IB_GID_INDEX", "3.0", "3"),
        ("IB_GID_INDEX", "256", "auto"),
        ("IB_SL", "16", "auto"),
        ("IB_TRAFFIC_CLASS", "106 (dscp 26)", "106"),
        ("IB_PKEY", "0x7fffh", "0x7fff"),
        ("RC_TIMEOUT", "5msecs", "5ms"),
        ("RC_TIMEOUT", "-3s", "auto"),
        ("LOG_LEVEL", "verbose", "warn"),
    ] {
        let mut modified = Config::default();
        modified.set_for_ucp(name, value).unwrap();
        for config in [loaded("", &[&format!("UCX_{name}={value}")]).unwrap(), modified] {
            assert_eq!(config.get(name), Some(meaning), "{name}={value}");
            assert!(matches!(config.warnings(), [warning] if warning.contains(value)), "{name}={value}");
        }
        assert!(loaded("", &[&format!("RUCX_{name}={value}")]).is_err(), "{name}={value}");
    }
    for variable in ["UCX_RNDV_THRESH=8x", "UCX_NUM_EPS=many", "UCX_IB_PKEY=key", "UCX_RC_TIMEOUT=soon"] {
        assert!(loaded("", &[variable]).is_err(), "{variable}");
    }
}

#[test]
fn only_likely_mistakes_get_a_warning() {
    for (variable, ending) in [
        ("RUCX_LOGLEVEL=info", "the nearest is RUCX_LOG_LEVEL"),
        ("RUCX_TCP_PORTS=1-2", "the nearest is RUCX_TCP_PORT_RANGE"),
        ("UCX_NET_DEVICE=lo", "the nearest is UCX_NET_DEVICES"),
        ("RUCX_SECRET=", "listeners require no secret"),
    ] {
        let config = loaded("", &[variable]).unwrap();
        assert!(matches!(config.warnings(), [warning] if warning.ends_with(ending)), "{:?}", config.warnings);
    }
    let harmless = ["RUCX_TEST_SEED=1", "RUCX_LIBRARY=x", "UCX_HOME=/opt", "UCX_IB_SL=1", "PATH=/bin"];
    assert_eq!(loaded("", &harmless).unwrap().warnings, [""; 0]);
}

#[test]
fn a_file_is_read_as_people_write_it() {
    let text = "\u{feff}UCX_TLS = tcp ; why\r\n# UCX_STATS=y\r\n\r\n\texport ucx_num_eps=\"7\" # why\r\n\
                UCX_NET_DEVICES: mlx5_0:1\rRUCX_SOCKET_DIR=/run/a#b";
    let config = loaded(text, &[]).unwrap();
    assert_eq!((config.get("TLS"), config.get("NET_DEVICES")), (Some("tcp"), Some("mlx5_0:1")));
    assert_eq!((config.stats, config.expected_endpoints), (false, Some(7)));
    assert_eq!((config.socket_dir, config.warnings), (Some("/run/a#b".into()), vec![]));
}

#[test]
fn a_section_applies_until_one_of_its_conditions_fails() {
    let text = "[other]\nCPU model=Abacus\nCPU vendor=*\nUCX_STATS=y\n[any]\nProduct name=*\nUCX_NUM_EPS=7";
    let config = loaded(text, &[]).unwrap();
    assert_eq!((config.stats, config.expected_endpoints), (false, Some(7)));
}

#[test]
fn processors_go_by_the_names_of_ucx() {
    let named = |text: &str| machine::vendor_and_model(&text.lines().map(String::from).collect::<Vec<_>>());
    assert_eq!(named("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1"), ("AMD", "Milan"));
    assert_eq!(named("CPU implementer\t: 0x41\nCPU part\t: 0xd4f"), ("Nvidia", "Grace"));
}

proptest! {
    #[test]
    fn any_value_is_taken_or_refused_by_name(value in "([-0-9^,:.*é \\[\\]\\\\]|[;“”']|inf|k|m|s|e|tcp|intra|0x){0,9}") {
        for Definition { name, .. } in TABLE {
            let taken_for_ucp = Config::default().set_for_ucp(name, &value).is_ok();
            match Config::default().with(name, &value) {
                Ok(config) => {
                    prop_assert!(taken_for_ucp);
                    prop_assert!(config.net_devices.is_restricted() || config.net_devices.allows("é1é:2"));
                }
                Err(error) => prop_assert!(error.to_string().starts_with(name)),
            }
        }
    }
}
