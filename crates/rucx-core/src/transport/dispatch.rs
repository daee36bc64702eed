//! The operations on one link, passed on to its transport. [`Transport`] describes each.

use std::io::IoSlice;

use super::{Exposed, Exposure, Fetch, FetchId, Fetched, LinkId, RmaOp, Sent, Timing, Transport, Transports};
use crate::buffer::Buffer;
use crate::memory::RemoteKey;

/// Defines methods that take `self` as given, a [`LinkId`], and then the listed parameters.
macro_rules! forward {
    ($this:ty: $(fn $method:ident($($name:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        pub fn $method(self: $this, link: LinkId, $($name: $type),*) $(-> $result)? {
            dispatch!(self, link, $method($($name),*))
        }
    )*};
}

impl Transports {
    forward! { &Self:
        fn is_gathering() -> bool;
        fn is_in_flight() -> bool;
        fn undelivered() -> usize;
        fn has_delivered_data() -> bool;
        fn has_hung_up() -> bool;
        fn rate() -> Option<u64>;
        fn set_timeout(timeout: std::time::Duration);
        fn pace();
        fn rendezvous_threshold(is_on_gpu: bool) -> usize;
        fn expose_gpu(buffer: &mut Buffer) -> Option<(Exposure, Exposed)>;
        fn put(key: &RemoteKey, address: u64, bytes: &[u8]) -> Fetched;
        fn get(key: &RemoteKey, address: u64, room: &mut [u8]) -> Fetched;
        fn awaits_admission() -> bool;
        fn request_completions();
    }

    forward! { &mut Self:
        fn lend_frame(length: usize) -> Option<&mut [u8]>;
        fn send_body(bytes: &[u8]) -> usize;
        fn send_runs(runs: &[IoSlice<'_>]) -> usize;
        fn expect_body(length: usize);
        fn copy_blocks(key: &RemoteKey, is_put: bool, blocks: &mut [(u64, Buffer)]) -> bool;
        fn expose(bytes: &[u8]) -> Option<(Exposure, Exposed)>;
        fn fetch(id: FetchId, exposure: Exposure, length: usize, buffer: Buffer) -> Fetch;
    }

    /// Callers on the fast path give a constant timing, so only one branch is compiled for them.
    #[inline(always)]
    pub fn send(
        &mut self,
        link: LinkId,
        kind: u8,
        length: usize,
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        if timing == Timing::Free {
            Sent::gone_if(dispatch!(self, link, try_send_inline(kind, length, fill)))
        } else {
            dispatch!(self, link, send(kind, length, timing, fill))
        }
    }

    /// See [`Transport::begin_batch`].
    #[inline]
    pub fn begin_batch(&mut self) {
        each_transport!(self, |transport| transport.begin_batch());
    }

    #[inline]
    pub fn end_batch(&mut self) {
        each_transport!(self, |transport| transport.end_batch());
    }

    pub fn close(&mut self, link: LinkId, linger: bool) {
        dispatch!(self, link, close(linger.then_some(&*self.linger)));
    }

    /// If the link's device can do an RMA operation by itself, what [starts](Transport::start_rma) it.
    pub fn by_device(
        &mut self,
        link: LinkId,
        key: &RemoteKey,
        address: u64,
        op: RmaOp,
        buffer: &mut Buffer,
    ) -> Option<impl FnOnce(FetchId, Buffer, bool) -> Option<Buffer> + use<'_>> {
        let plan = dispatch!(self, link, plan_rma(key, address, op, buffer))?;
        Some(move |id, buffer, fenced| dispatch!(self, link, start_rma(id, plan, buffer, fenced)))
    }
}

impl Drop for Transports {
    fn drop(&mut self) {
        each_transport!(self, |transport| transport.close_all(&*self.linger));
    }
}
