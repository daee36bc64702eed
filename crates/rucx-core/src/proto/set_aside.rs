//! Work that needs the program's pack or unpack functions, and that came up on the progress thread.
//!
//! It waits here for the program's next call, which does it before it can see any event.

use foldhash::HashSet;

use super::{Event, Protocol};
use crate::buffer::{Buffer, EndpointId, Outcome, Token};

#[derive(Default)]
pub(crate) struct SetAside {
    /// The endpoints that have passed over something.
    pub(super) endpoints: HashSet<EndpointId>,
    /// Buffers that hold a whole message, not yet unpacked. Their successes are queued, to keep their places.
    receives: Vec<(Token, Buffer)>,
    /// The pack and unpack states of the operations that have ended.
    pub dropped: Vec<Box<dyn Send>>,
}

impl SetAside {
    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty() && self.receives.is_empty() && self.dropped.is_empty()
    }
}

impl super::Common {
    #[cold]
    pub(super) fn unpack_later(&mut self, token: Token, buffer: Buffer, outcome: Outcome) {
        self.set_aside.receives.push((token, buffer));
        self.events.push(Event::Done(token, Ok(outcome)));
    }
}

impl Protocol {
    pub fn resume_set_aside(&mut self) {
        let common = &mut self.worker.common;
        let SetAside { endpoints, receives, dropped } = std::mem::take(&mut common.set_aside);
        drop(dropped);
        common.scheduled.extend(endpoints);
        let failures =
            receives.into_iter().filter_map(|(token, mut buffer)| Some((token, buffer.finish().err()?)));
        common.events.turn_into_failures(failures.collect());
    }
}
