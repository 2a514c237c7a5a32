//! Lists by index and by value, and moves between them.

use super::ranks_between;
use crate::{
    model::{Budget, Content, End, Location, Message, Position, Reason, Result, Right},
    state::{
        Kind, Need, Number, Txn,
        effect::{Address, SequenceId::Messages},
    },
    storage::Reserve,
};

/// Which of the messages with some body to find.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    pub from: End,
    /// How many matches to pass over, and how many to find after those.
    pub skip: u64,
    pub count: u64,
    /// How many messages to look at.
    pub depth: u64,
}

/// A message that went from one list to another.
#[derive(Clone, Copy, Debug)]
pub struct Moved {
    pub payload: Location,
    list: Number,
    position: Position,
}

impl Txn<'_> {
    /// The messages from the index `start` through `stop`, where -1 stands for the rightmost.
    /// Also says whether `budget` left some out.
    pub fn list_between(
        &mut self,
        key: &[u8],
        start: i64,
        stop: i64,
        budget: Budget,
    ) -> Result<(Vec<Location>, bool)> {
        let ranks = ranks_between(start, stop, self.list_len(key)?);
        let count = (ranks.end - ranks.start) as usize;
        let found =
            self.list_range(key, Some(End::Left), ranks.start, budget.at_most(count, u64::MAX))?;
        let more = found.len() < count;
        Ok((found, more))
    }

    /// Replaces the message at `index`.
    pub fn set_in_list(&mut self, key: &[u8], index: i64, body: &[u8]) -> Result<()> {
        let list = self.key_number(key, Right::Produce, Kind::List)?;
        self.rights.check(Right::Consume, key)?;
        let (from, rank) = if index < 0 { (End::Right, !index) } else { (End::Left, index) };
        let found = list.and_then(|list| self.sequences().nth(Messages(list), from, rank as u64));
        let Some((list, position)) = list.zip(found) else {
            return Err(Reason::OutOfRange.because("index out of range"));
        };
        let bytes = self.limits().check_messages([&body])?;
        self.claim(Reserve::Producer, 1, bytes)?;
        let returned = self.facts().ready_rows(list, position.only()).next();
        if let Some(row) = returned.map(|row| row.position) {
            self.delete_row(list, row);
        }
        self.put_run(list, position, false, &[body]);
        Ok(())
    }

    /// Removes all but the messages from the index `start` through `stop`.
    pub fn trim_list(&mut self, key: &[u8], start: i64, stop: i64) -> Result<()> {
        let Some(list) = self.key_number(key, Right::Consume, Kind::List)? else { return Ok(()) };
        let kept = ranks_between(start, stop, self.sequences().len(Messages(list)));
        let mut nth = |rank| self.sequences().nth(Messages(list), End::Left, rank);
        let spans = match kept.is_empty() {
            true => [Some(Position::ALL), None],
            false => [
                kept.start.checked_sub(1).and_then(&mut nth).map(|last| Position::MIN..=last),
                nth(kept.end).map(|first| first..=Position::MAX),
            ],
        };
        self.claim(Reserve::Consumer, self.facts().table(list).ready(), 0)?;
        spans.into_iter().flatten().for_each(|span| self.cut_list(list, span));
        Ok(())
    }

    /// The indexes, from the left, of messages with this `body`.
    pub fn find_in_list(&mut self, key: &[u8], body: &[u8], search: Search) -> Result<Vec<u64>> {
        let Some(list) = self.key_number(key, Right::Read, Kind::List)? else {
            return Ok(Vec::new());
        };
        let len = self.sequences().len(Messages(list));
        let index = |depth| if search.from == End::Left { depth } else { len - 1 - depth };
        Ok(self.search(list, body, search)?.into_iter().map(|(depth, _)| index(depth)).collect())
    }

    /// Removes up to `count` messages with this `body`, nearest `from` first. Returns how many.
    pub fn remove_from_list(
        &mut self,
        key: &[u8],
        body: &[u8],
        from: End,
        count: u64,
    ) -> Result<usize> {
        let Some(list) = self.key_number(key, Right::Consume, Kind::List)? else { return Ok(0) };
        let found = self.search(list, body, Search { from, skip: 0, count, depth: u64::MAX })?;
        self.claim(Reserve::Consumer, found.len(), 0)?;
        for neighbours in found.chunk_by(|(depth, _), (next, _)| depth + 1 == *next) {
            let (one, other) = (neighbours[0].1, neighbours[neighbours.len() - 1].1);
            self.cut_list(list, one.min(other)..=one.max(other));
        }
        Ok(found.len())
    }

    /// The depth and position of each match. Only a payload that could match is read.
    fn search(
        &mut self,
        list: Number,
        body: &[u8],
        search: Search,
    ) -> Result<Vec<(u64, Position)>> {
        let mut bare = Vec::new();
        body.encode_payload(&mut bare);
        let (len, checksum) = (bare.len() as u32, crc32fast::hash(&bare));
        let has_fields = self.list(list).1.has_fields;
        let journal = &*self.journal;
        let is_match = |at: Location| -> Result<bool> {
            let could = (at.len == len && at.checksum == checksum) || (has_fields && at.len > len);
            let has_body = |message: Message| message.body() == body;
            Ok(could && journal.read(at)?.sound().is_some_and(has_body))
        };

        let (mut found, mut depth, mut skip) = (Ok(Vec::new()), 0, search.skip);
        self.state.store.sequences.scan(Messages(list), Position::ALL, search.from, |entry| {
            match (is_match(entry.payload), &mut found) {
                (Err(error), found) => *found = Err(error),
                (Ok(true), _) if skip > 0 => skip -= 1,
                (Ok(true), Ok(found)) => found.push((depth, entry.position)),
                _ => {}
            }
            depth += 1;
            depth < search.depth
                && found.as_ref().is_ok_and(|found| (found.len() as u64) < search.count)
        });
        found
    }

    /// Pops from one list and pushes to another, or to the same, without copying the payload.
    pub fn move_between_lists(
        &mut self,
        (source, from): (&[u8], End),
        (destination, to): (&[u8], End),
    ) -> Result<Option<Moved>> {
        self.rights.check(Right::Produce, destination)?;
        let list = self.awaited_key(source, Kind::List)?;
        let position = list.and_then(|list| self.sequences().end(Messages(list), from));
        let Some((list, position)) = list.zip(position) else {
            self.want(source, Need::Element, None);
            return Ok(None);
        };
        let found = self.key_number(destination, Right::Produce, Kind::List)?;
        if found != Some(list) {
            self.check_room(destination, found, 1)?;
        }
        self.claim(Reserve::Consumer, 2, 0)?;

        let address = Address::Entry(Messages(list), position);
        let payload = self.state.store.payload(&address).expect("it is the list's end");
        let target = self.open_list(destination, found, Some(to), self.list(list).1.has_fields);
        let at = self.beyond(target, to);
        self.share_into_list(address, target, at);
        self.cut_list(list, position.only());
        self.state.traffic.delivered += 1;
        Ok(Some(Moved { payload, list: target, position: at }))
    }

    /// Takes a message that was found damaged out of the list that it was `moved` to, unless it
    /// has left already.
    pub fn take_back(&mut self, moved: Moved) -> Result<bool> {
        let address = Address::Entry(Messages(moved.list), moved.position);
        let is_there = self.state.store.payload(&address) == Some(moved.payload);
        if is_there {
            self.claim(Reserve::Consumer, 1, 0)?;
            self.cut_list(moved.list, moved.position.only());
        }
        Ok(is_there)
    }
}
