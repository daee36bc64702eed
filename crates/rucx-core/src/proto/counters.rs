//! What a worker or an endpoint has moved, and what it has waiting.

use std::fmt;

use super::wire::Carriage;

/// Messages and their bytes, in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many messages were sent.
    pub messages_sent: u64,
    /// How many messages came.
    pub messages_received: u64,
    /// The bytes of those that were sent.
    pub bytes_sent: u64,
    /// The bytes of those that came.
    pub bytes_received: u64,
}

/// Totals since a worker or an endpoint was made, and the present depths of its queues.
///
/// Puts and the answers to gets count as messages. Loads and stores to mapped memory are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages that fitted in one frame.
    pub inline: Traffic,
    /// Longer eager messages.
    pub fragmented: Traffic,
    /// Messages whose bytes moved only once the receiver asked for them.
    pub rendezvous: Traffic,
    /// Puts (sent) and gets (received) that reached the target's memory without its help.
    pub direct: Traffic,
    /// How often sending had to wait for the receiver's credit.
    pub credit_stalls: u64,
    /// How often a direct copy was refused and the bytes took the link instead.
    pub fallbacks: u64,
    /// How often a lane was resumed over another connection.
    pub failovers: u64,
    /// The bytes that the progress thread has sent and received while the program made no call. A worker's only.
    pub background_bytes: u64,
    /// The completions and other events that it has left for the program. A worker's only.
    pub background_events: u64,
    /// Sends that have not ended.
    pub pending_sends: u64,
    /// Tagged receives that wait for a message. A worker's only.
    pub posted_receives: u64,
    /// Tagged messages that wait for a receive. A worker's only.
    pub unexpected_messages: u64,
    /// The memory held for data that nobody has asked for. A worker's only.
    pub unexpected_bytes: u64,
}

impl Traffic {
    #[inline]
    pub(super) fn sent(&mut self, bytes: usize) {
        self.messages_sent += 1;
        self.bytes_sent = self.bytes_sent.wrapping_add(bytes as u64);
    }

    #[inline]
    pub(super) fn received(&mut self, bytes: usize) {
        self.received_many(1, bytes);
    }

    #[inline]
    pub(super) fn received_many(&mut self, count: usize, bytes: usize) {
        self.messages_received += count as u64;
        self.bytes_received = self.bytes_received.wrapping_add(bytes as u64);
    }

    fn add(&mut self, other: &Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent = self.bytes_sent.wrapping_add(other.bytes_sent);
        self.messages_received += other.messages_received;
        self.bytes_received = self.bytes_received.wrapping_add(other.bytes_received);
    }
}

impl Counters {
    #[inline]
    pub(super) fn by(&mut self, carriage: &Carriage<'_>) -> &mut Traffic {
        match carriage {
            Carriage::Inline(_) | Carriage::Synchronous(..) => &mut self.inline,
            Carriage::Body(_) => &mut self.fragmented,
            Carriage::Rts(_) => &mut self.rendezvous,
        }
    }

    fn protocols(&self) -> [(&'static str, &Traffic); 4] {
        [
            ("inline", &self.inline),
            ("fragmented", &self.fragmented),
            ("rendezvous", &self.rendezvous),
            ("direct", &self.direct),
        ]
    }

    /// The traffic of all protocols together.
    pub fn total(&self) -> Traffic {
        let mut total = Traffic::default();
        self.protocols().iter().for_each(|(_, traffic)| total.add(traffic));
        total
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.inline.add(&other.inline);
        self.fragmented.add(&other.fragmented);
        self.rendezvous.add(&other.rendezvous);
        self.direct.add(&other.direct);
        self.credit_stalls += other.credit_stalls;
        self.fallbacks += other.fallbacks;
        self.failovers += other.failovers;
        self.pending_sends += other.pending_sends;
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages_sent, bytes_sent, messages_received, bytes_received } = self;
        write!(f, "sent {messages_sent} ({bytes_sent} B), received {messages_received} ({bytes_received} B)")
    }
}

/// One line, which leaves out what is zero.
impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.protocols().into_iter().filter(|(_, traffic)| **traffic != Traffic::default());
        let counts = [
            ("credit stalls", self.credit_stalls),
            ("fallbacks", self.fallbacks),
            ("failovers", self.failovers),
            ("background bytes", self.background_bytes),
            ("background events", self.background_events),
            ("pending sends", self.pending_sends),
            ("posted receives", self.posted_receives),
            ("unexpected messages", self.unexpected_messages),
            ("unexpected bytes", self.unexpected_bytes),
        ];
        let counts =
            counts.iter().filter(|(_, count)| *count > 0).map(|(name, count)| format!("{name}: {count}"));
        let parts: Vec<_> = used.map(|(name, traffic)| format!("{name}: {traffic}")).chain(counts).collect();
        f.write_str(&if parts.is_empty() { "no traffic".to_owned() } else { parts.join("; ") })
    }
}
