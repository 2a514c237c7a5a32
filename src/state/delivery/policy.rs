//! Policies, which belong to a source's name and not to its key.

use crate::{
    model::{Limits, Policy, Position, Reason, Result, Right, Source},
    state::{
        Effect, Topic, Txn,
        fact::{Fact, FactId},
    },
    storage::Reserve,
};

impl Txn<'_> {
    /// Lets `change` replace the source's policy, which is `None` until one is set, and returns the
    /// policy then in force.
    pub fn change_policy(
        &mut self,
        source: &Source,
        change: impl FnOnce(Option<Policy>) -> Result<Option<Policy>>,
    ) -> Result<Policy> {
        Limits::check_name("group", source.group.as_deref().unwrap_or_default())?;
        let origin = match self.origin(source, Right::Admin) {
            Err(error) if error.reason == Reason::GroupNotFound => None,
            other => other?,
        };
        let old = self.facts().policy(&source.key, &source.group);
        let new = change(old)?;
        let policy = new.unwrap_or_default();
        check(source, &policy)?;
        if new == old {
            return Ok(policy);
        }

        // What Redis clients already hold gets a lease too.
        let unleased: Vec<_> = match origin.as_ref().filter(|_| old.is_none()) {
            Some(origin) => {
                let rows = self.facts().rows(origin.table, Position::ALL);
                rows.filter(|row| row.is_held_without_lease()).cloned().collect()
            }
            None => Vec::new(),
        };
        self.claim(Reserve::Consumer, unleased.len(), 0)?;
        self.emit(match new {
            Some(policy) => Effect::Put(Fact::Policy(source.clone(), Box::new(policy))),
            None => Effect::Delete(FactId::Policy(source.clone())),
        });
        if let Some(origin) = origin {
            let lease = self.new_lease(policy.lease_ms, None);
            unleased.iter().for_each(|row| self.renew(&origin, row, lease));
        }
        self.touch(Topic::Key(source.key.clone()));
        Ok(policy)
    }
}

fn check(source: &Source, policy: &Policy) -> Result<()> {
    let fault =
        if [policy.lease_ms, policy.max_lease_ms, policy.consumer_expiry_ms, policy.max_pending]
            .contains(&0)
        {
            "lease, max_lease, consumer_expiry and max_pending cannot be 0; give a higher value"
        } else if source.group.is_some() && (policy.max_length != 0 || policy.in_end.is_some()) {
            "max_length and in_end are for lists; bound a stream with a retention"
        } else {
            return Ok(());
        };
    Err(Reason::InvalidArgument.because(fault))
}
