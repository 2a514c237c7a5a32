//! The dead-letter calls of `DeliveryService`.

use super::{call::Call, convert};
use crate::{
    model::{End, Position, Result},
    proto,
    state::Selection,
};

pub async fn list(call: Call, request: proto::ListDeadRequest) -> Result<proto::ListDeadResponse> {
    let (source, budget) =
        (convert::source(request.source.as_ref())?, call.budget(request.max, 100));
    let span = convert::page(&request.page_token, End::Left)?;
    let ((page, more), payloads) = call.read(|txn| txn.list_dead(&source, span, budget)).await?;
    let next_page_token = convert::next_page_token(page.last().map(|letter| letter.position), more);
    let letters = convert::with_payloads(page, payloads, |letter| letter.payload).await?.map(
        |(letter, payload)| {
            let message = payload.sound().map(|message| convert::message(message, request.as_text));
            proto::DeadLetter {
                id: letter.id.to_text(),
                damaged: message.is_none(),
                message,
                attempts: letter.note.attempts,
                reason: letter.note.reason.clone(),
                died_at: convert::timestamp(letter.note.died_ms),
            }
        },
    );
    Ok(proto::ListDeadResponse { letters: letters.collect(), next_page_token })
}

/// An empty list of ids never means all of them.
fn selection<'a>(call: &Call, ids: &'a [String], all: bool) -> Result<Selection<'a>> {
    call.check_count(ids.len())?;
    match (ids, all) {
        ([], true) => Ok(Selection::Span(Position::ALL)),
        ([_, ..], false) => Ok(Selection::Ids(ids)),
        _ => convert::invalid("the request must say which dead letters; give either ids or all"),
    }
}

pub async fn redrive(call: Call, request: proto::RedriveRequest) -> Result<proto::RedriveResponse> {
    let (source, selection) =
        (convert::source(request.source.as_ref())?, selection(&call, &request.ids, request.all)?);
    Ok(proto::RedriveResponse {
        redriven: call.broker.redrive(&call.rights, &source, selection).await?,
    })
}

pub async fn purge(
    call: Call,
    request: proto::PurgeDeadRequest,
) -> Result<proto::PurgeDeadResponse> {
    let (source, selection) =
        (convert::source(request.source.as_ref())?, selection(&call, &request.ids, request.all)?);
    Ok(proto::PurgeDeadResponse {
        purged: call.run(|txn| txn.purge_dead(&source, selection)).await?,
    })
}
