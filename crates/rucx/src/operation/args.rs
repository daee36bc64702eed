//! An operation's arguments, kept from the method that describes it until the call that starts it.

use rucx_core::{
    Atomic, Blocks, Buffer, Delivery, EndpointId, Payload, Place, RemoteKey, Selector, Started, StreamRead,
    Token,
};

use crate::progress::State;
use crate::{Envelope, Error, ErrorKind, Result};

pub(crate) enum OpArgs<'a> {
    Send {
        endpoint: EndpointId,
        tag: u64,
        delivery: Delivery,
    },
    SendActive(EndpointId, Envelope<'a>),
    Write(EndpointId),
    Finish(EndpointId),
    Receive(Selector),
    ReadExact(EndpointId),
    /// Receives a message's payload, which is taken only when the operation starts.
    Fetch {
        payload: &'a mut Option<Payload>,
        tag: u64,
    },
    /// Receives bytes that are already here.
    Copy(&'a [u8]),
    Put {
        target: Target<'a>,
        notice: Option<u64>,
    },
    Get(Target<'a>),
    Blocks(EndpointId, Blocks<'a>),
    Atomic(Target<'a>, Atomic),
    Flush(EndpointId),
    FlushAll,
    Close(EndpointId),
}

/// The program's code cannot unwind through the engine, so only a defect in rucx drops this. Nobody then knows
/// whether the engine or a peer has the buffer, and going on would free memory that may yet be written.
struct AbortOnDrop;

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub endpoint: EndpointId,
    pub key: &'a RemoteKey,
    pub address: u64,
}

impl OpArgs<'_> {
    /// The same arguments, if it takes a message or stream bytes that are the worker's until it begins.
    #[inline]
    pub fn as_receive(&self) -> Option<OpArgs<'static>> {
        match *self {
            Self::Receive(selector) => Some(OpArgs::Receive(selector)),
            Self::ReadExact(endpoint) => Some(OpArgs::ReadExact(endpoint)),
            _ => None,
        }
    }

    /// Whether its result is a message or stream bytes, which would be lost with it.
    #[inline]
    pub fn consumes(&self) -> bool {
        matches!(self, Self::Receive(_) | Self::ReadExact(_) | Self::Fetch { .. } | Self::Copy(_))
    }

    /// Where the operation waits, if it can be cancelled at all.
    #[inline]
    pub fn place(&self) -> Option<Place> {
        match *self {
            Self::Send { endpoint, .. }
            | Self::SendActive(endpoint, _)
            | Self::Write(endpoint)
            | Self::ReadExact(endpoint)
            | Self::Blocks(endpoint, _)
            | Self::Flush(endpoint) => Some(Place::Endpoint(endpoint)),
            Self::Put { target, .. } | Self::Get(target) | Self::Atomic(target, _) => {
                Some(Place::Endpoint(target.endpoint))
            }
            Self::Receive(selector) => Some(Place::Receive(selector)),
            Self::Fetch { .. } | Self::Copy(_) | Self::Finish(_) | Self::FlushAll | Self::Close(_) => None,
        }
    }

    /// Gives the operation to the engine. This never unwinds.
    #[inline]
    pub fn post(self, state: &mut State, buffer: Buffer, token: Token) -> Result<Started> {
        let unwinding = AbortOnDrop;
        let started = self.call_engine(state, buffer, token);
        std::mem::forget(unwinding);
        started
    }

    #[inline(always)]
    fn call_engine(self, state: &mut State, buffer: Buffer, token: Token) -> Result<Started> {
        let engine = &mut state.engine;
        match self {
            Self::Send { endpoint, tag, delivery } => engine.send_tag(endpoint, tag, buffer, delivery, token),
            Self::SendActive(endpoint, Envelope { id, header, reply, delivery }) => {
                engine.send_active(endpoint, id, header, reply, buffer, delivery, token)
            }
            Self::Write(endpoint) => engine.send_stream(endpoint, buffer, token),
            Self::Finish(endpoint) => engine.finish_stream(endpoint, token),
            Self::Receive(selector) => engine.receive_tag(selector, buffer, token),
            Self::ReadExact(endpoint) => engine.receive_stream(endpoint, buffer, StreamRead::All, token),
            Self::Fetch { payload, tag } => match payload.take() {
                Some(payload) => engine.fetch(payload, tag, buffer, token),
                None => Err(Error::new(ErrorKind::InvalidInput, "this message has been received already")),
            },
            Self::Copy(bytes) => engine.fill(buffer, bytes, token),
            Self::Put { target: Target { endpoint, key, address }, notice } => {
                engine.put(endpoint, key, address, buffer, notice, token)
            }
            Self::Get(Target { endpoint, key, address }) => engine.get(endpoint, key, address, buffer, token),
            Self::Atomic(Target { endpoint, key, address }, atomic) => {
                engine.atomic(endpoint, key, address, atomic, token)
            }
            Self::Blocks(endpoint, blocks) => engine.access_blocks(endpoint, blocks, buffer, token),
            Self::Flush(endpoint) => engine.flush(endpoint, token),
            Self::FlushAll => engine.flush_all(token),
            Self::Close(endpoint) => state.close(endpoint, token),
        }
    }
}
