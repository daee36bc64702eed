//! The two-sided tests: tagged messages, active messages and streams.

use std::ops::Range;

use anyhow::{Result, ensure};
use rucx::{Endpoint, ErrorKind, Operation, Received, Selector};

use super::histogram::Histogram;
use super::lane::{Lane, Laps, Pending, Workload};
use super::payload::{self, Payload, Pool};
use super::{Kind, Side};

pub struct Messages<'a, P> {
    lane: &'a Lane<'a>,
    size: usize,
    /// Whether the messages can go by `try_send` and its kin.
    is_inline: bool,
    outgoing: Pool<'a, P>,
    incoming: Pool<'a, P>,
}

impl<'a, P: Payload> Messages<'a, P> {
    pub fn new(lane: &'a Lane<'a>) -> Self {
        let (outgoing, incoming) = (Pool::new(lane, payload::pattern), Pool::new(lane, payload::blank));
        let size = lane.test.size();
        // On a network, sends that may wait for each other share a system call.
        let is_inline = size <= Endpoint::TRY_LIMIT
            && (lane.test.kind.is_ping_pong() || lane.is_shared())
            && !matches!(lane.test.kind, Kind::TagSyncLat | Kind::TagSyncBw)
            && lane.worker.context().config().get("RNDV_THRESH") == Some("auto");
        Self { lane, size, is_inline, outgoing, incoming }
    }

    #[inline(always)]
    fn send_at_once(&mut self, number: u64) -> Result<bool> {
        let Lane { test, index, endpoint, .. } = *self.lane;
        let Some(data) = self.is_inline.then(|| self.outgoing.lend_stamped(number)).flatten() else {
            return Ok(false);
        };
        let sent = match test.kind {
            Kind::UcpAmLat | Kind::UcpAmBw => endpoint.try_send_active(index, data),
            Kind::StreamLat | Kind::StreamBw => endpoint.try_write(data),
            _ => endpoint.try_send(self.lane.data_tag(), data),
        };
        match sent {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            sent => Ok(sent.map(|()| true)?),
        }
    }

    /// Returns the operation, unless the message has gone already.
    #[inline(always)]
    fn serve(&mut self, number: u64) -> Result<Option<Operation<'a, P>>> {
        if self.send_at_once(number)? { Ok(None) } else { self.send(number).map(Some) }
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<Operation<'a, P>> {
        let Lane { test, index, endpoint, .. } = *self.lane;
        let data = self.outgoing.take_stamped(number)?;
        Ok(match test.kind {
            Kind::UcpAmLat | Kind::UcpAmBw => endpoint.send_active(index, data).start(),
            Kind::StreamLat | Kind::StreamBw => endpoint.write(data).start(),
            Kind::TagSyncLat | Kind::TagSyncBw => {
                endpoint.send_synchronous(self.lane.data_tag(), data).start()
            }
            _ => endpoint.send(self.lane.data_tag(), data).start(),
        })
    }

    /// Where a receive can only name a message that has come, this waits for one.
    #[inline(always)]
    fn receive(&mut self) -> Result<Pending<'a, Received<P>>> {
        let lane @ &Lane { test, index, endpoint, worker, .. } = self.lane;
        let room = self.incoming.take()?;
        let tags = Selector::masked(lane.data_tag(), if test.wildcard { u64::MAX << 32 } else { u64::MAX });
        match test.kind {
            Kind::UcpAmLat | Kind::UcpAmBw => Pending::outliving(
                lane.until(|| Ok(worker.receive_active(index).now()?))?.receive(room).start(),
            ),
            Kind::StreamLat | Kind::StreamBw => Ok(Pending::Running(endpoint.read_exact(room).start())),
            _ if test.unexpected => {
                Pending::outliving(lane.until(|| Ok(worker.claim(tags).now()?))?.receive(room).start())
            }
            _ => Ok(Pending::Running(worker.receive(tags, room).start())),
        }
    }

    #[inline(always)]
    fn sent(&mut self, data: P) -> Result<()> {
        self.outgoing.free.push(data);
        Ok(())
    }

    #[inline(always)]
    fn received(&mut self, number: u64, received: Received<P>) -> Result<()> {
        let length = received.length;
        ensure!(length == self.size, "message {number} came with {length} bytes instead of {}", self.size);
        self.incoming.accept(received.buffer, number)
    }

    fn ping(&mut self, numbers: Range<u64>, mut laps: Laps<'_>) -> Result<()> {
        let lane = self.lane;
        for number in numbers {
            let send = self.serve(number)?;
            laps.lap();
            lane.note(number);
            let receive = self.receive()?;
            if let Some(send) = send {
                self.sent(lane.finish(send)?)?;
            }
            self.received(number, lane.settle(receive)?)?;
        }
        laps.lap();
        Ok(())
    }

    fn pong(&mut self, numbers: Range<u64>) -> Result<()> {
        let lane = self.lane;
        let mut received = lane.settle(self.receive()?)?;
        for number in numbers.clone() {
            let send = self.serve(number)?;
            self.received(number, received)?;
            let receive = (number + 1 < numbers.end).then(|| self.receive()).transpose()?;
            if let Some(send) = send {
                self.sent(lane.finish(send)?)?;
            }
            let Some(receive) = receive else { break };
            received = lane.settle(receive)?;
        }
        Ok(())
    }
}

impl<P: Payload> Workload for Messages<'_, P> {
    fn round(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        let lane = self.lane;
        match (lane.test.kind.is_ping_pong(), lane.side) {
            (true, Side::Client) => self.ping(numbers, Laps::new(times)),
            (true, Side::Server) => self.pong(numbers),
            (false, Side::Client) => {
                let send = |this: &mut Self, number| this.send(number).map(Pending::Running);
                lane.pipeline(self, numbers, Self::send_at_once, send, |this, _, data| this.sent(data))?;
                lane.hear().map(drop)
            }
            (false, Side::Server) => {
                lane.pipeline(self, numbers, |_, _| Ok(false), |this, _| this.receive(), Self::received)?;
                lane.tell(&[])
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        self.incoming.check_patterns()
    }
}
