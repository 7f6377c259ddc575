//! The server, byte for byte.

#[path = "../launch/trial.rs"]
mod trial;

use std::io::Write;

use self::trial::{Trial, assert_reads, finish};
use super::{Store, settings};

fn store() -> Trial {
    Trial::new(settings(), Store::default())
}

fn array(items: &[&str]) -> String {
    let strings = items.iter().map(|item| format!("${}\r\n{item}\r\n", item.len()));
    format!("*{}\r\n{}", items.len(), strings.collect::<String>())
}

#[test]
fn commands_work_as_arrays_and_inline_however_they_are_split() {
    let not_a_number = "-ERR value is not an integer or out of range\r\n";
    let script = [
        ("PING\r\n", "+PONG\r\n"),
        ("\r\n*0\r\n", ""),
        ("  echo \t hi \n", "$2\r\nhi\r\n"),
        (&array(&["GET", "k"]), "$-1\r\n"),
        (&array(&["sEt", "k", "two\r\nlines"]), "+OK\r\n"),
        (&array(&["get", "k"]), "$10\r\ntwo\r\nlines\r\n"),
        ("INCR k\r\n", not_a_number),
        (&array(&["SET", "k", ""]), "+OK\r\n"),
        ("GET k\r\n", "$0\r\n\r\n"),
        ("INCR n\r\nINCR n\r\nGET n\r\n", ":1\r\n:2\r\n$1\r\n2\r\n"),
        ("SET n 9223372036854775807\r\nINCR n\r\n", &format!("+OK\r\n{not_a_number}")),
        ("DEL k missing n n\r\n", ":2\r\n"),
        ("GET\r\n", "-ERR wrong number of arguments for 'get' command\r\n"),
        ("SET k v EX 1\r\n", "-ERR options of SET are not supported\r\n"),
        (&array(&["a\r\n+OK"]), "-ERR unknown command 'a\\r\\n+OK'\r\n"),
    ];
    let (input, expected): (String, String) = script.into_iter().unzip();
    let store = store();
    assert_eq!(store.ask(&input), expected);
    assert_eq!(store.spell(&input), expected);
    assert_eq!(store.ask("QUIT\r\nPING\r\n"), "+OK\r\n");
}

#[test]
fn a_value_of_almost_a_mebibyte_comes_back() {
    let value = "v".repeat(1024 * 1024 - 40);
    let answer = store().ask(array(&["SET", "k", &value]) + "GET k\r\n");
    assert!(answer == format!("+OK\r\n${}\r\n{value}\r\n", value.len()));
}

#[test]
fn a_message_reaches_the_current_subscribers_of_its_channel() {
    let confirmed = |action: &str, name, count| {
        format!("*3\r\n${}\r\n{action}\r\n$1\r\n{name}\r\n:{count}\r\n", action.len())
    };
    let store = store();
    let (mut both, mut one) = (store.send("SUBSCRIBE a b a\r\n"), store.send("SUBSCRIBE a\r\n"));
    for (name, count) in [('a', 1), ('b', 2), ('a', 2)] {
        assert_reads(&mut both, &confirmed("subscribe", name, count));
    }
    assert_reads(&mut one, &confirmed("subscribe", 'a', 1));

    assert_eq!(store.ask("PUBLISH b x\r\nPUBLISH a y\r\nPUBLISH c z\r\n"), ":1\r\n:2\r\n:0\r\n");
    assert_reads(&mut both, &(array(&["message", "b", "x"]) + &array(&["message", "a", "y"])));
    assert_reads(&mut one, &array(&["message", "a", "y"]));

    both.write_all(b"PING\r\nUNSUBSCRIBE\r\nPUBLISH a w\r\n").unwrap();
    let left = confirmed("unsubscribe", 'a', 1) + &confirmed("unsubscribe", 'b', 0);
    assert_eq!(finish(both), array(&["pong", ""]) + &left + ":1\r\n");
    assert_reads(&mut one, &array(&["message", "a", "w"]));
}

#[test]
fn a_protocol_error_is_named_and_ends_the_connection() {
    let store = store();
    for (input, why) in [
        ("*1\r\n$2000000\r\n", "larger than the largest"),
        ("*1\r\n$-1\r\n", "not a number"),
        ("*99999999999999999999\r\n", "not a number"),
        ("*1\r\n:1\r\n", "array of strings"),
        ("*1\r\n$1\r\nab\r\n", "longer than its length"),
        ("SET k \"a b\"\r\n", "quotes"),
        (&"x".repeat(70_000), "too long"),
    ] {
        let answer = store.ask(format!("PING\r\n{input}PING\r\n"));
        let error = answer.strip_prefix("+PONG\r\n-ERR Protocol error: ").unwrap();
        assert!(error.contains(why) && error.lines().count() == 1, "{answer}");
    }
}

#[test]
fn the_body_of_an_http_request_is_not_run() {
    let store = store();
    for start in
        ["POST / HTTP/1.1", "PUT / HTTP/1.1\r\nHost: localhost", "GET / HTTP/1.1\r\nhost: x"]
    {
        let answer = store.ask(format!("{start}\r\nContent-Length: 9\r\n\r\nSET k v\r\n"));
        assert!(answer.contains("HTTP request") && !answer.contains("+OK"), "{answer}");
        assert_eq!(store.ask("GET k\r\n"), "$-1\r\n");
    }
}
