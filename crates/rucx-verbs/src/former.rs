//! Former names, until their users have moved.
#![allow(missing_docs, non_upper_case_globals)]

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use crate::*;
pub use crate::{
    AsyncThread as Keeper, BufferLease as Loan, Discovery as Survey, Iface as Rail, LinkAddress as Ticket,
    RemoteAddress as Remote, TransferError as Refusal, discover as survey,
};

#[rustfmt::skip]
const _: () = {
    impl Service { pub const Connection: Self = Self::Rc; pub const Datagram: Self = Self::Ud; }
    impl Closed { pub const Silent: Self = Self::TimedOut; pub const Lost: Self = Self::PeerExited; }
    impl LinkAddress { pub fn queue(&self) -> u32 { self.qp_number() } }
    impl Port { pub fn offers(&self, service: Service) -> Result<()> { self.supports(service) } }
    impl AsyncThread { pub fn keep(&self, iface: &Iface) { self.add(iface) } }
    impl BufferLease { pub fn withdraw(&self) -> bool { self.revoke() } }
    impl Transfer { pub fn within(self, it: Option<Arc<Registration>>) -> Self { self.with_registration(it) } }
    impl Iface {
        pub fn tend(&self) { self.progress() }
        pub fn has_news(&self) -> bool { self.has_events() }
        pub fn stay_awake(&self) { self.disarm() }
        pub fn call(&self, port: &PortAddress, qp: u32, timeout: Duration) -> Result<Link> { self.dial(port, qp, timeout) }
        pub fn answer(&self, timeout: Duration) -> Option<Link> { self.accept(timeout) }
    }
    impl Link {
        pub fn rail(&self) -> &Iface { self.iface() }
        pub fn ticket(&self) -> LinkAddress { self.address() }
        pub fn adopt(&self, token: u64) { self.enable_events(token) }
        pub fn watch(&self, socket: impl AsFd + Send + 'static) -> Result<()> { self.watch_socket(socket) }
    }
};
