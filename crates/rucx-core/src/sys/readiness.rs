//! Waiting for a descriptor on the service thread.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Waits until a descriptor may be ready. It is watched only meanwhile, so it can change hands at any time.
pub(crate) async fn ready(fd: BorrowedFd<'_>, interest: Interest) -> io::Result<()> {
    // SAFETY: the borrow keeps the descriptor open for as long as it is registered.
    unsafe { AsyncFd::register_with_interest(fd, interest) }?.ready(interest).await.map(drop)
}
