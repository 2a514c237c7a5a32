//! `MULTI` blocks. One is a single transaction in the log, so a crash keeps all of it or none.

use super::prelude::*;
use crate::resp::session::Queue;

/// The most keys that one connection may watch.
const MAX_WATCHED: usize = 10_000;

pub fn begin(session: &mut Session, call: &mut Call) -> Outcome {
    if session.queue.is_some() {
        return refuse("ERR MULTI calls can not be nested");
    }
    session.queue = Some(Queue::default());
    call.out.ok();
    Ok(())
}

pub fn execute(session: &mut Session, visit: &mut Visit, call: &mut Call) -> Outcome {
    let queue = session.queue.take().ok_or(Refusal::new("ERR EXEC without MULTI"))?;
    let has_changed = visit.unwatch(&mut session.watched);
    if queue.is_spoiled {
        return refuse("EXECABORT Transaction discarded because of previous errors.");
    }
    if has_changed {
        call.out.null_array();
        return Ok(());
    }
    call.out.array(queue.requests.len());
    for request in queue.requests.from(0) {
        session.run_request(Some(visit), request, None, call.out);
    }
    Ok(())
}

pub fn discard(session: &mut Session, visit: &mut Visit, call: &mut Call) -> Outcome {
    session.queue.take().ok_or(Refusal::new("ERR DISCARD without MULTI"))?;
    unwatch(session, visit, call)
}

pub fn watch(session: &mut Session, visit: &mut Visit, call: &mut Call) -> Outcome {
    if session.queue.is_some() {
        return refuse("ERR WATCH inside MULTI is not allowed");
    }
    if session.watched.len() + call.args.len() > MAX_WATCHED {
        return refuse(format!(
            "LIMIT_EXCEEDED a connection may watch {MAX_WATCHED} keys; watch fewer"
        ));
    }
    visit.watch(&mut session.watched, &call.args.collect::<Vec<_>>())?;
    call.out.ok();
    Ok(())
}

pub fn unwatch(session: &mut Session, visit: &mut Visit, call: &mut Call) -> Outcome {
    visit.unwatch(&mut session.watched);
    call.out.ok();
    Ok(())
}
