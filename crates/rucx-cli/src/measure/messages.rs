//! The two-sided tests: tagged messages, active messages and streams.

use std::ops::Range;

use anyhow::{Result, ensure};
use rucx::{Endpoint, ErrorKind, Operation, Received, Selector};

use super::payload::{self, Payload, Pool};
use super::rounds::{Histogram, Workload};
use super::thread::{Pending, TestThread};
use super::{Kind, Side};

pub struct Messages<'a, P> {
    thread: &'a TestThread<'a>,
    size: usize,
    /// Whether the messages can go by `try_send` and the like.
    is_inline: bool,
    outgoing: Pool<'a, P>,
    incoming: Pool<'a, P>,
}

impl<'a, P: Payload> Messages<'a, P> {
    pub fn new(thread: &'a TestThread<'a>) -> Self {
        let (outgoing, incoming) = (Pool::new(thread, payload::pattern), Pool::new(thread, payload::blank));
        let size = thread.test.size();
        // On a network, sends that may wait for each other share a system call.
        let is_inline = size <= Endpoint::TRY_LIMIT
            && (thread.test.kind.is_ping_pong() || thread.is_over_shm())
            && !matches!(thread.test.kind, Kind::TagSyncLat | Kind::TagSyncBw)
            && thread.worker.context().config().get("RNDV_THRESH") == Some("auto");
        Self { thread, size, is_inline, outgoing, incoming }
    }

    #[inline(always)]
    fn try_send(&mut self, number: u64) -> Result<bool> {
        let TestThread { test, index, endpoint, .. } = *self.thread;
        let Some(data) = self.is_inline.then(|| self.outgoing.peek_stamped(number)).flatten() else {
            return Ok(false);
        };
        let sent = match test.kind {
            Kind::UcpAmLat | Kind::UcpAmBw => endpoint.try_send_active(index, data),
            Kind::StreamLat | Kind::StreamBw => endpoint.try_write(data),
            _ => endpoint.try_send(self.thread.data_tag(), data),
        };
        match sent {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            sent => Ok(sent.map(|()| true)?),
        }
    }

    /// Returns the operation, unless the message has gone already.
    #[inline(always)]
    fn start_send(&mut self, number: u64) -> Result<Option<Operation<'a, P>>> {
        if self.try_send(number)? { Ok(None) } else { self.send(number).map(Some) }
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<Operation<'a, P>> {
        let TestThread { test, index, endpoint, .. } = *self.thread;
        let data = self.outgoing.take_stamped(number)?;
        Ok(match test.kind {
            Kind::UcpAmLat | Kind::UcpAmBw => endpoint.send_active(index, data).start(),
            Kind::StreamLat | Kind::StreamBw => endpoint.write(data).start(),
            Kind::TagSyncLat | Kind::TagSyncBw => {
                endpoint.send_synchronous(self.thread.data_tag(), data).start()
            }
            _ => endpoint.send(self.thread.data_tag(), data).start(),
        })
    }

    /// Where a receive can only name a message that has come, this waits for one.
    #[inline(always)]
    fn receive(&mut self) -> Result<Pending<'a, Received<P>>> {
        let thread @ &TestThread { test, index, endpoint, worker, .. } = self.thread;
        let buffer = self.incoming.take()?;
        let tags = Selector::masked(thread.data_tag(), if test.wildcard { u64::MAX << 32 } else { u64::MAX });
        match test.kind {
            Kind::UcpAmLat | Kind::UcpAmBw => Pending::detach(
                thread.progress_until(|| Ok(worker.receive_active(index).now()?))?.receive(buffer).start(),
            ),
            Kind::StreamLat | Kind::StreamBw => Ok(Pending::Running(endpoint.read_exact(buffer).start())),
            _ if test.unexpected => Pending::detach(
                thread.progress_until(|| Ok(worker.claim(tags).now()?))?.receive(buffer).start(),
            ),
            _ => Ok(Pending::Running(worker.receive(tags, buffer).start())),
        }
    }

    #[inline]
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

    fn ping(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        let thread = self.thread;
        thread.ping(self, numbers, times, Self::start_send, |this, number, send| {
            // Posted before the wait for the send, so that the reply is never unexpected.
            let receive = this.receive()?;
            if let Some(send) = send {
                this.sent(thread.wait(send)?)?;
            }
            this.received(number, thread.wait_pending(receive)?)
        })
    }

    fn pong(&mut self, numbers: Range<u64>) -> Result<()> {
        let thread = self.thread;
        let mut received = thread.wait_pending(self.receive()?)?;
        for number in numbers.clone() {
            // Reply first: checking the message and posting the next receive then overlap the reply's latency.
            let send = self.start_send(number)?;
            self.received(number, received)?;
            let receive = (number + 1 < numbers.end).then(|| self.receive()).transpose()?;
            if let Some(send) = send {
                self.sent(thread.wait(send)?)?;
            }
            let Some(receive) = receive else { break };
            received = thread.wait_pending(receive)?;
        }
        Ok(())
    }
}

impl<P: Payload> Workload for Messages<'_, P> {
    fn round(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        let thread = self.thread;
        match (thread.test.kind.is_ping_pong(), thread.side) {
            (true, Side::Client) => self.ping(numbers, times),
            (true, Side::Server) => self.pong(numbers),
            (false, Side::Client) => {
                let send = |this: &mut Self, number| this.send(number).map(Pending::Running);
                thread.pipeline(self, numbers, Self::try_send, send, |this, _, data| this.sent(data))?;
                // A send may end before its data arrives, so the clock runs until the server has it all.
                thread.receive_control().map(drop)
            }
            (false, Side::Server) => {
                thread.pipeline(self, numbers, |_, _| Ok(false), |this, _| this.receive(), Self::received)?;
                thread.send_control(&[])
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        self.incoming.check_patterns()
    }
}
