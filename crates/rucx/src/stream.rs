//! Each endpoint's stream of ordered bytes, and its adapter to the standard I/O traits.

use std::io;

use rucx_core::EndpointId;

use crate::next::Query;
use crate::operation::OpArgs;
use crate::progress::State;
use crate::{Endpoint, ErrorKind, Next, ReceiveBuffer, Received, Request, Result, SendBuffer, Worker};

/// The stream: ordered bytes in each direction, with no boundaries between writes.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// to_bob.write("ping").wait()?;
/// to_bob.finish().wait()?;
///
/// assert_eq!(to_alice.read_exact([0; 4]).wait()?.bytes(), b"ping");
/// assert_eq!(to_alice.read(&mut [0; 4]).wait()?, 0);
/// // The other direction is still open.
/// to_alice.write("pong").wait()?;
/// assert_eq!(to_bob.read_exact([0; 4]).wait()?.bytes(), b"pong");
/// # Ok::<(), rucx::Error>(())
/// ```
impl Endpoint {
    /// Appends all of `data` to the stream. It ends when the buffer is free and the data has left this process.
    #[inline]
    pub fn write<B: SendBuffer>(&self, data: B) -> Request<'_, B> {
        Request::new(&self.worker, OpArgs::Write(self.id), data)
    }

    /// Like [`try_send`](Self::try_send), for the stream. It writes all of `data` or nothing.
    #[inline]
    pub fn try_write(&self, data: &[u8]) -> Result<()> {
        Self::check_try_limit(data.len())?;
        self.worker.try_with(|state| state.engine.try_send_stream(self.id, data))
    }

    /// Ends this side's direction of the stream, behind what has been written: the peer reads that, and then the end.
    /// Later writes fail with [`ErrorKind::Closed`]. The other direction, messages and remote memory go on.
    pub fn finish(&self) -> Request<'_, ()> {
        Request::new(&self.worker, OpArgs::Finish(self.id), ())
    }

    /// Reads as many bytes as have come and fit, at least one, and yields their number. It yields 0 once the
    /// peer has finished or closed, and everything has been read. Giving up loses nothing.
    pub fn read<'a>(&'a self, buffer: &'a mut [u8]) -> Next<'a, usize> {
        Next::new(&self.worker, Query::Stream(self.id, buffer, read))
    }

    /// Fills the whole of `buffer`. It fails with [`ErrorKind::PeerClosed`] if the stream ends first.
    ///
    /// Bytes go straight into the buffer, so dropping the future loses those that it has: in `select!`, use
    /// [`read`](Self::read).
    #[inline]
    pub fn read_exact<B: ReceiveBuffer>(&self, buffer: B) -> Request<'_, Received<B>> {
        Request::new(&self.worker, OpArgs::ReadExact(self.id), buffer)
    }

    /// The stream, for code that is written against the I/O traits.
    pub fn stream(&self) -> Stream {
        Stream {
            endpoint: self.clone(),
            #[cfg(feature = "tokio")]
            async_state: Default::default(),
        }
    }
}

/// Streams.
impl Worker {
    /// Waits for an endpoint whose stream has unread bytes. It is named again only after more have come.
    pub fn readable(&self) -> Next<'_, Endpoint> {
        let query = Query::Streams(|state, worker, ()| {
            Ok(state.engine.next_readable().map(|id| Endpoint::new(&mut state.engine, worker, id)))
        });
        Next::new(&self.inner, query)
    }
}

pub(crate) fn read(state: &mut State, endpoint: EndpointId, buffer: &mut [u8]) -> Result<Option<usize>> {
    if buffer.is_empty() {
        return Ok(Some(0));
    }
    match state.engine.try_read_stream(endpoint, buffer) {
        Err(error) if error.kind() == ErrorKind::PeerClosed => Ok(Some(0)),
        result => result,
    }
}

/// An endpoint's stream as [`io::Read`] and [`io::Write`], and with the `tokio` feature as `AsyncRead` and
/// `AsyncWrite`.
///
/// It is one of the endpoint's handles. As on a socket, `shutdown` [finishes](Endpoint::finish) only this
/// side's direction.
pub struct Stream {
    pub(crate) endpoint: Endpoint,
    #[cfg(feature = "tokio")]
    pub(crate) async_state: crate::runtime::io::AsyncState,
}

impl Stream {
    /// The endpoint that the stream belongs to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl io::Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.endpoint.read(buffer).wait()?)
    }
}

impl io::Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(self.endpoint.write(data).wait()?.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.endpoint.flush().wait()?)
    }
}

impl_debug!(Stream, |this| endpoint: this.endpoint);
