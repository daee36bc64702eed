//! Puts or gets of many blocks as one operation, with one completion and perhaps a notice.
//!
//! The operation is made of *parts*: ordinary operations with [tokens of the engine's own](Token::of_part). All are
//! queued at once, so flushes, fences and closes cover them as they do any other. Host memory goes in [lists](List).
//! Where a device does the copying, each block is a part. The first part that fails has the rest cancelled.

use foldhash::HashMap;

use super::{Deferred, List, RemoteAddress, offload};
use crate::buffer::{Buffer, EndpointId, Outcome, Started, Token};
use crate::memory::RemoteKey;
use crate::proto::inbox::Purpose;
use crate::proto::outbox::Item;
use crate::proto::{Delivery, Envelope, Protocol};
use crate::transport::{LONGEST_BLOCK, MOST_BLOCKS, RmaOp, Transports};
use crate::{Error, ErrorKind, Result};

/// A list is full from this many bytes on.
const LIST_BYTES: usize = 16 << 20;
/// How many lists may be under way, which bounds what the target keeps for them.
const LISTS_IN_FLIGHT: u32 = 32;
/// Likewise on one host, where it bounds how long one call copies.
const LISTS_A_CALL: u32 = 2;
/// Up to this many blocks and bytes, the two further round trips of a list cost more than it saves.
const FEW_BLOCKS: usize = 64;
const FEW_BYTES: usize = 512 << 10;

/// Blocks of one region, each with its address there. All have been checked against the key, and none is empty.
pub(crate) struct Group<'a> {
    pub key: &'a RemoteKey,
    pub blocks: Vec<(u64, Buffer)>,
}

/// A worker's compound operations, by number.
#[derive(Default)]
pub(in crate::proto) struct Compounds {
    pub(in crate::proto) all: HashMap<u32, Compound>,
    latest: u32,
}

pub(in crate::proto) struct Compound {
    number: u32,
    endpoint: EndpointId,
    is_put: bool,
    token: Token,
    result: Result<Outcome>,
    /// How many parts there are, how many of the first of them move blocks, and how many have ended.
    parts: u32,
    block_parts: u32,
    ended: u32,
}

impl Compound {
    fn add_part(&mut self) -> Token {
        self.parts += 1;
        Token::of_part(self.number, self.parts - 1)
    }
}

impl Compounds {
    /// Whether an [`Item::AwaitParts`] is over. After a failure it waits for the whole operation.
    pub fn have_ended(&self, number: u32, count: u32) -> bool {
        self.all.get(&number).is_none_or(|compound| compound.ended >= count && compound.result.is_ok())
    }
}

impl Protocol {
    /// Puts or gets all the blocks, and then sends the `notice`. It ends with `outcome` once all that has happened.
    pub fn access_many(
        &mut self,
        transports: &mut Transports,
        (endpoint, is_put): (EndpointId, bool),
        groups: Vec<Group<'_>>,
        (notice, outcome): (Option<u64>, Outcome),
        token: Token,
    ) -> Result<Started> {
        let compounds = &mut self.begin_operation(endpoint, transports)?.worker.rma.compounds;
        compounds.latest = (compounds.latest + 1) % (1 << 31);
        let (number, result) = (compounds.latest, Ok(outcome));
        let mut compound =
            Compound { number, endpoint, is_put, token, result, parts: 0, block_parts: 0, ended: 0 };
        transports.begin_batch();
        // The failure is that of a part, so that it is reported only once the others have let go of their buffers.
        let queued = self.queue_parts(transports, &mut compound, groups, notice);
        transports.end_batch();
        self.events().ended(compound.add_part(), queued);
        self.worker.rma.compounds.all.insert(number, compound);
        self.finish_batch(transports);
        self.finish_parts();
        Ok(Started::Pending)
    }

    fn queue_parts(
        &mut self,
        transports: &mut Transports,
        compound: &mut Compound,
        groups: Vec<Group<'_>>,
        notice: Option<u64>,
    ) -> Result<()> {
        let (id, mark) = (compound.endpoint, self.access_count(compound.endpoint));
        let mut listed_keys = Vec::new();
        for Group { key, mut blocks } in groups {
            if self.suits_lists(transports, compound, key, &mut blocks)? {
                self.queue_lists(transports, compound, key, blocks)?;
                listed_keys.push(key);
                continue;
            }
            for (address, block) in blocks {
                let at = RemoteAddress { endpoint: id, key, address };
                self.start_part(compound, |this, is_put, part| match is_put {
                    true => this.put(transports, at, block, None, part),
                    false => this.get(transports, at, block, part),
                })?;
            }
        }
        compound.block_parts = compound.parts;
        if !listed_keys.is_empty() {
            self.await_parts(compound, compound.parts);
        }
        if compound.is_put {
            self.start_part(compound, |this, _, part| this.flush(transports, id, Some(mark), part))?;
        } else {
            // A region that closes halfway through a list sends zeros. One that is open afterwards has sent none.
            listed_keys.sort_unstable();
            listed_keys.dedup();
            for key in listed_keys {
                let at = RemoteAddress { endpoint: id, key, address: key.address() };
                let byte = self.worker.common.pool.take(1)?.into();
                self.start_part(compound, |this, _, part| this.get(transports, at, byte, part))?;
            }
        }
        let Some(tag) = notice else { return Ok(()) };
        self.await_parts(compound, compound.parts);
        self.start_part(compound, |this, _, part| {
            this.send(transports, id, (Envelope::Tag(tag), &[]), Buffer::empty(), Delivery::Eager, part)
        })
    }

    /// Starts a part. One that fails at once is none.
    fn start_part(
        &mut self,
        compound: &mut Compound,
        start: impl FnOnce(&mut Self, bool, Token) -> Result<Started>,
    ) -> Result<()> {
        let started = start(self, compound.is_put, Token::of_part(compound.number, compound.parts))?;
        compound.add_part();
        compound.ended += u32::from(started != Started::Pending);
        Ok(())
    }

    /// Decides how a group goes. To find out whether the link's hardware takes its blocks, it offers that one.
    fn suits_lists(
        &mut self,
        transports: &mut Transports,
        compound: &mut Compound,
        key: &RemoteKey,
        blocks: &mut Vec<(u64, Buffer)>,
    ) -> Result<bool> {
        let mut io = self.begin_operation(compound.endpoint, transports)?;
        let is_few = io.endpoint.initiator.local_peer != key.context
            && blocks.len() <= FEW_BLOCKS
            && blocks.iter().map(|(_, block)| block.len()).sum::<usize>() < FEW_BYTES;
        if is_few || key.gpu.is_some() || !blocks.iter_mut().all(|(_, block)| block.as_flat().is_some()) {
            return Ok(false);
        }
        let Some((address, block)) = blocks.last_mut() else { return Ok(false) };
        let at = RemoteAddress { endpoint: compound.endpoint, key, address: *address };
        let op = if compound.is_put { RmaOp::Put } else { RmaOp::Get };
        let part = Token::of_part(compound.number, compound.parts);
        let Some(started) = offload::try_start(&mut io, at, op, block, part) else { return Ok(true) };
        self.start_part(compound, |_, _, _| Ok(started))?;
        blocks.pop();
        Ok(false)
    }

    fn queue_lists(
        &mut self,
        transports: &mut Transports,
        compound: &mut Compound,
        key: &RemoteKey,
        blocks: Vec<(u64, Buffer)>,
    ) -> Result<()> {
        let (mut list, mut bytes) = (Vec::new(), 0);
        for (mut address, block) in blocks {
            let mut rest = Some(block);
            while let Some(piece) =
                rest.as_mut().and_then(|rest| rest.split_front(LONGEST_BLOCK)).or_else(|| rest.take())
            {
                let length = piece.len();
                list.push((address, piece));
                (address, bytes) = (address + length as u64, bytes + length);
                if list.len() == MOST_BLOCKS || bytes >= LIST_BYTES {
                    self.queue_list(transports, compound, key, std::mem::take(&mut list))?;
                    bytes = 0;
                }
            }
        }
        if list.is_empty() { Ok(()) } else { self.queue_list(transports, compound, key, list) }
    }

    /// Whether the list is copied directly or goes as frames is decided when its turn comes.
    fn queue_list(
        &mut self,
        transports: &mut Transports,
        compound: &mut Compound,
        key: &RemoteKey,
        blocks: Vec<(u64, Buffer)>,
    ) -> Result<()> {
        let window = if self.may_be_local(compound.endpoint, key) { LISTS_A_CALL } else { LISTS_IN_FLIGHT };
        if compound.parts >= window {
            self.await_parts(compound, compound.parts + 1 - window);
        }
        let mut io = self.begin_operation(compound.endpoint, transports)?;
        let (token, serial) = (compound.add_part(), io.begin_access(true));
        let frames = Item::List(Box::new(List {
            token,
            serial,
            region: key.extent.id,
            is_put: compound.is_put,
            blocks,
        }));
        let item = Item::Deferred(Box::new(Deferred { serial, key: key.clone(), frames }));
        io.endpoint.enqueue(Some(token), item, io.worker);
        Ok(())
    }

    /// Has what is queued from now on wait until `count` parts have ended.
    fn await_parts(&mut self, compound: &Compound, count: u32) {
        // The part that stands for the queuing itself ends first.
        let item = Item::AwaitParts { compound: compound.number, count: count + 1 };
        self.endpoints[compound.endpoint].enqueue(None, item, &mut self.worker);
    }

    /// Takes note of the parts that have ended, and completes the operations that have no more.
    pub fn finish_parts(&mut self) {
        while !self.events().parts.is_empty() {
            for (part, error) in std::mem::take(&mut self.events().parts) {
                let Some(number) = part.compound() else { continue };
                if let Some(error) = error {
                    self.fail_compound(number, error);
                }
                self.count_ended_part(number);
            }
        }
    }

    fn count_ended_part(&mut self, number: u32) {
        let Self { endpoints, worker, .. } = self;
        let Some(compound) = worker.rma.compounds.all.get_mut(&number) else { return };
        compound.ended += 1;
        worker.common.schedule(compound.endpoint);
        if compound.ended < compound.parts {
            return;
        }
        let Some(Compound { endpoint, token, result, .. }) = worker.rma.compounds.all.remove(&number) else {
            return;
        };
        // No reply confirms a cancelled part, and until something does, no later access could be direct.
        if let Some(endpoint) = endpoints.get_mut(endpoint)
            && result.is_err()
            && endpoint.check_open().is_ok()
            && !endpoint.initiator.are_confirmed()
        {
            endpoint.enqueue(
                None,
                Item::Confirm { serial: endpoint.initiator.issued, guards_notice: false },
                worker,
            );
        }
        worker.common.events.done(token, result);
    }

    #[cold]
    fn fail_compound(&mut self, number: u32, error: Error) {
        let compound = self.worker.rma.compounds.all.get_mut(&number);
        let Some(compound) = compound.filter(|compound| compound.result.is_ok()) else { return };
        compound.result = Err(error);
        let (id, parts) = (compound.endpoint, compound.parts);
        for part in (0..parts).map(|index| Token::of_part(number, index)) {
            if self.cancel(id, part) {
                self.events().ended(part, Ok(()));
            }
        }
    }

    /// Has the gets of the operation with this token drop the rest of their bytes, and its notice too. Returns whether
    /// its buffer is free: a device that is copying a block must finish first.
    #[cold]
    pub fn abandon_gets(&mut self, token: Token) -> bool {
        let find = |this: &Self| {
            let compound = this.worker.rma.compounds.all.values().find(|compound| compound.token == token)?;
            // The part that stands for the queuing moves no block.
            let has_blocks = compound.ended <= compound.block_parts || compound.result.is_err();
            has_blocks.then_some((compound.number, compound.endpoint, compound.parts - compound.ended))
        };
        self.finish_parts();
        let Some((number, ..)) = find(self) else { return true };
        let error = Error::new(ErrorKind::Cancelled, "the operation was cancelled");
        self.fail_compound(number, error.clone());
        self.finish_parts();
        let Some((_, id, mut left)) = find(self) else { return true };
        for (_, sink) in self.endpoints.get_mut(id).into_iter().flat_map(|endpoint| &mut endpoint.inbox.sinks)
        {
            if matches!(sink.purpose, Purpose::Reply { token, .. } if token.compound() == Some(number)) {
                (sink.buffer, sink.error, left) = (Buffer::empty(), Some(error.clone()), left - 1);
            }
        }
        left == 0
    }
}
