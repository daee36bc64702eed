//! `rucx run`, with an empty library. `tests/clients` and `tests/package` run real jobs on the real one.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::rig::{Judge, PROGRAM, Running, bare, next_line, rucx};

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        folder.library("libucp.so");
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn library(&self, name: &str) -> String {
        Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(self.path(name)).succeeds();
        self.path(name).display().to_string()
    }

    fn run(&self, arguments: &str) -> Command {
        let mut command = rucx(&format!("run {arguments}"));
        command.env("RUCX_LIBRARY", self.path("libucp.so")).env("HOME", self.0.path());
        command
    }
}

fn environment(command: &mut Command) -> HashMap<String, String> {
    let listing = command.succeeds();
    listing
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[test]
fn preloads_the_library_and_chooses_the_back_ends() {
    let folder = Folder::new();
    let found = environment(&mut folder.run("-- env"));
    assert_eq!(Path::new(&found["LD_PRELOAD"]), folder.path("libucp.so"));
    assert_eq!([&found["OMPI_MCA_pml"], &found["MPIR_CVAR_CH4_NETMOD"]], ["ucx", "ucx"]);
    assert_eq!(found["OMPI_MCA_mca_base_env_list"], "LD_PRELOAD;RUCX_REPORT_DIR");
    assert!(folder.run("cat /proc/self/maps").succeeds().contains(&found["LD_PRELOAD"]));
}

#[test]
fn keeps_the_users_own_choices() {
    let folder = Folder::new();
    let (own, other_ucp) = (folder.library("own.so"), folder.library("ucx/libucp.so.0"));
    let found = environment(folder.run("env").envs([
        ("LD_PRELOAD", &*format!("{other_ucp} {own}")),
        ("OMPI_MCA_pml", "ob1"),
        ("MPICH_CH4_NETMOD", "ofi"),
        ("OMPI_MCA_mca_base_env_list", "A=1;2+B"),
        ("OMPI_MCA_mca_base_env_list_delimiter", "+"),
        ("RUCX_TLS", "tcp"),
    ]));
    assert_eq!(found["LD_PRELOAD"], format!("{own}:{}", folder.path("libucp.so").display()));
    assert_eq!((&*found["OMPI_MCA_pml"], found.get("MPIR_CVAR_CH4_NETMOD")), ("ob1", None));
    assert_eq!(found["OMPI_MCA_mca_base_env_list"], "A=1;2+B+LD_PRELOAD+RUCX_TLS+RUCX_REPORT_DIR");
}

#[test]
fn running_twice_adds_nothing() {
    let folder = Folder::new();
    let [mut once, mut twice] =
        [&["env"][..], &[PROGRAM, "run", "env"]].map(|command| environment(folder.run("--").args(command)));
    assert_ne!(once.remove("RUCX_REPORT_DIR"), twice.remove("RUCX_REPORT_DIR"));
    assert_eq!(once, twice);
}

#[test]
fn open_mpi_4_gets_flags_where_it_would_refuse_the_list() {
    let folder = Folder::new();
    let launcher = folder.path("orterun");
    // Written by another process, so that no thread of ours forks while the file is open.
    let script = "#!/bin/sh\necho \"$* ${OMPI_MCA_mca_base_env_list-}\"";
    Command::new("sh").args(["-c", "echo \"$1\" >\"$0\""]).arg(&launcher).arg(script).succeeds();
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)).unwrap();
    symlink(launcher, folder.path("mpirun")).unwrap();
    let run = |arguments| folder.run(arguments).env("PATH", folder.0.path()).succeeds();
    assert_eq!(run("mpirun -x A app").trim(), "-x LD_PRELOAD -x RUCX_REPORT_DIR -x A app");
    assert_eq!(run("mpirun app").trim(), "app LD_PRELOAD;RUCX_REPORT_DIR");
}

#[test]
fn verbose_shows_the_variables_and_turns_the_log_on() {
    let folder = Folder::new();
    let (_, out, errors) = folder.run("--verbose env").ending();
    assert!(errors.contains("rucx run: OMPI_MCA_pml=ucx\n"), "{errors}");
    assert!(out.contains("RUCX_LOG_LEVEL=info\n") && out.contains("=LD_PRELOAD;RUCX_LOG_LEVEL;"), "{out}");
    assert!(!folder.run("--verbose env").env("UCX_LOG_LEVEL", "debug").succeeds().contains("RUCX_LOG_LEVEL"));
}

#[test]
fn the_exit_status_and_signals_are_the_commands() {
    let folder = Folder::new();
    for flag in ["--", "--require", "--summary"] {
        let shell = |script| {
            let mut command = folder.run(flag);
            command.args(["sh", "-c", script]);
            command
        };
        assert_eq!(shell("exit 42").ending().0, Some(42));
        assert_eq!(shell("kill -TERM $$").output().unwrap().status.signal(), Some(libc::SIGTERM));
        let mut job = Running::new(&mut shell("trap 'exit 7' USR1; echo; while sleep 0.01; do :; done"));
        next_line(job.0.stdout.as_mut().unwrap());
        rustix::process::kill_process(Pid::from_child(&job.0), Signal::USR1).unwrap();
        assert_eq!(job.end().0, Some(7));
        for traps in ["true", "trap '' PIPE INT"] {
            let masks = |launcher: &str| {
                let script = format!("{traps}; exec {launcher} grep -E 'Sig(Ign|Blk)' /proc/self/status");
                let mut shell = bare("sh");
                shell.env("RUCX_LIBRARY", folder.path("libucp.so")).env("HOME", folder.0.path());
                shell.args(["-c", &script, PROGRAM]).ending().1
            };
            assert_eq!(masks(&format!("\"$0\" run {flag}")), masks(""));
        }
    }
}

#[test]
fn says_in_one_line_that_rucx_has_carried_nothing() {
    let folder = Folder::new();
    folder.run("true").fails(0, "carried nothing for this job: no process started it");
    folder.run("--require true").fails(124, "carried nothing");
    folder.run("--require false").fails(1, "carried nothing");
    assert_eq!(fs::read_dir(folder.path(".cache/rucx")).unwrap().count(), 0);
}

#[test]
fn env_gives_a_shell_what_run_gives_a_command() {
    let folder = Folder::new();
    let list = "A=it's $(true) `true`";
    let mut shell = bare("sh");
    shell
        .args(["-c", "eval \"$(\"$0\" env)\" && env", PROGRAM])
        .env("RUCX_LIBRARY", folder.path("libucp.so"));
    let (found, run) =
        (environment(shell.env("OMPI_MCA_mca_base_env_list", list)), environment(&mut folder.run("env")));
    assert_eq!(found["OMPI_MCA_mca_base_env_list"], format!("{list};LD_PRELOAD"));
    for name in ["LD_PRELOAD", "OMPI_MCA_pml", "OMPI_MCA_osc", "MPIR_CVAR_CH4_NETMOD"] {
        assert_eq!(found[name], run[name]);
    }
}

#[test]
fn status_says_why_it_cannot_ask_a_process() {
    rucx("status 4194305").fails(1, "does not exist");
    rucx(&format!("status {}", std::process::id())).fails(1, "does not use rucx");
}

#[test]
fn finds_the_library_of_a_build_and_of_an_installation() {
    let folder = Folder::new();
    for (program, library) in
        [("release/rucx", "release/libucp.so"), ("usr/bin/rucx", "usr/lib/rucx/libucp.so.0")]
    {
        fs::hard_link(PROGRAM, folder.path(program)).unwrap();
        bare(folder.path(program)).args(["run", "true"]).fails(125, "cannot find the library");
        let library = folder.library(library);
        assert_eq!(environment(bare(folder.path(program)).args(["run", "env"]))["LD_PRELOAD"], library);
    }
}

#[test]
fn says_what_cannot_be_run_or_preloaded() {
    let folder = Folder::new();
    folder.run("no-such-command").fails(127, "cannot run no-such-command");
    folder.run("/dev/null").fails(126, "Permission denied");
    let with = |library: &str, words| folder.run("true").env("RUCX_LIBRARY", library).fails(125, words);
    with("/no/libucp.so", "cannot preload /no/libucp.so: No such file");
    with("/dev/null", "not a shared library");
    with(&folder.library("a b/libucp.so"), "a space or a colon");
}
