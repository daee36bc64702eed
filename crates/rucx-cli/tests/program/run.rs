//! `rucx run`, with an empty library. `tests/clients` and `tests/package` run real jobs on the real one.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::rig::{Judge, PROGRAM, bare, rucx};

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
        command.env("RUCX_LIBRARY", self.path("libucp.so"));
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
    assert_eq!(found["OMPI_MCA_mca_base_env_list"], "LD_PRELOAD");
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
    assert_eq!(found["OMPI_MCA_mca_base_env_list"], "A=1;2+B+LD_PRELOAD+RUCX_TLS");
}

#[test]
fn running_twice_adds_nothing() {
    let folder = Folder::new();
    let twice = environment(folder.run("--").args([PROGRAM, "run", "env"]));
    assert_eq!(twice, environment(&mut folder.run("env")));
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
    assert_eq!(run("mpirun -x A app").trim(), "-x LD_PRELOAD -x A app");
    assert_eq!(run("mpirun app").trim(), "app LD_PRELOAD");
}

#[test]
fn verbose_shows_the_variables_and_turns_the_log_on() {
    let folder = Folder::new();
    let (_, out, errors) = folder.run("--verbose env").ending();
    assert!(errors.contains("rucx run: OMPI_MCA_pml=ucx\n"), "{errors}");
    assert!(out.contains("RUCX_LOG_LEVEL=info\n") && out.contains("=LD_PRELOAD;RUCX_LOG_LEVEL\n"), "{out}");
    assert!(!folder.run("--verbose env").env("UCX_LOG_LEVEL", "debug").succeeds().contains("RUCX_LOG_LEVEL"));
}

#[test]
fn the_exit_status_and_signals_are_the_commands() {
    let folder = Folder::new();
    assert_eq!(folder.run("sh -c").arg("exit 42").ending().0, Some(42));
    assert_eq!(folder.run("sh -c").arg("kill -TERM $$").status().unwrap().signal(), Some(libc::SIGTERM));
    for traps in ["true", "trap '' PIPE INT"] {
        let masks = |launcher| {
            let script = format!("{traps}; exec {launcher} grep -E 'Sig(Ign|Blk)' /proc/self/status");
            bare("sh").args(["-c", &script, PROGRAM]).env("RUCX_LIBRARY", folder.path("libucp.so")).succeeds()
        };
        assert_eq!(masks("\"$0\" run"), masks(""));
    }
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
