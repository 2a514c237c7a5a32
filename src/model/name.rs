//! Names of keys, groups, consumers, channels and members.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Immutable bytes that are cheap to clone. gRPC names are UTF-8; Redis names need not be.
#[derive(Clone)]
pub struct Name(Repr);

/// Most names are short, and are then copied and compared without following a pointer.
#[derive(Clone)]
enum Repr {
    Inline(u8, [u8; INLINE_BYTES]),
    Shared(Arc<[u8]>),
}

const INLINE_BYTES: usize = 22;

impl Name {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        let (bytes, mut inline) = (bytes.as_ref(), [0; INLINE_BYTES]);
        let Some(used) = inline.get_mut(..bytes.len()) else {
            return Self(Repr::Shared(bytes.into()));
        };
        used.copy_from_slice(bytes);
        Self(Repr::Inline(bytes.len() as u8, inline))
    }

    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(self).into_owned()
    }
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Repr::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Repr::Shared(bytes) => bytes,
        }
    }
}

impl Default for Name {
    fn default() -> Self {
        Self::new([])
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Name {}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (**self).hash(hasher);
    }
}

impl AsRef<[u8]> for Name {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Quoted(self))
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::new)
    }
}

/// Shows a user's bytes in a sentence: quoted, with control characters escaped, and cut short
/// enough to fit in a response header.
pub struct Quoted<'a>(pub &'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.0[..self.0.len().min(128)];
        let more = if shown.len() < self.0.len() { "..." } else { "" };
        write!(f, "{:?}{more}", String::from_utf8_lossy(shown))
    }
}

/// What consumers receive from: a list, a delayed set, or a stream with a group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Source {
    pub key: Name,
    pub group: Option<Name>,
}

impl Source {
    #[cfg(test)]
    pub fn key(key: impl AsRef<[u8]>) -> Self {
        Self { key: Name::new(key), group: None }
    }

    pub fn group(key: impl AsRef<[u8]>, group: impl AsRef<[u8]>) -> Self {
        Self { key: Name::new(key), group: Some(Name::new(group)) }
    }
}
