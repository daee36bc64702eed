//! What `/proc` shows of a process that copies to and from ours.
//!
//! A signal, a debugger and a freezer all stop a thread on its way into or out of a system call, never inside
//! `process_vm_writev`. Whatever cannot be read counts as a copy in progress.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Process;
use crate::sys::fork::ProcessLocal;

/// Where a thread of a frozen cgroup sleeps, in version 2 and in version 1, and where a stopped one stays when it
/// is frozen too. The state of such a thread is that of any other sleeper.
const FROZEN_IN: [&str; 5] =
    ["do_freezer_trap", "get_signal", "__refrigerator", "do_signal_stop", "ptrace_stop"];

/// Whether `/proc` is that of our PID namespace. If not, the ids that we know mean other processes there.
pub(crate) fn shows_our_namespace() -> bool {
    // Only a yes is kept, since a read may fail for want of a descriptor.
    static IS_CONFIRMED: ProcessLocal<bool> = ProcessLocal::new();
    // The field has our id in each namespace from that of `/proc` down. A kernel without namespaces has none.
    let is_ours = |status: String| field(&status, "NSpid:").is_none_or(|ids| !ids.contains('\t'));
    IS_CONFIRMED.with(|is_confirmed| {
        *is_confirmed = *is_confirmed || read(Path::new("/proc/self"), "status").is_some_and(is_ours);
        *is_confirmed
    })
}

impl Process {
    /// Whether `/proc` shows us where this process's threads sleep.
    pub fn can_be_watched(self) -> bool {
        // The kernel asks the same right for this link as for `wchan`.
        shows_our_namespace() && fs::read_link(self.directory().join("exe")).is_ok()
    }

    /// Whether the process's first thread is stopped or frozen.
    pub fn is_stopped(self) -> bool {
        is_stopped(&self.directory())
    }

    /// Whether one of its threads may be inside a cross-memory call to us. Two processes that see each other are in
    /// one PID namespace, so the thread's own idea of its id is ours too.
    pub fn may_be_copying(self, thread: u64) -> bool {
        let tasks = self.directory().join("task");
        let task = tasks.join(thread.to_string());
        if matches!(task.try_exists(), Ok(false)) {
            // The thread has ended, unless the whole process has been hidden from us.
            return !tasks.exists() && rustix::process::Pid::from_raw(self.0).is_some_and(exists);
        }
        // It sleeps elsewhere, for instance in a signal handler. For a running thread the file has no number.
        let call = read(&task, "syscall").and_then(|text| text.split(' ').next()?.parse().ok());
        let is_elsewhere = call
            .is_some_and(|call| ![libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].contains(&call));
        !(is_elsewhere || is_stopped(&task))
    }

    /// Whether some of the addresses are a device's or secret memory, which the processor can copy although the
    /// kernel does not pin it.
    pub fn has_unpinnable(self, addresses: Range<u64>) -> bool {
        let is_unpinnable = |line: &str| {
            let mut fields = line.split_ascii_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
            let (is_readable, name) = (fields.next()?.starts_with('r'), fields.nth(3)?);
            let is_among = |names: &[&str]| names.iter().any(|prefix| name.starts_with(prefix));
            let is_special = is_among(&["/dev/", "/sys/", "/secretmem", "/dmabuf", "anon_inode:"])
                && !is_among(&["/dev/shm/", "/dev/zero", "/dev/hugepages"]);
            Some(start < addresses.end && addresses.start < end && is_readable && is_special)
        };
        let maps = read(&self.directory(), "maps").unwrap_or_default();
        maps.lines().any(|line| is_unpinnable(line) == Some(true))
    }

    fn directory(self) -> PathBuf {
        format!("/proc/{}", self.0).into()
    }
}

fn exists(process: rustix::process::Pid) -> bool {
    rustix::process::test_kill_process(process) != Err(rustix::io::Errno::SRCH)
}

fn is_stopped(task: &Path) -> bool {
    let status = read(task, "status").unwrap_or_default();
    match field(&status, "State:").and_then(|state| state.chars().next()) {
        Some('T' | 't') => true,
        Some('S' | 'D') => {
            // The compiler may have added a suffix, as in `ptrace_stop.part.0`.
            read(task, "wchan")
                .is_some_and(|name| name.split('.').next().is_some_and(|name| FROZEN_IN.contains(&name)))
        }
        _ => false,
    }
}

pub(crate) fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

/// Names of threads and of files in these texts may be any bytes.
pub(crate) fn read(task: &Path, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(task.join(name)).ok()?).into_owned())
}
