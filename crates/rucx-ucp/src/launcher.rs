//! Letting an MPI job's launcher be the first to tell of a rank's death.
//!
//! We notice one within microseconds, and MPI aborts on our error. The launcher would then name the rank that
//! aborted, and not the one that was killed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rucx_core::{Error, ErrorKind, ProcessName};

const HEAD_START: Duration = Duration::from_secs(1);

/// The program handles a peer's death itself, or the launcher has had its head start.
static IS_OVER: AtomicBool = AtomicBool::new(false);

pub fn note_error_handling() {
    IS_OVER.store(true, Relaxed);
}

/// Holds back the first error of a process that tells of a dead peer.
pub fn give_head_start(error: &Error) {
    if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unreachable)
        && !IS_OVER.swap(true, Relaxed)
        && ProcessName::own().rank.is_some()
    {
        std::thread::sleep(HEAD_START);
    }
}
