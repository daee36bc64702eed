//! The calls that put or get many blocks as one operation: their checks, and the cutting of the caller's buffer.
#![allow(unsafe_code)]

use super::Engine;
use crate::buffer::{Buffer, EndpointId, Outcome, Started, Token, can_allocate};
use crate::memory::{Access, Denial, RemoteKey};
use crate::proto::Group;
use crate::{Error, ErrorKind, Result};

/// A generous bound on what the engine keeps for a block.
const BLOCK_BYTES: usize = 128;

/// One block of a batch: `length` bytes that go between a place in a peer's region and one in a local buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockRange {
    /// Where it starts in the region.
    pub remote: usize,
    /// Where it starts in the buffer.
    pub local: usize,
    /// The number of bytes.
    pub length: usize,
}

/// The arguments of a put or a get of many blocks.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    /// The region's key.
    pub key: &'a RemoteKey,
    /// The blocks, in any order.
    pub ranges: &'a [BlockRange],
    /// Whether they go to the region, and not from it.
    pub is_put: bool,
    /// The tag of an empty message that the peer gets once all blocks have moved.
    pub notice: Option<u64>,
}

impl Blocks<'_> {
    /// Fails, naming the first such block, unless all lie within the region and within a buffer of `length` bytes.
    pub fn check(&self, length: usize) -> Result<()> {
        let wanted = if self.is_put { Access::WriteOnly } else { Access::ReadOnly };
        if !self.key.access().includes(wanted) {
            return Err(Denial::Forbidden.into());
        }
        for (index, block) in self.ranges.iter().enumerate() {
            let ends = [
                (block.remote, self.key.len(), "remote", "region", ErrorKind::AccessDenied),
                (block.local, length, "local", "buffer", ErrorKind::InvalidInput),
            ];
            for (offset, limit, side, place, kind) in ends {
                if offset > limit || block.length > limit - offset {
                    let what = format!("{} bytes at {side} offset {offset}", block.length);
                    let text = format!("block {index}: {what} go past the end of a {place} of {limit} bytes");
                    return Err(Error::new(kind, text));
                }
            }
        }
        Ok(())
    }

    /// The blocks that have bytes, by remote offset, with those that are neighbours at both ends made one.
    fn merged(&self) -> Result<Vec<BlockRange>> {
        if !can_allocate(self.ranges.len().saturating_mul(BLOCK_BYTES)) {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("no memory for {} blocks", self.ranges.len()),
            ));
        }
        let mut ranges: Vec<_> = self.ranges.iter().copied().filter(|block| block.length > 0).collect();
        ranges.sort_unstable_by_key(|block| block.remote);
        ranges.dedup_by(|next, run| {
            let follows = (next.remote, next.local) == (run.remote + run.length, run.local + run.length);
            run.length += if follows { next.length } else { 0 };
            follows
        });
        Ok(ranges)
    }
}

/// Many blocks. The operation ends when all have taken effect, and the notice has gone. It cannot be cancelled.
impl Engine {
    /// Puts blocks of `buffer`, which must be one run, or gets them into it.
    pub fn access_blocks(
        &mut self,
        endpoint: EndpointId,
        blocks: Blocks<'_>,
        buffer: Buffer,
        token: Token,
    ) -> Result<Started> {
        let Blocks { key, is_put, notice, .. } = blocks;
        blocks.check(buffer.len())?;
        let cut = |BlockRange { remote, local, length }| {
            // SAFETY: the memory is the engine's until the operation ends, which is after all its parts have. Each part
            // is borrowed only for its own copy.
            Some((key.address() + remote as u64, unsafe { buffer.part(local, length) }?))
        };
        let Some(blocks) = blocks.merged()?.into_iter().map(cut).collect() else {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the buffer of a batch of blocks must be contiguous",
            ));
        };
        let outcome = Outcome { tag: 0, length: if is_put { 0 } else { buffer.len() } };
        self.access_groups((endpoint, is_put), vec![Group { key, blocks }], (notice, outcome), token)
    }

    /// Likewise, pieces that each have a key, an address and a buffer. None starts unless all are allowed.
    pub fn access_pieces(
        &mut self,
        endpoint: EndpointId,
        is_put: bool,
        pieces: Vec<(&RemoteKey, u64, Buffer)>,
        token: Token,
    ) -> Result<Started> {
        let mut groups = Vec::<Group<'_>>::new();
        for (key, address, buffer) in pieces.into_iter().filter(|(_, _, buffer)| !buffer.is_empty()) {
            key.extent.locate(
                address,
                buffer.len(),
                if is_put { Access::WriteOnly } else { Access::ReadOnly },
            )?;
            match groups.last_mut().filter(|group| group.key == key) {
                Some(group) => group.blocks.push((address, buffer)),
                None => groups.push(Group { key, blocks: vec![(address, buffer)] }),
            }
        }
        self.access_groups((endpoint, is_put), groups, (None, Outcome::default()), token)
    }

    fn access_groups(
        &mut self,
        (endpoint, is_put): (EndpointId, bool),
        groups: Vec<Group<'_>>,
        ending: (Option<u64>, Outcome),
        token: Token,
    ) -> Result<Started> {
        for Group { key, blocks } in &groups {
            self.attach_if_local(endpoint, key);
            self.note_transfer(blocks.iter().fold(0, |sum, (_, block)| block.len().saturating_add(sum)));
        }
        let started =
            self.protocol.access_many(&mut self.transports, (endpoint, is_put), groups, ending, token);
        // What is copied directly needs no progress call in order to end.
        self.advance();
        self.protocol.finish_parts();
        self.transports.poll_again_soon();
        self.launch(started, token)
    }

    /// Has gets of many blocks write no more to their buffer. Returns `false` while a device still does. The operation
    /// ends later, and sends no notice unless all its blocks had come.
    pub fn abandon_blocks(&mut self, token: Token) -> bool {
        self.protocol.finish_batch(&mut self.transports);
        let is_free = self.protocol.abandon_gets(token);
        self.finish_call();
        is_free
    }
}

#[test]
fn only_blocks_that_are_neighbours_at_both_ends_are_merged() {
    let extent = crate::memory::Extent { id: 1, address: 0, length: 100, access: Access::ReadWrite };
    let blocks = |list: &[(usize, usize, usize)]| {
        Vec::from_iter(list.iter().map(|&(remote, local, length)| BlockRange { remote, local, length }))
    };
    let ranges = blocks(&[(20, 30, 5), (0, 10, 10), (25, 0, 5), (10, 20, 10), (31, 6, 0), (40, 5, 5)]);
    let batch =
        Blocks { key: &RemoteKey::new(1, extent, 0, false), ranges: &ranges, is_put: false, notice: None };
    assert_eq!(batch.merged().unwrap(), blocks(&[(0, 10, 25), (25, 0, 5), (40, 5, 5)]));
}
