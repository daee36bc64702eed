//! Lets the protocol's receive fast paths read simulated links, as they read rings.
//!
//! Only main lanes are shown, since a ring is never a rail. The dice decide whether a waiting record is visible yet,
//! whether it counts as an answer, and where a run ends.

use super::{Link, Simulated};
use crate::buffer::EndpointId;
use crate::transport::shm::RingRecords;
use crate::transport::{Records, Sent, Timing, Transports};

/// What [`Transports::poll_fast`] shows in test builds.
pub(crate) enum AnyRecords<'a> {
    Ring(RingRecords<'a>),
    Simulated(SimulatedRecords<'a>),
}

pub(crate) struct SimulatedRecords<'a> {
    link: &'a mut Link,
    kind: u8,
    length: usize,
    is_answer: bool,
}

impl Transports {
    /// Shows `visit` each polled ring and each simulated main lane that has records, until it returns `None`.
    pub fn poll_fast(&mut self, mut visit: impl FnMut(AnyRecords<'_>) -> Option<()>) -> Option<()> {
        self.shm.poll_fast(|records| visit(AnyRecords::Ring(records)))?;
        self.simulated.main_lanes().filter_map(Link::records).map(AnyRecords::Simulated).try_for_each(visit)
    }

    /// What waits in the link at this position, if there are that many. A worker of the model has no rings, and no
    /// other has simulated links.
    pub fn records(&mut self, position: usize) -> Option<Option<AnyRecords<'_>>> {
        Some(match self.shm.records(position) {
            Some(records) => records.map(AnyRecords::Ring),
            None => self.simulated.main_lanes().nth(position)?.records().map(AnyRecords::Simulated),
        })
    }
}

impl Simulated {
    fn main_lanes(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut().map(|(_, link)| link).filter(|link| link.lane.index == 0)
    }
}

impl Link {
    fn records(&mut self) -> Option<SimulatedRecords<'_>> {
        let mut state = self.wire.state();
        let (kind, length) =
            state.under_way[1 - self.side].front().map(|(kind, bytes)| (*kind, bytes.len()))?;
        let (is_late, is_answer) = (state.dice.one_in(8), state.dice.one_in(2));
        drop(state);
        (!is_late).then_some(SimulatedRecords { link: self, kind, length, is_answer })
    }

    /// Offers `take` the oldest record if it has this kind and length, and removes it unless that returns `None`.
    fn take_oldest<R>(&self, shape: (u8, usize), take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        // The protocol may drop an exposure, which locks the wire.
        let (kind, bytes) = self.wire.state().under_way[1 - self.side].pop_front()?;
        let taken = if (kind, bytes.len()) == shape { take(&bytes) } else { None };
        if taken.is_none() {
            self.wire.state().under_way[1 - self.side].push_front((kind, bytes));
        }
        taken
    }
}

impl Records for AnyRecords<'_> {
    type Borrowed<'a>
        = AnyRecords<'a>
    where
        Self: 'a;

    fn endpoint(&self) -> EndpointId {
        match self {
            Self::Ring(records) => records.endpoint(),
            Self::Simulated(records) => records.link.lane.endpoint,
        }
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Ring(records) => records.kind(),
            Self::Simulated(records) => records.kind,
        }
    }

    fn length(&self) -> usize {
        match self {
            Self::Ring(records) => records.length(),
            Self::Simulated(records) => records.length,
        }
    }

    fn is_answer(&self) -> bool {
        match self {
            Self::Ring(records) => records.is_answer(),
            Self::Simulated(records) => records.is_answer,
        }
    }

    fn take<R>(self, take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        match self {
            Self::Ring(records) => records.take(take),
            Self::Simulated(records) => records.link.take_oldest((records.kind, records.length), take),
        }
    }

    fn take_run<T>(self, takers: &mut [T], mut take: impl FnMut(&mut T, &[u8]) -> bool) -> usize {
        let SimulatedRecords { link, kind, length, is_answer } = match self {
            Self::Ring(records) => return records.take_run(takers, take),
            Self::Simulated(records) => records,
        };
        assert!(!is_answer, "a ring cannot take a run from its reply slot");
        // A ring's run also ends with its lap.
        let most = link.wire.state().dice.pick(&[1, 2, 5, usize::MAX]);
        let taken = takers
            .iter_mut()
            .take(most)
            .map_while(|taker| link.take_oldest((kind, length), |bytes| take(taker, bytes).then_some(())));
        taken.count()
    }

    fn reborrow(&mut self) -> AnyRecords<'_> {
        match self {
            Self::Ring(records) => AnyRecords::Ring(records.reborrow()),
            Self::Simulated(records) => {
                AnyRecords::Simulated(SimulatedRecords { link: records.link, ..*records })
            }
        }
    }

    fn rest(self) -> Option<Self> {
        match self {
            Self::Ring(records) => records.rest().map(Self::Ring),
            Self::Simulated(records) => records.link.records().map(Self::Simulated),
        }
    }

    fn answer(self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        match self {
            Self::Ring(records) => records.answer(kind, length, fill),
            Self::Simulated(records) => records.link.send(kind, length, Timing::Free, fill) == Sent::Gone,
        }
    }
}
