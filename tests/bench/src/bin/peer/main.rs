//! The servers that `race` starts: `peer NAME SERVICE PORT [ARGUMENTS]`.
//!
//! Each is written to be as fast as its library allows. The hand-written ones have their framing
//! inline, one send for each receive, and no limits, timeouts or backpressure.

mod bare_mio;
mod bare_uring;
mod on_millpond;
mod on_tokio;
mod runtimes;

use millpond::Backend;
use millpond_bench::serving::{listen, loopback};

/// A receive that is smaller than a client's batch would cost a second send.
const RECEIVE: usize = 128 * 1024;

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let [name, service, port, rest @ ..] = &args[..] else {
        panic!("usage: peer NAME SERVICE PORT")
    };
    let address = loopback(port);
    match (*name, *service) {
        ("mio", "echo") => bare_mio::serve(listen(address), echo_frames),
        ("mio", "lines") => bare_mio::serve(listen(address), echo_lines),
        ("mio", "http") => bare_mio::serve(listen(address), answer_http),
        ("mio", "broadcast") => bare_mio::broadcast(listen(address)),
        ("uring", "echo") => bare_uring::serve(listen(address), false),
        ("uring", "echo-with-address") => bare_uring::serve(listen(address), true),
        ("monoio", "echo") => runtimes::on_monoio(listen(address)),
        ("compio", "echo") => runtimes::on_compio(listen(address)),
        ("ringline", "echo") => runtimes::on_ringline(address),
        ("tokio", service) => on_tokio::serve(address, service, rest),
        ("hyper", "http") => on_tokio::on_hyper(address),
        ("millpond", interface) => on_millpond::serve(address, interface, Backend::Uring),
        ("millpond-mio", interface) => on_millpond::serve(address, interface, Backend::Mio),
        _ => panic!("{name} has no {service}"),
    }
}

/// Frames each whole `u32be` payload of `input` again in `output`, and returns the bytes used.
#[inline]
fn echo_frames(input: &[u8], output: &mut Vec<u8>) -> usize {
    let mut rest = input;
    while let Some((header, body)) = rest.split_first_chunk()
        && let Some((payload, after)) = body.split_at_checked(u32::from_be_bytes(*header) as usize)
    {
        output.extend_from_slice(&(payload.len() as u32).to_be_bytes());
        output.extend_from_slice(payload);
        rest = after;
    }
    input.len() - rest.len()
}

fn echo_lines(input: &[u8], output: &mut Vec<u8>) -> usize {
    memchr::memchr_iter(b'\n', input).fold(0, |start, end| {
        let line = &input[start..end];
        output.extend_from_slice(line.strip_suffix(b"\r").unwrap_or(line));
        output.push(b'\n');
        end + 1
    })
}

fn answer_http(input: &[u8], output: &mut Vec<u8>) -> usize {
    let mut used = 0;
    loop {
        let mut headers = [const { std::mem::MaybeUninit::uninit() }; 32];
        match httparse::Request::new(&mut [])
            .parse_with_uninit_headers(&input[used..], &mut headers)
        {
            Ok(httparse::Status::Complete(size)) => used += size,
            _ => return used,
        }
        output.extend_from_slice(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 13\r\n\r\nHello, world!");
    }
}

/// Runs `answer` on a connection's leftover followed by `fresh`, and keeps what it did not use.
#[inline]
fn reassemble(
    leftover: &mut Vec<u8>,
    fresh: &[u8],
    output: &mut Vec<u8>,
    answer: impl Fn(&[u8], &mut Vec<u8>) -> usize,
) {
    if leftover.is_empty() {
        let used = answer(fresh, output);
        leftover.extend_from_slice(&fresh[used..]);
    } else {
        leftover.extend_from_slice(fresh);
        let used = answer(leftover, output);
        leftover.drain(..used);
    }
}
