//! Trying several paths side by side, and making one error of their failures.

use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::{Path, clock};
use crate::{Error, ErrorKind, Result};

/// An attempt gets this long to itself before the next is started beside it, and all are started within the second.
pub(super) const HEAD_START: Duration = Duration::from_millis(100);
const ALL_STARTED: Duration = Duration::from_secs(2);

/// What the TCP routes of a race have shown of the peer's port. A later state outweighs an earlier one.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum TcpPort {
    #[default]
    Untried,
    Silent,
    Closed,
    Open,
}

/// What went wrong on each path.
#[derive(Default)]
pub(super) struct Failures {
    pub all: Vec<(Path, Error)>,
    pub tcp_port: TcpPort,
}

impl Failures {
    pub fn push(&mut self, path: Path, error: Error) {
        self.all.push((path, error));
    }

    pub fn has(&self, kind: ErrorKind) -> bool {
        self.all.iter().any(|(_, error)| error.kind() == kind)
    }

    pub fn includes(&self, path: &Path) -> bool {
        self.all.iter().any(|(failed, _)| path.is_like(failed))
    }

    /// As many of the paths as an endpoint keeps.
    pub fn paths(&self) -> Vec<Path> {
        self.all.iter().take(32).map(|(path, error)| path.clone().passed_over(error)).collect()
    }

    /// One error for all, of the most specific kind.
    pub fn to_error(&self) -> Error {
        use ErrorKind::*;
        const MAX_NAMED: usize = 6;
        let kinds =
            [Exhausted, AccessDenied, Rejected, Protocol, Refused, TimedOut, InvalidAddress, AddressInUse];
        let kind = kinds.into_iter().find(|&kind| self.has(kind)).unwrap_or(Unreachable);
        let mut failures: Vec<_> = self.all.iter().collect();
        failures.sort_by_key(|(_, error)| error.kind() != kind);
        let mut parts: Vec<_> =
            failures.iter().take(MAX_NAMED).map(|(path, error)| format!("{path}: {error}")).collect();
        if failures.len() > MAX_NAMED {
            parts.push(format!("and {} more paths", failures.len() - MAX_NAMED));
        }
        Error::new(kind, format!("cannot connect: {}", parts.join("; ")))
    }
}

pub(super) fn unreachable(why: impl ToString) -> Error {
    Error::new(ErrorKind::Unreachable, why.to_string())
}

pub(super) fn no_answer(timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?} (see CONNECT_TIMEOUT)"))
}

/// Runs `attempt` until `timeout` is over. A peer that hangs up meanwhile has refused.
pub(super) fn within<T>(
    timeout: Duration,
    attempt: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    clock::timeout(timeout, attempt).map(move |result| match result {
        Some(Err(error)) if error.kind() == ErrorKind::PeerLost => {
            Err(Error::new(ErrorKind::Refused, error.to_string()))
        }
        result => result.unwrap_or_else(|| Err(no_answer(timeout))),
    })
}

/// Runs the attempts side by side, each with a head start on the next, and returns the first success.
pub(super) async fn race<T>(
    attempts: Vec<(Path, impl Future<Output = Result<T>>)>,
    timeout: Duration,
    failures: &mut Failures,
) -> Option<T> {
    let head_start = HEAD_START.min(ALL_STARTED / (attempts.len() as u32).max(1));
    let (mut waiting, mut running) = (attempts.into_iter(), FuturesUnordered::new());
    loop {
        // A failure starts the next attempt at once.
        if let Some((path, attempt)) = waiting.next() {
            running.push(within(timeout, attempt).map(|result| (path, result)));
        }
        let pause = if waiting.len() > 0 { head_start } else { Duration::MAX };
        match tokio::time::timeout(pause, running.next()).await {
            Ok(Some((_, Ok(success)))) => return Some(success),
            Ok(Some((path, Err(error)))) => failures.push(path, error),
            Ok(None) => return None,
            Err(_) => {}
        }
    }
}
