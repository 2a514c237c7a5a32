//! The one error type.

use std::{fmt, io};

/// The result of anything that the broker does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Unless a variant says otherwise, nothing was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidArgument,
    LimitExceeded,
    WrongType,
    KeyNotFound,
    GroupNotFound,
    GroupExists,
    NotScheduled,
    OutOfRange,
    IdTooSmall,
    StaleReceipt,
    ConsumerDeleted,
    ListFull,
    DiskFull,
    IdempotencyMismatch,
    IdempotencyFull,
    SubscriptionNotFound,
    SlowSubscriber,
    /// The broker has no room for another connection, call or large request just now.
    Overloaded,
    Unauthenticated,
    PermissionDenied,
    /// A stored payload failed its checksum.
    Damaged,
    /// The log is not what was written, so the broker will not start on it.
    Corrupt,
    Io,
    ShuttingDown,
    /// The broker failed before the call was durable. It may or may not have taken effect.
    OutcomeUnknown,
}

impl Reason {
    /// The stable name that clients may match on.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidArgument => "INVALID_ARGUMENT",
            Self::LimitExceeded => "LIMIT_EXCEEDED",
            Self::WrongType => "WRONG_TYPE",
            Self::KeyNotFound => "KEY_NOT_FOUND",
            Self::GroupNotFound => "GROUP_NOT_FOUND",
            Self::GroupExists => "GROUP_EXISTS",
            Self::NotScheduled => "NOT_SCHEDULED",
            Self::OutOfRange => "OUT_OF_RANGE",
            Self::IdTooSmall => "ID_TOO_SMALL",
            Self::StaleReceipt => "STALE_RECEIPT",
            Self::ConsumerDeleted => "CONSUMER_DELETED",
            Self::ListFull => "LIST_FULL",
            Self::DiskFull => "DISK_FULL",
            Self::IdempotencyMismatch => "IDEMPOTENCY_MISMATCH",
            Self::IdempotencyFull => "IDEMPOTENCY_FULL",
            Self::SubscriptionNotFound => "SUBSCRIPTION_NOT_FOUND",
            Self::SlowSubscriber => "SLOW_SUBSCRIBER",
            Self::Overloaded => "OVERLOADED",
            Self::Unauthenticated => "UNAUTHENTICATED",
            Self::PermissionDenied => "PERMISSION_DENIED",
            Self::Damaged => "DAMAGED",
            Self::Corrupt => "CORRUPT",
            Self::Io => "IO",
            Self::ShuttingDown => "SHUTTING_DOWN",
            Self::OutcomeUnknown => "OUTCOME_UNKNOWN",
        }
    }

    /// An error for this reason. `message` should say what to do about it.
    #[cold]
    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error { reason: self, message: message.into() }
    }
}

/// A reason for programs and a sentence for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub reason: Reason,
    pub message: String,
}

impl Error {
    /// Wraps an I/O error with the name of the file that it concerns.
    pub(crate) fn in_file(name: impl fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |error| Reason::Io.because(format!("{name}: {error}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Reason::Io.because(error.to_string())
    }
}
