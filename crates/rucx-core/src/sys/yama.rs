//! Yama's exception, which lets same-host peers copy to and from this process.
//!
//! With `ptrace_scope` 1, only a process's ancestors may reach its memory, and one process that it names, together with all
//! that one's descendants. We name the nearest ancestor that we share with our same-host peers, which is mostly the job's
//! launcher. A same-host peer that this leaves out has its copies refused by the kernel, and uses the ring.

use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use super::fork::ProcessLocal;
use super::process::{Process, status};

/// A tree that changes while it is read may seem to have a cycle.
const MAX_DEPTH: usize = 256;

/// The process that we have named. A forked child does not inherit the exception.
static NAMED: ProcessLocal<Option<i32>> = ProcessLocal::new();

/// Lets a peer reach our memory, if Yama stands in its way and it belongs to our job.
pub(crate) fn allow(peer: Process) {
    let scope = std::fs::read("/proc/sys/kernel/yama/ptrace_scope");
    if !(scope.is_ok_and(|scope| scope.starts_with(b"1")) && status::shows_our_namespace()) {
        return;
    }
    let me = getpid().as_raw_pid();
    NAMED.with(|named| {
        let Some(chosen) = choose(me, peer.0, *named, Status::read) else { return };
        if Pid::from_raw(chosen).is_none_or(|pid| set_ptracer(PTracer::ProcessID(pid)).is_err()) {
            return;
        }
        // Had the ancestor just ended, its id could be a stranger's by now.
        if lineage(me, &Status::read).any(|(id, _)| id == chosen) {
            tracing::debug!(
                "letting process {chosen} and its descendants read and write our memory, despite Yama"
            );
            *named = Some(chosen);
        } else {
            let _ = set_ptracer(PTracer::None);
            *named = None;
        }
    });
}

/// What the choice needs to know of a process.
#[derive(Clone, Debug, PartialEq)]
struct Status {
    parent: i32,
    /// The real, effective and saved user ids.
    users: [u32; 3],
    /// It is the ancestor of a whole host, container or login, and so of processes that have nothing to do with each other.
    is_init: bool,
}

impl Status {
    fn read(id: i32) -> Option<Self> {
        Self::parse(&status::read(format!("/proc/{id}").as_ref(), "status")?)
    }

    fn parse(text: &str) -> Option<Self> {
        let field = |name| status::field(text, name);
        let mut users = field("Uid:")?.split_whitespace().map(|user| user.parse().ok());
        // The kernel does not show which processes are subreapers, so a user's service manager is known by its name.
        let is_manager = ["systemd", "init"].contains(&field("Name:")?);
        Some(Self {
            parent: field("PPid:")?.parse().ok()?,
            users: [users.next()??, users.next()??, users.next()??],
            is_init: is_manager || field("NSpid:")?.split_whitespace().next_back()? == "1",
        })
    }
}

/// A process and its ancestors, as far as they can be seen.
fn lineage(mut id: i32, status: &impl Fn(i32) -> Option<Status>) -> impl Iterator<Item = (i32, Status)> {
    std::iter::from_fn(move || {
        let found = status(id)?;
        Some((std::mem::replace(&mut id, found.parent), found))
    })
    .take(MAX_DEPTH)
}

/// The process for `me` to name in place of `named`, if that admits `peer` and shuts out nobody who is admitted.
fn choose(me: i32, peer: i32, named: Option<i32>, status: impl Fn(i32) -> Option<Status>) -> Option<i32> {
    let mut theirs = Vec::new();
    for (id, _) in lineage(peer, &status) {
        if Some(id) == named {
            return None;
        }
        theirs.push(id);
    }
    let ours: Vec<_> = lineage(me, &status).collect();
    let users = ours.first()?.1.users;
    let shared = ours.iter().position(|(id, _)| theirs.contains(id))?;
    let chosen = ours[shared].0;
    // Yama admits our ancestors and our own threads anyway, and the kernel no other user.
    if chosen == peer || status(peer)?.users != users {
        return None;
    }
    // An init on the way means that the ancestor lies beyond our container or login.
    if ours[..=shared].iter().any(|(_, status)| status.is_init) || ours[shared].1.users != users {
        return None;
    }
    // The exception ends with the process that it names. While that lives, its descendants must stay admitted.
    match named {
        Some(named) if status(named).is_some() && !lineage(named, &status).any(|(id, _)| id == chosen) => {
            None
        }
        _ => Some(chosen),
    }
}

#[cfg(test)]
mod tests {
    use super::{Status, choose};

    const USER: u32 = 1000;

    /// Each process with its parent and user.
    const TREE: &[(i32, i32, u32)] = &[
        (1, 0, 0),
        // A login's `sshd`, a shell, and below it a launcher with two ranks, one of them behind a wrapper.
        (10, 1, 0),
        (11, 10, USER),
        (12, 11, USER),
        (13, 12, USER),
        (14, 12, USER),
        (15, 14, USER),
        // A rank's child, and another user's process in the job.
        (16, 13, USER),
        (17, 12, 0),
        // The shell's other child, another login, and two orphans.
        (20, 11, USER),
        (21, 10, USER),
        (22, 1, USER),
        (23, 1, USER),
        // `systemd --user` with two services, one of which has two children.
        (30, 1, USER),
        (31, 30, USER),
        (32, 30, USER),
        (33, 32, USER),
        (34, 32, USER),
        // A container's init, started from the shell.
        (40, 11, USER),
        (41, 40, USER),
        (42, 40, USER),
    ];
    const INITS: [i32; 3] = [1, 30, 40];

    fn chosen(me: i32, peer: i32, named: Option<i32>) -> Option<i32> {
        choose(me, peer, named, |id| {
            let &(_, parent, user) = TREE.iter().find(|process| process.0 == id)?;
            Some(Status { parent, users: [user; 3], is_init: INITS.contains(&id) })
        })
    }

    #[test]
    fn the_nearest_shared_ancestor_is_named() {
        assert_eq!([chosen(13, 14, None), chosen(13, 15, None), chosen(15, 16, None)], [Some(12); 3]);
        assert_eq!(chosen(13, 20, None), Some(11));
        assert_eq!(chosen(33, 34, None), Some(32));
    }

    #[test]
    fn a_parent_names_itself_for_its_child_and_the_child_nobody() {
        assert_eq!(
            (chosen(13, 16, None), chosen(16, 13, None), chosen(16, 11, None)),
            (Some(13), None, None)
        );
    }

    #[test]
    fn two_contexts_of_one_process_need_no_exception() {
        assert_eq!(chosen(13, 13, None), None);
    }

    #[test]
    fn no_init_is_named_nor_anything_beyond_one() {
        for (me, peer) in [(22, 23), (31, 33), (41, 42), (41, 20), (40, 41), (13, 22)] {
            assert_eq!(chosen(me, peer, None), None, "{me} for {peer}");
        }
    }

    #[test]
    fn no_process_of_another_user_is_named_or_admitted() {
        assert_eq!((chosen(13, 21, None), chosen(13, 17, None)), (None, None));
    }

    #[test]
    fn a_peer_that_cannot_be_seen_is_not_admitted() {
        assert_eq!(chosen(13, 99, None), None);
    }

    #[test]
    fn the_exception_changes_only_to_one_that_covers_the_earlier_peers_too() {
        assert_eq!(chosen(13, 14, Some(13)), Some(12));
        assert_eq!((chosen(13, 16, Some(12)), chosen(13, 21, Some(12))), (None, None));
        // We were orphaned after naming 12, whose other descendants still count on that.
        assert_eq!(chosen(33, 34, Some(12)), None);
        // The named process has ended.
        assert_eq!(chosen(33, 34, Some(99)), Some(32));
    }

    #[test]
    fn the_kernels_status_file_is_understood() {
        let ours = Status::read(std::process::id() as i32).unwrap();
        assert_eq!(ours.parent as u32, std::os::unix::process::parent_id());
        assert_eq!(ours.users[1], rustix::process::geteuid().as_raw());
        let is_init = |name, ids| {
            let text = format!("Name:\t{name}\nPPid:\t5\nUid:\t7\t7\t7\t7\nNSpid:\t{ids}\n");
            Status::parse(&text).unwrap().is_init
        };
        assert!(is_init("tini", "900\t1") && is_init("systemd", "900") && !is_init("mpiexec", "900\t21"));
    }
}
