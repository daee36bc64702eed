//! The calling side of a context's Unix socket, over which neighbours hand each other shared memory.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use socket2::{Domain, SockAddr};

use super::channel::{Channel, Medium, new_socket};
use super::handshake::{Answer, Handshake, Hello, Record, purpose};
use super::mailbox::Mailbox;
use super::{Address, ContextShared};
use crate::sys::fork::Descriptor;
use crate::sys::tracer;
use crate::transport::shm::Segment;
use crate::{Error, ErrorKind, Result};

const NOT_A_NEIGHBOUR: &str = "the peer is on another host, or in another network namespace (see SOCKET_DIR)";

/// The names of a context's Unix socket: an abstract one, then one in `SOCKET_DIR` if that is set.
pub(super) fn socket_names(site: &ContextShared, context: u64) -> impl Iterator<Item = PathBuf> + use<> {
    let name = format!("rucx-{context:016x}");
    let file = site.config.socket_dir.as_ref().map(|directory| directory.join(&name));
    [PathBuf::from(format!("\0{name}"))].into_iter().chain(file)
}

/// Why shared memory cannot lead to the worker, if the settings or the address say so.
pub(super) fn objection(site: &ContextShared, mailbox: &Mailbox, address: &Address) -> Option<&'static str> {
    match () {
        () if !site.config.transports.shm => Some("TLS rules shared memory out"),
        () if mailbox.doorbell.file.is_none() => Some("this worker could not make its shared memory"),
        () if !address.ways().neighbours => Some("the peer offers no shared memory; see its TLS setting"),
        () if !site.may_be_host(address.identity().host) && site.config.socket_dir.is_none() => {
            Some(NOT_A_NEIGHBOUR)
        }
        () => None,
    }
}

/// Offers the worker the memory for a link, and waits for its answer.
pub(super) async fn call(
    site: &ContextShared,
    mailbox: &Mailbox,
    address: &Address,
    (hello, sections): (Hello, Vec<u8>),
) -> Result<(Handshake, Record<Answer>, Segment)> {
    if let Some(objection) = objection(site, mailbox, address) {
        return Err(Error::new(ErrorKind::Unreachable, objection));
    }
    let bell = mailbox.doorbell.file.as_ref().expect("its lack is an objection");
    let identity = address.identity();
    let mut shake = connect(site, identity.context).await.map_err(|error| match error.kind() {
        ErrorKind::Exhausted => error,
        ErrorKind::Refused if identity.host == site.host => error,
        _ => Error::new(ErrorKind::Unreachable, NOT_A_NEIGHBOUR),
    })?;
    shake.trust(&identity.token);
    // The peer may start to copy as soon as it has our first record.
    if site.config.transports.cma {
        tracer::admit(&shake.channel.socket);
    }
    let (segment, file) = Segment::create()?;
    shake
        .send_files(
            &hello,
            &sections,
            &[site.regions.status_page()?.file.as_fd(), bell.as_fd(), file.as_fd()],
        )
        .await?;
    drop(file);
    let answer = shake.answer().await?;
    Ok((shake, answer, segment))
}

/// Asks a neighbouring context for the file behind one of its regions, and for its status page.
pub(super) async fn fetch_region(
    site: Arc<ContextShared>,
    context: u64,
    region: u64,
) -> Result<(Descriptor, Descriptor)> {
    let mut shake = connect(&site, context).await?;
    shake.trust(&region.to_le_bytes());
    shake.send(&Hello { purpose: purpose::REGION, target: region.into(), ..Hello::default() }, &[])?;
    shake.answer().await?;
    Ok((shake.channel.take_file()?, shake.channel.take_file()?))
}

async fn connect(site: &ContextShared, context: u64) -> Result<Handshake> {
    let mut first_error = None;
    for name in socket_names(site, context) {
        let address = SockAddr::unix(name).map_err(|error| Error::system("naming a socket", error))?;
        match Channel::connect(new_socket(Domain::UNIX)?, &address, Medium::Neighbour).await {
            Ok(channel) => return Handshake::greet(channel, true).await,
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    Err(first_error.unwrap_or_else(|| Error::new(ErrorKind::Unreachable, NOT_A_NEIGHBOUR)))
}
