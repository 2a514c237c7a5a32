//! A stream's groups: each a cursor and a delivery table.

use super::{
    After, Effect, Txn,
    effect::Patch,
    fact::{Cursor, Fact, Group, Number, Shape},
};
use crate::{
    model::{Error, Limits, Name, Quoted, Reason, Result, Right},
    storage::Reserve,
};

pub(super) fn no_group(key: &[u8], group: &[u8]) -> Error {
    Reason::GroupNotFound.because(format!(
        "the stream {} has no group {}; create it first",
        Quoted(key),
        Quoted(group)
    ))
}

impl Txn<'_> {
    /// The group `name` of the stream `key`, once the caller is known to have `right`.
    pub(super) fn group(&self, key: &[u8], name: &[u8], right: Right) -> Result<&Group> {
        let (stream, _) = self.stream(key, right)?;
        stream
            .and_then(|stream| self.facts().group(stream, name))
            .ok_or_else(|| no_group(key, name))
    }

    /// Creates a group, and its stream if need be. `entries_read` is Redis's count of what lies
    /// before `after`, where the caller knows it.
    pub fn create_group(
        &mut self,
        key: &[u8],
        name: &[u8],
        after: After,
        entries_read: Option<u64>,
    ) -> Result<()> {
        let (found, stream) = self.stream(key, Right::Consume)?;
        Limits::check_name("group", name)?;
        if found.is_some_and(|stream| self.facts().group(stream, name).is_some()) {
            return Err(Reason::GroupExists.because(format!(
                "the stream {} already has a group {}; use it, or seek to move it",
                Quoted(key),
                Quoted(name)
            )));
        }
        self.claim(Reserve::Consumer, 0, name.len())?;
        let key = found.unwrap_or_else(|| self.create_key(key, Shape::Stream(Box::default())));
        let cursor = Cursor { after: after.resolve(&stream.tally), entries_read };
        let group = Group { number: self.draw(1), key, name: Name::new(name), cursor };
        self.emit(Effect::Put(Fact::Group(group)));
        Ok(())
    }

    pub fn seek(
        &mut self,
        key: &[u8],
        name: &[u8],
        after: After,
        entries_read: Option<u64>,
    ) -> Result<()> {
        let group = self.group(key, name, Right::Admin)?.number;
        let after = after.resolve(&self.stream(key, Right::Admin)?.1.tally);
        self.claim(Reserve::Consumer, 0, 0)?;
        self.emit(Effect::Patch(Patch::Cursor(group, Cursor { after, entries_read })));
        Ok(())
    }

    /// Returns whether the group existed.
    pub fn delete_group(&mut self, key: &[u8], name: &[u8]) -> Result<bool> {
        let (stream, _) = self.stream(key, Right::Admin)?;
        let Some(group) = stream.and_then(|stream| self.facts().group(stream, name)) else {
            return Ok(false);
        };
        let group = group.number;
        self.claim(Reserve::Consumer, 0, 0)?;
        self.delete_all(group);
        Ok(true)
    }

    pub(super) fn cursor(&self, group: Number) -> Cursor {
        match self.facts().numbered(group) {
            Some(Fact::Group(group)) => group.cursor,
            other => unreachable!("{other:?} is not a group"),
        }
    }
}
