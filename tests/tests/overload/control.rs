//! Plain tokio servers, which show that each case asks only for what is usual.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use millpond_tests::overload::Count;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::client::{Link, Signal, listen};

/// A server on two threads of its own, until it is dropped.
pub struct Control {
    pub address: SocketAddr,
    runtime: Option<Runtime>,
}

impl Control {
    pub fn start<F: Future<Output = io::Result<()>> + Send + 'static>(
        serve: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let listener = {
            let _context = runtime.enter();
            listen(Link::Fast)
        };
        let address = listener.local_addr().unwrap();
        runtime.spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                stream.set_nodelay(true).unwrap();
                tokio::spawn(serve(stream));
            }
        });
        Self { address, runtime: Some(runtime) }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // A plain drop blocks, which the clients' runtime forbids.
        self.runtime.take().unwrap().shutdown_background();
    }
}

/// Echoes lines. After `pause`, it reads no more until `resume`.
pub async fn echo(stream: TcpStream, resume: Signal) -> io::Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
    while stream.read_until(b'\n', &mut line).await? > 0 {
        stream.write_all(&line).await?;
        if line == b"pause\n" {
            resume.wait().await;
        }
        line.clear();
    }
    Ok(())
}

pub async fn proxy(mut client: TcpStream, to: SocketAddr) -> io::Result<()> {
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(to).await?).await.map(drop)
}

/// [`millpond_tests::overload::Chat`], with a channel for each member.
#[derive(Clone)]
pub struct Chat {
    members: Arc<Mutex<Vec<UnboundedSender<String>>>>,
    pongs: Count,
}

impl Chat {
    pub fn new(pongs: Count) -> Self {
        Self { members: Arc::default(), pongs }
    }

    pub async fn serve(self, mut stream: TcpStream) -> io::Result<()> {
        let ((input, mut output), (member, mut queue)) = (stream.split(), unbounded_channel());
        let (mut lines, mut joined) = (BufReader::new(input).lines(), false);
        let read = async {
            while let Some(line) = lines.next_line().await? {
                match line.as_str() {
                    "join" => {
                        joined = true;
                        let mut members = self.members.lock().unwrap();
                        member.send(line + "\n").unwrap();
                        members.push(member.clone());
                    }
                    "pong" => _ = self.pongs.increment(),
                    _ => self.broadcast(line + "\n"),
                }
            }
            Ok(())
        };
        let write = async {
            while let Some(line) = queue.recv().await {
                output.write_all(line.as_bytes()).await?;
            }
            Ok(())
        };
        let result = tokio::select! { result = read => result, result = write => result };
        if joined {
            self.broadcast("left\n".into());
        }
        result
    }

    fn broadcast(&self, line: String) {
        self.members.lock().unwrap().retain(|member| member.send(line.clone()).is_ok());
    }
}
