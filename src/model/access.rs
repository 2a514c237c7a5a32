//! Who may do what.

use super::{Glob, Name, Quoted, Reason, Result};

/// A kind of access to a key or a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Look without changing anything.
    Read,
    /// Add messages.
    Produce,
    /// Take messages, and settle what was taken.
    Consume,
    /// Destroy or configure. It includes the other three.
    Admin,
}

impl Right {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Produce => "produce",
            Self::Consume => "consume",
            Self::Admin => "admin",
        }
    }
}

/// What a caller may do: rights, each over the names that match a glob.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rights {
    All,
    Granted(Vec<(Right, Name)>),
}

impl Rights {
    fn grants(&self, right: Right, covers: impl Fn(&[u8]) -> bool) -> bool {
        let Self::Granted(grants) = self else { return true };
        grants.iter().any(|(granted, pattern)| {
            (*granted == right || *granted == Right::Admin) && covers(pattern)
        })
    }

    pub fn allows(&self, right: Right, name: &[u8]) -> bool {
        self.grants(right, |pattern| Glob(pattern).matches(name))
    }

    /// For what concerns the whole broker, which takes a grant over the pattern `*`.
    pub fn check_everywhere(&self, right: Right) -> Result<()> {
        if self.grants(right, |pattern| pattern == b"*") {
            return Ok(());
        }
        Err(Reason::PermissionDenied.because(format!(
            "this concerns every key, so it needs a token with {}:*",
            right.as_str()
        )))
    }

    pub fn check(&self, right: Right, name: &[u8]) -> Result<()> {
        if self.allows(right, name) {
            return Ok(());
        }
        Err(Reason::PermissionDenied.because(format!(
            "this token has no {} right on {}; use one that has",
            right.as_str(),
            Quoted(name)
        )))
    }
}
