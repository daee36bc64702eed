//! What a job's processes have reported of their use of rucx, and the verdict on it.
//!
//! They write to a folder in the user's cache, since that is what the hosts of a cluster mostly share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use rucx_core::{Report, Stage};

use super::open_mpi::OpenMpi;
use super::variables::NETMOD;
use crate::units;

pub const FOLDER_VARIABLE: &str = "RUCX_REPORT_DIR";
const PREFIX: &str = "job-";
/// A scheduler that ends a job ends its watcher too, and the folder stays. The job may have run on any host, so only
/// the folder's age tells that.
const ABANDONED_AFTER: Duration = Duration::from_hours(30 * 24);

pub fn new_folder() -> io::Result<PathBuf> {
    let new_in = |parent: &Path| {
        fs::create_dir_all(parent)?;
        Ok(tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?.keep())
    };
    let cache = super::library::user_cache().map(|cache| cache.join("rucx"));
    let in_cache = cache.inspect(|cache| remove_abandoned(cache)).and_then(|cache| new_in(&cache).ok());
    in_cache.map_or_else(|| new_in(&env::temp_dir()), Ok)
}

fn remove_abandoned(cache: &Path) {
    for entry in fs::read_dir(cache).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && age() > Some(ABANDONED_AFTER) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// The choice of the user's that is likely to keep the job off rucx, if there is one.
pub fn suspect(open_mpi: &OpenMpi) -> Option<String> {
    let is_chosen_over_ours =
        |(_, source): &(String, String)| source.starts_with("--mca") || source.starts_with("OMPI_MCA");
    if let Some((pml, source)) = open_mpi.parameter("pml").filter(is_chosen_over_ours)
        && pml != "ucx"
    {
        return Some(format!("{source} lets Open MPI use its own transports"));
    }
    let (name, netmod) = NETMOD.iter().find_map(|name| Some((name, env::var(name).ok()?)))?;
    (netmod != "ucx").then(|| format!("{name}={netmod} has MPICH use another library"))
}

#[derive(Default)]
pub struct Evidence {
    processes: usize,
    has_ranks: bool,
    bytes: BTreeMap<String, u64>,
    /// The workers that had peers, and ended with their processes.
    unfinished: usize,
}

impl Evidence {
    /// Reads the folder, and removes it.
    pub fn take(folder: &Path) -> Self {
        let files = fs::read_dir(folder).into_iter().flatten().flatten();
        let texts: Vec<_> = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
        let _ = fs::remove_dir_all(folder);
        let (mut evidence, mut processes, mut connected) = (Self::default(), HashSet::new(), HashMap::new());
        for Report { process, worker, stage } in
            texts.iter().flat_map(|text| text.lines()).flat_map(serde_json::from_str)
        {
            evidence.has_ranks |= process.rank.is_some();
            processes.insert(process);
            connected.insert(worker, matches!(stage, Stage::Connected));
            if let Stage::Ended(bytes) = stage {
                bytes
                    .into_iter()
                    .for_each(|(transport, bytes)| *evidence.bytes.entry(transport).or_default() += bytes);
            }
        }
        Self {
            processes: processes.len(),
            unfinished: connected.values().filter(|&&is| is).count(),
            ..evidence
        }
    }

    /// Why rucx has carried nothing, unless it has or may have.
    pub fn complaint(&self, suspect: Option<&str>) -> Option<String> {
        let cause = match suspect {
            _ if !self.bytes.is_empty() || self.unfinished > 0 => return None,
            Some(suspect) => suspect,
            None if self.processes == 0 => {
                "no process started it. The program or its MPI may not use UCX, LD_PRELOAD may not have reached it, or it ran \
                 only on hosts that do not share your home folder"
            }
            None if self.processes > 1 && self.has_ranks => {
                "the ranks started it, but talked by other means, as MPICH does within one host unless MPIR_CVAR_NOLOCAL=1"
            }
            None => "the program started it, but sent nothing",
        };
        Some(format!("rucx carried nothing for this job: {cause}"))
    }

    pub fn summary(&self) -> String {
        let bytes = self
            .bytes
            .iter()
            .map(|(transport, &bytes)| format!("{transport} {} ({bytes} bytes)", units::amount(bytes)));
        let mut text = match bytes.collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => "no bytes".to_owned(),
            list => list,
        };
        text += &format!(", from {} process{}", self.processes, if self.processes == 1 { "" } else { "es" });
        if self.unfinished > 0 {
            text += &format!("; {} workers were not destroyed, and are not counted", self.unfinished);
        }
        text
    }
}
