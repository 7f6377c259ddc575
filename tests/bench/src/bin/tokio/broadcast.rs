//! Sends each frame of tokio's codec to every client.

use millpond_bench::serving::{Members, accept, arguments, codec_relay, loopback};

fn main() {
    let [port] = arguments("PORT");
    let members = Members::default();
    accept(loopback(&port), 1, |stream| {
        let members = members.clone();
        codec_relay(stream, members.join(), move |frame| members.send(&frame))
    });
}
