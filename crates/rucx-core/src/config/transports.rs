//! The `TLS` setting: from UCX's names for transports to ours.

use super::list::List;
use super::names;

/// The transports that may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transports {
    pub(crate) loopback: bool,
    pub(crate) shm: bool,
    pub(crate) cma: bool,
    pub(crate) tcp: bool,
    pub(crate) rc: bool,
    pub(crate) ud: bool,
    pub(crate) device_copy: bool,
    pub(crate) device_ipc: bool,
}

type Set = u16;

const LOOPBACK: Set = 1 << 0;
const POSIX: Set = 1 << 1;
const SYSV: Set = 1 << 2;
const CMA: Set = 1 << 3;
const TCP: Set = 1 << 4;
const RC: Set = 1 << 5;
const UD: Set = 1 << 6;
const CUDA_COPY: Set = 1 << 7;
const CUDA_IPC: Set = 1 << 8;
const ALL: Set = Set::MAX;

/// Names for transports that we have.
const EQUIVALENTS: &[(&str, Set)] = &[
    ("all", ALL),
    ("self loopback", LOOPBACK),
    ("sm shm", POSIX | SYSV | CMA),
    ("mm", POSIX | SYSV),
    ("posix", POSIX),
    ("sysv", SYSV),
    ("cma", CMA),
    ("tcp", TCP),
    ("ib", RC | UD),
    ("rc rc_v rc_verbs", RC),
    ("ud ud_v ud_verbs", UD),
    ("cuda", CUDA_COPY | CUDA_IPC),
    ("cuda_copy", CUDA_COPY),
    ("cuda_ipc", CUDA_IPC),
];

/// Names for transports that we lack, with what stands in for them. Excluding one excludes nothing of
/// ours: `^xpmem` leaves cross-memory access on, as it does in UCX.
const SUBSTITUTES: &[(&str, Set)] = &[
    ("knem xpmem", CMA),
    ("rc_x rc_mlx5", RC),
    // DC needs no queue pair for each peer, and neither do these two together.
    ("dc dc_x dc_mlx5", RC | UD),
    ("ud_x ud_mlx5", UD),
    ("srd gga gga_mlx5 rc_gda gdr_copy cm rdmacm sockcm ugni ugni_smsg ugni_udt ugni_rdma", 0),
    ("rocm rocm_copy rocm_ipc rocm_gdr ze ze_copy ze_ipc ze_gdr gaudi gaudi_gdr", 0),
];

impl Transports {
    /// An unknown name is only one of the [`mistakes`]. The error completes "it cannot be this value:".
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let List { included, excluded } = List::parse(&text)?;
        let named = |items: &[&str], table| {
            // `:aux` is about UCX's own handshake, not about the way that data takes.
            let listed = items.iter().filter(|item| !item.ends_with(":aux"));
            listed.filter_map(|item| find(table, name_in(item))).fold(0, |all, set| all | set)
        };
        let wanted = included.map_or(ALL, |items| named(&items, EQUIVALENTS) | named(&items, SUBSTITUTES));
        let allowed = wanted & !named(&excluded, EQUIVALENTS);
        let has = |set| allowed & set != 0;
        Ok(Self {
            loopback: has(LOOPBACK),
            shm: has(POSIX | SYSV),
            cma: has(CMA),
            tcp: has(TCP),
            rc: has(RC),
            ud: has(UD),
            device_copy: has(CUDA_COPY),
            device_ipc: has(CUDA_IPC),
        })
    }
}

/// A sentence for each item of the list that names no transport, ours or UCX's.
pub(super) fn mistakes(text: &str) -> Vec<String> {
    let text = text.to_ascii_lowercase();
    let Ok(list) = List::parse(&text) else { return Vec::new() };
    let mistake = |name| {
        format!("there is no transport {name:?}; the nearest is {}", names::nearest(name, known_names()))
    };
    list.items().map(name_in).filter(|name| !is_known(name)).map(mistake).collect()
}

/// The items of the list that ask for a transport, and allow none of those that are `present`.
pub(super) fn absent(text: &str, present: &[&str]) -> Vec<String> {
    let text = text.to_ascii_lowercase();
    let present = present.iter().filter_map(|name| find(EQUIVALENTS, name)).fold(0, |all, set| all | set);
    // `posix` stands for both kinds of shared memory.
    let present = if present & POSIX != 0 { present | SYSV } else { present };
    let Some(List { included: Some(items), excluded }) = List::parse(&text).ok() else { return Vec::new() };
    let is_absent = |name: &&str| {
        let set = find(EQUIVALENTS, name).or_else(|| find(SUBSTITUTES, name));
        // What only sets connections up in UCX has no counterpart here, and is not missed.
        set.is_some_and(|set| set & present == 0)
            && !excluded.contains(name)
            && !["cm", "rdmacm", "sockcm"].contains(name)
    };
    items
        .into_iter()
        .filter(|item| !item.ends_with(":aux"))
        .map(name_in)
        .filter(is_absent)
        .map(str::to_owned)
        .collect()
}

/// Whether this lists the transports to use, and none of its items is one.
pub(super) fn names_none(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let included = List::parse(&text).ok().and_then(|list| list.included);
    included.is_some_and(|items| !items.iter().any(|item| is_known(name_in(item))))
}

/// In UCX a backslash in front says that the name is no alias.
fn name_in(item: &str) -> &str {
    item.trim_start_matches('\\').trim_end_matches(":aux")
}

fn find(table: &[(&str, Set)], name: &str) -> Option<Set> {
    table.iter().find(|(names, _)| names.split(' ').any(|known| known == name)).map(|&(_, set)| set)
}

fn known_names() -> impl Iterator<Item = &'static str> {
    EQUIVALENTS.iter().chain(SUBSTITUTES).flat_map(|(names, _)| names.split(' '))
}

fn is_known(name: &str) -> bool {
    known_names().any(|known| known == name)
}
