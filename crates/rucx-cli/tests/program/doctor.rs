//! `rucx doctor`, where no namespace is needed. `tests/doctor/run` has the broken networks and sandboxes.

use std::process::Command;

use crate::rig::{Judge, PROGRAM, Running, bare, cuda_double, rucx};

#[track_caller]
fn finds(command: &mut Command, expected: i32, findings: &[&str]) {
    let (status, out, errors) = command.ending();
    assert_eq!((status, errors.lines().count()), (Some(expected), expected as usize), "{out}{errors}");
    let out = out.split_whitespace().collect::<Vec<_>>().join(" ");
    findings.iter().for_each(|finding| assert!(out.contains(finding), "no {finding:?} in: {out}"));
}

#[test]
fn tries_the_transports_and_the_gpus() {
    let driver = cuda_double();
    let report = rucx("doctor --json").env("LD_LIBRARY_PATH", driver.path()).json();
    assert_eq!(report["ok"], true);
    for subject in ["shared memory", "cross-memory access", "tcp/lo", "gpu0"] {
        let finding = report["findings"].as_array().unwrap().iter().find(|found| found["subject"] == subject);
        // A busy machine makes a path slow enough for a warning.
        assert!(
            finding.is_some_and(|found| found["verdict"] == "ok" || found["mend"].is_string()),
            "{report}"
        );
    }
}

#[test]
fn settings_that_stop_everything_are_broken() {
    finds(
        rucx("doctor").env("UCX_RNDV_THRESH", "big"),
        1,
        &["BROKEN settings: RNDV_THRESH", "cost: ", "mend: "],
    );
    let findings = ["BROKEN settings: with TLS=tcp (", "mend: export RUCX_TLS=all RUCX_NET_DEVICES=all"];
    finds(rucx("doctor").env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "eht0"), 1, &findings);
}

#[test]
fn what_only_limits_a_job_is_a_warning() {
    let mut doctor = bare("sh");
    doctor
        .args(["-c", "ulimit -n 200 && exec \"$0\" doctor", PROGRAM])
        .env("RUCX_TSL", "tcp")
        .env("UCX_TLS", "mm");
    let findings = [
        "warning descriptors: ",
        "mend: add `* - nofile 65536`",
        "warning settings: RUCX_TSL",
        "- cross-memory access: TLS rules it out",
    ];
    finds(&mut doctor, 0, &findings);
}

#[test]
fn shows_each_path_to_a_server_and_the_choice() {
    let (mut server, address) = Running::listening(&mut rucx("doctor"));
    finds(&mut rucx(&format!("doctor {address}")), 0, &[" shm: ", " tcp/lo -> lo: ", " chosen: shm"]);
    assert_eq!(server.end().0, Some(0));
}

#[test]
fn hosts_that_share_no_transport_are_broken() {
    let (mut server, address) = Running::listening(rucx("doctor").env("UCX_TLS", "tcp"));
    let findings = ["- shm: the other side has no shm", "- tcp/lo: this side has no tcp", "BROKEN chosen: "];
    finds(rucx(&format!("doctor {address}")).env("UCX_TLS", "sm"), 1, &findings);
    assert_eq!(server.end().0, Some(1));
}
