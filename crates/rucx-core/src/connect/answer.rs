//! The called side of a connection to a worker.

use std::os::fd::AsFd;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::channel::Medium;
use super::handshake::{Answer, Handshake, Hello, Record, purpose, section, verdict};
use super::mailbox::{ControlEvent, Key, Linked, Mailbox};
use super::pairs::{Hold, Mismatch};
use super::rdma::Seeker;
use super::terms::{Candidate, HandshakeParams};
use super::{ContextShared, MOST_LANES, routes};
use crate::codec::push_section;
use crate::sys::tracer;
use crate::transport::shm::{Segment, Side};
use crate::{Error, ErrorKind, Result};

pub(super) async fn serve(
    site: Arc<ContextShared>,
    mut shake: Handshake,
    record: Record<Hello>,
) -> Result<()> {
    let (hello, is_neighbour) = (record.fields, shake.channel.medium == Medium::Neighbour);
    if hello.purpose == purpose::REGION && is_neighbour {
        return hand_out_region(&site, shake, &hello).await;
    }
    let mailbox = site.mailboxes.lock().get(&hello.target.get()).cloned();
    let Some(mailbox) = mailbox.filter(|_| [purpose::OPEN, purpose::JOIN].contains(&hello.purpose)) else {
        return turn_away(shake, verdict::UNKNOWN, "it wants no worker of ours");
    };
    shake.trust(&mailbox.token);
    if !shake.is_proven(&record) {
        return turn_away(shake, verdict::DENIED, "it does not have the worker's token");
    }
    let opens = hello.purpose == purpose::OPEN;
    if hello.lane >= if opens { 1 } else { MOST_LANES }
        || !(opens || resolve(&mailbox, &record).is_ok_and(|(key, _)| mailbox.is_live(key)))
    {
        return turn_away(shake, verdict::UNKNOWN, "it wants no connection of ours");
    }
    let segment = match is_neighbour.then(|| map_segment(&mailbox, &mut shake)).transpose() {
        Ok(segment) => segment,
        Err(error) if error.kind() == ErrorKind::Protocol => return Err(error),
        Err(error) => return turn_away(shake, verdict::EXHAUSTED, &error.to_string()),
    };

    let failover = hello.terms.wants_failover();
    let mut wired = None;
    if record.section(section::TRIES).is_some() {
        let seeker = Seeker { site: &site, mailbox: &mailbox, failover };
        // Boxed, so that other handshakes need no room for it.
        let tries = Box::pin(seeker.consider(&mut shake, &hello.terms));
        wired = routes::within(site.config.connect_timeout, tries).await?.1;
    }
    // A socket may be open only for the sake of RDMA.
    if !is_neighbour && wired.is_none() && site.rdma().is_some() && !site.carries(&shake.channel) {
        return turn_away(shake, verdict::UNWANTED, "it has no RDMA path, and may not use TCP");
    }

    let (key, hold) = match resolve(&mailbox, &record) {
        Ok(resolved) => resolved,
        Err(Mismatch::Over) => return shake.say(verdict::SPENT),
        Err(Mismatch::Renumber(epoch)) => {
            let mut sections = Vec::new();
            push_section(&mut sections, section::EPOCH, &epoch.to_le_bytes());
            return shake.send(&Answer { verdict: verdict::RENUMBER, ..Answer::default() }, &sections);
        }
    };
    let chooses = opens && matches!(key, Key::Pair { peer, .. } if mailbox.worker < peer);
    if opens && if chooses { !mailbox.settle(key) } else { mailbox.is_settled(key) } {
        return shake.say(if mailbox.is_live(key) { verdict::TAKEN } else { verdict::SPENT });
    }
    let answer = Answer {
        verdict: if chooses { verdict::CHOSEN } else { verdict::READY },
        terms: HandshakeParams::new(&site, &mailbox, failover),
    };
    // The peer may start to copy as soon as it has the answer.
    if is_neighbour && hello.terms.shares_cross_memory(&site) {
        tracer::admit(&shake.channel.socket);
    }
    let files = match mailbox.doorbell.file.as_ref().filter(|_| is_neighbour) {
        Some(bell) => &[site.regions.status_page()?.file.as_fd(), bell.as_fd()][..],
        None => &[],
    };
    let answered = shake.send_files(&answer, &[], files).await;
    // A chosen link goes to the worker even if it is dead already, since the connection gets no other.
    if !chooses {
        answered?;
        let choice = routes::within(site.config.connect_timeout, shake.answer()).await?;
        // If the peer has dialled from a later epoch meanwhile, the ordinal belongs to another connection.
        if choice.fields.verdict != verdict::CHOSEN || resolve(&mailbox, &record).is_err() {
            return Ok(());
        }
        if opens {
            mailbox.settle(key);
        }
    }
    let candidate = match &segment {
        Some(segment) => Candidate::shared(&site, shake.channel, segment, Side::Acceptor, hello.terms)?,
        None => Candidate::remote(&site, shake.channel, wired, hello.terms, failover),
    };
    let linked = Linked { _hold: hold, ..candidate.into_lane(key, hello.lane, hello.generation.get()) };
    mailbox.post(if opens {
        ControlEvent::Opened(Box::new(linked))
    } else {
        ControlEvent::Linked(Box::new(linked))
    });
    Ok(())
}

/// The connection that a dialler has come for.
fn resolve(mailbox: &Mailbox, record: &Record<Hello>) -> Result<(Key, Option<Hold>), Mismatch> {
    if record.fields.solo != 0 {
        return Ok((Key::Solo { id: record.fields.number.get(), mine: false }, None));
    }
    mailbox.resolve(record.fields.terms.worker.get(), record.numbering()).map(|(key, hold)| (key, Some(hold)))
}

/// Maps the memory that a neighbour has sent after its status page and its doorbell.
fn map_segment(mailbox: &Mailbox, shake: &mut Handshake) -> Result<Segment> {
    if mailbox.doorbell.file.is_none() {
        return Err(Error::new(ErrorKind::Exhausted, "the worker has no shared memory"));
    }
    if shake.channel.files.len() != 3 {
        return Err(Error::protocol("its handshake lacks a descriptor"));
    }
    Segment::map(shake.channel.take_file()?)
}

/// A region's id is its secret, and only this host can hear it here.
async fn hand_out_region(site: &ContextShared, mut shake: Handshake, hello: &Hello) -> Result<()> {
    let region = site.regions.find(hello.target.get());
    let Some(file) = region.as_ref().and_then(|region| region.file.as_ref()) else {
        return turn_away(shake, verdict::UNKNOWN, "it wants no region of ours");
    };
    shake.trust(hello.target.as_bytes());
    let files = [site.regions.status_page()?.file.as_fd(), file.as_fd()];
    shake.send_files(&Answer { verdict: verdict::CHOSEN, ..Answer::default() }, &[], &files).await
}

pub(super) fn turn_away(shake: Handshake, verdict: u8, why: &str) -> Result<()> {
    shake.refuse(verdict);
    Err(Error::new(ErrorKind::Refused, why))
}
