//! The server's side of a connection through a listener. `client` describes the exchange.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::net::Shutdown;
use socket2::SockRef;

use super::handshake::{Answer, Handshake, HandshakeParams, Hello, Purpose, Record, Section, Verdict};
use super::mailbox::{ControlEvent, Key, Mailbox};
use super::race::no_answer;
use super::registry::Choice;
use super::{Address, ContextRuntime, ContextShared, LocalSide, Task, accept, clock, verbs};
use crate::Result;
use crate::sys::fork::Descriptor;

slotmap::new_key_type! {
    /// Names a listener of one worker. It is never reused.
    pub struct ListenerId;
}

/// A listening socket. Dropping it frees the port at once.
pub(crate) struct Listening {
    socket: Arc<Descriptor>,
    pub address: SocketAddr,
    _task: Task,
}

impl Listening {
    pub(super) fn start(
        runtime: &ContextRuntime,
        mailbox: Arc<Mailbox>,
        id: ListenerId,
        at: SocketAddr,
    ) -> Result<Self> {
        let socket = Arc::new(accept::listen(&at.into()).map_err(|error| error.about(at))?);
        let address = SockRef::from(&*socket).local_addr().ok().and_then(|address| address.as_socket());
        let serve =
            move |context, handshake, hello| queue_request(context, mailbox.clone(), id, handshake, hello);
        let task = runtime.service.spawn(accept::run(runtime.shared.clone(), socket.clone(), serve))?;
        Ok(Self { socket, address: address.unwrap_or(at), _task: task })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        // The task keeps the descriptor open until the service thread has aborted it.
        let _ = rustix::net::shutdown(&*self.socket, Shutdown::Both);
    }
}

pub(super) fn secret(context: &ContextShared) -> &[u8] {
    context.config.secret.as_deref().unwrap_or_default().as_bytes()
}

async fn queue_request(
    context: Arc<ContextShared>,
    mailbox: Arc<Mailbox>,
    id: ListenerId,
    mut handshake: Handshake,
    record: Record<Hello>,
) -> Result<()> {
    let (hello, channel) = (record.fields, &handshake.channel);
    let (Purpose::Request, Some(local), Some(remote)) = (hello.purpose, channel.local(), channel.remote())
    else {
        return handshake.refuse(Verdict::Unknown, "it took the listener for a worker");
    };
    handshake.set_secret(secret(&context));
    if !handshake.is_proven(&record) {
        return handshake.refuse(Verdict::Denied, "it does not have the listener's secret");
    }
    handshake.encrypt_if_wanted(&context).await?;
    handshake.send_verdict(Verdict::Queued)?;
    let request = ConnectionRequest { handshake: Some(handshake), hello, local, remote };
    mailbox.post(ControlEvent::Request(id, Box::new(request)));
    Ok(())
}

/// A client that waits to be accepted, by any worker. Dropping this rejects it.
pub struct ConnectionRequest {
    handshake: Option<Handshake>,
    hello: Hello,
    local: SocketAddr,
    remote: SocketAddr,
}

impl ConnectionRequest {
    /// The socket address that the client comes from.
    pub fn remote(&self) -> SocketAddr {
        self.remote
    }

    /// The socket address that the client dialled.
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// The number that the client gave itself, if it gave one.
    pub fn client_id(&self) -> Option<u64> {
        self.hello.has_client_id.then_some(self.hello.target.get())
    }

    /// Turns the client down. It fails with [`ErrorKind::Rejected`](crate::ErrorKind::Rejected).
    pub fn reject(self) {}

    pub(crate) fn key(&self) -> Key {
        Key::Solo { id: self.hello.number.get(), mine: false }
    }

    /// Tells the client at once, and returns the task that waits for its choice of path.
    pub(super) fn accept(
        mut self,
        mut local: LocalSide,
        address: &Address,
    ) -> impl Future<Output = ()> + use<> {
        let (id, theirs, remote) = (self.key().first_link(), self.hello.params, self.remote);
        local.join(&theirs);
        let allows_tcp = local.context.tcp_exclusion(&local.context.device_of(self.local.ip())).is_none();
        let params = HandshakeParams::new(&local).with(HandshakeParams::ALLOWS_TCP, allows_tcp);
        // From here on the client may join by another path.
        local.mailbox.claim(id.key);
        let mut handshake = self.handshake.take().expect("only this method and the destructor take it");
        let sections = Section::Address.encode(address.as_bytes());
        let sent = handshake.send(Answer { verdict: Verdict::Ready, params }, &sections);
        async move {
            let link = async {
                sent?;
                match verbs::answer_probes(&local, &mut handshake, &theirs).await? {
                    (Verdict::Chosen, choice) if allows_tcp || !matches!(choice, Choice::Tcp) => {
                        choice.into_link(&local, id, handshake, &theirs)
                    }
                    // The chosen link comes by itself, and the worker then ends this task.
                    (Verdict::Taken, _) => std::future::pending().await,
                    (verdict, _) => Err(verdict.out_of_place()),
                }
            };
            // The client may spend one timeout on probes, and another on other routes.
            let timeout = local.connect_timeout().saturating_mul(2);
            let waiting_for = || format!("client {remote} to finish connecting: it is stopped, or cut off");
            let result = clock::timeout(timeout, clock::logging(timeout, waiting_for, link)).await;
            let result = result.unwrap_or_else(|| Err(no_answer(timeout)));
            local.mailbox.post(match result {
                Ok(linked) => ControlEvent::Linked { linked, opens: false },
                Err(error) => ControlEvent::Failed { id, error, tried: Vec::new() },
            });
        }
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        if let Some(handshake) = self.handshake.take() {
            let _ = handshake.refuse(Verdict::Rejected, "");
        }
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionRequest").field("remote", &self.remote).finish_non_exhaustive()
    }
}
