//! The `rucx` program. Whatever goes wrong ends here, as one line on standard error and a non-zero status.

mod devices;
mod doctor;
mod info;
mod manual;
mod measure;
mod peer;
mod perftest;
mod run;
mod signals;
mod status;
mod units;
mod usage;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result, anyhow};
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};
use rucx::{Config, Context};

/// Run UCX programs on rucx, measure it, and see what it finds of the network
#[derive(Parser)]
#[command(name = "rucx", version, disable_help_subcommand = true)]
#[command(
    after_help = "Settings come from RUCX_* and UCX_* variables and ucx.conf files; `rucx info -c` lists them."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an MPI job, or any program that uses UCX, on rucx
    Run(run::Options),
    /// Print the variables that `run` sets, for a shell or a module file
    Env(run::variables::Options),
    /// Show what your running processes wait for, and why
    Status(status::Options),
    /// Measure latency, message rate and bandwidth, on this host or between two
    Perftest(Box<perftest::Options>),
    /// List the transports, devices and settings
    Info(info::Options),
    /// Find what is broken or slow on this host, or on the paths to another
    Doctor(doctor::Options),
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    let first = words.get(1).and_then(|word| word.to_str()).unwrap_or_default();
    // These are for the program itself and its packages, so the help and the completions leave them out.
    let outcome = match (first, &words[words.len().min(2)..]) {
        (peer::CHILD_FLAG, cpus) => peer::serve_parent(cpus),
        (run::STARTER_FLAG, arguments) => run::start(arguments),
        (run::WATCHER_FLAG, [folder, suspect @ ..]) => run::watch(folder.into(), suspect.first()),
        ("--write-manual", [share]) => manual::write(&PathBuf::from(share)),
        _ => match Arguments::try_parse_from(&words).map(|arguments| arguments.command) {
            Ok(Command::Run(options)) => return run::main(options),
            Ok(Command::Env(options)) => run::variables::main(options),
            Ok(Command::Status(options)) => status::main(options),
            Ok(Command::Perftest(options)) => perftest::main(*options),
            Ok(Command::Info(options)) => info::main(options),
            Ok(Command::Doctor(options)) => doctor::main(options),
            Err(error)
                if !error.use_stderr()
                    || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
            {
                error.exit()
            }
            Err(error) => {
                print_error(&anyhow!("{} (see --help)", usage::describe(&error, first)));
                return ExitCode::from(2);
            }
        },
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has seen enough.
        Err(error) if error.is::<OutputClosed>() => ExitCode::FAILURE,
        Err(error) => {
            print_error(&error);
            ExitCode::FAILURE
        }
    }
}

fn print_error(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "rucx: {}", peer::printable(&format!("{error:#}")));
}

/// Prints a line of results.
fn print_line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(anyhow!(OutputClosed)),
        written => written.context("cannot write to standard output"),
    }
}

#[derive(Debug)]
struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

/// The user's settings, from the files that a job under `rucx run` reads.
fn settings() -> rucx::Result<Config> {
    Config::of_library(run::library::location().ok().as_deref())
}

/// A context with the user's settings, which also say where the log goes.
fn context() -> Result<Context> {
    let config = settings()?;
    config.init_logging()?;
    Ok(Context::with_config(config)?)
}
