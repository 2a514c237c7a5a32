//! The words that every layer shares. Nothing here does I/O.

mod access;
mod error;
mod glob;
mod limits;
mod message;
mod name;
mod pairs;
mod policy;
mod position;

pub use access::{Right, Rights};
pub use error::{Error, Reason, Result};
pub use glob::Glob;
pub use limits::{Budget, Limits, MAX_NAME_BYTES, MAX_TIME_MS};
pub use message::{Content, Location, Message};
pub use name::{Name, Quoted, Source};
pub use pairs::Pairs;
pub use policy::{End, Policy, Retention};
pub use position::{Position, Span};
