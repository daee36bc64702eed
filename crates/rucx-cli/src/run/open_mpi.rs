//! Getting variables to the ranks of Open MPI on other hosts, without taking away those that the site or the user passes.
//!
//! Its launcher passes those that `mca_base_env_list` names. That parameter comes from the command line, or else from
//! the environment, or else from a file, and only one of them counts.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::variables::preloads;

pub const LIST: &str = "mca_base_env_list";
const MCA_FLAGS: [&str; 6] = ["--mca", "-mca", "--gmca", "-gmca", "--omca", "-omca"];

/// An installation, as far as a command shows which one it will use.
pub struct OpenMpi {
    launcher: Option<PathBuf>,
    /// Those that are on the launcher's command line, as names and values.
    flags: Vec<(String, String)>,
}

/// Whether the program starts MPI jobs, and so has flags that we know.
pub fn is_launcher(program: &OsStr) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default().as_bytes();
    ["mpiexec", "mpirun", "orterun", "prterun", "oshrun", "shmemrun"]
        .iter()
        .any(|known| name.starts_with(known.as_bytes()))
}

impl OpenMpi {
    /// A script is taken to run the `mpiexec` that is on the path.
    pub fn of(command: &[OsString]) -> Self {
        let command = if command.first().is_some_and(|program| is_launcher(program)) { command } else { &[] };
        let program = command.first().map_or(OsStr::new("mpiexec"), OsString::as_os_str);
        let folders = if program.as_bytes().contains(&b'/') { None } else { env::var_os("PATH") };
        let launcher = env::split_paths(&folders.unwrap_or_default())
            .find_map(|folder| folder.join(program).canonicalize().ok());
        let is_parameter = |words: &&[OsString]| MCA_FLAGS.iter().any(|flag| words[0] == *flag);
        let text = |word: &OsString| word.to_string_lossy().into_owned();
        Self {
            launcher,
            flags: command
                .windows(3)
                .filter(is_parameter)
                .map(|words| (text(&words[1]), text(&words[2])))
                .collect(),
        }
    }

    /// Before version 5, each name of the launcher is a link to `orterun`.
    pub fn is_version_4(&self) -> bool {
        self.launcher.as_ref().is_some_and(|file| file.ends_with("orterun"))
    }

    /// The value that a parameter has without us, and how it was given.
    pub fn parameter(&self, name: &str) -> Option<(String, String)> {
        if let Some((_, value)) = self.flags.iter().rfind(|(own, _)| own == name) {
            return Some((value.clone(), format!("--mca {name} {value}")));
        }
        if let Ok(value) = env::var(format!("OMPI_MCA_{name}")) {
            return Some((value.clone(), format!("OMPI_MCA_{name}={value}")));
        }
        self.files()
            .into_iter()
            .find_map(|file| Some((setting_in(&fs::read(&file).ok()?, name)?, file.display().to_string())))
    }

    /// The files of parameters, of which an earlier one wins.
    fn files(&self) -> Vec<PathBuf> {
        let chosen = ["mca_base_param_files", "mca_param_files"].iter().find_map(|name| {
            let flag = self.flags.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.clone());
            flag.or_else(|| env::var(format!("OMPI_MCA_{name}")).ok())
        });
        if let Some(files) = chosen {
            return files.split([',', ':']).map(PathBuf::from).collect();
        }
        let prefix =
            self.launcher.as_deref().and_then(Path::parent).and_then(Path::parent).map(Path::to_owned);
        let prefix = env::var_os("OPAL_PREFIX").map(PathBuf::from).or(prefix);
        let site = match (env::var_os("OPAL_SYSCONFDIR"), prefix) {
            (Some(folder), _) => Some(folder.into()),
            // Distributions move it.
            (None, Some(prefix)) if prefix == Path::new("/usr") => Some("/etc/openmpi".into()),
            (None, Some(prefix)) if prefix == Path::new("/usr/lib64/openmpi") => {
                Some(format!("/etc/openmpi-{}", env::consts::ARCH).into())
            }
            (None, prefix) => prefix.map(|prefix| prefix.join("etc")),
        };
        let own = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
        own.into_iter().chain(site.map(|folder: PathBuf| folder.join("openmpi-mca-params.conf"))).collect()
    }

    /// The list that would count, with those of the `names` that it lacks, and the library in any `LD_PRELOAD` that it sets.
    pub fn extended_list(&self, names: &[String], library: &Path) -> OsString {
        let value = |name: &str| self.parameter(name).map(|(value, _)| value);
        let (delimiter, list) = (
            value(&format!("{LIST}_delimiter")).unwrap_or_else(|| ";".to_owned()),
            value(LIST).unwrap_or_default(),
        );
        let entries: Vec<_> = list.split(&delimiter).filter(|entry| !entry.is_empty()).collect();
        let missing =
            names.iter().filter(|name| !entries.iter().any(|entry| entry.split('=').next() == Some(name)));
        let kept = entries.iter().map(|entry| with_library(entry.as_ref(), library));
        kept.chain(missing.map(OsString::from)).collect::<Vec<_>>().join(OsStr::new(&delimiter))
    }
}

/// The last value that a file of lines such as `name = value` gives.
fn setting_in(file: &[u8], name: &str) -> Option<String> {
    let text = String::from_utf8_lossy(file);
    let (_, value) =
        text.lines().filter_map(|line| line.split_once('=')).rfind(|(own, _)| own.trim() == name)?;
    Some(value.trim().trim_matches('"').to_owned())
}

/// `NAME=VALUE`, with the library added if that sets `LD_PRELOAD`.
fn with_library(assignment: &OsStr, library: &Path) -> OsString {
    match assignment.as_bytes().strip_prefix(b"LD_PRELOAD=") {
        Some(value) => {
            [OsStr::new("LD_PRELOAD="), &preloads(OsStr::from_bytes(value), library)].into_iter().collect()
        }
        None => assignment.to_owned(),
    }
}

/// Mends the flags of a launcher, Open MPI's or MPICH's, that would take the place of our variables.
pub fn mend_flags(arguments: &mut [OsString], list: &OsStr, library: &Path) {
    for index in 1..arguments.len() {
        let follows = |distance: usize, words: &[&str]| {
            index
                .checked_sub(distance)
                .is_some_and(|earlier| words.iter().any(|word| arguments[earlier] == *word))
        };
        if follows(1, &["-x", "--x", "-genv", "-env"]) {
            arguments[index] = with_library(&arguments[index], library);
        } else if follows(2, &["-genv", "-env"]) && follows(1, &["LD_PRELOAD"]) {
            arguments[index] = preloads(&arguments[index], library);
        } else if follows(2, &MCA_FLAGS) && follows(1, &[LIST]) {
            arguments[index] = list.to_owned();
        }
    }
}
