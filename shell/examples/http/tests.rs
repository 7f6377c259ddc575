//! The server, byte for byte.

#[path = "../launch/trial.rs"]
mod trial;

use std::io::Write;

use self::trial::{Trial, assert_reads, finish};
use super::{MAX_BODY, Site, settings};

const GET: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const TEXT: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: ";
const BINARY: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: ";

fn site() -> Trial {
    Trial::new(settings(), Site)
}

/// Checks each date, and leaves it out.
fn undated(responses: String) -> String {
    let other = |line: &&str| {
        line.strip_prefix("Date: ").map(|date| httpdate::parse_http_date(date).unwrap()).is_none()
    };
    responses.split("\r\n").filter(other).collect::<Vec<_>>().join("\r\n")
}

fn post(headers: &str) -> String {
    format!("POST /echo HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n")
}

#[test]
fn pipelined_requests_are_answered_in_order_however_they_are_split() {
    let requests = [
        GET,
        "GET /bytes/1000003?x HTTP/1.1\r\nhost: a\r\n\r\n",
        &post(&format!("content-LENGTH: {} ", GET.len())),
        GET,
        "\r\nHEAD /bytes/7 HTTP/1.1\r\nHost: a\r\n\r\n",
        "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n\r\n",
        "GET /missing HTTP/1.1\r\nHost: a\r\n\r\n",
        "HEAD http://a HTTP/1.1\r\nHost: a\r\n\r\n",
    ];
    let expected = [
        &format!("{TEXT}13\r\n\r\nHello, world!"),
        &format!("{TEXT}1000003\r\n\r\n{}012", "0123456789".repeat(100_000)),
        &format!("{BINARY}{}\r\n\r\n{GET}", GET.len()),
        &format!("{TEXT}7\r\n\r\n"),
        "HTTP/1.1 405 Method Not Allowed\r\nAllow: GET, HEAD\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
        &format!("{TEXT}13\r\n\r\n"),
    ];
    let site = site();
    assert!(undated(site.ask(requests.concat())) == expected.concat());
    assert!(undated(site.spell(&requests.concat())) == expected.concat());
}

#[test]
fn the_connection_lasts_only_if_the_client_wants_that() {
    let site = site();
    let old = "GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n";
    for last in
        ["GET /bytes/2 HTTP/1.0", "GET /bytes/2 HTTP/1.1\r\nHost: a\r\nConnection: te, close"]
    {
        let client = site.send(format!("{old}{last}\r\n\r\n{GET}"));
        let expected = format!(
            "{TEXT}13\r\nConnection: keep-alive\r\n\r\nHello, world!{TEXT}2\r\nConnection: close\r\n\r\n01"
        );
        assert_eq!(undated(std::io::read_to_string(client).unwrap()), expected);
    }
}

#[test]
fn a_client_that_expects_continue_is_told_to_send_a_largest_body() {
    let (site, body) = (site(), "x".repeat(MAX_BODY));
    let mut client =
        site.send(post(&format!("Expect: 100-continue\r\nContent-Length: {MAX_BODY}")));
    assert_reads(&mut client, "HTTP/1.1 100 Continue\r\n\r\n");
    client.write_all(body.as_bytes()).unwrap();
    assert!(undated(finish(client)) == format!("{BINARY}{MAX_BODY}\r\n\r\n{body}"));
}

#[test]
fn a_refusal_follows_the_earlier_responses_and_nothing_after_it_is_served() {
    let site = site();
    for (status, request) in [
        (501, post("Transfer-Encoding: chunked")),
        (400, post("Transfer-Encoding: chunked\r\nContent-Length: 0")),
        (400, post("Content-Length: 0\r\nContent-Length: 5")),
        (400, post("Content-Length: 5, 5")),
        (400, post("Content-Length: +5")),
        (400, post("Content-Length: 0x5")),
        (400, post("Content-Length:")),
        (400, post("Content-Length: 18446744073709551616")),
        (400, post("Content-Length : 5")),
        (400, post("A: b\r\n Content-Length: 5")),
        (400, post("A: b\nContent-Length: 5")),
        (400, "GET / HTTP/1.1\nHost: a\r\n\r\n".into()),
        (400, "GET / HTTP/1.1\r\nHost: a\n\r\n".into()),
        (400, "GET / HTTP/1.1\r\nHost: a\r\n\n".into()),
        (400, post("A: b\rContent-Length: 5")),
        (400, post("Host: b")),
        (400, "GET / HTTP/1.1\r\n\r\n".into()),
        (400, "\x16\x03\x01".into()),
        (413, post(&format!("Content-Length: {}", MAX_BODY + 1))),
        (417, post("Expect: a miracle")),
        (431, post(&format!("A: {}", "b".repeat(20_000)))),
        (431, post(&["A: b"; 101].join("\r\n"))),
        (505, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into()),
    ] {
        let answer = site.ask(format!("{GET}{request}{GET}"));
        let (_, refusal) = answer.split_once("Hello, world!").unwrap();
        assert!(refusal.starts_with(&format!("HTTP/1.1 {status} ")), "{request:?}: {refusal}");
        assert!(refusal.ends_with("Connection: close\r\n\r\n"), "{request:?}: {refusal}");
    }
}
