//! The ceiling for gRPC: a tonic server that only checksums, writes and syncs.
//!
//! It commits in groups, over blocks that are already written, and its replies carry no ids.

use std::{
    collections::HashMap, convert::Infallible, fs::File, future::ready, os::unix::fs::FileExt,
    path::Path, sync::Arc, thread,
};

use anyhow::Result;
use futures_util::TryStreamExt;
use parking_lot::{Condvar, Mutex};
use stowq::{cli::bench::Content, proto::*};
use tokio::sync::oneshot;
use tonic::{
    Request, Response, Status, Streaming,
    codegen::http,
    server::Grpc,
    transport::{Server, server::TcpIncoming},
};
use tonic_prost::ProstCodec;
use tower::service_fn;

const FILE_BYTES: u64 = 32 << 20;

#[derive(Default)]
struct Log {
    open: Mutex<Frame>,
    filled: Condvar,
    lengths: Mutex<HashMap<String, u64>>,
}

#[derive(Default)]
struct Frame {
    bytes: Vec<u8>,
    waiters: Vec<oneshot::Sender<()>>,
}

impl Log {
    async fn append(&self, request: AppendRequest) -> Result<AppendResponse, Status> {
        let (waiter, synced) = oneshot::channel();
        {
            let mut frame = self.open.lock();
            for body in request.messages.iter().map(Content::body) {
                frame.bytes.extend_from_slice(&crc32fast::hash(body).to_le_bytes());
                frame.bytes.extend_from_slice(body);
            }
            frame.waiters.push(waiter);
        }
        self.filled.notify_one();
        synced.await.map_err(|_| Status::internal("the write failed"))?;
        *self.lengths.lock().entry(request.key).or_default() += request.messages.len() as u64;
        Ok(AppendResponse::default())
    }

    async fn pipeline(
        self: Arc<Self>,
        request: PipelineRequest,
    ) -> Result<PipelineResponse, Status> {
        let mut results = Vec::new();
        for operation in request.operations {
            let Some(operation::Request::Append(request)) = operation.request else {
                return Err(Status::unimplemented("it only appends"));
            };
            let response = operation_result::Response::Append(self.append(request).await?);
            results.push(OperationResult { response: Some(response) });
        }
        Ok(PipelineResponse { results })
    }

    fn list_keys(&self, key: String) -> ListKeysResponse {
        let length = self.lengths.lock().get(&key).copied().unwrap_or(0);
        let keys = vec![KeySummary { key, length, r#type: KeyType::Stream.into() }];
        ListKeysResponse { keys, next_page_token: String::new() }
    }

    fn write(&self, file: &File) -> Result<()> {
        let (mut frame, mut offset) = (Frame::default(), 0);
        loop {
            let mut open = self.open.lock();
            self.filled.wait_while(&mut open, |open| open.waiters.is_empty());
            std::mem::swap(&mut *open, &mut frame);
            drop(open);
            if offset + frame.bytes.len() as u64 > FILE_BYTES {
                offset = 0;
            }
            file.write_all_at(&frame.bytes, offset)?;
            file.sync_data()?;
            offset += frame.bytes.len() as u64;
            frame.bytes.clear();
            for waiter in frame.waiters.drain(..) {
                let _ = waiter.send(());
            }
        }
    }

    async fn route(
        self: Arc<Self>,
        call: http::Request<tonic::body::Body>,
    ) -> http::Response<tonic::body::Body> {
        match call.uri().path() {
            "/stowq.v1.StreamService/Append" => {
                let append = |request: Request<_>| async {
                    self.append(request.into_inner()).await.map(Response::new)
                };
                let mut grpc = Grpc::new(ProstCodec::default());
                grpc.unary(service_fn(append), call).await
            }
            "/stowq.v1.BatchService/Pipeline" => {
                let pipeline = |requests: Request<Streaming<_>>| {
                    let log = self.clone();
                    let replies =
                        requests.into_inner().and_then(move |it| log.clone().pipeline(it));
                    ready(Ok(Response::new(replies)))
                };
                Grpc::new(ProstCodec::default()).streaming(service_fn(pipeline), call).await
            }
            "/stowq.v1.AdminService/ListKeys" => {
                let list = |request: Request<ListKeysRequest>| {
                    ready(Ok(Response::new(self.list_keys(request.into_inner().pattern))))
                };
                Grpc::new(ProstCodec::default()).unary(service_fn(list), call).await
            }
            _ => Status::unimplemented("it only appends").into_http(),
        }
    }
}

#[tokio::main]
pub async fn serve(dir: &Path) -> Result<()> {
    let file = File::create(dir.join("log"))?;
    for offset in (0..FILE_BYTES).step_by(4096) {
        file.write_all_at(&[0; 4096], offset)?;
    }
    file.sync_all()?;
    let log = Arc::new(Log::default());
    let writer = log.clone();
    thread::spawn(move || {
        eprintln!("the writer stopped: {:?}", writer.write(&file));
        std::process::exit(1)
    });

    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    println!("bare ready grpc={}", incoming.local_addr()?);
    let service = service_fn(move |call| {
        let reply = log.clone().route(call);
        async { Ok::<_, Infallible>(reply.await) }
    });
    Server::builder()
        .initial_connection_window_size(1 << 30)
        .initial_stream_window_size(8 << 20)
        .max_frame_size(1 << 20)
        .serve_with_incoming(service, incoming)
        .await?;
    Ok(())
}
