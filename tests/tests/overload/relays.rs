//! Tied connections whose peers stop reading.

use std::io;
use std::net::SocketAddr;

use millpond::{Builder, CloseReason, ConnId, Raw};
use millpond_tests::overload::{End, Proxy, text};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::{Link, Signal, connect, eventually, expect, listen, patiently, write};
use crate::control;
use crate::harness::{KIB, MIB, TestServer, millis};
use crate::subject::{Subject, defaults};

cases! {
    with_control:
    #[ignore = "needs 4,800 descriptors"]
    uploads_through_a_proxy_survive_a_pause_of_its_upstream_in_little_memory,
}

cases! {
    a_disconnected_tied_client_that_does_not_read_ends_by_a_deadline,
    an_idle_tied_client_that_does_not_read_ends_by_a_deadline,
    a_tied_client_that_is_closing_can_be_aborted,
}

const UPLOADS: usize = 1200;
const UPLOAD: usize = 640 * KIB;

/// The manual's settings for a proxy.
fn proxy_defaults() -> Builder<End> {
    defaults().framing(Raw).reserve_outbound(5000).messages()
}

async fn uploads_through_a_proxy_survive_a_pause_of_its_upstream_in_little_memory(
    subject: Subject,
) {
    let (upstream, resume) = (listen(Link::Narrow), Signal::default());
    let to = upstream.local_addr().unwrap();
    let control = move |client| control::proxy(client, to);
    let server = subject.start(proxy_defaults(), Proxy(to.to_string()), control);
    let (mut clients, mut upstreams) = (JoinSet::new(), JoinSet::new());
    for client in 0..UPLOADS {
        clients.spawn(upload(server.address(), client));
    }
    for _ in 0..UPLOADS {
        let (stream, _) = patiently("an accept", upstream.accept()).await.unwrap();
        upstreams.spawn(receive(stream, resume.clone()));
    }
    sleep(millis(3000)).await;
    resume.raise();
    server.assert_unharmed(&clients.join_all().await);
    upstreams.join_all().await.into_iter().for_each(Result::unwrap);
    server.assert_no_memory_wait_and_peak_under(96);
}

async fn upload(proxy: SocketAddr, client: usize) -> io::Result<()> {
    let mut stream = connect(proxy, Link::Buffered).await;
    // The kernel would otherwise hold most of every upload, and could run short itself.
    socket2::SockRef::from(&stream).set_send_buffer_size(16 * KIB)?;
    stream.write_u16(client as u16).await?;
    for piece in text(client, UPLOAD).chunks(64 * KIB) {
        write(&mut stream, piece).await?;
    }
    expect(&mut stream, b"ok").await
}

async fn receive(mut stream: TcpStream, resume: Signal) -> io::Result<()> {
    resume.wait().await;
    let client = patiently("a read", stream.read_u16()).await?;
    for piece in text(client.into(), UPLOAD).chunks(64 * KIB) {
        expect(&mut stream, piece).await?;
    }
    write(&mut stream, b"ok").await
}

/// A proxy with output for a client that does not read. Both peers stay connected.
struct Blocked {
    client: TcpStream,
    _upstream: TcpStream,
    id: ConnId,
    server: TestServer<End>,
}

impl Blocked {
    async fn new(subject: Subject, builder: Builder<End>) -> Self {
        let listener = listen(Link::Fast);
        let server = subject.serve(builder, |_| Proxy(listener.local_addr().unwrap().to_string()));
        let client = connect(server.address(), Link::Narrow).await;
        let (mut upstream, _) = patiently("the accept", listener.accept()).await.unwrap();
        let id = server.opens(1)[0];
        let is_behind = || {
            let metrics = server.handle.metrics();
            metrics.received_bytes > metrics.sent_bytes
        };
        for _ in 0..200 {
            match timeout(millis(300), upstream.write_all(text(0, MIB))).await {
                Ok(Ok(())) => {}
                Err(_) if !is_behind() => {}
                // A short idle timeout can end the pair before the stall is noticed here.
                Err(_) | Ok(Err(_)) => return Self { client, _upstream: upstream, id, server },
            }
        }
        panic!("the proxy never stopped reading");
    }

    async fn wait_for_free_slots(&self) {
        eventually("both slots are free", || self.server.handle.metrics().slots.used == 0).await;
    }

    /// Waits until both slots are free, checks that the client sees a reset, and returns its reason.
    async fn end(mut self) -> CloseReason {
        self.wait_for_free_slots().await;
        let ending = patiently("a read", self.client.read_to_end(&mut Vec::new())).await;
        assert_eq!(ending.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
        self.server.close_reason(self.id)
    }
}

/// The default deadlines take minutes. The same cases in virtual time use them.
fn short_deadlines() -> Builder<End> {
    proxy_defaults().write_timeout(millis(1000)).linger(millis(500))
}

async fn a_disconnected_tied_client_that_does_not_read_ends_by_a_deadline(subject: Subject) {
    let blocked = Blocked::new(subject, short_deadlines()).await;
    blocked.server.handle.disconnect(blocked.id).unwrap();
    assert!(!blocked.end().await.is_clean());
}

async fn an_idle_tied_client_that_does_not_read_ends_by_a_deadline(subject: Subject) {
    let blocked = Blocked::new(subject, short_deadlines().idle_timeout(millis(2000))).await;
    // On a busy machine the timeout could pass before any output waits, so the end need not be a reset.
    blocked.wait_for_free_slots().await;
}

async fn a_tied_client_that_is_closing_can_be_aborted(subject: Subject) {
    let blocked = Blocked::new(subject, proxy_defaults().linger(millis(500))).await;
    let handle = &blocked.server.handle;
    handle.disconnect(blocked.id).unwrap();
    eventually("it is closing", || handle.connections().all(|conn| conn != blocked.id)).await;
    assert_eq!(handle.force_disconnect(blocked.id), Ok(()));
    assert_eq!(blocked.end().await, CloseReason::Aborted);
}
