//! Copies between the device memory of two processes on one host, whatever transport connects them.
//!
//! A context that shares a region or offers a message's buffer is an [`exporter`]: it listens on a Unix socket, and gives out
//! the driver's handles, some of which are descriptors. The side that copies is an [`importer`]. It asks once for each region or
//! allocation, and keeps what it has mapped until the exporter revokes it. Both do that on threads of their own, so neither
//! worker has to make progress for it, nor waits while the driver maps. After that, [`tables`] in shared memory are all that a
//! copy needs.

mod exporter;
mod importer;
mod tables;
mod wire;

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use rustix_futex_sync::Mutex;

use self::exporter::Exporter;
pub(crate) use self::exporter::Offer;
pub(super) use self::importer::Guard;
pub(crate) use self::importer::{Lookup, Route, Session, Source};
use super::GpuRun;
use super::driver::Segment;
use crate::Config;
use crate::memory::Extent;
use crate::sys::fork::Birth;
use crate::sys::packets::Packets;

/// One context's part in both roles. It has no socket and no thread until device memory is shared.
pub(crate) struct Ipc {
    exporter: Arc<Exporter>,
    /// By the exporter's context. The endpoints to it keep a session alive.
    sessions: Mutex<HashMap<u64, Weak<Session>>>,
    birth: Birth,
}

/// Why there is no session with a context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unreachable {
    /// It is on another host, in another network namespace, or another user's.
    ForGood,
    ForNow,
}

impl Ipc {
    pub fn new(context: u64, config: &Config) -> Self {
        let exporter = Exporter::new(context, config.socket_dir.clone());
        Self { exporter, sessions: Mutex::default(), birth: Birth::now() }
    }

    /// Stands in for `SOCKET_DIR` from now on, since a peer in another network namespace has turned out to share it.
    pub fn default_to_directory(&self, directory: &Path) {
        self.exporter.default_to_directory(directory);
    }

    /// Lets peers ask for a region until [`Self::close_region`]. Returns whether they can.
    pub fn share_region(&self, extent: Extent, run: &GpuRun) -> bool {
        !self.birth.is_inherited() && self.exporter.share_region(extent, run)
    }

    /// Once this has returned, no peer writes to the region, and none takes what it reads there for valid.
    pub fn close_region(&self, extent: Extent) {
        self.exporter.close_region(extent);
    }

    /// Lets one peer copy from a send's buffer, for as long as the offer lives.
    pub fn offer(&self, run: &GpuRun) -> Option<Offer> {
        self.exporter.offer(run)
    }

    /// Whether that context has a session with this one. If it has not, it is given the chance to begin one.
    pub fn is_reached_by(&self, context: u64) -> bool {
        self.exporter.is_reached_by(context)
    }

    /// The session with a context that has said that it listens. This never waits.
    pub fn session(&self, context: u64) -> Result<Arc<Session>, Unreachable> {
        let mut sessions = self.sessions.lock();
        if let Some(session) = sessions.get(&context).and_then(Weak::upgrade) {
            return Ok(session);
        }
        let mut failure = Unreachable::ForGood;
        for name in self.exporter.socket_names(context) {
            match Packets::connect(&name).and_then(|socket| Session::start(socket, self.exporter.context)) {
                Ok(session) => {
                    sessions.retain(|_, other| other.strong_count() > 0);
                    sessions.insert(context, Arc::downgrade(&session));
                    return Ok(session);
                }
                Err(error) => {
                    use io::ErrorKind::{ConnectionRefused, InvalidInput, NotFound, PermissionDenied};
                    tracing::debug!("no GPU copies with context {context:016x} through {name:?}: {error}");
                    if !matches!(error.kind(), ConnectionRefused | InvalidInput | NotFound | PermissionDenied)
                    {
                        failure = Unreachable::ForNow;
                    }
                }
            }
        }
        Err(failure)
    }
}

impl Drop for Ipc {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            self.exporter.shut_down();
        }
    }
}

/// A number for a run of segments. If it is unchanged, imports of them still show the memory that the exporter has there.
fn fingerprint<'a>(segments: impl Iterator<Item = &'a Segment>) -> u64 {
    let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    segments.fold(1, |hash, segment| mix(mix(hash, segment.id), segment.base)).max(1)
}
