//! `rucx info`.

use serde_json::Value;

use crate::rig::{Judge, PROGRAM, bare, cuda_double, rucx};

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|item| item["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {list}"))
}

fn device<'a>(info: &'a Value, transport: &str, name: &str) -> &'a Value {
    named(&named(&info["transports"], transport)["devices"], name)
}

#[test]
fn lists_the_devices() {
    let info = rucx("info --json").json();
    let loopback = device(&info, "tcp", "lo");
    assert_eq!((&loopback["unusable"], &loopback["details"][0]), (&Value::Null, &"127.0.0.1/8".into()));
    assert_eq!(device(&info, "shm", "memory")["unusable"], Value::Null);
    let text = rucx("info").succeeds();
    assert!(text.contains("\nshm: ") && text.contains("127.0.0.1/8"), "{text}");
    assert_eq!(text, rucx("info -d").succeeds());
}

#[test]
fn names_the_setting_that_rules_a_device_out() {
    let info = rucx("info --json").env("UCX_TLS", "tcp").env("RUCX_NET_DEVICES", "^lo").json();
    assert_eq!(
        device(&info, "shm", "memory")["unusable"],
        "TLS=tcp (environment variable UCX_TLS) rules it out"
    );
    let why = "NET_DEVICES=^lo (environment variable RUCX_NET_DEVICES) rules it out";
    assert_eq!(device(&info, "tcp", "lo")["unusable"], why);
}

#[test]
fn lists_the_gpus() {
    let driver = cuda_double();
    let info = rucx("info --json").env("LD_LIBRARY_PATH", driver.path()).json();
    assert_eq!(device(&info, "cuda", "gpu0")["unusable"], Value::Null);
    let info = rucx("info --json").env("LD_LIBRARY_PATH", driver.path()).env("UCX_TLS", "^cuda").json();
    assert_eq!(
        device(&info, "cuda", "gpu0")["unusable"],
        "TLS=^cuda (environment variable UCX_TLS) rules it out"
    );
}

#[test]
fn shows_each_setting_with_its_source_but_never_the_secret() {
    let set = [
        ("UCX_RNDV_THRESH", "8k"),
        ("RUCX_SECRET", "sesame"),
        ("UCX_ZCOPY_THRESH", "1"),
        ("RUCX_TSL", "tcp"),
    ];
    let info = rucx("info -c --json").envs(set).json();
    let threshold = named(&info["settings"], "RNDV_THRESH");
    assert_eq!([&threshold["value"], &threshold["source"]], ["8k", "environment variable UCX_RNDV_THRESH"]);
    assert_eq!(named(&info["ignored"], "ZCOPY_THRESH")["value"], "1");
    assert!(
        info["warnings"][0].as_str().unwrap().contains("RUCX_TLS") && !info.to_string().contains("sesame")
    );

    // The text can be kept as a `ucx.conf`.
    let (text, folder) = (rucx("info -c").envs(set).succeeds(), tempfile::TempDir::new().unwrap());
    assert!(!text.contains("sesame"));
    std::fs::write(folder.path().join("ucx.conf"), text).unwrap();
    let again = rucx("info -c --json").current_dir(&folder).json();
    assert_eq!(
        [&named(&again["settings"], "RNDV_THRESH")["value"], &named(&again["settings"], "SECRET")["value"]],
        ["8k", ""]
    );
    assert_eq!(again["warnings"], Value::Array(Vec::new()));
}

#[test]
fn shows_the_version_even_under_bad_settings() {
    let text = rucx("info -v").env("UCX_TLS", "nonsense").succeeds();
    assert!(text.starts_with(concat!("# rucx version: ", env!("CARGO_PKG_VERSION"))), "{text}");
    rucx("info").env("UCX_TLS", "nonsense").fails(1, "UCX_TLS");
}

#[test]
fn reads_the_files_of_the_tree_that_its_library_is_installed_in() {
    let tree = tempfile::TempDir::new().unwrap();
    let place = |path: &str| {
        let path = tree.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    // A file that this process had open for writing could not be run while another test forks.
    bare("cp").arg(PROGRAM).arg(place("bin/rucx")).succeeds();
    std::fs::write(place("lib/rucx/libucp.so.0"), "").unwrap();
    std::fs::write(place("etc/ucx/ucx.conf"), "UCX_NUM_EPS=1\nUCX_IB_SL=1").unwrap();
    std::fs::write(place("lib/etc/ucx/ucx.conf"), "UCX_IB_SL=2").unwrap();
    std::os::unix::fs::symlink(place("bin/rucx"), place("links/to/rucx")).unwrap();

    let mut commands = [bare(place("bin/rucx")), bare(place("links/to/rucx")), bare("rucx"), bare(PROGRAM)];
    commands[2].env("PATH", place("bin"));
    commands[3].env("RUCX_LIBRARY", place("lib/rucx/libucp.so.0"));
    for command in &mut commands {
        let info = command.args(["info", "-c", "--json"]).json();
        assert_eq!(["NUM_EPS", "IB_SL"].map(|name| &named(&info["settings"], name)["value"]), ["1", "2"]);
    }
}

#[test]
fn output_beyond_the_limit_on_file_size_is_an_error() {
    let folder = tempfile::TempDir::new().unwrap();
    let script = "ulimit -f 1 && exec \"$0\" info -c >out";
    bare("sh").args(["-c", script, PROGRAM]).current_dir(&folder).fails(1, "File too large");
}
