//! The variables that put a job on rucx, and `rucx env`, which prints them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use super::library;
use super::open_mpi::{LIST, OpenMpi};
use crate::print_line;

/// A variable's value, with the names under which a user may have chosen another. The first is the one to set.
type Variable = (&'static [&'static str], &'static str);

pub const NETMOD: &[&str] = &["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"];

/// What makes Open MPI and MPICH take their UCX back ends.
const BACK_ENDS: &[Variable] = &[
    (&["OMPI_MCA_pml"], "ucx"),
    // Only `sm` has windows of shared memory.
    (&["OMPI_MCA_osc"], "ucx,sm"),
    // Otherwise Open MPI wants InfiniBand.
    (&["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"], "any"),
    (&["OMPI_MCA_opal_common_ucx_devices", "OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"], "any"),
    (NETMOD, "ucx"),
];

/// `LD_PRELOAD`, and the back ends that the user has not chosen.
pub fn for_job(library: &Path) -> Vec<(String, OsString)> {
    let preload = preloads(&env::var_os("LD_PRELOAD").unwrap_or_default(), library);
    let unset = BACK_ENDS.iter().filter(|(names, _)| names.iter().all(|name| env::var_os(name).is_none()));
    [("LD_PRELOAD".to_owned(), preload)]
        .into_iter()
        .chain(unset.map(|(names, value)| (names[0].to_owned(), value.into())))
        .collect()
}

/// What Open MPI must pass to other hosts, beside its own variables. MPICH and Slurm pass them all.
pub fn forwarded() -> Vec<String> {
    let is_setting = |name: &String| name.starts_with("RUCX_") && name != library::VARIABLE;
    let settings = env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_setting);
    ["LD_PRELOAD".to_owned()].into_iter().chain(settings).collect()
}

/// The user's preloads stay in front, where a sanitiser has to be, except for another libucp.
pub fn preloads(present: &OsStr, library: &Path) -> OsString {
    let entries = present
        .as_bytes()
        .split(|byte| b" :".contains(byte))
        .map(|entry| Path::new(OsStr::from_bytes(entry)));
    let stays = |entry: &&Path| {
        *entry != library && entry.file_name().is_some_and(|name| !name.as_bytes().starts_with(b"libucp.so"))
    };
    entries.filter(stays).chain([library]).map(Path::as_os_str).collect::<Vec<_>>().join(OsStr::new(":"))
}

#[derive(Args)]
pub struct Options {
    /// The language to print them in
    #[arg(short, long, value_enum, default_value = "sh")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// For `eval "$(rucx env)"`
    #[value(aliases = ["bash", "zsh", "shell"])]
    Sh,
    /// For a module file of Environment Modules
    Tcl,
    /// For a module file of Lmod
    #[value(alias = "lua")]
    Lmod,
}

pub fn main(Options { format }: Options) -> Result<()> {
    let library = library::find()?;
    let mut variables = for_job(&library);
    variables.push((format!("OMPI_MCA_{LIST}"), OpenMpi::of(&[]).extended_list(&forwarded(), &library)));
    for (name, value) in variables {
        // A module adds to what its user preloads, and takes only that away again.
        let adds = name == "LD_PRELOAD" && format != Format::Sh;
        let value = if adds { library.as_os_str() } else { &value };
        let value = value.to_str().with_context(|| format!("the value of {name} is not UTF-8 text"))?;
        print_line(match format {
            Format::Sh => format!("export {name}='{}'", value.replace('\'', r"'\''")),
            Format::Tcl => format!(
                "{} {name} \"{}\"",
                if adds { "append-path" } else { "setenv" },
                escaped(value, "\\\"$[]{}")
            ),
            Format::Lmod => format!(
                "{}(\"{name}\", \"{}\")",
                if adds { "append_path" } else { "setenv" },
                escaped(value, "\\\"")
            ),
        })?;
    }
    Ok(())
}

/// Tcl and Lua both take a backslash before a special mark, and `\n` for a line's end.
fn escaped(text: &str, special: &str) -> String {
    let escape = |mark| match mark {
        '\n' => r"\n".to_owned(),
        _ if special.contains(mark) => format!("\\{mark}"),
        _ => mark.to_string(),
    };
    text.chars().map(escape).collect()
}
