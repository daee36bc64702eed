//! The link interface: what a transport supplies, and where it delivers.
//!
//! The methods without a default make a link that only carries records. Each default declines a capability, and the
//! protocol then does without it. `conformance` checks what is promised here on every transport.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use super::{
    Activity, Exposed, Exposure, Fetch, FetchId, Fetched, LaneId, Linger, Polling, RmaOp, RmaPlan, Sent,
    Timing,
};
use crate::buffer::{Buffer, FillRuns};
use crate::memory::{Region, RemoteKey};
use crate::{Error, Result};

/// Takes what the links deliver: the protocol, or a test.
pub(crate) trait Receiver {
    fn frame(&mut self, lane: LaneId, kind: u8, bytes: &[u8]);
    fn body(&mut self, lane: LaneId, bytes: &[u8]);
    /// Lets `fill` put the next body bytes straight in their place, if they have one.
    fn place(&mut self, lane: LaneId, fill: &mut dyn FnMut(&mut [u8]) -> usize);
    /// Likewise, up to `most` bytes whose place is scattered, with many of its runs at once.
    fn place_runs(&mut self, _lane: LaneId, _most: usize, _fill: FillRuns<'_>) {}
    /// The open region with this id, for a peer that wants help with its own copies.
    fn region(&mut self, _id: u64) -> Option<Arc<Region>> {
        None
    }
    fn writable(&mut self, lane: LaneId);
    fn fetched(&mut self, id: FetchId, buffer: Buffer, outcome: Fetched);
    /// The link has delivered all that it ever will. This may repeat until the link is closed.
    fn closed(&mut self, lane: LaneId, error: Error);
}

/// All of one worker's links of one kind, each named by the index that [`Transport::adopt`] gave it.
#[expect(unused_variables, reason = "the defaults name their parameters for the reader")]
pub(crate) trait Transport {
    /// A connection whose handshake is over.
    type NewLink;

    fn adopt(&mut self, new: Self::NewLink, lane: LaneId) -> Result<usize>;

    /// With `linger`, what has left this process still gets its chance to arrive.
    fn close(&mut self, link: usize, linger: Option<&dyn Linger>);

    /// Closes all links when the worker is destroyed, if dropping them would lose what they have sent.
    fn close_all(&mut self, linger: &dyn Linger) {}

    // Records.

    /// Sends a frame of `length` bytes, which `fill` writes in place. The timing is not [`Timing::Free`].
    fn send(
        &mut self,
        link: usize,
        kind: u8,
        length: usize,
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent;

    /// Sends a frame with [`Timing::Free`], and returns whether it is gone.
    fn try_send_inline(
        &mut self,
        link: usize,
        kind: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        false
    }

    /// The room of a frame of this length, if that is in the link's own memory and free. A [`Transport::send`] of that
    /// length that comes next succeeds, and its `fill` finds what was written here. None has to come.
    fn lend_frame(&mut self, link: usize, length: usize) -> Option<&mut [u8]> {
        None
    }

    /// Sends some body bytes, and returns how many. After a count of 0 a writable event follows. After any short
    /// count the link may take no frame until it has been given the rest of those same bytes.
    fn send_body(&mut self, link: usize, bytes: &[u8]) -> usize;

    /// Likewise, body bytes that lie in several runs.
    fn send_runs(&mut self, link: usize, runs: &[IoSlice<'_>]) -> usize {
        let mut total = 0;
        for mut run in runs.iter().map(|run| &**run) {
            while !run.is_empty() {
                let count @ 1.. = self.send_body(link, run) else { return total };
                (run, total) = (&run[count..], total + count);
            }
        }
        total
    }

    /// Says that this many body bytes are about to be given in several runs, with no pause but for the link's own.
    fn expect_body(&mut self, link: usize, length: usize) {}

    /// Until [`Transport::end_batch`], a device may be left unaware of what the links take, so that one doorbell serves it all.
    fn begin_batch(&mut self) {}

    fn end_batch(&mut self) {}

    /// Whether something that the link has taken is still in this process.
    fn is_gathering(&self, link: usize) -> bool {
        false
    }

    /// Whether a device still needs this process for something that the link has taken. If so, the link is writable
    /// once it does not.
    fn is_in_flight(&self, link: usize) -> bool {
        false
    }

    /// How much of what the link has taken could be lost if this process ended now, in a unit of its own.
    fn undelivered(&self, link: usize) -> usize {
        (!self.has_delivered_data(link)).into()
    }

    /// Whether the peer's host got all the records that [carry data](super::carries_data) while the peer was there.
    /// This can still be asked once the link has ended.
    fn has_delivered_data(&self, link: usize) -> bool;

    /// Whether the peer's end is known to have gone, though what it had sent may still be unread.
    fn has_hung_up(&self, link: usize) -> bool;

    /// Sets the silence after which the link ends, for one that was made before anybody asked for that.
    fn set_timeout(&self, link: usize, timeout: Duration) {}

    /// The bytes a second that the link has lately delivered, if that is known.
    fn rate(&self, link: usize) -> Option<u64> {
        None
    }

    /// Has the link take little more than it can send at once, so that rails share the work by speed.
    fn pace(&self, link: usize) {}

    // Zero-copy rendezvous.

    /// The size from which a rendezvous is faster than an eager send.
    fn rendezvous_threshold(&self, link: usize, is_on_gpu: bool) -> usize {
        256 << 10
    }

    /// Lets the peer fetch `bytes`.
    fn expose(&mut self, link: usize, bytes: &[u8]) -> Option<(Exposure, Exposed)> {
        None
    }

    /// Lets the peer fetch a buffer in a GPU's memory.
    fn expose_gpu(&self, link: usize, buffer: &mut Buffer) -> Option<(Exposure, Exposed)> {
        None
    }

    /// Fetches `length` exposed bytes into the start of `buffer`.
    fn fetch(
        &mut self,
        link: usize,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        buffer: Buffer,
    ) -> Fetch {
        Fetch::Over(buffer, Fetched::Failed)
    }

    // RMA without the target's worker.

    /// Writes the peer's memory before it returns.
    fn put(&self, link: usize, key: &RemoteKey, address: u64, bytes: &[u8]) -> Fetched {
        Fetched::Failed
    }

    /// Reads the peer's memory before it returns.
    fn get(&self, link: usize, key: &RemoteKey, address: u64, room: &mut [u8]) -> Fetched {
        Fetched::Failed
    }

    /// Does up to [`MOST_BLOCKS`](super::MOST_BLOCKS) puts or gets of contiguous buffers, each with its address and of
    /// at most [`LONGEST_BLOCK`](super::LONGEST_BLOCK) bytes, before it returns. On `false`, any of them may or may not
    /// have been done.
    fn copy_blocks(
        &mut self,
        link: usize,
        key: &RemoteKey,
        is_put: bool,
        blocks: &mut [(u64, Buffer)],
    ) -> bool {
        false
    }

    /// Whether [`Transport::put`] and [`Transport::get`] fail now, and will work in a moment.
    fn awaits_admission(&self, link: usize) -> bool {
        false
    }

    /// What the link's device needs in order to do an operation on a contiguous buffer by itself, if it can.
    fn plan_rma(
        &self,
        link: usize,
        key: &RemoteKey,
        address: u64,
        op: RmaOp,
        buffer: &mut Buffer,
    ) -> Option<RmaPlan> {
        None
    }

    /// Posts a planned operation, behind a fence if asked. A link's operations end in order, through
    /// [`Receiver::fetched`]. That gives the buffer back, unless this does because the link has copied it.
    fn start_rma(
        &mut self,
        link: usize,
        id: FetchId,
        plan: RmaPlan,
        buffer: Buffer,
        fenced: bool,
    ) -> Option<Buffer> {
        unreachable!("this transport plans no operation")
    }

    /// Says that somebody waits for the operations that were copied. Otherwise they may be reported milliseconds late.
    fn request_completions(&self, link: usize) {}

    // Progress.

    /// Runs in every progress call, so while idle it may only read memory. After a fast poll it skips the links that
    /// the fast poll has read.
    fn poll_memory(&mut self, receiver: &mut impl Receiver, after_fast_poll: bool) -> Activity {
        Activity::default()
    }

    /// Reads sockets and devices, as often as [`Transport::polling`] asks. `beside_memory` says that this holds up a
    /// transport that is polled in memory. Returns whether anything moved, as the next two do.
    fn poll_io(&mut self, receiver: &mut impl Receiver, beside_memory: bool) -> bool {
        false
    }

    /// Serves a link whose descriptor the [poller](super::poller) has reported.
    fn handle_ready(&mut self, link: usize, is_readable: bool, receiver: &mut impl Receiver) -> bool {
        false
    }

    /// Writes what the links have gathered.
    fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        false
    }

    fn needs_flush(&self) -> bool {
        false
    }

    /// Whether [`Transport::poll_memory`] has more to do than a fast poll would.
    fn needs_full_poll(&self) -> bool {
        false
    }

    fn polling(&self) -> Polling {
        Polling::Idle
    }

    /// Whether some link's records are noticed only through the poller.
    fn receives_through_poller(&self) -> bool {
        false
    }

    /// Frees what quiet links hold. It is called about once a second.
    fn trim(&mut self) {}

    /// Whether a sleeping worker would leave something undone.
    fn has_work(&self) -> bool;

    /// From now on every arrival must make the poller readable. The caller polls once more afterwards.
    fn prepare_to_sleep(&mut self, receiver: &mut impl Receiver);

    /// When the worker must wake by itself, if it waits for something that will not make the poller readable. This is
    /// asked after that last poll, which would swallow a wake-up that had been ordered before it.
    fn longest_sleep(&self) -> Option<Duration> {
        None
    }

    fn stay_awake(&self) {}
}
