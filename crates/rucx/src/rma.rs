//! Access to a peer's memory: put, get and atomics.

use std::ptr::NonNull;

use rucx_core::{Atomic, AtomicOp, Blocks, Width};

use crate::operation::{OpArgs, Target};
use crate::{
    Access, Block, Context, Endpoint, Error, Output, ReceiveBuffer, Received, Request, Result, SendBuffer,
};

/// What opens a [`Region`](crate::Region) to a peer, on any endpoint to a worker of the region's context. Treat it
/// as a secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteKey(pub(crate) rucx_core::RemoteKey);

impl RemoteKey {
    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        rucx_core::RemoteKey::from_bytes(bytes).map(Self)
    }

    /// The key in a form that can be sent to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// Where the region starts in its owner's process.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// The region's size in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What the key allows.
    pub fn access(&self) -> Access {
        self.0.access()
    }

    /// The region's start in this process, if it allows gets and a peer on this host [allocated](Context::allocate)
    /// it. The pointer is valid for as long as the key lives, and for writing only if the key allows puts.
    ///
    /// The first call may wait for the owner, and gives `None` if that is stopped.
    pub fn local_pointer(&self, context: &Context) -> Option<NonNull<u8>> {
        self.0.local_pointer(&context.0)
    }
}

/// What atomics work on: `u32` or `u64`. This trait is sealed.
pub trait Word: Output<Buffer = (), Error = Error> + Into<u64> + Copy {
    #[doc(hidden)]
    const WIDTH: Width;
}

impl Word for u32 {
    const WIDTH: Width = Width::Bits32;
}

impl Word for u64 {
    const WIDTH: Width = Width::Bits64;
}

macro_rules! fetching_atomics {
    ($(#[$doc:meta] $name:ident: $op:ident,)*) => {$(
        #[$doc]
        #[inline]
        pub fn $name<'a, W: Word>(&'a self, key: &'a RemoteKey, offset: usize, value: W) -> Request<'a, W> {
            self.atomic(key, offset, AtomicOp::$op, value)
        }
    )*};
}

/// Remote memory.
///
/// `key` is that of one of the peer's [regions](crate::Region), and `offset` counts bytes from its start. An
/// access that is out of bounds, not allowed or too late touches nothing, and fails at the latest in the next
/// [`flush`](Self::flush). Accesses may overtake each other, unless a [`fence`](crate::Worker::fence) parts them.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// let region = bob.context().allocate(4096, rucx::Access::ReadWrite)?;
/// let key = region.key();
///
/// to_bob.put(&key, 8, "news").wait()?;
/// to_bob.flush().wait()?;
/// assert_eq!(to_bob.get(&key, 8, [0; 4]).wait()?.bytes(), b"news");
/// assert_eq!(to_bob.fetch_add(&key, 0, 5_u64).wait()?, 0);
/// # Ok::<(), rucx::Error>(())
/// ```
impl Endpoint {
    /// Writes `data` to the peer's memory. It ends when the buffer is free; only a flush says that the data is there.
    #[inline]
    pub fn put<'a, B: SendBuffer>(&'a self, key: &'a RemoteKey, offset: usize, data: B) -> Request<'a, B> {
        Request::new(&self.worker, OpArgs::Put { target: self.target(key, offset), notice: None }, data)
    }

    /// Like [`put`](Self::put). Once the data is there, the peer gets an empty message with `tag`.
    #[inline]
    pub fn put_and_notify<'a, B: SendBuffer>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        data: B,
        tag: u64,
    ) -> Request<'a, B> {
        Request::new(&self.worker, OpArgs::Put { target: self.target(key, offset), notice: Some(tag) }, data)
    }

    /// Fills `buffer` from the peer's memory.
    #[inline]
    pub fn get<'a, B: ReceiveBuffer>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        buffer: B,
    ) -> Request<'a, Received<B>> {
        Request::new(&self.worker, OpArgs::Get(self.target(key, offset)), buffer)
    }

    fetching_atomics! {
        /// Adds to a word, wrapping around, and yields its old value. A word must be aligned to its size.
        fetch_add: Add,
        /// Clears the bits of a word that are clear in `value`, and yields its old value.
        fetch_and: And,
        /// Sets the bits of a word that are set in `value`, and yields its old value.
        fetch_or: Or,
        /// Flips the bits of a word that are set in `value`, and yields its old value.
        fetch_xor: Xor,
        /// Replaces a word, and yields its old value.
        swap: Swap,
    }

    /// Replaces a word with `new` if it equals `expected`. Either way it yields the old value.
    #[inline]
    pub fn compare_and_swap<'a, W: Word>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        expected: W,
        new: W,
    ) -> Request<'a, W> {
        self.atomic(key, offset, AtomicOp::CompareSwap { expected: expected.into() }, new)
    }

    #[inline]
    fn atomic<'a, W: Word>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        op: AtomicOp,
        value: W,
    ) -> Request<'a, W> {
        let atomic = Atomic { op, operand: value.into(), width: W::WIDTH, fetch: true };
        Request::new(&self.worker, OpArgs::Atomic(self.target(key, offset), atomic), ())
    }

    #[inline]
    fn target<'a>(&self, RemoteKey(key): &'a RemoteKey, offset: usize) -> Target<'a> {
        Target { endpoint: self.id, key, address: key.address().saturating_add(offset as u64) }
    }
}

/// Batches: many blocks of a region, such as those of a KV cache, as one operation.
///
/// The blocks may come in any order, and are copied in any order. If one lies outside the region or the buffer, the
/// operation fails with its index before a byte has moved. The buffer must be contiguous. A batch cannot be cancelled.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// use rucx::{Access, Block};
///
/// let cache = bob.context().register(b"....ab..cd".to_vec(), Access::ReadOnly)?;
/// let blocks = [Block { remote: 8, local: 0, length: 2 }, Block { remote: 4, local: 3, length: 2 }];
///
/// let received = to_bob.get_many_and_notify(&cache.key(), &blocks, *b"-----", 7).wait()?;
/// assert_eq!(received.bytes(), b"cd-ab");
/// // The owner may now reuse those blocks.
/// bob.receive_message(7).wait()?;
/// # Ok::<(), rucx::Error>(())
/// ```
impl Endpoint {
    /// Copies blocks of the peer's memory into `buffer`, and yields all of that.
    pub fn get_many<'a, B: ReceiveBuffer>(
        &'a self,
        key: &'a RemoteKey,
        blocks: &'a [Block],
        buffer: B,
    ) -> Request<'a, Received<B>> {
        Request::new(&self.worker, self.batch(key, blocks, false, None), buffer)
    }

    /// Like [`get_many`](Self::get_many). Once all blocks have come, the peer gets an empty message with `tag`.
    pub fn get_many_and_notify<'a, B: ReceiveBuffer>(
        &'a self,
        key: &'a RemoteKey,
        blocks: &'a [Block],
        buffer: B,
        tag: u64,
    ) -> Request<'a, Received<B>> {
        Request::new(&self.worker, self.batch(key, blocks, false, Some(tag)), buffer)
    }

    /// Copies blocks of `data` to the peer's memory. It ends with a [flush](Self::flush), so when they are there.
    pub fn put_many<'a, B: SendBuffer>(
        &'a self,
        key: &'a RemoteKey,
        blocks: &'a [Block],
        data: B,
    ) -> Request<'a, B> {
        Request::new(&self.worker, self.batch(key, blocks, true, None), data)
    }

    /// Like [`put_many`](Self::put_many). Once all blocks are there, the peer gets an empty message with `tag`.
    pub fn put_many_and_notify<'a, B: SendBuffer>(
        &'a self,
        key: &'a RemoteKey,
        blocks: &'a [Block],
        data: B,
        tag: u64,
    ) -> Request<'a, B> {
        Request::new(&self.worker, self.batch(key, blocks, true, Some(tag)), data)
    }

    fn batch<'a>(
        &self,
        RemoteKey(key): &'a RemoteKey,
        ranges: &'a [Block],
        is_put: bool,
        notice: Option<u64>,
    ) -> OpArgs<'a> {
        OpArgs::Blocks(self.id, Blocks { key, ranges, is_put, notice })
    }
}

impl<'a, W: Word> Request<'a, W> {
    /// Does without an atomic's old value, and so without the round trip. It then ends as a put does.
    #[inline]
    pub fn without_fetch(mut self) -> Request<'a, ()> {
        if let OpArgs::Atomic(_, atomic) = &mut self.args {
            atomic.fetch = false;
        }
        Request { worker: self.worker, args: self.args, buffer: (), deadline: self.deadline }
    }
}
