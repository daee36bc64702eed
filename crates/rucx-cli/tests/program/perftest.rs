//! `rucx perftest`. It checks its own data, so a test that ends well has moved the right bytes.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::rig::{Judge, Running, cuda_double, eventually, next_line, rucx};

const MESSAGES: &str = "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_am_lat ucp_am_bw stream_lat stream_bw";
const ACCESSES: &str = "ucp_put_lat ucp_put_bw ucp_get";
const ATOMICS: &str = "ucp_add ucp_fadd ucp_swap ucp_cswap";

fn batch(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

fn column<'a>(rows: &'a Value, name: &str) -> Vec<&'a Value> {
    rows.as_array().unwrap().iter().map(|row| &row[name]).collect()
}

/// Runs each test with each of the variations, over both transports.
fn run_all(tests: &str, variations: &[&str]) {
    run_with(&mut rucx("perftest"), tests, variations);
}

fn run_with(perftest: &mut Command, tests: &str, variations: &[&str]) {
    let tests: Vec<_> = tests.split(' ').map(|test| format!("{test} -t {test}")).collect();
    let variations: Vec<_> =
        variations.iter().map(|flags| format!("{} {flags}", flags.replace(['-', ' '], "_"))).collect();
    let files = [batch(&tests.join("\n")), batch(&variations.join("\n"))];
    let rows = perftest
        .args("--json -n 12 -w 3 -b".split(' '))
        .arg(files[0].path())
        .arg("-b")
        .arg(files[1].path())
        .json();
    let count = tests.len() * variations.len();
    assert_eq!(column(&rows, "path"), [vec!["shm"; count], vec!["tcp/lo"; count]].concat());
    for row in rows.as_array().unwrap() {
        let name = row["name"].as_str().unwrap();
        let per_iteration = (1 + u64::from(name.contains("_lat/"))) * (1 + u64::from(name.contains("_T_2")));
        assert_eq!(row["operations"], 12 * per_iteration, "{row}");
    }
}

#[test]
fn every_test_runs_at_every_kind_of_size() {
    run_all(&format!("{MESSAGES} {ACCESSES}"), &["-s 1", "-s 20000", "-s 300001"]);
    run_all("tag_lat ucp_am_bw ucp_put_bw ucp_get", &["-s 0"]);
    run_all(ATOMICS, &["-s 4", "-s 8"]);
}

#[test]
fn the_flags_of_ucx_perftest_work() {
    let common = ["-E sleep -e", "-O 5", "-T 2", "-T 2 -M multi", "-T 2 -M multi -E sleep"];
    run_all("tag_lat tag_bw ucp_am_lat stream_bw ucp_put_lat ucp_get ucp_swap ucp_cswap", &common);
    run_all(
        "tag_bw ucp_am_lat stream_lat ucp_put_bw ucp_get",
        &["-D iov -s 3,5,70000", "-D contig,iov -s 1k:16"],
    );
    run_all("tag_lat tag_sync_bw", &["-C", "-U", "-U -C -s 300000"]);
}

#[test]
fn buffers_may_be_on_a_gpu() {
    let (driver, tests) =
        (cuda_double(), "tag_lat tag_bw ucp_am_bw stream_lat ucp_put_lat ucp_put_bw ucp_get");
    let memories = ["-m cuda", "-m cuda -s 300k", "-m host,cuda -s 20k", "-m cuda-managed,host"];
    run_with(rucx("perftest").env("LD_LIBRARY_PATH", driver.path()), tests, &memories);
}

#[test]
fn asking_for_a_gpu_that_is_not_there_names_the_driver() {
    for memories in ["cuda", "host,cuda"] {
        rucx(&format!("perftest -m {memories}"))
            .env("CUDA_VISIBLE_DEVICES", "")
            .fails(1, "the CUDA driver is missing");
    }
}

#[test]
fn without_flags_it_prints_latency_rate_and_bandwidth_for_both_transports() {
    let table = rucx("perftest").succeeds();
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["test", "path", "size", "median", "99%", "rate", "bandwidth"]);
    let expected = ["shm", "tcp/lo"]
        .map(|path| [["tag_lat", path, "8", "B"], ["tag_bw", path, "8", "B"], ["tag_bw", path, "1", "MiB"]]);
    assert_eq!(rows[1..].iter().map(|row| &row[..4]).collect::<Vec<_>>(), expected.as_flattened());
}

#[test]
fn the_figures_of_a_row_agree_with_each_other() {
    let csv = rucx("perftest -v -f -t tag_lat -s 1k -n 50 -c 0").env("UCX_TLS", "tcp").succeeds();
    let [header, row] =
        csv.lines().map(|line| line.split(',').collect::<Vec<_>>()).collect::<Vec<_>>().try_into().unwrap();
    let json = rucx("perftest --json -n 1 -w 0").json();
    let mut names = header.clone();
    names.sort_unstable();
    assert!(json[0].as_object().unwrap().keys().eq(names));

    assert_eq!(row[..5], ["tag_lat", "tag_lat", "tcp/lo", "1024", "100"]);
    let [seconds, median, p99, rate, bandwidth] = [5, 6, 7, 8, 9].map(|at| row[at].parse::<f64>().unwrap());
    assert!(
        (rate * seconds / 100.0 - 1.0).abs() < 0.01 && (bandwidth / rate / 1024.0 - 1.0).abs() < 0.01,
        "{csv}"
    );
    assert!(0.0 < median && median <= p99 && median * 50.0 <= seconds * 1.01e6, "{csv}");
}

#[test]
fn a_sweep_is_drawn() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("plot.svg");
    let rows = rucx("perftest --json -n 5 -w 1 --sweep=256:1k --plot").arg(&path).json();
    assert_eq!(column(&rows, "size"), [256, 512, 1024].repeat(4));
    let svg = fs::read_to_string(path).unwrap();
    for text in ["<svg", "Median latency", "Bandwidth", "tag_lat, shm", "tag_bw, tcp/lo", "1 KiB"] {
        assert!(svg.contains(text), "{text} is not in {svg}");
    }
}

#[test]
fn a_batch_file_may_have_comments_and_comes_before_the_command_line() {
    let file = batch("\u{feff}# A remark.\r\n\r\na,\"b\" -t tag_bw -s 16 # Another.\r\nplain -t ucp_get");
    let csv = rucx("perftest --csv -s 32 -n 3 -w 0 -b").arg(file.path()).env("UCX_TLS", "sm").succeeds();
    assert!(
        csv.contains("\n\"a,\"\"b\"\"\",tag_bw,shm,16,3,") && csv.contains("\nplain,ucp_get,shm,32,3,"),
        "{csv}"
    );
}

#[test]
fn a_server_runs_what_its_client_asks_for() {
    for (transports, path) in [("all", "shm"), ("sm", "shm"), ("tcp", "tcp/lo")] {
        let (mut server, address) = Running::listening(rucx("perftest").env("UCX_TLS", transports));
        let rows =
            rucx(&format!("perftest {address} --json -n 20 -w 2 -T 2")).env("UCX_TLS", transports).json();
        assert_eq!(column(&rows, "path"), [path; 3]);
        assert_eq!(server.end(), (Some(0), "serving 127.0.0.1\n".to_owned()));
    }
}

#[test]
fn a_server_with_a_secret_waits_for_a_client_that_has_it() {
    let (mut server, address) = Running::listening(rucx("perftest").env("RUCX_SECRET", "sesame"));
    let client = || rucx(&format!("perftest {address} -n 1 -w 0"));
    client().fails(1, "SECRET");
    client().env("RUCX_SECRET", "sesame").succeeds();
    assert_eq!(server.end().0, Some(0));
}

#[test]
fn a_failure_of_the_server_reaches_the_client() {
    let (mut server, address) = Running::listening(&mut rucx("perftest -c 1023"));
    rucx(&format!("perftest {address}")).fails(1, "on the other side: cannot run on CPU 1023");
    assert_eq!(server.end().0, Some(1));
}

#[test]
fn each_mistake_gets_one_line() {
    for (flags, status, words) in [
        ("--jsno", 2, "'--json'"),
        ("-t tag_lt", 2, "'tag_lat'"),
        ("-x tcp", 2, "-x is not supported: choose devices and transports with"),
        ("-s 8x", 2, "not a size"),
        ("-s 8:0", 2, "pieces"),
        ("-n 0", 2, "--iterations"),
        ("-D iov,zcopy", 2, "contig, iov"),
        ("--sweep=1M:8", 2, "must rise"),
        ("--listen -t tag_bw", 2, "cannot be used with"),
        ("localhost:http", 1, "neither a host nor"),
        ("--sweep -s 8", 1, "takes no -s"),
        ("-t ucp_fadd -s 16", 1, "4 or 8"),
        ("-t ucp_add -m cuda", 1, "only on host memory"),
        ("-t ucp_get -C", 1, "tag tests"),
        ("-s 100000G", 1, "exceed this host's memory"),
        ("-c 1023", 1, "cannot run on CPU 1023"),
        ("-b /no/file", 1, "cannot read /no/file"),
        ("-b /dev/null", 1, "names no test"),
        ("--plot /no/plot.svg", 1, "cannot write /no/plot.svg"),
        ("--plot /no/plot.png", 1, "draws SVG"),
    ] {
        rucx(&format!("perftest {flags}")).fails(status, words);
    }
    rucx("perftset").fails(2, "'perftest'");
    rucx("perftest -b").arg(batch("one -t tag_bw\ntwo -z").path()).fails(1, ":2: ucx_perftest's -z");
    rucx("perftest").env("UCX_TLS", "self").fails(1, "no path to another process");
    rucx("perftest").env("UCX_PEER_TIMEOUT", "soon").fails(1, "PEER_TIMEOUT");
    rucx("perftest -n 1").stdout(File::create("/dev/full").unwrap()).fails(1, "No space left");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = format!("127.0.0.1 -p {}", taken.local_addr().unwrap().port());
    rucx(&format!("perftest {place} --listen")).fails(1, "in use");
    rucx(&format!("perftest {place}")).env("RUCX_CONNECT_TIMEOUT", "200ms").fails(1, "no answer");
}

/// Starts a run whose second test never ends, and returns once its first is over.
fn endless(flags: &str) -> Running {
    let file = batch("short -n 1\nendless -n 1000000000000");
    let mut client =
        Running::new(rucx(&format!("perftest {flags} -t tag_lat -w 0 -E sleep -b")).arg(file.path()));
    next_line(client.0.stdout.as_mut().unwrap());
    client
}

fn child_of(parent: &Running) -> Pid {
    let is_child = |stat: String| {
        stat.rsplit(") ").next().unwrap().split(' ').nth(1) == Some(&parent.0.id().to_string())
    };
    let mut pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Pid::from_raw(
        pids.find(|pid| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(is_child)).unwrap(),
    )
    .unwrap()
}

#[test]
fn no_process_outlives_the_other() {
    let mut parent = endless("");
    let child = child_of(&parent).as_raw_nonzero();
    kill_process(Pid::from_child(&parent.0), Signal::TERM).unwrap();
    assert_eq!(parent.end(), (None, String::new()));
    eventually(|| {
        fs::read_to_string(format!("/proc/{child}/stat"))
            .map_or(Some(()), |stat| stat.contains(") Z ").then_some(()))
    });

    let mut parent = endless("");
    kill_process(child_of(&parent), Signal::KILL).unwrap();
    let (status, errors) = parent.end();
    assert_eq!((status, errors.lines().count()), (Some(1), 1), "{errors}");
}

#[test]
fn either_host_notices_that_the_other_has_vanished() {
    for kills_server in [false, true] {
        let (server, address) = Running::listening(&mut rucx("perftest"));
        let client = endless(&address);
        let (victim, mut survivor) = if kills_server { (server, client) } else { (client, server) };
        drop(victim);
        let (status, errors) = survivor.end();
        assert_eq!((status, errors.matches("rucx: ").count()), (Some(1), 1), "{errors}");
    }
}
