//! Errors as gRPC shows them.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{
    model::{Error, Reason},
    proto::OperationError,
};

fn code(reason: Reason) -> Code {
    match reason {
        Reason::InvalidArgument | Reason::LimitExceeded | Reason::IdempotencyMismatch => {
            Code::InvalidArgument
        }
        Reason::WrongType | Reason::IdTooSmall | Reason::ConsumerDeleted => {
            Code::FailedPrecondition
        }
        Reason::KeyNotFound
        | Reason::GroupNotFound
        | Reason::NotScheduled
        | Reason::SubscriptionNotFound => Code::NotFound,
        Reason::GroupExists => Code::AlreadyExists,
        Reason::OutOfRange => Code::OutOfRange,
        Reason::StaleReceipt => Code::Aborted,
        Reason::ListFull | Reason::DiskFull | Reason::IdempotencyFull | Reason::SlowSubscriber => {
            Code::ResourceExhausted
        }
        Reason::Unauthenticated => Code::Unauthenticated,
        Reason::PermissionDenied => Code::PermissionDenied,
        Reason::Damaged | Reason::Corrupt => Code::DataLoss,
        Reason::Io => Code::Internal,
        Reason::ShuttingDown | Reason::Overloaded => Code::Unavailable,
        Reason::OutcomeUnknown => Code::Unknown,
    }
}

impl From<Error> for Status {
    fn from(Error { reason, message }: Error) -> Self {
        let details = ErrorDetails::with_error_info(reason.as_str(), "stowq", HashMap::new());
        Self::with_error_details(code(reason), message, details)
    }
}

impl From<Error> for OperationError {
    fn from(Error { reason, message }: Error) -> Self {
        Self { code: code(reason).into(), reason: reason.as_str().into(), message }
    }
}
