//! The `rucx` program. Whatever goes wrong ends here, as one line on standard error and a non-zero status.

mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs UCX programs on rucx, measures it, and explains the network.
#[derive(Parser)]
#[command(name = "rucx", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an MPI job, or any program that uses UCX, on rucx
    Run(run::Options),
}

fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::Run(options) => run::main(options),
    }
}

fn complain(error: &anyhow::Error) {
    eprintln!("rucx: {error:#}");
}
