//! Echoes `u32be` frames through tokio-rustls and tokio's codec.

use millpond_bench::serving::{accept, arguments, codec_echo, loopback, tls_acceptor};

fn main() {
    let [port, certificate, key] = arguments("PORT CERTIFICATE KEY");
    let acceptor = tls_acceptor(&certificate, &key);
    accept(loopback(&port), 1, |stream| {
        let handshake = acceptor.accept(stream);
        async move {
            if let Ok((input, output)) = handshake.await.map(tokio::io::split) {
                codec_echo(input, output).await;
            }
        }
    });
}
