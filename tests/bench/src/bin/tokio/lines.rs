//! Echoes lines through tokio's codec.

use futures_util::StreamExt;
use millpond_bench::serving::{accept, arguments, loopback};
use tokio_util::codec::{FramedRead, FramedWrite, LinesCodec};

fn main() {
    let [port] = arguments("PORT");
    accept(loopback(&port), 1, |mut stream| async move {
        let (input, output) = stream.split();
        let lines = FramedRead::new(input, LinesCodec::new());
        let _ = lines.forward(FramedWrite::new(output, LinesCodec::new())).await;
    });
}
