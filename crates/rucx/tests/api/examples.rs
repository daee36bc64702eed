//! The examples, which `cargo test` builds beside this program.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::{env, fs};

use crate::rig::*;

fn example(name: &str) -> Command {
    let path = env::current_exe().unwrap().with_file_name("../examples").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --examples`", path.display());
    let mut command = Command::new(path);
    command.env("RUCX_NET_DEVICES", "lo");
    command
}

fn output_of(command: &mut Command) -> String {
    let _watchdog = watchdog("example");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn hello_greets() {
    assert_eq!(output_of(&mut example("hello")), "hello from the child\n");
}

#[test]
fn rpc_echoes_each_call() {
    assert_eq!(output_of(&mut example("rpc")), "call 1\ncall 2\ncall 3\n");
}

#[test]
fn shutdown_answers_and_then_closes() {
    assert_eq!(output_of(&mut example("shutdown")), "ONE JOB\nclosed in good order\n");
}

#[test]
fn table_reads_squares() {
    assert_eq!(
        output_of(&mut example("table")),
        "3 squared is 9\n12 squared is 144\n999 squared is 998001\n"
    );
}

#[test]
fn transfer_copies_a_file() {
    let _watchdog = watchdog("example");
    let file =
        |name| Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("transfer-{}-{name}", process::id()));
    let (original, copy) = (file("original"), file("copy"));
    fs::write(&original, pattern(LARGE, 1)).unwrap();
    let mut receiver = example("transfer")
        .args(["receive", "127.0.0.1:0"])
        .arg(&copy)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(receiver.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.next().unwrap().replace("listening at ", "");
    output_of(example("transfer").args(["send", &address]).arg(&original));
    assert_eq!(lines.next().unwrap(), format!("received {LARGE} bytes"));
    assert!(receiver.wait().unwrap().success());
    assert!(fs::read(&copy).unwrap() == pattern(LARGE, 1));
    [original, copy].iter().for_each(|path| fs::remove_file(path).unwrap());
}
