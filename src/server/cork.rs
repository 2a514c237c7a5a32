//! Gathers the writes of an HTTP/2 connection, so that a message and its trailers share a packet.
//!
//! h2 flushes after every large DATA frame, and on a fast network each packet costs more than the
//! call it is part of. Here a flush only has the task polled again. h2 begins each poll by reading,
//! and that is when the bytes go out.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What would make it hold more than this goes straight through.
const MAX_HELD_BYTES: usize = 24 << 10;

/// Its owner must keep a read pending for as long as it writes.
pub struct Cork<S> {
    stream: S,
    held: BytesMut,
    is_flushed: bool,
    /// The stream will wake the task when it takes more.
    is_blocked: bool,
}

impl<S: AsyncWrite + Unpin> Cork<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, held: BytesMut::new(), is_flushed: true, is_blocked: false }
    }

    fn poll_release(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        self.is_blocked = true;
        while !self.held.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.held))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.held.advance(written),
            }
        }
        self.held = BytesMut::new();
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        (self.is_flushed, self.is_blocked) = (true, false);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Cork<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if !self.is_flushed {
            let _ = self.poll_release(context)?;
        }
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Cork<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let len = parts.iter().map(|part| part.len()).sum();
        if self.held.len() + len > MAX_HELD_BYTES && !self.held.is_empty() {
            ready!(self.poll_release(context))?;
        }
        self.is_flushed = false;
        if len > MAX_HELD_BYTES {
            return Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        }
        // Room for the trailers too.
        self.held.reserve(len + 64);
        parts.iter().for_each(|part| self.held.extend_from_slice(part));
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if !self.is_flushed && !self.is_blocked {
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_release(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[tokio::test]
async fn every_byte_arrives_in_order_through_a_narrow_stream() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (near, mut far) = tokio::io::duplex(100);
    let mut cork = Cork::new(near);
    let sent: Vec<u8> = (0..200_000u32).map(|count| (count % 251) as u8).collect();
    let send = async {
        let mut rest = &sent[..];
        for len in
            [10, MAX_HELD_BYTES - 10, 1, MAX_HELD_BYTES + 1, 5_000, 5_000].into_iter().cycle()
        {
            let Some(part) = rest.split_off(..len) else { break };
            cork.write_all(part).await.unwrap();
            cork.flush().await.unwrap();
        }
        cork.write_all(rest).await.unwrap();
        cork.read_u8().await.unwrap()
    };
    let receive = async {
        let mut received = vec![0; sent.len()];
        far.read_exact(&mut received).await.unwrap();
        far.write_u8(7).await.unwrap();
        received
    };
    assert_eq!(tokio::join!(send, receive), (7, sent.clone()));
}
