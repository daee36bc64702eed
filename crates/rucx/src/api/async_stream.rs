//! Tokio's I/O traits for [`Stream`].
//!
//! They only lend their buffers for one poll, so a write that cannot go at once is copied, and is then in
//! flight until the next write, flush or shutdown.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::budget::{self, Budget};
use super::flight::Flight;
use super::next::{Look, Watch};
use super::stream::read;
use super::{Endpoint, Stream};
use crate::{ErrorKind, Result};

/// The most that one write copies.
const WRITE_LIMIT: usize = 256 << 10;

/// What a stream keeps between polls.
#[derive(Default)]
pub(super) struct Polled {
    reader: Watch,
    read_budget: Budget,
    write_budget: Budget,
    writing: Option<Flight<Vec<u8>>>,
    spare: Vec<u8>,
    closing: Option<Flight<()>>,
}

impl Stream {
    /// Begins a write, a flush or a shutdown: yields if the task must, and otherwise waits for the last write.
    fn poll_writable(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.polled.write_budget.yields(context) {
            return Poll::Pending;
        }
        let result = ready!(self.poll_written(context));
        budget::charge(context);
        Poll::Ready(result)
    }

    fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(flight) = &mut self.polled.writing else { return Poll::Ready(Ok(())) };
        let (result, buffer) = ready!(flight.poll(&self.endpoint.core, context));
        (self.polled.writing, self.polled.spare) = (None, buffer.unwrap_or_default());
        Poll::Ready(result.map(drop))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { endpoint, polled } = self.get_mut();
        let mut look = Look::Stream(endpoint.id, buffer.initialize_unfilled(), read);
        let take = |context: &mut Context<'_>| polled.reader.poll(&endpoint.core, &mut look, context);
        let count = ready!(polled.read_budget.poll(context, take))?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_writable(context))?;
        let data = &data[..data.len().min(WRITE_LIMIT)];
        if data.len() <= Endpoint::TRY_LIMIT {
            match this.endpoint.try_write(data) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|()| data.len()).map_err(Into::into)),
            }
        }
        let mut copy = std::mem::take(&mut this.polled.spare);
        data.clone_into(&mut copy);
        this.polled.writing = Some(this.endpoint.write(copy).launch());
        match this.poll_written(context) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error.into())),
            _ => Poll::Ready(Ok(data.len())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_writable(context).map_err(Into::into)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_writable(context))?;
        let closing = this.polled.closing.get_or_insert_with(|| this.endpoint.close().launch());
        let (result, _) = ready!(closing.poll(&this.endpoint.core, context));
        this.polled.closing = None;
        match result {
            Err(error) if error.kind() != ErrorKind::Closed => Poll::Ready(Err(error.into())),
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let core = &self.endpoint.core;
        self.polled.reader.stop(core);
        // What was accepted still goes out. Nobody is left to hear of an error.
        let _ = self.polled.writing.as_mut().map(|flight| flight.detach(core));
        let _ = self.polled.closing.as_mut().map(|flight| flight.detach(core));
    }
}
