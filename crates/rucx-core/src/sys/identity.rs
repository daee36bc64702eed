//! How people know a process: by its host, its id and its rank in an MPI job.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::codec::Fields;

/// Where launchers put a process's rank, the most specific first.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// A process, as it says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessName {
    /// It is empty if it is not known.
    pub host: String,
    /// Its id, in its own namespace.
    pub pid: u32,
    /// Its rank, if a launcher has given it one.
    pub rank: Option<u32>,
}

impl ProcessName {
    /// This process's.
    pub fn own() -> Self {
        let rank = RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        Self { host: printable(rustix::system::uname().nodename().to_bytes()), pid: std::process::id(), rank }
    }

    /// It leaves out the host's name, or everything, rather than take more than `room` bytes.
    pub(crate) fn encode(&self, room: usize) -> Option<Vec<u8>> {
        let mut bytes = [self.pid, self.rank.unwrap_or(u32::MAX)].map(u32::to_le_bytes).concat();
        if bytes.len() + self.host.len() <= room {
            bytes.extend(self.host.as_bytes());
        }
        (bytes.len() <= room).then_some(bytes)
    }

    pub(crate) fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let [pid, rank] = [fields.array()?, fields.array()?].map(u32::from_le_bytes);
        Some(Self { host: printable(fields.0), pid, rank: (rank != u32::MAX).then_some(rank) })
    }
}

/// A peer's words go into logs and terminals.
fn printable(name: &[u8]) -> String {
    name.iter().take(64).map(|&byte| if byte.is_ascii_graphic() { byte.into() } else { '?' }).collect()
}

impl fmt::Display for ProcessName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rank) = self.rank {
            write!(f, "rank {rank}, ")?;
        }
        write!(f, "process {}", self.pid)?;
        if self.host.is_empty() { Ok(()) } else { write!(f, " on {}", self.host) }
    }
}
