//! What the two ends of a link tell each other about their channels. Each signal is a word on the path of the link's
//! messages.

/// The most channels in each direction of one link.
pub(super) const MAX_CHANNELS: u8 = 4;

#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// Connect a queue pair to this one, for our transfers.
    Request(u32),
    /// This queue pair is connected to the one that you named.
    Grant(u32),
    /// We have no queue pair to spare.
    Refuse,
    /// We no longer need the queue pair that you granted.
    Release,
}

/// Marks the words that are signals. Below it are the channel, two bits for the kind, and 24 for a queue pair's number.
pub(in crate::iface) const SIGNAL: u32 = 1 << 31;

impl Signal {
    pub fn encode(self, channel: u8) -> u32 {
        let (kind, queue) = match self {
            Self::Request(queue) => (0, queue),
            Self::Grant(queue) => (1, queue),
            Self::Refuse => (2, 0),
            Self::Release => (3, 0),
        };
        SIGNAL | u32::from(channel) << 26 | kind << 24 | queue
    }

    pub fn decode(word: u32) -> (Self, u8) {
        let queue = word & 0xff_ffff;
        let signal = [Self::Request(queue), Self::Grant(queue), Self::Refuse, Self::Release]
            [(word >> 24 & 3) as usize];
        (signal, (word >> 26) as u8 % MAX_CHANNELS)
    }
}
