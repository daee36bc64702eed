//! The buffers that devices are using: fetches of messages, and puts, gets and atomics.
//!
//! A link's accesses are reported in the order in which they began. One queue pair keeps their order at the target too, but
//! stripes on several do not. So striped accesses and plain ones wait for each other, as does a striped one behind a fence.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use rucx_verbs::TransferError;
use slab::Slab;

use super::{Links, RmaPlan};
use crate::buffer::Buffer;
use crate::transport::{FetchId, Fetched, Receiver};

/// A transfer's token is its operation's index, and below that its part's.
const PART_BITS: u32 = 8;

struct Operation {
    id: FetchId,
    /// Declared before the buffer, since it may hold the last registration of that.
    plan: RmaPlan,
    buffer: Buffer,
    fenced: bool,
    /// A bit for each part that a device still works on.
    pending: u32,
    outcome: Fetched,
    /// Its main link has closed, whose index may be another's by now.
    is_orphan: bool,
}

/// One main link's accesses that have not been reported.
#[derive(Default)]
pub(super) struct Accesses {
    queue: VecDeque<usize>,
    /// How many of them have been given to the devices, and whether those are striped.
    started: usize,
    are_striped: bool,
}

impl Accesses {
    fn may_start(&self, operation: &Operation) -> bool {
        let is_striped = operation.plan.is_striped();
        self.started == 0 || (is_striped == self.are_striped && !(is_striped && operation.fenced))
    }
}

#[derive(Default)]
pub(super) struct Operations {
    all: Slab<Operation>,
    /// Those that are over wait here for the next poll, since closing a link has no receiver to tell.
    over: VecDeque<Operation>,
}

impl Operations {
    /// The plan must have been made for `buffer`.
    fn insert(&mut self, id: FetchId, plan: RmaPlan, buffer: Buffer, fenced: bool) -> usize {
        self.all.insert(Operation {
            id,
            plan,
            buffer,
            fenced,
            pending: 0,
            outcome: Fetched::Done,
            is_orphan: false,
        })
    }

    pub fn start_fetch(&mut self, links: &mut Links, id: FetchId, plan: RmaPlan, buffer: Buffer) {
        let index = self.insert(id, plan, buffer, false);
        self.post(links, index);
    }

    /// Returns the buffer of a put that has been copied.
    pub fn start_access(
        &mut self,
        links: &mut Links,
        id: FetchId,
        plan: RmaPlan,
        buffer: Buffer,
        fenced: bool,
    ) -> Option<Buffer> {
        let main = plan.main_link();
        let index = self.insert(id, plan, buffer, fenced);
        let (operation, has_more) = (&mut self.all[index], links.hold(main));
        let link = &mut links[main];
        let is_next =
            link.accesses.started == link.accesses.queue.len() && link.accesses.may_start(operation);
        link.accesses.queue.push_back(index);
        if is_next
            && let Some(write) = operation.plan.copied_write(&operation.buffer, token(index, 0))
            && link.end.raw.try_transfer(write.fenced(fenced), has_more)
        {
            (operation.pending, link.accesses.are_striped) = (1, false);
            link.accesses.started += 1;
            return Some(std::mem::replace(&mut operation.buffer, Buffer::empty()));
        }
        self.start_waiting(links, main);
        None
    }

    /// Gives the devices those of a link's accesses that need wait no longer.
    fn start_waiting(&mut self, links: &mut Links, main: usize) {
        loop {
            let link = &mut links[main];
            let Some(&index) = link.accesses.queue.get(link.accesses.started) else { return };
            if !link.accesses.may_start(&self.all[index]) {
                return link.end.raw.request_completions();
            }
            link.accesses.are_striped = self.all[index].plan.is_striped();
            link.accesses.started += 1;
            self.post(links, index);
        }
    }

    fn post(&mut self, links: &mut Links, index: usize) {
        (0..self.all[index].plan.parts().count()).for_each(|part| self.post_part(links, index, part));
    }

    fn post_part(&mut self, links: &mut Links, index: usize, part: usize) {
        let operation = &mut self.all[index];
        // SAFETY: the operation keeps the buffer until the transfer or its link has ended.
        let (link, transfer) = unsafe { operation.plan.transfer(part, token(index, part)) };
        operation.pending |= 1 << part;
        let has_more = links.hold(link);
        links[link].end.raw.transfer(transfer.fenced(operation.fenced), has_more);
    }

    pub fn complete(&mut self, links: &mut Links, token: u64, outcome: Result<u64, TransferError>) {
        let outcome = match outcome {
            Ok(0) => Fetched::Done,
            Ok(old) => Fetched::Found(old),
            Err(TransferError::Denied) => Fetched::Refused,
            Err(TransferError::Unmapped) => Fetched::Faulted,
            Err(TransferError::Unavailable) => Fetched::Failed,
        };
        self.end_part(links, (token >> PART_BITS) as usize, token as usize % (1 << PART_BITS), outcome);
    }

    fn end_part(&mut self, links: &mut Links, index: usize, part: usize, outcome: Fetched) {
        let operation = &mut self.all[index];
        // Reads and writes can be done twice, so a rail that fails loses nothing.
        let may_go_on = !operation.is_orphan && operation.outcome == Fetched::Done;
        if outcome == Fetched::Failed && may_go_on && operation.plan.move_to_main(part) {
            return self.post_part(links, index, part);
        }
        operation.pending &= !(1 << part);
        if operation.outcome == Fetched::Done {
            operation.outcome = outcome;
        }
        if operation.pending != 0 {
            return;
        } else if operation.is_orphan || operation.plan.is_fetch() {
            return self.over.push_back(self.all.remove(index));
        }
        let main = operation.plan.main_link();
        let accesses = &mut links[main].accesses;
        while accesses.started > 0
            && let Some(oldest) = accesses.queue.pop_front_if(|oldest| self.all[*oldest].pending == 0)
        {
            accesses.started -= 1;
            self.over.push_back(self.all.remove(oldest));
        }
        if accesses.started == 0 {
            self.start_waiting(links, main);
        }
    }

    /// Notes that a link's device has let go of everything. `accesses` were its own.
    pub fn abort(&mut self, links: &mut Links, link: usize, accesses: Accesses) {
        for &index in accesses.queue.range(accesses.started..) {
            self.all[index].outcome = Fetched::Failed;
        }
        for index in self.all.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            let Some(operation) = self.all.get_mut(index) else { continue };
            operation.is_orphan |= operation.plan.main_link() == link;
            if operation.is_orphan && operation.pending == 0 {
                self.over.push_back(self.all.remove(index));
                continue;
            }
            let on_link = operation.plan.parts().enumerate().filter(|(_, part)| part.link == link);
            let (parts, pending): (Vec<_>, _) = (on_link.map(|(part, _)| part).collect(), operation.pending);
            // An access that has yet to start must not go to the rail either.
            for &part in parts.iter().filter(|_| pending == 0) {
                operation.plan.move_to_main(part);
            }
            for part in parts.into_iter().filter(|part| pending & 1 << part != 0) {
                self.end_part(links, index, part, Fetched::Failed);
            }
        }
    }

    pub fn has_some_over(&self) -> bool {
        !self.over.is_empty()
    }

    #[inline]
    pub fn report(&mut self, receiver: &mut impl Receiver) -> bool {
        let any = self.has_some_over();
        while let Some(Operation { id, plan, buffer, outcome, .. }) = self.over.pop_front() {
            drop(plan);
            receiver.fetched(id, buffer, outcome);
        }
        any
    }
}

fn token(index: usize, part: usize) -> u64 {
    (index as u64) << PART_BITS | part as u64
}
