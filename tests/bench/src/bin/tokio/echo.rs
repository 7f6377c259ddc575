//! Echoes `u32be` frames through tokio's codec.

use millpond_bench::serving::{accept, arguments, codec_echo, loopback};

fn main() {
    let [port, threads] = arguments("PORT THREADS");
    accept(loopback(&port), threads.parse().unwrap(), |mut stream| async move {
        let (input, output) = stream.split();
        codec_echo(input, output).await;
    });
}
