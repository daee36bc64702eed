//! What to measure. The client sends this to the server, so that only the client needs flags.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::units;

/// The UCP tests of `ucx_perftest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum Kind {
    TagLat,
    TagBw,
    TagSyncLat,
    TagSyncBw,
    UcpAmLat,
    UcpAmBw,
    StreamLat,
    StreamBw,
    UcpPutLat,
    UcpPutBw,
    UcpGet,
    UcpAdd,
    UcpFadd,
    UcpSwap,
    UcpCswap,
}

impl Kind {
    /// Whether the sides alternate, so that an iteration is two messages.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::TagLat | Self::TagSyncLat | Self::UcpAmLat | Self::StreamLat | Self::UcpPutLat)
    }

    /// Whether each operation is a round trip.
    pub fn fetches(self) -> bool {
        matches!(self, Self::UcpGet | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::UcpAdd | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap)
    }

    pub fn is_put_or_get(self) -> bool {
        matches!(self, Self::UcpPutLat | Self::UcpPutBw | Self::UcpGet)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no kind is hidden").get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Layout {
    Contig,
    Iov,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Memory {
    Host,
    Cuda,
    CudaManaged,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Amount {
    Iterations(u64),
    Time(Duration),
}

/// The client paces a test and measures it. A pair of values has the client's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Test {
    pub kind: Kind,
    /// The lengths of a message's pieces.
    pub pieces: Vec<usize>,
    pub layouts: [Layout; 2],
    pub memories: [Memory; 2],
    pub warm_up: Amount,
    pub timed: Amount,
    /// The most operations under way, if not the usual number.
    pub window: Option<usize>,
    pub threads: u16,
    pub shares_worker: bool,
    pub sleeps: bool,
    pub wildcard: bool,
    pub unexpected: bool,
    /// Whether remote memory is the program's own, rather than allocated by the library.
    pub registers: bool,
}

impl Test {
    /// The plainest test, timed for about `time`.
    pub fn new(kind: Kind, size: usize, time: Duration) -> Self {
        Self {
            kind,
            pieces: vec![size],
            layouts: [Layout::Contig; 2],
            memories: [Memory::Host; 2],
            warm_up: Amount::Time(time / 5),
            timed: Amount::Time(time),
            window: None,
            threads: 1,
            shares_worker: false,
            sleeps: false,
            wildcard: false,
            unexpected: false,
            registers: false,
        }
    }

    pub fn size(&self) -> usize {
        self.pieces.iter().fold(0, |sum, &piece| sum.saturating_add(piece))
    }

    /// Whether the processors of both sides can touch the buffers, and so stamp and check each message.
    pub fn is_on_host(&self) -> bool {
        self.memories == [Memory::Host; 2]
    }

    /// Each operation under way has a buffer of its own, so the usual window is one that stays in the cache.
    pub fn window(&self) -> usize {
        match self.window {
            _ if self.kind.is_ping_pong() => 1,
            Some(window) => window.max(1),
            None if self.kind.fetches() => 1,
            None => ((1 << 20) / self.size().max(1)).clamp(2, 64),
        }
    }

    /// Fails if the test makes no sense, or this host cannot hold `sides` of it.
    pub fn check(&self, sides: usize) -> Result<()> {
        let (kind, size) = (self.kind, self.size());
        ensure!(!kind.is_atomic() || size == 4 || size == 8, "{kind} takes a size of 4 or 8, not {size}");
        let needs_a_byte = matches!(kind, Kind::UcpPutLat | Kind::StreamLat | Kind::StreamBw);
        ensure!(size > 0 || !needs_a_byte, "{kind} needs a size of at least 1");
        let is_tagged = matches!(kind, Kind::TagLat | Kind::TagBw | Kind::TagSyncLat | Kind::TagSyncBw);
        ensure!(is_tagged || !(self.wildcard || self.unexpected), "-C and -U are for tag tests, not {kind}");
        ensure!(!kind.is_atomic() || self.layouts == [Layout::Contig; 2], "{kind} has no layout but contig");

        ensure!(!kind.is_atomic() || self.is_on_host(), "{kind} works only on host memory");
        let is_plain =
            |side: usize| self.memories[side] == Memory::Host || self.layouts[side] == Layout::Contig;
        ensure!(is_plain(0) && is_plain(1), "a buffer on a GPU has no layout but contig");

        // Linux overcommits, so too many buffers would not fail to allocate: the OOM killer would end the test.
        let buffers = self.window().saturating_add(2).saturating_mul(usize::from(self.threads) * sides);
        let each = size.saturating_add(256 + 64 * self.pieces.len());
        let host = rustix::system::sysinfo();
        let memory = (host.totalram as usize).saturating_mul(host.mem_unit as usize);
        ensure!(
            buffers.saturating_mul(each) < memory,
            "{buffers} buffers of {} exceed this host's memory; lower -s, -O or -T",
            units::size(size)
        );
        Ok(())
    }
}
