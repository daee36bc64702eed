//! Turns an error of the command line's parser into one line.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// The flags of `ucx_perftest` that `rucx perftest` lacks, and why.
const PERFTEST: &[(&str, &str)] = &[
    ("dx", "choose devices and transports with UCX_NET_DEVICES and UCX_TLS"),
    ("WAo", "it is for UCT, and rucx has only UCP's tests"),
    ("aLFY", "it is for transfers that GPU code starts"),
    ("gG", "it is for a DPU's daemon"),
    ("K", "the sides meet over TCP"),
    ("6", "give an IPv6 address as the host"),
    ("l", "without a host, both sides run on this one"),
    ("R", "the median and the 99th percentile are always shown"),
    ("NXq", "the formats are the table, --csv and --json"),
    ("I", "every worker can sleep, so -E sleep is enough"),
    ("Bz", "rucx registers memory by itself"),
    ("i", "each piece of a message is a buffer of its own"),
    ("r", "streams are always read into a buffer"),
    ("Hy", "active messages have no header here, and are always copied to a buffer"),
];

/// What `error` says, without the usage. `command` is the subcommand that it is about.
pub fn describe(error: &clap::Error, command: &str) -> String {
    if let (ErrorKind::UnknownArgument, Some(ContextValue::String(flag))) =
        (error.kind(), error.get(ContextKind::InvalidArg))
        && let Some(letter) =
            flag.strip_prefix('-').filter(|letter| command == "perftest" && letter.len() == 1)
        && let Some((_, why)) = PERFTEST.iter().find(|(letters, _)| letters.contains(letter))
    {
        return format!("ucx_perftest's {flag} is not supported: {why}");
    }
    let text = error.to_string();
    let is_useful =
        |part: &&str| !["Usage:", "For more", "tip: to pass"].iter().any(|start| part.starts_with(start));
    let parts = text.trim_start_matches("error: ").split("\n\n").map(|paragraph| {
        let lines = paragraph.trim().lines().map(str::trim).take_while(is_useful);
        lines.map(|line| line.trim_start_matches("tip: ")).collect::<Vec<_>>().join(" ")
    });
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ")
}
