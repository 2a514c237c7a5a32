//! Tokens, and the file that lists them. Only their digests are kept, and no error quotes the file.

use std::sync::Arc;

use parking_lot::RwLock;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

use crate::model::{Error, Name, Reason, Result, Right, Rights};

/// Nothing limits how fast a client may guess, so a token must be too long to be guessed.
const MIN_TOKEN_BYTES: usize = 16;

type Digest = [u64; 4];

fn digest_of(token: &[u8]) -> Digest {
    let digest = digest(&SHA256, token);
    std::array::from_fn(|n| u64::from_le_bytes(digest.as_ref().as_chunks().0[n]))
}

/// What a token allows, until a reload removes it or changes its rights.
pub struct Grant {
    pub rights: Arc<Rights>,
    /// `None` if the broker has no tokens.
    revoked: Option<CancellationToken>,
}

impl Grant {
    pub fn check(&self) -> Result<()> {
        match &self.revoked {
            Some(revoked) if revoked.is_cancelled() => Err(revoked_error()),
            _ => Ok(()),
        }
    }

    /// Completes, with the error to end a stream with, once `check` would fail.
    pub async fn revoked(&self) -> Error {
        match &self.revoked {
            Some(revoked) => revoked.cancelled().await,
            None => std::future::pending().await,
        }
        revoked_error()
    }
}

fn revoked_error() -> Error {
    Reason::Unauthenticated
        .because("this token was removed or its rights were changed; authenticate again")
}

/// The content of a tokens file: on each line a token, then grants such as `read,consume:jobs.*`.
pub struct TokenFile(Vec<(Digest, Rights)>);

impl TokenFile {
    pub fn parse(text: &str) -> Result<Self> {
        let mut entries: Vec<(Digest, Rights)> = Vec::new();
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            let Some(token) = words.next() else { continue };
            let fault = |what| Reason::InvalidArgument.because(format!("line {number}: {what}"));
            if token.len() < MIN_TOKEN_BYTES || !token.is_ascii() {
                return Err(fault(
                    "a token needs 16 ASCII characters or more; make one with `openssl rand -hex 24`",
                ));
            }
            let digest = digest_of(token.as_bytes());
            if entries.iter().any(|(known, _)| *known == digest) {
                return Err(fault(
                    "an earlier line has the same token; put its grants on one line",
                ));
            }
            let rights = parse_grants(words).ok_or_else(|| {
                fault(
                    "after the token, write grants as RIGHT:PATTERN, such as `produce:orders \
                     read,consume:jobs.*`; the rights are read, produce, consume and admin",
                )
            })?;
            entries.push((digest, rights));
        }
        if entries.is_empty() {
            tracing::warn!("the tokens file lists no token, so every client is refused");
        }
        Ok(Self(entries))
    }
}

fn parse_grants<'a>(words: impl Iterator<Item = &'a str>) -> Option<Rights> {
    let mut grants = Vec::new();
    for word in words {
        let (rights, pattern) = word.split_once(':').filter(|(_, pattern)| !pattern.is_empty())?;
        for name in rights.split(',') {
            let all = [Right::Read, Right::Produce, Right::Consume, Right::Admin];
            grants
                .push((all.into_iter().find(|right| right.as_str() == name)?, Name::new(pattern)));
        }
    }
    (!grants.is_empty()).then_some(Rights::Granted(grants))
}

pub struct Tokens {
    /// What everyone gets if the broker has no tokens.
    open: Option<Arc<Grant>>,
    known: RwLock<Vec<(Digest, Arc<Grant>)>>,
}

impl Tokens {
    pub(super) fn new(required: bool) -> Self {
        let open = Grant { rights: Arc::new(Rights::All), revoked: None };
        Self { open: (!required).then(|| Arc::new(open)), known: RwLock::default() }
    }

    /// Takes the same time whichever token matches, and however much of one does.
    pub(super) fn find(&self, token: Option<&[u8]>) -> Result<Arc<Grant>> {
        if let Some(open) = &self.open {
            return Ok(open.clone());
        }
        let digest = digest_of(token.ok_or_else(|| {
            Reason::Unauthenticated
                .because("this broker needs a token; send `authorization: Bearer TOKEN`, or set STOWQ_TOKEN for the command line")
        })?);
        let known = self.known.read();
        let found =
            known.iter().fold(
                None,
                |found, (known, grant)| {
                    if known.ct_eq(&digest).into() { Some(grant) } else { found }
                },
            );
        found.cloned().ok_or_else(|| {
            Reason::Unauthenticated.because("the broker does not know this token; use one it does")
        })
    }

    /// Makes `file` the whole set. Whatever was begun under a token that it drops or changes ends.
    pub fn replace(&self, TokenFile(entries): TokenFile) {
        let mut known = self.known.write();
        let mut old = std::mem::take(&mut *known);
        for (digest, rights) in entries {
            let same =
                old.iter().position(|(was, grant)| *was == digest && *grant.rights == rights);
            known.push(same.map(|at| old.swap_remove(at)).unwrap_or_else(|| {
                let revoked = Some(CancellationToken::new());
                (digest, Arc::new(Grant { rights: Arc::new(rights), revoked }))
            }));
        }
        old.iter().filter_map(|(_, grant)| grant.revoked.as_ref()).for_each(|token| token.cancel());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "0123456789abcdef";

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = format!("# all\r\n\r\n# billing\r  {TOKEN}\tread,consume:a:* produce:b # why");
        let tokens = Tokens::new(true);
        tokens.replace(TokenFile::parse(&text).unwrap());
        let rights = tokens.find(Some(TOKEN.as_bytes())).unwrap().rights.clone();
        assert!(rights.allows(Right::Consume, b"a:1") && rights.allows(Right::Produce, b"b"));
        assert!(!rights.allows(Right::Produce, b"a:1") && !rights.allows(Right::Read, b"why"));
        assert!(tokens.find(Some(&TOKEN.as_bytes()[1..])).is_err());
    }

    #[test]
    fn a_bad_line_is_named_and_never_quoted() {
        for line in [
            format!("{} admin:*", &TOKEN[1..]),
            TOKEN.to_owned(),
            format!("{TOKEN} admin"),
            format!("{TOKEN} admin:"),
            format!("{TOKEN} write:*"),
            format!("admin:orders.and.more {TOKEN}"),
            format!("x{TOKEN} read:*"),
        ] {
            let error = TokenFile::parse(&format!("x{TOKEN} admin:*\n{line}")).err().unwrap();
            assert!(error.message.starts_with("line 2: "), "{error}");
            assert!(!error.message.contains(&TOKEN[1..]), "{error}");
        }
    }
}
