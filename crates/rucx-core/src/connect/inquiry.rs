//! Answering `rucx status`. A context listens at an abstract Unix socket, and does nothing until somebody asks.
//!
//! The service thread may not touch a worker, so it posts the question. Whoever makes progress next answers it: the
//! program, or the progress thread in its place.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags};
use serde::{Deserialize, Serialize};
use socket2::SockAddr;
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::mailbox::ControlEvent;
use super::{ContextRuntime, ContextShared, Task, accept};
use crate::proto::{EndpointQueues, Queue};
use crate::sys::fork::{Descriptor, postpone};
use crate::sys::identity::ProcessName;
use crate::sys::ready;

/// How the socket's name begins. The context's id follows.
pub const STATUS_SOCKET: &str = "rucx-status-";
/// A question is one byte. With this one, the workers also ping their peers.
pub const ASK_AND_PING: u8 = b'p';

/// How long the workers get, and how long one asker may keep its socket.
const WORKER_TIMEOUT: Duration = Duration::from_millis(300);
const ASKER_TIMEOUT: Duration = Duration::from_secs(10);

/// The answer, which travels as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContextStatus {
    /// Its process.
    pub process: ProcessName,
    /// Its workers that have answered.
    pub workers: Vec<WorkerStatus>,
    /// The ids of those on which nobody makes progress.
    pub silent_workers: Vec<String>,
}

/// One worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// The id by which errors name it.
    pub id: String,
    /// Its endpoints.
    pub endpoints: Vec<EndpointStatus>,
    /// Tagged receives that no message has matched.
    pub posted_receives: Queue,
    /// Tagged messages that no receive has matched.
    pub unmatched_messages: Queue,
    /// How many completions and other events wait for the program's next call.
    pub events: u64,
}

/// One endpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointStatus {
    /// The process at its other end, if that is known.
    pub peer: Option<ProcessName>,
    /// The paths in use, main one first.
    pub paths: Vec<String>,
    /// All else.
    #[serde(flatten)]
    pub queues: EndpointQueues,
}

pub(crate) struct Inquiry {
    pub pings: bool,
    pub answer: oneshot::Sender<WorkerStatus>,
}

impl ContextRuntime {
    /// A sandbox may forbid this, and the context works without.
    pub(super) fn listen_for_inquiries(&self) -> Option<Task> {
        let address = SockAddr::unix(format!("\0{STATUS_SOCKET}{:016x}", self.shared.id())).ok()?;
        self.service.spawn(run(self.shared.clone(), accept::listen(&address).ok()?)).ok()
    }
}

async fn run(context: Arc<ContextShared>, socket: Descriptor) {
    loop {
        let accept = || rustix::net::accept_with(&socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
        match postpone(|| accept().map(Descriptor::new)) {
            Ok(asker) => {
                let user = getsockopt(&asker, sockopt::PeerCredentials).map(|asker| asker.uid());
                if user == Ok(rustix::process::geteuid().as_raw()) {
                    tokio::spawn(timeout(ASKER_TIMEOUT, serve(context.clone(), asker)));
                }
                // Another user's flood of calls must not starve the handshakes.
                tokio::task::yield_now().await;
            }
            Err(Errno::AGAIN) if ready(socket.as_fd(), Interest::READABLE).await.is_ok() => {}
            Err(_) => tokio::time::sleep(WORKER_TIMEOUT).await,
        }
    }
}

async fn serve(context: Arc<ContextShared>, asker: Descriptor) -> Option<()> {
    let mut question = [0];
    ready(asker.as_fd(), Interest::READABLE).await.ok()?;
    rustix::io::read(&asker, &mut question).ok().filter(|&count| count == 1)?;
    let answer = serde_json::to_vec(&gather(&context, question == [ASK_AND_PING]).await).ok()?;
    let mut rest = &answer[..];
    while !rest.is_empty() {
        match rustix::net::send(&asker, rest, SendFlags::NOSIGNAL) {
            Ok(count) => rest = &rest[count..],
            Err(Errno::AGAIN) => ready(asker.as_fd(), Interest::WRITABLE).await.ok()?,
            Err(_) => return None,
        }
    }
    Some(())
}

async fn gather(context: &ContextShared, pings: bool) -> ContextStatus {
    let ask = |mailbox: &Arc<super::mailbox::Mailbox>| {
        let (answer, answered) = oneshot::channel();
        mailbox.post(ControlEvent::Inquiry(Inquiry { pings, answer }));
        (mailbox.worker, answered)
    };
    let asked: Vec<_> = context.workers.lock().values().map(ask).collect();
    let (mut workers, mut silent_workers, deadline) =
        (Vec::new(), Vec::new(), Instant::now() + WORKER_TIMEOUT);
    for (id, answered) in asked {
        match timeout_at(deadline, answered).await {
            Ok(status) => workers.extend(status),
            Err(_) => silent_workers.push(format!("{id:016x}")),
        }
    }
    workers.sort_by(|a, b| a.id.cmp(&b.id));
    ContextStatus { process: context.process.clone(), workers, silent_workers }
}
