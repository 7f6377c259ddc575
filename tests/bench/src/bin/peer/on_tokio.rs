//! Servers on tokio with the framing written by hand, and hyper. Those on tokio's codecs are
//! programs of their own, in `bin/tokio`.

use std::io;
use std::net::SocketAddr;

use bytes::Bytes;
use millpond_bench::serving::{BATCH, Members, accept, tls_acceptor};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::{RECEIVE, answer_http, echo_frames, echo_lines};

pub fn serve(address: SocketAddr, service: &str, arguments: &[&str]) {
    match (service, arguments) {
        ("echo", [threads]) => {
            accept(address, threads.parse().unwrap(), |stream| respond(stream, echo_frames));
        }
        ("lines", []) => accept(address, 1, |stream| respond(stream, echo_lines)),
        ("http", []) => accept(address, 1, |stream| respond(stream, answer_http)),
        ("tls", [certificate, key]) => {
            let acceptor = tls_acceptor(certificate, key);
            accept(address, 1, |stream| {
                let handshake = acceptor.accept(stream);
                async move {
                    if let Ok(stream) = handshake.await {
                        respond(stream, echo_frames).await;
                    }
                }
            });
        }
        ("worker", []) => through_worker(address),
        ("broadcast", []) => {
            let members = Members::default();
            accept(address, 1, |stream| broadcast(stream, members.clone()));
        }
        _ => panic!("tokio has no {service}"),
    }
}

pub fn on_hyper(address: SocketAddr) {
    accept(address, 1, |stream| async move {
        let hello = hyper::service::service_fn(|_| async {
            hyper::Response::builder()
                .header(
                    hyper::header::CONTENT_TYPE,
                    const { hyper::header::HeaderValue::from_static("text/plain") },
                )
                .body(http_body_util::Full::new(Bytes::from_static(b"Hello, world!")))
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        let _ = server
            .pipeline_flush(true)
            .serve_connection(hyper_util::rt::TokioIo::new(stream), hello)
            .await;
    });
}

/// One connection's input that is not yet answered, and its replies that are not yet written.
#[derive(Default)]
struct Buffers {
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Buffers {
    /// Returns whether the input goes on.
    async fn read(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> bool {
        self.input.reserve(RECEIVE);
        matches!(stream.read_buf(&mut self.input).await, Ok(1..))
    }

    #[inline]
    fn answer(&mut self, answer: impl Fn(&[u8], &mut Vec<u8>) -> usize) {
        let used = answer(&self.input, &mut self.output);
        self.input.drain(..used);
    }

    async fn write(&mut self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(&self.output).await?;
        self.output.clear();
        stream.flush().await
    }
}

async fn respond(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(&[u8], &mut Vec<u8>) -> usize + Copy,
) {
    let mut buffers = Buffers::default();
    while buffers.read(&mut stream).await {
        buffers.answer(answer);
        if buffers.write(&mut stream).await.is_err() {
            return;
        }
    }
}

/// A connection's buffers go to the worker and back, once for each read.
fn through_worker(address: SocketAddr) {
    let (work, mut queue) = unbounded_channel::<(Buffers, UnboundedSender<Buffers>)>();
    std::thread::spawn(move || {
        let mut batch = Vec::new();
        while queue.blocking_recv_many(&mut batch, BATCH) > 0 {
            for (mut buffers, reply) in batch.drain(..) {
                buffers.answer(echo_frames);
                let _ = reply.send(buffers);
            }
        }
    });
    accept(address, 1, |mut stream| {
        let (work, (reply, mut replies)) = (work.clone(), unbounded_channel());
        async move {
            let mut buffers = Buffers::default();
            while buffers.read(&mut stream).await && work.send((buffers, reply.clone())).is_ok() {
                buffers = replies.recv().await.expect("this task holds a sender");
                if buffers.write(&mut stream).await.is_err() {
                    return;
                }
            }
        }
    });
}

/// The frames of one read are framed once, and shared by all members.
async fn broadcast(mut stream: TcpStream, members: Members) {
    let ((mut input, mut output), mut frames) = (stream.split(), members.join());
    let read = async {
        let mut buffers = Buffers::default();
        while buffers.read(&mut input).await {
            buffers.answer(echo_frames);
            members.send(&std::mem::take(&mut buffers.output).into());
        }
    };
    let write = async {
        let (mut buffers, mut batch) = (Buffers::default(), Vec::new());
        while frames.recv_many(&mut batch, BATCH).await > 0 {
            batch.drain(..).for_each(|frames| buffers.output.extend_from_slice(&frames));
            buffers.write(&mut output).await?;
        }
        io::Result::Ok(())
    };
    tokio::select! { () = read => {}, _ = write => {} }
}
