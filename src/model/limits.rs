//! The bounds on what a caller may send and be sent.

use bytesize::ByteSize;

use super::{Content, Reason, Result};

/// The longest name of a key, group, consumer, channel, pattern or id.
pub const MAX_NAME_BYTES: usize = 1024;

/// The end of the year 9999, where a protobuf `Timestamp` ends. No time or duration is larger,
/// so adding two of them cannot overflow.
pub const MAX_TIME_MS: u64 = 253_402_300_799_999;

/// The limits that an operator can change.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub message_bytes: usize,
    pub request_bytes: usize,
    /// Messages, ids and receipts in one gRPC call.
    pub call_messages: usize,
    pub publish_bytes: usize,
    pub idempotency_bytes: usize,
    /// Channels and patterns of one subscriber.
    pub subscriptions: usize,
    /// How far behind one subscriber may be, and all of them together.
    pub backlog_bytes: usize,
    pub all_backlogs_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_bytes: 3 << 20,
            request_bytes: 64 << 20,
            call_messages: 10_000,
            publish_bytes: 4 << 20,
            idempotency_bytes: 256 << 20,
            subscriptions: 100_000,
            backlog_bytes: 32 << 20,
            all_backlogs_bytes: 256 << 20,
        }
    }
}

impl Limits {
    /// Refuses a name that is too long. `what` is the kind of name.
    pub fn check_name(what: &str, name: &[u8]) -> Result<()> {
        if name.len() <= MAX_NAME_BYTES {
            return Ok(());
        }
        Err(Reason::LimitExceeded.because(format!(
            "the {what} has {} bytes and the limit is {MAX_NAME_BYTES}; use a shorter one",
            name.len()
        )))
    }

    /// Returns the size of `messages` together, or refuses them if any is too large.
    pub fn check_messages<'a, M: Content + 'a>(
        &self,
        messages: impl IntoIterator<Item = &'a M>,
    ) -> Result<usize> {
        messages.into_iter().try_fold(0, |total, message| match message.size() {
            size if size <= self.message_bytes => {
                message.fields().try_for_each(|(name, _)| Self::check_name("field name", name))?;
                Ok(total + size)
            }
            size => Err(Reason::LimitExceeded.because(format!(
                "a message has {size} bytes and the limit is {}; send a smaller one or raise --max-message",
                ByteSize(self.message_bytes as u64)
            ))),
        })
    }
}

/// How much one reply may still take. It is spent before a message is popped or leased, so that
/// nothing is taken that cannot be sent.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub messages: usize,
    bytes: usize,
    spent: bool,
}

impl Budget {
    /// gRPC clients refuse a reply over 4 MiB. This leaves room for what surrounds the messages.
    const REPLY_BYTES: usize = (4 << 20) - (256 << 10);
    /// More than a receipt, a stream id and the framing of one message.
    const OVERHEAD_BYTES: usize = 160;

    /// Up to `messages`, of any size.
    pub fn count(messages: usize) -> Self {
        Self { messages, bytes: usize::MAX, spent: false }
    }

    /// Up to `messages`, within one gRPC reply.
    pub fn reply(messages: usize) -> Self {
        Self { bytes: Self::REPLY_BYTES, ..Self::count(messages) }
    }

    /// This budget, within further bounds.
    pub fn at_most(self, messages: usize, bytes: u64) -> Self {
        let bytes = self.bytes.min(bytes.try_into().unwrap_or(usize::MAX));
        Self { messages: self.messages.min(messages), bytes, ..self }
    }

    /// Takes room for a message of `len` bytes. The first always fits, and none does after a refusal.
    pub fn admit(&mut self, len: usize) -> bool {
        let cost = len + Self::OVERHEAD_BYTES;
        if self.messages == 0 || (self.spent && cost > self.bytes) {
            self.messages = 0;
            return false;
        }
        *self = Self {
            messages: self.messages - 1,
            bytes: self.bytes.saturating_sub(cost),
            spent: true,
        };
        true
    }
}
