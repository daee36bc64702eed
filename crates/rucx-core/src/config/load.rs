//! Gathers settings from `ucx.conf` files and the environment, and decides which of them wins.
//!
//! Only the winner is parsed, so a bad value can be overridden by someone who may not edit its file.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::table::Definition;
use super::{Config, Source, file, names, system};
use crate::Result;

/// An environment variable, or a line of a file.
pub(super) struct Assignment {
    pub name: String,
    pub value: String,
    pub source: Source,
}

impl Config {
    /// The user's settings: `ucx.conf` files, then `UCX_*` and `RUCX_*` variables.
    ///
    /// # Errors
    /// [`InvalidSetting`](crate::ErrorKind::InvalidSetting) for a bad value.
    pub fn from_env() -> Result<Self> {
        Self::load(None, None)
    }

    /// Like [`from_env`](Self::from_env), for a library that has settings of its own: with the `prefix`
    /// `MPI`, `MPI_UCX_TLS` overrides `UCX_TLS`. `file` is read after the usual files, if it exists.
    ///
    /// # Errors
    /// [`InvalidSetting`](crate::ErrorKind::InvalidSetting) for a bad value.
    pub fn load(prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        let config = Self::load_for_ucp(prefix, file)?;
        config.check_transports()?;
        Ok(config)
    }

    /// [`load`](Self::load), but leaves [`check_transports`](Self::check_transports) to `ucp_init`.
    #[doc(hidden)]
    pub fn load_for_ucp(prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        Self::gather(prefix, files(system::library_path().as_deref(), file))
    }

    /// The settings that a job finds when it has loaded the `libucp.so` at `library`.
    #[doc(hidden)]
    pub fn of_library(library: Option<&Path>) -> Result<Self> {
        let config = Self::gather(None, files(library, None))?;
        config.check_transports()?;
        Ok(config)
    }

    fn gather(prefix: Option<&str>, files: Vec<PathBuf>) -> Result<Self> {
        let mut config = Self::default();
        let mut assignments = Vec::new();
        for path in files {
            assignments.extend(file::read(&path, &mut config.warnings)?);
        }
        assignments.extend(env::vars_os().map(|(name, value)| {
            let (name, value) = (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned());
            Assignment { source: Source::Variable(name.clone()), name, value }
        }));
        config.apply(prefix.unwrap_or_default(), assignments)?;
        Ok(config)
    }

    /// Gives each setting the strongest of its `assignments`, or the last of those that are equally strong.
    pub(super) fn apply(&mut self, prefix: &str, assignments: Vec<Assignment>) -> Result<()> {
        let prefix = prefix.to_ascii_uppercase();
        let weakest_first = ["UCX_", "RUCX_", &format!("{prefix}_UCX_"), &format!("{prefix}_RUCX_")];
        let mut candidates = Vec::new();
        for Assignment { name, value, source } in assignments {
            let name = name.to_ascii_uppercase();
            let Some(rank) = weakest_first.iter().rposition(|start| name.starts_with(start)) else {
                continue;
            };
            let (start, spelling) = name.split_at(weakest_first[rank].len());
            let setting = names::without_alias(spelling).to_owned();
            if let Some(mistake) = mistake(start, &setting, &value) {
                self.warnings.push(match source {
                    Source::Variable(_) => format!("{name} {mistake}"),
                    _ => format!("{name} ({source}) {mistake}"),
                });
            }
            if names::is_known(&setting) {
                let strength = (matches!(source, Source::Variable(_)), rank, setting == spelling);
                candidates.push((strength, setting, (value, source, start.ends_with("RUCX_"))));
            }
        }
        candidates.sort_by_key(|&(strength, ..)| strength);
        // Of equal keys the last is kept, which is the strongest.
        let mut winners = BTreeMap::new();
        winners.extend(candidates.into_iter().map(|(_, setting, given)| (setting, given)));
        for (setting, (value, source, meant_for_rucx)) in winners {
            if meant_for_rucx {
                self.assign(setting, &value, source)?;
            } else {
                self.assign_as_ucx(setting, &value, source)?;
            }
        }
        Ok(())
    }
}

/// What looks wrong with giving `value` to the variable whose name is `start` and then `name`.
fn mistake(start: &str, name: &str, value: &str) -> Option<String> {
    if Definition::of(name).is_some() {
        let lost_secret = name == "SECRET" && value.is_empty();
        return lost_secret.then(|| "is empty, so listeners require no secret".to_owned());
    }
    // Much that starts with `UCX_` is no setting at all, such as `UCX_HOME`. What starts with `RUCX_` is ours.
    let suspect = if start.ends_with("RUCX_") {
        !(name.starts_with("TEST_") || name == "LIBRARY")
    } else {
        !names::is_known(name) && names::is_misspelling(name)
    };
    suspect.then(|| {
        let nearest = names::nearest(name, names::ours());
        format!("is not a setting of rucx and has no effect; the nearest is {start}{nearest}")
    })
}

/// What is found at UCX's places for `ucx.conf` and then at `extra`, weakest first. A file comes once, in its last place.
fn files(library: Option<&Path>, extra: Option<&Path>) -> Vec<PathBuf> {
    let mut directories = vec![PathBuf::from("/etc/ucx")];
    directories.extend(library.into_iter().flat_map(prefixes).map(|prefix| prefix.join("etc/ucx")));
    directories.extend(["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(env::var_os).map(PathBuf::from));
    directories.push(".".into());
    let usual = directories.into_iter().map(|directory| directory.join("ucx.conf"));
    let mut files = Vec::new();
    // A directory that we may not search, such as another user's home, does not show its file either.
    for path in usual.chain(extra.map(Path::to_owned)).filter(|path| path.exists()) {
        let path = path.canonicalize().unwrap_or(path);
        files.retain(|earlier| *earlier != path);
        files.push(path);
    }
    files
}

/// The directories that the library counts as installed under, weakest first. A link to it has its own too.
fn prefixes(library: &Path) -> Vec<PathBuf> {
    let resolved = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mut prefixes = Vec::new();
    for directory in [&resolved(library), library].into_iter().filter_map(Path::parent) {
        // Our packages keep the library one level deeper than UCX's, where no linker looks.
        if directory.ends_with("lib/rucx") {
            prefixes.extend(directory.ancestors().nth(2).map(Path::to_owned));
        }
        prefixes.extend(resolved(directory).parent().map(Path::to_owned));
    }
    prefixes
}
