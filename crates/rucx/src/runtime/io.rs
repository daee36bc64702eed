//! Tokio's I/O traits for [`Stream`].
//!
//! They borrow their buffers for one poll only, so a write that cannot go at once is copied, and is then in
//! flight until the next write, flush or shutdown.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::coop::{self, Yielder};
use crate::next::{Query, Waiter};
use crate::stream::read;
use crate::{Endpoint, ErrorKind, Operation, Result, Stream};

/// The most that one write copies.
const WRITE_LIMIT: usize = 256 << 10;

/// What a stream keeps between polls.
#[derive(Default)]
pub(crate) struct AsyncState {
    reader: Waiter,
    read_yielder: Yielder,
    write_yielder: Yielder,
    writing: Option<Operation<'static, Vec<u8>>>,
    spare: Vec<u8>,
    finishing: Option<Operation<'static, ()>>,
}

impl Stream {
    /// Begins a write, a flush or a shutdown: yields if the task must, and otherwise waits for the last write.
    fn poll_writable(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.async_state.write_yielder.yields(context) {
            return Poll::Pending;
        }
        let result = ready!(self.poll_written(context));
        coop::charge(context);
        Poll::Ready(result)
    }

    fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(write) = &mut self.async_state.writing else { return Poll::Ready(Ok(())) };
        let (result, buffer) = ready!(write.poll_completion(context));
        (self.async_state.writing, self.async_state.spare) = (None, buffer.unwrap_or_default());
        Poll::Ready(result.map(drop))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { endpoint, async_state } = self.get_mut();
        let mut query = Query::Stream(endpoint.id, buffer.initialize_unfilled(), read);
        let take = |context: &mut Context<'_>| async_state.reader.poll(&endpoint.worker, &mut query, context);
        let count = ready!(async_state.read_yielder.poll(context, take))?;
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
        let mut copy = std::mem::take(&mut this.async_state.spare);
        data.clone_into(&mut copy);
        this.async_state.writing = Some(this.endpoint.write(copy).start().into_owned());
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
        let finishing =
            this.async_state.finishing.get_or_insert_with(|| this.endpoint.finish().start().into_owned());
        let (result, _) = ready!(finishing.poll_completion(context));
        this.async_state.finishing = None;
        match result {
            // Once either side has closed the connection, no direction is left to finish.
            Err(error) if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerClosed) => {
                Poll::Ready(Err(error.into()))
            }
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.async_state.reader.leave(&self.endpoint.worker);
        // What was accepted still goes out. Nobody is left to hear of an error.
        let _ = self.async_state.writing.take().map(Operation::detach);
        let _ = self.async_state.finishing.take().map(Operation::detach);
    }
}
