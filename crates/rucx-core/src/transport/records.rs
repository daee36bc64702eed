//! Received records that are read where they lie, which is what the protocol's fast paths take.

use crate::buffer::EndpointId;

/// The most bytes that the shortest kind of record has. A fast path can copy such a frame without a loop.
pub(crate) const SHORT_FRAME: usize = 24;

/// The oldest record of a link, and whatever follows it.
pub(crate) trait Records: Sized {
    type Borrowed<'a>: Records
    where
        Self: 'a;

    fn endpoint(&self) -> EndpointId;

    /// The oldest one's kind.
    fn kind(&self) -> u8;

    /// The oldest one's length.
    fn length(&self) -> usize;

    /// Whether the oldest seems to answer something that this end wrote. It is then best taken alone, since a poll
    /// for what follows it could miss the cache.
    fn is_answer(&self) -> bool;

    /// Shows `take` the oldest one's bytes, unless it is malformed. It stays if `take` returns `None`.
    fn take<R>(self, take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R>;

    /// Shows `look` the oldest one's bytes, and leaves it.
    #[inline]
    fn peek<R>(&mut self, look: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        let mut seen = None;
        self.reborrow().take(|bytes| {
            seen = look(bytes);
            None::<()>
        });
        seen
    }

    /// Shows `take` each of `takers` with the bytes of a record, while these have one kind and length and it returns
    /// true. Returns how many were taken. The oldest must be no [answer](Records::is_answer).
    fn take_run<T>(self, takers: &mut [T], take: impl FnMut(&mut T, &[u8]) -> bool) -> usize;

    /// Lets records be taken without giving this up. Once one has been, only [`Records::rest`] and
    /// [`Records::answer`] may follow.
    fn reborrow(&mut self) -> Self::Borrowed<'_>;

    /// Those that wait now.
    fn rest(self) -> Option<Self>;

    /// Writes a record to the same link, if that needs no check for room at its reader.
    fn answer(self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool;
}
