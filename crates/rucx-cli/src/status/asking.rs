//! Finding this user's processes that use rucx, and putting a question to them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rucx_core::{ASK_AND_PING, ContextStatus, ProcessName, STATUS_SOCKET, WorkerStatus};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;

/// A process's workers get less than this, so only one that does not run is so slow.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize)]
pub struct Process {
    /// Its id here, which in a container is not its own.
    pub pid: u32,
    pub command: String,
    /// `running`, `stopped` or `silent`.
    pub state: &'static str,
    pub name: Option<ProcessName>,
    pub workers: Vec<WorkerStatus>,
    pub silent_workers: Vec<String>,
}

impl Process {
    pub fn title(&self) -> String {
        let rank = self.name.as_ref().and_then(|name| name.rank);
        rank.map_or_else(
            || format!("process {}", self.pid),
            |rank| format!("rank {rank} (process {})", self.pid),
        )
    }
}

/// Whether a signal or a debugger has stopped the process.
pub fn is_stopped(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().any(|line| ["State:\tT", "State:\tt"].iter().any(|state| line.starts_with(state)))
}

/// A connection to each context of this user's in this network namespace, with its process.
fn contexts() -> Result<Vec<(u32, UnixStream)>> {
    let table = fs::read("/proc/self/net/unix").context("cannot list this host's Unix sockets")?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.rsplit_once(" @")).map(|(_, name)| name);
    // An accepted socket is listed under its listener's name.
    let names: std::collections::BTreeSet<_> = names.filter(|name| name.starts_with(STATUS_SOCKET)).collect();
    let connect = |name: &str| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
        rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()?;
        let owner = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials).ok()?;
        let is_ours = owner.uid() == rustix::process::geteuid().as_raw() && owner.pid() > 0;
        is_ours.then(|| (owner.pid() as u32, UnixStream::from(socket)))
    };
    Ok(names.into_iter().filter_map(connect).collect())
}

/// Asks the processes that are `wanted`, or all. If it `pings`, the next answers show which peers are silent.
pub fn ask(wanted: &[u32], pings: bool) -> Result<Vec<Process>> {
    let mut contexts = contexts()?;
    contexts.retain(|(pid, _)| wanted.is_empty() || wanted.contains(pid));
    for (_, socket) in &mut contexts {
        // A process that has ended meanwhile gives no answer below.
        let _ = socket.write_all(&[if pings { ASK_AND_PING } else { 0 }]);
    }
    let (mut processes, deadline) = (BTreeMap::new(), Instant::now() + TIMEOUT);
    for (pid, socket) in contexts {
        let command = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().to_owned();
        let (name, workers, silent_workers) = Default::default();
        let process = processes.entry(pid).or_insert(Process {
            pid,
            command,
            state: "running",
            name,
            workers,
            silent_workers,
        });
        if is_stopped(pid) {
            process.state = "stopped";
        } else if let Some(status) = read_answer(socket, deadline) {
            process.name = Some(status.process);
            process.workers.extend(status.workers);
            process.silent_workers.extend(status.silent_workers);
        } else {
            process.state = "silent";
        }
    }
    Ok(processes.into_values().collect())
}

fn read_answer(mut socket: UnixStream, deadline: Instant) -> Option<ContextStatus> {
    let (mut answer, left) = (Vec::new(), deadline.saturating_duration_since(Instant::now()));
    socket.set_nonblocking(false).ok()?;
    socket.set_read_timeout(Some(left.max(Duration::from_millis(10)))).ok()?;
    socket.read_to_end(&mut answer).ok()?;
    serde_json::from_slice(&answer).ok()
}
