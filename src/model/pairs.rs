//! A stream entry as Redis has it: names and values alone.
//!
//! The body is a first field named `body`, left out when it is empty and there are other fields.

use super::{Content, Message};

const BODY: &[u8] = b"body";

/// Names and values in turn, seen as a message.
pub struct Pairs<'a, T>(pub &'a [T]);

impl<T: AsRef<[u8]>> Pairs<'_, T> {
    /// An empty `body` among other fields stays a field, since as a body it would be left out.
    fn split(&self) -> (&[u8], &[T]) {
        match self.0 {
            [name, value, rest @ ..]
                if name.as_ref() == BODY && (rest.is_empty() || !value.as_ref().is_empty()) =>
            {
                (value.as_ref(), rest)
            }
            all => (&[], all),
        }
    }
}

impl<T: AsRef<[u8]>> Content for Pairs<'_, T> {
    fn body(&self) -> &[u8] {
        self.split().0
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.split().1.as_chunks().0.iter().map(|[name, value]| (name.as_ref(), value.as_ref()))
    }
}

impl Message {
    /// The inverse of [`Pairs`].
    pub fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let is_shown = !self.body().is_empty() || self.fields().next().is_none();
        is_shown.then(|| (BODY, self.body())).into_iter().chain(self.fields())
    }
}
