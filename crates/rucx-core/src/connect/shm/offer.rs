//! A link's memory from the handshake's first record until both sides have the link, or one has given up.
//!
//! Each side sends its status page, its doorbell and the socket that wakes it, and the dialler also the link's segment.
//! Either closes the handshake's socket after its last record, so a side that gives up says that in the segment.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::peers::ContextKey;
use crate::connect::dial::{Answered, Dial};
use crate::connect::handshake::{Channel, Handshake, HandshakeParams, Verdict};
use crate::connect::registry::Choice;
use crate::connect::{ContextShared, LocalSide};
use crate::sys::yama;
use crate::transport::NewLink;
use crate::transport::shm::{self, PeerWorker, Segment, ShmPeer, Side};
use crate::{Error, ErrorKind, Result};

/// The pauses between looks at a link that the peer has neither taken nor given up.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// What a link is made of, once its handshake is over.
pub(crate) struct Offer {
    segment: Segment,
    side: Side,
    context: ContextKey,
    /// The dialler finds it in the answer.
    worker: Option<Arc<PeerWorker>>,
    /// The peer may have the link already, and must hear if this is dropped.
    is_binding: bool,
}

impl Offer {
    /// Offers the worker a segment, and waits for its answer.
    pub(super) async fn make(dial: &Dial, channel: Channel) -> Result<Answered> {
        let (local, peer) = (&dial.local, dial.address.identity());
        let context = ContextKey::behind(&channel, peer.context);
        allow_copies(&local.context, context);
        let mut handshake = Handshake::greet(&local.context, channel, true).await?;
        handshake.set_secret(&peer.token);
        let ((hello, sections), (segment, file)) = (dial.hello(), Segment::create()?);
        let mut offer = Self { segment, side: Side::Dialer, context, worker: None, is_binding: false };
        let mut files = offer.share(local)?;
        files.push(file.as_fd());
        handshake.send_files(hello, &sections, &files).await?;
        drop(file);
        let answer = handshake.receive_answer().await?;
        // Most offers that fail have lost to the peer's own dial. Their memory then stays untouched.
        offer.is_binding = answer.fields.verdict == Verdict::Chosen;
        Ok(Answered::new(handshake, answer, Choice::Shm(offer)))
    }

    /// Maps what came with a `Hello`.
    pub fn take(local: &LocalSide, channel: &mut Channel, theirs: &HandshakeParams) -> Result<Self> {
        if local.mailbox.doorbell.shared.is_none() {
            return Err(Error::new(ErrorKind::Exhausted, "the worker has no shared memory"));
        }
        if channel.files.len() != 4 {
            return Err(Error::protocol("its handshake lacks a descriptor"));
        }
        let segment = Segment::map(channel.take_file()?)?;
        let context = ContextKey::behind(channel, theirs.context.get());
        if theirs.has(HandshakeParams::CROSS_MEMORY) {
            allow_copies(&local.context, context);
        }
        let worker = Some(local.context.peers.worker(channel, context, theirs.worker.get())?);
        Ok(Self { segment, side: Side::Acceptor, context, worker, is_binding: false })
    }

    /// The descriptors for this side's first record, with which the peer can make the link.
    pub fn share<'a>(&mut self, local: &'a LocalSide) -> Result<Vec<BorrowedFd<'a>>> {
        let doorbell = local.mailbox.doorbell.shared.as_ref().expect("both sides have checked for it");
        let status = local.context.regions.status_page()?;
        self.is_binding = true;
        Ok(vec![status.file.as_fd(), doorbell.file.as_fd(), doorbell.peers_end.as_fd()])
    }

    pub fn into_link(
        mut self,
        LocalSide { context, mailbox, .. }: &LocalSide,
        mut channel: Channel,
        theirs: &HandshakeParams,
    ) -> Result<NewLink> {
        self.is_binding = true;
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => context.peers.worker(&mut channel, self.context, theirs.worker.get())?,
        };
        let peer = Arc::new(ShmPeer::new(&self.segment, self.side, mailbox.doorbell.clone(), worker));
        self.is_binding = false;
        context.regions.admit(Arc::<shm::CmaInitiator>::clone(&peer.initiator));
        tokio::spawn(await_decision(Arc::downgrade(&peer)));
        let uses_cma = context.config.transports.cma && theirs.has(HandshakeParams::CROSS_MEMORY);
        Ok(NewLink::Shm(shm::NewLink { peer, process: self.context.process.filter(|_| uses_cma) }))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if self.is_binding {
            self.segment.abandon(self.side);
        }
    }
}

/// Lets a peer copy to and from our memory, which it may start to do as soon as it has this side's first record.
fn allow_copies(context: &ContextShared, peer: ContextKey) {
    if let Some(process) = peer.process
        && context.config.transports.cma
        && !context.peers.knows(peer)
    {
        yama::allow(process);
    }
}

/// A peer that gives up may lack our doorbell. Watching the handshake's socket instead would cost each link a wake-up,
/// and a descriptor for as long as its peer is stopped.
async fn await_decision(peer: Weak<ShmPeer>) {
    let mut pause = FIRST_PAUSE;
    loop {
        tokio::time::sleep(pause).await;
        if peer.upgrade().is_none_or(|peer| peer.check_decision()) {
            return;
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
