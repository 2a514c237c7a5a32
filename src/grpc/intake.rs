//! Reads a call's requests on their way to being decoded, and refuses or delays what does not fit.

use std::{future::poll_fn, sync::Arc};

use axum::http::Uri;
use bytes::Bytes;
use bytesize::ByteSize;
use hyper::body::{Body, Incoming};
use tonic::Status;

use super::{
    census::{Census, Method},
    guard::{Admitted, PREFIX_BYTES, STREAM_WINDOW_BYTES},
};
use crate::{
    broker::gate::{Hold, LARGE_BYTES, SMALL_BYTES},
    model::{Limits, Reason, Result},
};

/// No request of up to this size decodes to much more than a small one may take.
const UNCOUNTED_BYTES: usize = 512;

pub struct Intake {
    body: Incoming,
    uri: Uri,
    call: Arc<Admitted>,
    limits: Limits,
    /// Received and not yet passed on.
    buffered: Bytes,
    /// The size of the present request, and how much of it and its prefix is still to be passed on.
    len: usize,
    left: usize,
    census: Option<Census>,
    /// Set unless the request is small, both as it came and decoded.
    hold: Option<Hold>,
    /// The decoder's buffer keeps the size of the largest request for as long as the call lasts.
    kept_bytes: usize,
}

impl Intake {
    pub fn new(body: Incoming, uri: Uri, call: Arc<Admitted>, limits: Limits) -> Self {
        let (buffered, census, hold) = Default::default();
        Self { body, uri, call, limits, buffered, len: 0, left: 0, census, hold, kept_bytes: 0 }
    }

    pub fn into_body(self) -> axum::body::Body {
        axum::body::Body::from_stream(futures_util::stream::try_unfold(self, async |mut intake| {
            Ok::<_, Status>(intake.next().await?.map(|bytes| (bytes, intake)))
        }))
    }

    /// The next piece, which never reaches past the end of a request.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let is_between = self.left == 0;
        if is_between {
            self.rest();
        }
        while self.buffered.len() < if is_between { PREFIX_BYTES } else { 1 } {
            let frame = tokio::select! {
                biased;
                frame = poll_fn(|context| std::pin::Pin::new(&mut self.body).poll_frame(context)) => frame,
                revoked = self.call.revoked() => return Err(revoked.into()),
            };
            let Some(frame) = frame else { return Ok(None) };
            let data = frame.map_err(|error| Status::from_error(error.into()))?.into_data();
            self.buffered = match (&*self.buffered, data.unwrap_or_default()) {
                ([], data) => data,
                (start, data) => [start, &data].concat().into(),
            };
        }
        if is_between {
            self.begin().await?;
        }
        let piece = self.buffered.split_to(self.left.min(self.buffered.len()));
        self.left -= piece.len();
        if self.census.is_some() {
            self.count(&piece).await?;
        }
        Ok(Some(piece))
    }

    async fn begin(&mut self) -> Result<()> {
        let [_compressed, len @ ..] =
            *self.buffered.first_chunk::<PREFIX_BYTES>().expect("it came");
        self.call.grant.as_ref().map_or(Ok(()), |grant| grant.check())?;
        self.len = u32::from_be_bytes(len) as usize;
        self.left = PREFIX_BYTES + self.len;
        let method = (self.len > UNCOUNTED_BYTES).then(|| Method::find(self.uri.path()));
        let limit =
            if matches!(method, Some(None)) { SMALL_BYTES } else { self.limits.request_bytes };
        if self.len > limit {
            return Err(Reason::LimitExceeded.because(format!(
                "the request has {} bytes and the limit is {}; split it or raise --max-request",
                self.len,
                ByteSize(limit as u64)
            )));
        }
        if let Some(method) = method.flatten() {
            self.census = Some(Census::new(method, PREFIX_BYTES));
            if method.streams_requests && self.len > LARGE_BYTES {
                self.kept_bytes = self.kept_bytes.max(self.len);
            }
            if self.len > SMALL_BYTES {
                self.hold_anew(self.len, self.len.min(STREAM_WINDOW_BYTES)).await?;
            }
        }
        Ok(())
    }

    /// Waits for room for the decoder's buffer, for copies of its texts, and for `decoded_bytes`.
    async fn hold_anew(&mut self, decoded_bytes: usize, arrived_bytes: usize) -> Result<()> {
        let bytes = self.kept_bytes.max(self.len) + self.len + decoded_bytes;
        self.hold = None;
        self.hold = Some(self.call.tab.peer.hold_request(bytes, arrived_bytes).await?);
        Ok(())
    }

    async fn count(&mut self, piece: &[u8]) -> Result<()> {
        let Some(census) = &mut self.census else { return Ok(()) };
        census.feed(piece, &self.limits)?;
        if self.left == 0 && census.decoded_bytes() > self.len.max(2 * SMALL_BYTES) {
            let decoded_bytes = census.decoded_bytes();
            self.hold_anew(decoded_bytes, self.len).await?;
        }
        self.census.take_if(|_| self.left == 0);
        let Some(hold) = &mut self.hold else { return Ok(()) };
        if self.left == 0 {
            hold.unwatch();
        } else if self.left / LARGE_BYTES != (self.left + piece.len()) / LARGE_BYTES {
            // Each further mebibyte shows that the client has not stalled.
            hold.watch(&self.call.tab.peer);
        }
        Ok(())
    }

    /// Passes on or gives up the room of the request before.
    fn rest(&mut self) {
        let Some(mut hold) = self.hold.take() else { return };
        if self.kept_bytes > 0 {
            hold.resize(self.kept_bytes);
            hold.watch(&self.call.tab.peer);
            self.hold = Some(hold);
        } else if Method::find(self.uri.path()).is_some_and(|method| !method.streams_requests) {
            *self.call.request.lock() = Some(hold);
        }
    }
}
