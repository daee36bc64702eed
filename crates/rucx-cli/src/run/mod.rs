//! `rucx run`: adds to the environment, and then becomes the command, so that its signals, its process id and
//! its exit status are the command's own. A watcher of its own says afterwards if rucx has carried nothing.
//!
//! A verdict that changes the exit status, or that must come before the shell's prompt, needs a parent that stays.

mod evidence;
pub mod library;
mod open_mpi;
pub mod variables;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, io};

use anyhow::{Result, anyhow};
use clap::{Args, ValueHint};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::{print_error, signals};
use evidence::{Evidence, FOLDER_VARIABLE};
use open_mpi::OpenMpi;

/// The first argument of the watcher, and of the process that only starts it.
pub const WATCHER_FLAG: &str = "--watch-job";
pub const STARTER_FLAG: &str = "--start-watcher";
/// The status of a job that has succeeded without rucx although that was required.
const NOT_CARRIED: u8 = 124;

#[derive(Args)]
pub struct Options {
    /// Show the variables that are set, and have each process log the path to each of its peers
    #[arg(short, long)]
    verbose: bool,

    /// Fail if rucx has carried nothing
    #[arg(long)]
    require: bool,

    /// At the end, print the bytes that the job has sent by each transport
    #[arg(long)]
    summary: bool,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Its own failures have the statuses of `env`.
pub fn main(options: Options) -> ExitCode {
    let must_stay = options.require || options.summary;
    // Within another `rucx run`, the verdict is that one's.
    let is_nested = env::var_os(FOLDER_VARIABLE).is_some() && !must_stay;
    let prepared =
        library::find().and_then(|library| match (!is_nested).then(evidence::new_folder).transpose() {
            Err(error) if must_stay => Err(anyhow!("cannot make a folder for the job's reports: {error}")),
            folder => Ok((library, folder.unwrap_or_default())),
        });
    let (library, folder) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => {
            print_error(&error);
            return ExitCode::from(125);
        }
    };
    let open_mpi = OpenMpi::of(&options.command);
    let (mut command, suspect) =
        (prepare(&options, &open_mpi, &library, folder.as_deref()), evidence::suspect(&open_mpi));
    if options.verbose {
        for (name, value) in command.get_envs() {
            eprintln!("rucx run: {}={}", name.display(), value.unwrap_or_default().display());
        }
        eprintln!("rucx run: each process that uses rucx logs the path to each of its peers");
    }
    signals::restore_sigpipe(&mut command);
    let error = match &folder {
        Some(folder) if must_stay || start_watcher(folder, suspect.as_deref()).is_err() => {
            match stay(&options, &mut command, folder, suspect.as_deref()) {
                Ok(status) => return status,
                Err(error) => error,
            }
        }
        _ => command.exec(),
    };
    // Without its folder, the watcher has nothing to say.
    let _ = folder.map(fs::remove_dir);
    print_error(&anyhow!("cannot run {}: {error}", command.get_program().display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn prepare(options: &Options, open_mpi: &OpenMpi, library: &Path, folder: Option<&Path>) -> Command {
    let (program, arguments) = options.command.split_first().expect("the command is required");
    let (mut command, mut arguments, mut forwarded) =
        (Command::new(program), arguments.to_vec(), variables::forwarded());
    command.envs(variables::for_job(library));
    let is_detailed =
        |name| env::var(name).is_ok_and(|level| ["debug", "trace"].contains(&&*level.to_lowercase()));
    let logs = options.verbose && !["RUCX_LOG_LEVEL", "UCX_LOG_LEVEL"].into_iter().any(is_detailed);
    let settings = [
        ("RUCX_LOG_LEVEL", logs.then_some(Path::new("info"))),
        (FOLDER_VARIABLE, folder),
        ("RUCX_REPORT_RANKS", options.summary.then_some(Path::new("inf"))),
    ];
    for (name, value) in settings.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        command.env(name, value);
        if !forwarded.iter().any(|known| known == name) {
            forwarded.push(name.to_owned());
        }
    }

    let list = open_mpi.extended_list(&forwarded, library);
    let is_launcher = open_mpi::is_launcher(program);
    if is_launcher {
        open_mpi::mend_flags(&mut arguments, &list, library);
    }
    // Open MPI 4 refuses to have both the list and `-x`.
    if is_launcher && open_mpi.is_version_4() && arguments.iter().any(|argument| argument == "-x") {
        command.args(forwarded.iter().flat_map(|name| ["-x", name]));
    } else {
        command.env(format!("OMPI_MCA_{}", open_mpi::LIST), list);
    }
    command.args(arguments);
    command
}

/// Runs the command as a child, gives the verdict, and ends as the command has.
fn stay(
    options: &Options,
    command: &mut Command,
    folder: &Path,
    suspect: Option<&str>,
) -> io::Result<ExitCode> {
    let status = signals::run_as_child(command)?;
    let evidence = Evidence::take(folder);
    let complaint = evidence.complaint(suspect);
    match &complaint {
        Some(complaint) => print_error(&anyhow!("{complaint}")),
        None if options.summary => print_error(&anyhow!("{}", evidence.summary())),
        None => {}
    }
    Ok(if options.require && complaint.is_some() && status.success() {
        NOT_CARRIED.into()
    } else {
        signals::end_as(status)
    })
}

/// Starts a process that outlives this one. It is no child of ours, which the command could find among its own.
fn start_watcher(folder: &Path, suspect: Option<&str>) -> io::Result<()> {
    // Orphans come to the first process of a container, and end with it.
    if getpid().is_init() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut starter = Command::new(env::current_exe()?);
    starter.arg(STARTER_FLAG).arg(folder).args(suspect).stdin(pidfd_open(getpid(), PidfdFlags::empty())?);
    let mut starter = starter.env_remove("LD_PRELOAD").stdout(Stdio::null()).process_group(0).spawn()?;
    // This fails where SIGCHLD is ignored, but only after the child's end.
    if starter.wait().is_ok_and(|status| !status.success()) {
        Err(io::ErrorKind::Other.into())
    } else {
        Ok(())
    }
}

/// The starter's `main`.
pub fn start(arguments: &[OsString]) -> Result<()> {
    signals::detach();
    Ok(Command::new(env::current_exe()?).arg(WATCHER_FLAG).args(arguments).spawn().map(drop)?)
}

/// The watcher's `main`. Its standard input stands for the job's process.
pub fn watch(folder: PathBuf, suspect: Option<&OsString>) -> Result<()> {
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None))?;
    let complaint =
        folder.exists().then(|| Evidence::take(&folder).complaint(suspect.and_then(|text| text.to_str())));
    complaint.flatten().map_or(Ok(()), |complaint| Err(anyhow!(complaint)))
}
