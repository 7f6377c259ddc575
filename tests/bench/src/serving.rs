//! What the peers' programs share.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

/// The most items that are taken from a channel at once.
pub const BATCH: usize = 4096;

/// The clients of a broadcast server on tokio.
#[derive(Clone, Default)]
pub struct Members(Arc<Mutex<Vec<UnboundedSender<Bytes>>>>);

impl Members {
    pub fn join(&self) -> UnboundedReceiver<Bytes> {
        let (member, frames) = unbounded_channel();
        self.0.lock().unwrap().push(member);
        frames
    }

    pub fn send(&self, bytes: &Bytes) {
        self.0.lock().unwrap().retain(|member| member.send(bytes.clone()).is_ok());
    }
}

/// The program's arguments, of which there must be `N`.
pub fn arguments<const N: usize>(usage: &str) -> [String; N] {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    arguments.try_into().unwrap_or_else(|_| panic!("the arguments are {usage}"))
}

pub fn loopback(port: &str) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port.parse().unwrap()).into()
}

/// Accepted sockets inherit `TCP_NODELAY`, which saves each peer a system call.
pub fn listen(address: SocketAddr) -> std::net::TcpListener {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_tcp_nodelay(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket.listen(65_535).unwrap();
    socket.into()
}

/// Runs a tokio task for each client. With one thread, the runtime is the current-thread one.
pub fn accept<F: Future<Output = ()> + Send + 'static>(
    address: SocketAddr,
    threads: usize,
    serve: impl Fn(TcpStream) -> F,
) {
    let listener = listen(address);
    listener.set_nonblocking(true).unwrap();
    let mut builder =
        if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads).enable_io().build().unwrap().block_on(async {
        let listener = TcpListener::from_std(listener).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
}

/// Takes the paths of two PEM files.
pub fn tls_acceptor(certificate: &str, key: &str) -> TlsAcceptor {
    let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
    #[allow(deprecated, reason = "it is the provider that millpond uses")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap());
    Arc::new(config.unwrap()).into()
}

/// Echoes through tokio's codec. Forwarding a stream to a sink coalesces the writes.
pub async fn codec_echo(input: impl AsyncRead, output: impl AsyncWrite) {
    let frames = FramedRead::new(input, LengthDelimitedCodec::new()).map_ok(BytesMut::freeze);
    let _ = frames.forward(FramedWrite::new(output, LengthDelimitedCodec::new())).await;
}

/// Gives each frame of tokio's codec to `on_frame`, and writes what comes from `replies` in batches.
pub async fn codec_relay(
    mut stream: TcpStream,
    mut replies: UnboundedReceiver<Bytes>,
    mut on_frame: impl FnMut(Bytes),
) {
    let (input, output) = stream.split();
    let read = async {
        let mut frames = FramedRead::new(input, LengthDelimitedCodec::new());
        while let Some(Ok(frame)) = frames.next().await {
            on_frame(frame.freeze());
        }
    };
    let write = async {
        let (mut sink, mut batch) =
            (FramedWrite::new(output, LengthDelimitedCodec::new()), Vec::new());
        while replies.recv_many(&mut batch, BATCH).await > 0 {
            for frame in batch.drain(..) {
                sink.feed(frame).await?;
            }
            SinkExt::<Bytes>::flush(&mut sink).await?;
        }
        std::io::Result::Ok(())
    };
    tokio::select! { () = read => {}, _ = write => {} }
}
