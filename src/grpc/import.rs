//! `ImportService`.

use bytes::Bytes;
use tonic::{Request, Response};

use super::{
    Api, Reply,
    call::{Call, Replies, ReplySource},
    convert,
};
use crate::{
    broker::Payload,
    model::{End, Message, Name, Pairs, Result},
    proto::{
        self,
        import_service_server::ImportService,
        key_head,
        key_item::{self, Kind},
        stage_request::Target,
    },
    state::{Draft, Export, Head, Item},
};

#[tonic::async_trait]
impl ImportService for Api {
    async fn stage(&self, request: Request<proto::StageRequest>) -> Reply<proto::StageResponse> {
        let (call, proto::StageRequest { key, target, items }) = self.begin(request)?;
        call.check_count(items.len())?;
        let items = items.into_iter().map(item).collect::<Result<Vec<_>>>()?;
        let draft = match target {
            None => None,
            Some(Target::Begin(begin)) => Some(Draft::New(head(begin)?)),
            Some(Target::Draft(number)) => Some(Draft::Numbered(number)),
        };
        let staged = call.run(|txn| match draft {
            Some(draft) => txn.stage(&key, draft, &items),
            None => txn.check_import(&key, &items).map(|_| 0),
        });
        Ok(Response::new(proto::StageResponse { draft: staged.await? }))
    }

    type ExportStream = Replies<proto::ExportResponse>;

    async fn export(&self, request: Request<proto::ExportRequest>) -> Reply<Self::ExportStream> {
        let (call, request) = self.begin(request)?;
        let (head, export) = call.run(|txn| txn.open_export(&request.key, request.draft)).await?;
        Ok(call.stream(proto::ExportResponse { head: Some(head.into()), items: vec![] }, export))
    }

    async fn finish(&self, request: Request<proto::FinishRequest>) -> Reply<proto::FinishResponse> {
        let (call, request) = self.begin(request)?;
        let named = call.run(|txn| txn.finish_import(&request.key, request.draft)).await?;
        Ok(Response::new(proto::FinishResponse { named }))
    }
}

impl ReplySource for Export {
    type Reply = proto::ExportResponse;

    async fn next(&mut self, call: &Call) -> Result<Option<Self::Reply>> {
        let (items, payloads) =
            call.read(|txn| Ok(txn.export(self, call.budget(0, 1_000)))).await?;
        let locations = items.iter().map(|item| match item {
            Item::Element(location) | Item::Entry(_, location) => Some(*location),
            _ => None,
        });
        let payloads = payloads.read_some(locations.collect()).await?;
        let items =
            items.into_iter().zip(payloads).map(|(item, payload)| item_reply(item, payload));
        let items = items.collect::<Result<Vec<_>>>()?;
        Ok((!items.is_empty()).then_some(proto::ExportResponse { head: None, items }))
    }
}

fn head(head: proto::KeyHead) -> Result<Head> {
    Ok(match head.kind {
        None => return convert::invalid("the head has no kind; give one"),
        Some(key_head::Kind::List(list)) => {
            Head::List { in_end: convert::end(list.in_end)?.unwrap_or(End::Left) }
        }
        Some(key_head::Kind::SortedSet(_)) => Head::SortedSet,
        Some(key_head::Kind::Stream(stream)) => Head::Stream {
            last_id: convert::id(&stream.last_id, 0)?,
            entries_added: stream.entries_added,
            max_deleted: convert::id(&stream.max_deleted_id, 0)?,
        },
    })
}

impl From<Head> for proto::KeyHead {
    fn from(head: Head) -> Self {
        let kind = match head {
            Head::List { in_end } => {
                let in_end = if in_end == End::Left { proto::End::Left } else { proto::End::Right };
                key_head::Kind::List(key_head::List { in_end: in_end.into() })
            }
            Head::SortedSet => key_head::Kind::SortedSet(key_head::SortedSet {}),
            Head::Stream { last_id, entries_added, max_deleted } => {
                let (last_id, max_deleted_id) = (last_id.to_text(), max_deleted.to_text());
                key_head::Kind::Stream(key_head::Stream { last_id, entries_added, max_deleted_id })
            }
        };
        Self { kind: Some(kind) }
    }
}

fn item(item: proto::KeyItem) -> Result<Item<Message>> {
    Ok(match item.kind {
        None => return convert::invalid("an item has no kind; give one"),
        Some(Kind::Element(body)) => Item::Element(Message::all(&[body]).remove(0)),
        Some(Kind::Member(it)) => {
            Item::Member { name: Name::new(it.name), score: it.score.unwrap_or_default() }
        }
        Some(Kind::Entry(it)) if it.fields.is_empty() || it.fields.len() % 2 == 1 => {
            return convert::invalid("an entry's fields do not pair up; give names and values");
        }
        Some(Kind::Entry(it)) => {
            Item::Entry(convert::id(&it.id, 0)?, Message::all(&[Pairs(&it.fields)]).remove(0))
        }
        Some(Kind::Group(it)) => Item::Group {
            name: Name::new(it.name),
            after: convert::id(&it.last_delivered_id, 0)?,
            entries_read: it.entries_read,
        },
        Some(Kind::Consumer(it)) => Item::Consumer {
            group: Name::new(it.group),
            name: Name::new(it.name),
            seen_ms: it.seen_ms,
            active_ms: it.active_ms,
        },
        Some(Kind::Pending(it)) => Item::Pending {
            group: Name::new(it.group),
            id: convert::id(&it.id, 0)?,
            consumer: it.consumer.map(Name::new),
            attempts: it.attempts,
            delivered_ms: it.delivered_ms,
        },
    })
}

fn item_reply<M>(item: Item<M>, payload: Option<Payload>) -> Result<proto::KeyItem> {
    let bytes = |name: Name| Bytes::copy_from_slice(&name);
    let message = |id: String| payload.expect("a message has a payload").message(|| id);
    let kind = match item {
        Item::Element(_) => Kind::Element(message("of this list".into())?.into_body()),
        Item::Member { name, score } => {
            Kind::Member(key_item::Member { name: bytes(name), score: Some(score) })
        }
        Item::Entry(id, _) => {
            let message = message(id.to_text())?;
            let fields = message.pairs().flat_map(<[_; 2]>::from).map(Bytes::copy_from_slice);
            Kind::Entry(key_item::Entry { id: id.to_text(), fields: fields.collect() })
        }
        Item::Group { name, after, entries_read } => {
            let (name, last_delivered_id) = (bytes(name), after.to_text());
            Kind::Group(key_item::Group { name, last_delivered_id, entries_read })
        }
        Item::Consumer { group, name, seen_ms, active_ms } => {
            let (group, name) = (bytes(group), bytes(name));
            Kind::Consumer(key_item::Consumer { group, name, seen_ms, active_ms })
        }
        Item::Pending { group, id, consumer, attempts, delivered_ms } => {
            let (group, id, consumer) = (bytes(group), id.to_text(), consumer.map(bytes));
            Kind::Pending(key_item::Pending { group, id, consumer, attempts, delivered_ms })
        }
    };
    Ok(proto::KeyItem { kind: Some(kind) })
}
