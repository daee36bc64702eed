//! Shared memory between containers that share `/dev/shm`, but not a network namespace.
//!
//! Neither sees the other's abstract socket, and a lasting name in `/dev/shm` would outlive a process that is killed.
//! So the dialler asks over TCP for a socket there, whose name both sides remove as soon as it has been used.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use socket2::Domain;

use super::{DIRECTORY, SocketFile, socket_address};
use crate::Result;
use crate::connect::dial::Dial;
use crate::connect::handshake::{Channel, Handshake, Hello, Medium, Purpose, Verdict, new_socket};
use crate::connect::race::{Failures, race, unreachable};
use crate::connect::{ContextShared, accept, answer, tcp};
use crate::sys::fork::Birth;
use crate::sys::random_id;

/// After this long the peer is left to be found as if it were on another host.
const TIMEOUT: Duration = Duration::from_secs(2);

fn socket_file(number: u64) -> SocketFile {
    SocketFile(Path::new(DIRECTORY).join(format!("rucx-{number:016x}")), Birth::now())
}

/// Connects to the context of the dial's worker. That listens for as long as the second handshake is kept.
pub(super) async fn connect(dial: &Dial) -> Result<(Channel, Handshake)> {
    let (context, peer) = (&*dial.local.context, dial.address.identity());
    context.regions.ipc.default_to_directory(DIRECTORY.as_ref());
    let ask = |route: tcp::Route| {
        (route.path(), async move {
            let (channel, number) = (route.connect(context).await?, random_id()?);
            let (mut request, file) = (route.greet(context, channel, true).await?, socket_file(number));
            request.set_secret(&peer.token);
            let (target, number) = (peer.worker.into(), number.into());
            request
                .send_hello(
                    context,
                    Hello { purpose: Purpose::Socket, target, number, ..Hello::default() },
                    &[],
                )
                .await?;
            request.receive_answer().await?;
            let channel =
                Channel::connect(new_socket(Domain::UNIX)?, &socket_address(&file.0)?, Medium::Unix).await?;
            Ok((channel, request))
        })
    };
    let (attempts, mut failures) =
        (tcp::plan(context, &dial.address).0.into_iter().map(ask), Failures::default());
    let found = race(attempts.collect(), TIMEOUT, &mut failures).await;
    found.ok_or_else(|| {
        unreachable("the peer shares /dev/shm, but did not open a socket there (see SOCKET_DIR)")
    })
}

/// The acceptor's side. It is boxed, since it serves handshakes and is itself part of that.
pub(crate) fn serve_container(
    context: Arc<ContextShared>,
    mut request: Handshake,
    number: u64,
) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        context.regions.ipc.default_to_directory(DIRECTORY.as_ref());
        let file = socket_file(number);
        let socket = match socket_address(&file.0).and_then(|address| accept::listen(&address)) {
            Ok(socket) => socket,
            Err(error) => return request.refuse(Verdict::Excluded, &error.to_string()),
        };
        // Containers may run as different users. As at the abstract socket, it is the token that lets a peer in.
        let _ = std::fs::set_permissions(&file.0, Permissions::from_mode(0o666));
        request.send_verdict(Verdict::Chosen)?;
        tokio::select! {
            () = accept::run(context, Arc::new(socket), answer::serve) => Ok(()),
            _ = request.receive_answer() => Ok(()),
        }
    })
}
