//! The accepting side of a link to a worker.

use std::sync::Arc;

use super::handshake::{
    Answer, Handshake, HandshakeParams, Hello, Medium, Purpose, Record, Section, Verdict,
};
use super::mailbox::{ControlEvent, Key, LinkKey, Mailbox};
use super::pairs::{Mismatch, Numbering, PairGuard};
use super::race::within;
use super::registry::Choice;
use super::{ContextShared, LocalSide, MAX_LANES, shm, verbs};
use crate::config::FOREVER;
use crate::sys::tcp_state::keep_alive;
use crate::{ErrorKind, Result};

/// Authenticates a dialler, and finds the transport for its link.
pub(super) async fn serve(
    context: Arc<ContextShared>,
    mut handshake: Handshake,
    record: Record<Hello>,
) -> Result<()> {
    let (hello, is_unix) = (&record.fields, handshake.channel.medium == Medium::Unix);
    let mailbox = match hello.purpose {
        Purpose::Region if is_unix => {
            return shm::serve_region(&context, handshake, hello.target.get()).await;
        }
        Purpose::Open | Purpose::Join | Purpose::Socket => {
            context.mailboxes.lock().get(&hello.target.get()).cloned()
        }
        _ => None,
    };
    let Some(mailbox) = mailbox else {
        return handshake.refuse(Verdict::Unknown, "it wants no worker of ours");
    };
    handshake.set_secret(&mailbox.token);
    if !handshake.is_proven(&record) {
        return handshake.refuse(Verdict::Denied, "it does not have the worker's token");
    }
    handshake.encrypt_if_wanted(&context).await?;
    if hello.purpose == Purpose::Socket {
        return shm::serve_container(context, handshake, hello.number.get()).await;
    }
    let is_valid = match hello.purpose {
        Purpose::Open => hello.lane == 0,
        _ => hello.lane < MAX_LANES && resolve(&mailbox, &record).is_ok_and(|(key, _)| mailbox.is_live(key)),
    };
    if !is_valid {
        return handshake.refuse(Verdict::Unknown, "it wants no connection of ours");
    }

    let mut local = LocalSide { context, mailbox, failover: false, watched: false };
    local.join(&hello.params);
    let choice = if is_unix {
        match shm::Offer::take(&local, &mut handshake.channel, &hello.params) {
            Ok(offer) => Choice::Shm(offer),
            Err(error) if error.kind() == ErrorKind::Protocol => return Err(error),
            Err(error) => return handshake.refuse(Verdict::Exhausted, &error.to_string()),
        }
    } else if record.section(Section::ProbesFollow).is_some() {
        // Boxed, so that other handshakes need no room for it.
        let probes = Box::pin(verbs::answer_probes(&local, &mut handshake, &hello.params));
        within(local.connect_timeout(), probes).await?.1
    } else {
        Choice::Tcp
    };
    if matches!(choice, Choice::Tcp) && local.context.is_only_for_handshakes(&handshake.channel) {
        return handshake.refuse(Verdict::Excluded, "it has no RDMA path, and may not use TCP");
    }
    agree(&local, handshake, &record, choice).await
}

/// Agrees with the dialler on whether the connection takes this link, and if so gives it to the worker.
async fn agree(
    local: &LocalSide,
    mut handshake: Handshake,
    record: &Record<Hello>,
    mut choice: Choice,
) -> Result<()> {
    let (mailbox, hello, opens) = (&local.mailbox, &record.fields, record.fields.purpose == Purpose::Open);
    let (key, guard) = match resolve(mailbox, record) {
        Ok(resolved) => resolved,
        Err(Mismatch::Over) => return handshake.send_verdict(Verdict::Ended),
        Err(Mismatch::Renumber(epoch)) => {
            return handshake
                .send(Answer::from(Verdict::Renumber), &Section::Epoch.encode(&epoch.to_le_bytes()));
        }
    };
    // Both workers of a pair may dial at once, so the one with the lower id chooses among all the links.
    let chooses = opens && matches!(key, Key::Pair { peer, .. } if mailbox.worker < peer);
    let is_late = if chooses { !mailbox.claim(key) } else { opens && mailbox.is_decided(key) };
    if is_late {
        return handshake.send_verdict(if mailbox.is_live(key) { Verdict::Taken } else { Verdict::Ended });
    }
    let verdict = if chooses { Verdict::Chosen } else { Verdict::Ready };
    let files = match &mut choice {
        Choice::Shm(offer) => offer.share(local)?,
        _ => Vec::new(),
    };
    let sent =
        handshake.send_files(Answer { verdict, params: HandshakeParams::new(local) }, &[], &files).await;
    // A chosen link goes to the worker even if it is dead already, since the connection gets no other.
    if !chooses {
        sent?;
        // The dialler may be stopped, and will take the link for good once it goes on. Only its host must answer.
        if handshake.channel.medium == Medium::Tcp {
            keep_alive(&handshake.channel.socket, local.peer_timeout(), FOREVER);
        }
        let reply = handshake.receive_answer().await?;
        // If the peer has dialled from a later epoch meanwhile, the ordinal belongs to another connection.
        if reply.fields.verdict != Verdict::Chosen || resolve(mailbox, record).is_err() {
            return Ok(());
        }
        if opens {
            mailbox.claim(key);
        }
    }
    let id = LinkKey { key, lane: hello.lane, generation: hello.generation.get() };
    let mut linked = choice.into_link(local, id, handshake, &hello.params)?;
    linked._guard = guard;
    mailbox.post(ControlEvent::Linked { linked, opens });
    Ok(())
}

/// The connection that a `Hello` names.
fn resolve(mailbox: &Mailbox, record: &Record<Hello>) -> Result<(Key, Option<PairGuard>), Mismatch> {
    let (number, peer) = (record.fields.number.get(), record.fields.params.worker.get());
    if record.fields.is_solo {
        return Ok((Key::Solo { id: number, mine: false }, None));
    }
    let epochs = record.section(Section::Epochs).and_then(|mut epochs| epochs.u64().zip(epochs.u64()));
    let (dialler_epoch, acceptor_epoch) = epochs.unwrap_or_default();
    let numbering = Numbering { number, dialler_epoch, acceptor_epoch };
    let (ordinal, guard) = mailbox.with_pairs(|pairs| pairs.resolve(peer, numbering))?;
    Ok((Key::Pair { peer, ordinal }, Some(guard)))
}
