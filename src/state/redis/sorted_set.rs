//! Delayed sets as Redis sees them: undelivered members, by score and by rank.

use std::ops::Range;

use super::ranks_between;
use crate::{
    model::{Budget, End, Name, Reason, Result, Right},
    state::{
        Effect, Kind, Need, Number, Txn,
        effect::{Patch, SequenceId::Dead},
        fact::{Fact, FactId, Member, Shape},
        store::{Facts, SortedSet},
    },
    storage::Reserve,
};

/// A walk gives a set this small in one page.
const ONE_PAGE: usize = 128;

/// When a score is set, and to what.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScoreRule {
    pub only_new: bool,
    pub only_existing: bool,
    pub only_higher: bool,
    pub only_lower: bool,
    /// Only for a single member.
    pub increment: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Added {
    pub new: usize,
    pub changed: usize,
    /// The last score that the rule allowed.
    pub score: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct ScoreBound {
    pub score: f64,
    pub inclusive: bool,
}

/// Some neighbouring members.
#[derive(Clone, Copy, Debug)]
pub enum Ranks {
    /// From one index through another, counted from an end, where -1 stands for the last.
    Indexes(End, i64, i64),
    Scores(ScoreBound, ScoreBound),
}

/// A sorted set to read from. A missing key is an empty one.
pub struct Members<'a> {
    facts: &'a Facts,
    key: Number,
}

impl<'a> Members<'a> {
    pub fn len(&self) -> usize {
        self.facts.set(self.key).map_or(0, SortedSet::len)
    }

    pub fn score(&self, member: &[u8]) -> Option<f64> {
        Some(self.facts.member(self.key, member)?.score)
    }

    /// How many members lie between this one and the end `from`, and its score.
    pub fn rank(&self, member: &[u8], from: End) -> Option<(usize, f64)> {
        let score = self.score(member)?;
        let rank = self.facts.set(self.key)?.rank_of(score, member);
        Some((if from == End::Left { rank } else { self.len() - 1 - rank }, score))
    }

    pub fn resolve(&self, ranks: Ranks) -> Range<usize> {
        let Some(set) = self.facts.set(self.key) else { return 0..0 };
        match ranks {
            Ranks::Indexes(from, start, stop) => {
                let ranks = ranks_between(start, stop, set.len() as u64);
                let (start, end) = (ranks.start as usize, ranks.end as usize);
                if from == End::Left { start..end } else { set.len() - end..set.len() - start }
            }
            Ranks::Scores(min, max) => {
                let start = set.rank_of_score(min.score, !min.inclusive);
                start..set.rank_of_score(max.score, max.inclusive).max(start)
            }
        }
    }

    /// The members of these ranks, beginning at the end `from`.
    pub fn range(
        &self,
        ranks: Range<usize>,
        from: End,
    ) -> impl Iterator<Item = (&'a Name, f64)> + use<'a> {
        let mut members = self.facts.members(self.key, ranks);
        std::iter::from_fn(
            move || if from == End::Left { members.next() } else { members.next_back() },
        )
        .map(|(member, _)| (&member.name, member.score))
    }

    /// About `count` members from `cursor` on, and the next cursor, which is 0 at the end. No member
    /// that is there throughout is missed, however scores change.
    pub fn walk(&self, cursor: u64, count: usize) -> (Vec<(&'a Name, f64)>, u64) {
        if self.len() <= ONE_PAGE {
            return (self.range(0..self.len(), End::Left).collect(), 0);
        }
        let (members, next) = self.facts.members_by_slot(self.key, cursor, count);
        (members.into_iter().map(|member| (&member.name, member.score)).collect(), next)
    }
}

impl Txn<'_> {
    pub fn members(&self, key: &[u8]) -> Result<Members<'_>> {
        Ok(self.members_of(self.key_number(key, Right::Read, Kind::SortedSet)?.unwrap_or(0)))
    }

    fn members_of(&self, key: Number) -> Members<'_> {
        Members { facts: self.facts(), key }
    }

    /// Sets scores as far as `rule` allows. A new member is its own body; an old one keeps its own.
    pub fn add_members(
        &mut self,
        key: &[u8],
        members: &[(f64, &[u8])],
        rule: ScoreRule,
    ) -> Result<Added> {
        let mut set = self.key_number(key, Right::Produce, Kind::SortedSet)?;
        let bytes = self.limits().check_messages(members.iter().map(|(_, name)| name))?;
        self.claim(Reserve::Producer, members.len(), bytes)?;
        let mut added = Added::default();
        for &(given, name) in members {
            let old = set.and_then(|set| self.facts().member(set, name));
            // Adding zero turns a negative zero into the plain one.
            let score = given + old.filter(|_| rule.increment).map_or(0.0, |old| old.score);
            match old {
                None if rule.only_existing => continue,
                None => {
                    let key = *set.get_or_insert_with(|| self.create_key(key, Shape::SortedSet));
                    let member = Member { key, name: Name::new(name), score };
                    self.emit(Effect::Put(Fact::Member(member)));
                    added.new += 1;
                }
                Some(_) if rule.only_new => continue,
                Some(_) if score.is_nan() => {
                    return Err(
                        Reason::InvalidArgument.because("resulting score is not a number (NaN)")
                    );
                }
                Some(old) if rule.only_higher && score <= old.score => continue,
                Some(old) if rule.only_lower && score >= old.score => continue,
                Some(old) if score == old.score => {}
                Some(old) => {
                    self.emit(Effect::Patch(Patch::Score(old.key, old.name.clone(), score)));
                    added.changed += 1;
                }
            }
            added.score = Some(score);
        }
        self.state.traffic.produced += added.new as u64;
        Ok(added)
    }

    /// Returns how many of `names` were members.
    pub fn remove_members(&mut self, key: &[u8], names: &[&[u8]]) -> Result<usize> {
        let Some(set) = self.key_number(key, Right::Consume, Kind::SortedSet)? else {
            return Ok(0);
        };
        self.claim(Reserve::Consumer, names.len(), names.iter().map(|name| name.len()).sum())?;
        let before = self.members_of(set).len();
        for name in names {
            if let Some(member) = self.facts().member(set, name) {
                self.emit(Effect::Delete(FactId::Member(set, member.name.clone())));
            }
        }
        self.delete_key_if_empty(set);
        Ok(before - self.members_of(set).len())
    }

    /// Returns how many members there were at `ranks`.
    pub fn remove_ranks(&mut self, key: &[u8], ranks: Ranks) -> Result<usize> {
        let Some(set) = self.key_number(key, Right::Consume, Kind::SortedSet)? else {
            return Ok(0);
        };
        let ranks = self.members_of(set).resolve(ranks);
        let is_whole_key = ranks.len() == self.members_of(set).len()
            && self.facts().table(set).rows() == 0
            && self.sequences().len(Dead(set)) == 0;
        if is_whole_key {
            self.claim(Reserve::Consumer, 0, 0)?;
            self.delete_all(set);
        } else {
            self.take_members(set, ranks.clone(), End::Left, Budget::count(ranks.len()))?;
        }
        Ok(ranks.len())
    }

    /// Removes members, due or not, from the first of `keys` that has any. The lowest
    /// scores are at the left. Returns which key that was.
    pub fn pop_members(
        &mut self,
        keys: &[impl AsRef<[u8]>],
        from: End,
        budget: Budget,
    ) -> Result<Option<(usize, Scored)>> {
        keys.iter().try_for_each(|key| self.rights.check(Right::Consume, key.as_ref()))?;
        for (which, key) in keys.iter().enumerate() {
            let Some(set) = self.awaited_key(key.as_ref(), Kind::SortedSet)? else { continue };
            let len @ 1.. = self.members_of(set).len() else { continue };
            let count = budget.messages.min(len);
            let ranks = if from == End::Left { 0..count } else { len - count..len };
            let taken = self.take_members(set, ranks, from, budget)?;
            self.state.traffic.delivered += taken.len() as u64;
            return Ok(Some((which, taken)));
        }
        keys.iter().for_each(|key| self.want(key.as_ref(), Need::Member, None));
        Ok(None)
    }

    fn take_members(
        &mut self,
        set: Number,
        ranks: Range<usize>,
        from: End,
        mut budget: Budget,
    ) -> Result<Scored> {
        self.facts().prefetch_members(set, ranks.clone());
        let members = self
            .members_of(set)
            .range(ranks, from)
            .take_while(|(name, _)| budget.admit(name.len()));
        let taken: Scored = members.map(|(name, score)| (name.clone(), score)).collect();
        self.claim(Reserve::Consumer, taken.len(), taken.iter().map(|(name, _)| name.len()).sum())?;
        for (name, _) in &taken {
            self.emit(Effect::Delete(FactId::Member(set, name.clone())));
        }
        self.delete_key_if_empty(set);
        Ok(taken)
    }
}

type Scored = Vec<(Name, f64)>;
