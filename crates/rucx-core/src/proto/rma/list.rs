//! A put or a get of a list of blocks as frames: one frame names the blocks, and their bytes travel as one rendezvous.
//!
//! So many blocks share each system call, and all rails are used. The frame of a put is its RTS, and the target
//! answers that of a get with one. Later frames can overtake the bytes, which a [compound](super::compound) prevents.

use crate::buffer::{Buffer, Outcome, Token};
use crate::codec::Fields;
use crate::memory::Access;
use crate::proto::inbox::{Purpose, Sink};
use crate::proto::wire::{self, Control, Rts, SendMode, Verdict};
use crate::proto::{Common, Endpoint, EndpointIo, INLINE_LIMIT, WorkerState, rndv};
use crate::{Error, Result};

/// The kinds of the frames. Each has a sink or an RTS's id, the region's id, and each block's address and length.
pub const GET_LIST: u8 = 0x58;
pub const PUT_LIST: u8 = 0x59;

/// Blocks of host memory, each with its address in the target. None is empty.
pub(in crate::proto) struct List {
    pub token: Token,
    pub(super) serial: u64,
    pub(super) region: u64,
    pub(super) is_put: bool,
    pub(super) blocks: Vec<(u64, Buffer)>,
}

/// Acts on a list whose turn has come, and returns whether it has gone.
pub fn send_list(EndpointIo { endpoint, worker, transports }: &mut EndpointIo<'_>, list: &mut List) -> bool {
    let Endpoint { lanes, outbox, inbox, initiator, counters, .. } = &mut **endpoint;
    let (kind, id) = if list.is_put {
        (PUT_LIST, outbox.next_rts_id(outbox.sources.vacant_key()))
    } else {
        (GET_LIST, inbox.sinks.vacant_key() as u64)
    };
    let blocks = list.blocks.iter().flat_map(|(address, block)| [*address, block.len() as u64]);
    let words = [id, list.region].into_iter().chain(blocks);
    if !lanes.main.send_words(transports, kind, 2 + 2 * list.blocks.len(), words) {
        return false;
    }
    let buffer = Buffer::join(list.blocks.drain(..).map(|(_, block)| block));
    let (length, token, serial) = (buffer.len(), list.token, list.serial);
    if list.is_put {
        let source = outbox.add_source(buffer, Some(token)).source;
        outbox.sources[source].rts = Some(id);
        counters.rendezvous.sent(length);
    } else {
        inbox.sinks.insert(Sink::new(buffer, length, Purpose::Reply { token, serial }));
        initiator.long_gets += usize::from(length > INLINE_LIMIT);
    }
    endpoint.note_rendezvous(length, worker);
    true
}

fn rts_of(id: u64, length: usize) -> Rts {
    Rts { id, length, mode: SendMode::Standard, in_pieces: false, exposure: None }
}

/// The target's side of either frame.
pub fn handle_list(endpoint: &mut Endpoint, kind: u8, frame: &[u8], worker: &mut WorkerState) -> Result<()> {
    let mut fields = Fields(frame);
    let (Some(id), Some(region), (blocks, [])) = (fields.u64(), fields.u64(), fields.0.as_chunks::<16>())
    else {
        return Err(Error::protocol("a list of blocks is malformed"));
    };
    let blocks = blocks
        .iter()
        .map(|block| u128::from_le_bytes(*block))
        .map(|block| (block as u64, (block >> 64) as usize));
    let wanted = if kind == PUT_LIST { Access::WriteOnly } else { Access::ReadOnly };
    let window = worker.rma.regions.get(region).and_then(|region| region.window_on_blocks(blocks, wanted));
    let length = window.as_ref().map_or(0, Buffer::len);
    match (window, kind) {
        (Ok(_), _) if length == 0 => return Err(Error::protocol("a list of blocks is empty")),
        (Ok(window), PUT_LIST) => {
            let sink = endpoint.inbox.sinks.insert(Sink::new(window, length, Purpose::Put));
            rndv::ask_for_bytes(endpoint, rts_of(id, length), sink, &mut worker.common);
            endpoint.counters.rendezvous.received(length);
        }
        (Ok(window), _) => {
            let source = endpoint.outbox.add_source(window, None).source;
            let rts = endpoint.outbox.next_rts_id(source);
            endpoint.outbox.sources[source].rts = Some(rts);
            endpoint.outbox.reply(Control::Ready { sink: id, rts });
            endpoint.counters.rendezvous.sent(length);
        }
        (Err(denial), PUT_LIST) => {
            endpoint.target.note_put(Err(denial));
            rndv::send_fin(endpoint, id, Verdict::Taken, &mut worker.common);
        }
        (Err(denial), _) => endpoint.outbox.reply(Control::Refused { sink: id, denial }),
    }
    endpoint.note_rendezvous(length, worker);
    worker.common.schedule(endpoint.id);
    Ok(())
}

/// The target is ready to send the bytes that a list has asked for.
pub fn handle_ready(endpoint: &mut Endpoint, index: u64, rts: u64, common: &mut Common) -> Result<()> {
    let is_waiting = |sink: &&mut Sink| {
        matches!(sink.purpose, Purpose::Reply { .. }) && sink.rts.is_none() && sink.left == sink.length
    };
    let is_new = !endpoint.inbox.cleared.contains_key(&rts);
    let sink = endpoint.inbox.sinks.get_mut(index as usize).filter(is_waiting).filter(|_| is_new);
    let sink = sink.ok_or_else(wire::unasked)?;
    match sink.take_result(0) {
        Ok(Outcome { length, .. }) => {
            rndv::ask_for_bytes(endpoint, rts_of(rts, length), index as usize, common);
            endpoint.counters.rendezvous.received(length);
            Ok(())
        }
        // The get has been abandoned.
        Err(error) => {
            rndv::send_fin(endpoint, rts, Verdict::Taken, common);
            super::handle_reply(endpoint, index, Err(error), common)
        }
    }
}
