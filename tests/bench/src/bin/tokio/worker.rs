//! Echoes each frame of tokio's codec by way of a worker thread.

use bytes::Bytes;
use millpond_bench::serving::{BATCH, accept, arguments, codec_relay, loopback};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

fn main() {
    let [port] = arguments("PORT");
    let (work, mut queue) = unbounded_channel::<(Bytes, UnboundedSender<Bytes>)>();
    std::thread::spawn(move || {
        let mut batch = Vec::new();
        while queue.blocking_recv_many(&mut batch, BATCH) > 0 {
            batch.drain(..).for_each(|(frame, reply)| drop(reply.send(frame)));
        }
    });
    accept(loopback(&port), 1, |stream| {
        let (work, (reply, replies)) = (work.clone(), unbounded_channel());
        codec_relay(stream, replies, move |frame| drop(work.send((frame, reply.clone()))))
    });
}
