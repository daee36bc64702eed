//! `rucx run`: adds to the environment, and then becomes the command, so that its signals, its process id and
//! its exit status are the command's own.

pub mod library;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::anyhow;
use clap::{Args, ValueHint};

use crate::{print_error, signals};

/// A variable's value, with the names under which a user may have chosen another. The first is the one to set.
type Variable = (&'static [&'static str], &'static str);

/// What makes Open MPI and MPICH take their UCX back ends.
const BACK_ENDS: &[Variable] = &[
    (&["OMPI_MCA_pml"], "ucx"),
    // Only `sm` has windows of shared memory.
    (&["OMPI_MCA_osc"], "ucx,sm"),
    // Otherwise Open MPI wants InfiniBand.
    (&["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"], "any"),
    (&["OMPI_MCA_opal_common_ucx_devices", "OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"], "any"),
    (&["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
];

/// The variables that Open MPI passes to other hosts, beside its own. MPICH and Slurm pass them all.
const FORWARDED: &str = "OMPI_MCA_mca_base_env_list";

#[derive(Args)]
pub struct Options {
    /// Show the variables that are set, and have each process log the path to each of its peers
    #[arg(short, long)]
    verbose: bool,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Returns only on failure, with the statuses of `env`.
pub fn main(options: Options) -> ExitCode {
    let library = match library::find() {
        Ok(library) => library,
        Err(error) => {
            print_error(&error);
            return ExitCode::from(125);
        }
    };
    let mut command = prepare(&options, &library);
    if options.verbose {
        for (name, value) in command.get_envs() {
            eprintln!("rucx run: {}={}", name.display(), value.unwrap_or_default().display());
        }
        eprintln!("rucx run: each process that uses rucx logs the path to each of its peers");
    }
    signals::restore_sigpipe(&mut command);
    let error = command.exec();
    print_error(&anyhow!("cannot run {}: {error}", command.get_program().display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn prepare(options: &Options, library: &Path) -> Command {
    let (program, arguments) = options.command.split_first().expect("the command is required");
    let mut command = Command::new(program);
    command.env("LD_PRELOAD", preloads(library));
    for (names, value) in BACK_ENDS {
        if names.iter().all(|name| env::var_os(name).is_none()) {
            command.env(names[0], value);
        }
    }

    let ours = |name: &String| name.starts_with("RUCX_") && name != library::VARIABLE;
    let mut forwarded = vec!["LD_PRELOAD".to_owned()];
    forwarded.extend(env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(ours));
    let is_detailed =
        |name| env::var(name).is_ok_and(|level| ["debug", "trace"].contains(&&*level.to_lowercase()));
    if options.verbose && !["RUCX_LOG_LEVEL", "UCX_LOG_LEVEL"].into_iter().any(is_detailed) {
        command.env("RUCX_LOG_LEVEL", "info");
        forwarded.push("RUCX_LOG_LEVEL".to_owned());
    }

    // Open MPI 4 refuses to have both the list and `-x`.
    if arguments.iter().any(|argument| argument == "-x") && is_open_mpi_4(program) {
        command.args(forwarded.iter().flat_map(|name| ["-x", name]));
    } else {
        command.env(FORWARDED, forwarding_list(&forwarded));
    }
    command.args(arguments);
    command
}

/// The user's preloads stay in front, where a sanitiser has to be, except for another libucp.
fn preloads(library: &Path) -> OsString {
    let present = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = present
        .as_bytes()
        .split(|byte| b" :".contains(byte))
        .map(|entry| Path::new(OsStr::from_bytes(entry)));
    let stays = |entry: &&Path| {
        *entry != library && entry.file_name().is_some_and(|name| !name.as_bytes().starts_with(b"libucp.so"))
    };
    entries.filter(stays).chain([library]).map(Path::as_os_str).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// The user's list, with those of the `names` that it lacks.
fn forwarding_list(names: &[String]) -> OsString {
    let delimiter = env::var(format!("{FORWARDED}_delimiter")).unwrap_or_else(|_| ";".to_owned());
    let mut list = env::var_os(FORWARDED).unwrap_or_default();
    for name in names {
        if !list.to_string_lossy().split(&delimiter).any(|entry| entry.split('=').next() == Some(name)) {
            list.extend([if list.is_empty() { "" } else { &delimiter }, name].map(OsStr::new));
        }
    }
    list
}

/// Before Open MPI 5, each name of its launcher is a link to `orterun`.
fn is_open_mpi_4(program: &OsStr) -> bool {
    let folders = if program.as_bytes().contains(&b'/') { None } else { env::var_os("PATH") };
    let file = env::split_paths(&folders.unwrap_or_default())
        .find_map(|folder| folder.join(program).canonicalize().ok());
    file.is_some_and(|file| file.ends_with("orterun"))
}
