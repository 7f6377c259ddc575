//! The `millpond` command, as a user runs it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

const MILLPOND: &str = env!("CARGO_BIN_EXE_millpond");

struct Served {
    child: Child,
    /// The lines that it printed at start.
    banner: Vec<String>,
    address: String,
}

impl Served {
    fn start(args: &str) -> Self {
        let listen = if args.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
        let mut command = command(&format!("serve {args} {listen} --max-connections 200"));
        Self::spawn(command.stderr(Stdio::piped()), 3 + usize::from(args.contains("--metrics")))
    }

    fn spawn(command: &mut Command, banner_lines: usize) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let banner: Vec<_> = lines.take(banner_lines).map(Result::unwrap).collect();
        assert!(!banner.is_empty(), "{:?}", child.wait_with_output());
        let address = banner[0].strip_prefix("listening on ").unwrap().into();
        Self { child, banner, address }
    }

    fn exchange(&self, input: &[u8]) -> Vec<u8> {
        exchange(&self.address, input)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn command(args: &str) -> Command {
    let mut command = Command::new(MILLPOND);
    command.args(args.split_whitespace());
    command
}

fn run(args: &str) -> Output {
    command(args).output().unwrap()
}

fn client(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream
}

fn exchange(address: &str, input: &[u8]) -> Vec<u8> {
    let (mut stream, mut output) = (client(address), Vec::new());
    stream.write_all(input).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut output).unwrap();
    output
}

fn read_line(stream: &TcpStream) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, stream).read_line(&mut line).unwrap();
    line
}

/// Checks that it failed with a single line on standard error, which has `fix` in it.
#[track_caller]
fn assert_refused(output: &Output, fix: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "it succeeded");
    assert!(
        message.lines().count() == 1 && message.contains(fix),
        "wanted {fix:?} in one line: {message}"
    );
}

/// Runs `load` against a server that does `reply` with the first line of its only client.
fn load_against(reply: fn(&mut TcpStream, String)) -> Output {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let args =
        format!("load {} --clients 1 --duration 30s --timeout 2s", listener.local_addr().unwrap());
    let load = command(&args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stream, _) = listener.accept().unwrap();
    let line = read_line(&stream);
    reply(&mut stream, line);
    load.wait_with_output().unwrap()
}

#[test]
fn echo_prints_its_address_backend_and_memory_and_answers_lines() {
    let server = Served::start("echo --backend mio --io-threads 2 --memory 64m");
    assert_eq!(server.banner[1], "backend: mio, 2 I/O thread(s)");
    assert!(server.banner[2].starts_with("memory: at most 6"), "{}", server.banner[2]);
    assert_eq!(server.exchange(b"one\r\n\ntwo\ncut short"), b"one\n\ntwo\n");
}

#[test]
fn load_passes_against_echo_in_every_framing() {
    for framing in
        "lines raw u8 u16be u16le u32be u32le varint fixed:200 hp-pack hp-pack:0x169".split(' ')
    {
        let server = Served::start(&format!("echo --framing {framing}"));
        let output = run(&format!(
            "load {} --framing {framing} --clients 9 --threads 2 --size 200 --depth 7 --duration 20ms --json",
            server.address
        ));
        assert!(output.status.success(), "{framing}: {}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            report["frames"].as_u64() >= Some(63)
                && report["latency_us"]["p99"].as_f64() > Some(0.0),
            "{report}"
        );
    }
}

#[test]
fn load_passes_with_the_largest_frames_through_workers() {
    let server = Served::start("echo --framing u32be --workers 1..4");
    let output = run(&format!(
        "load {} --framing u32be --clients 3 --size 1MiB --depth 3 --duration 50ms",
        server.address
    ));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("0 wrong, 0 clients lost"));
}

#[test]
fn load_sends_as_many_frames_as_its_rate_says() {
    let server = Served::start("echo");
    let output =
        run(&format!("load {} --clients 4 --rate 100 --duration 195ms --json", server.address));
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["frames"], 20);
}

#[test]
fn load_fails_on_one_wrong_byte() {
    let output =
        load_against(|stream, line| write!(stream, "{} {}", &line[..40], &line[41..]).unwrap());
    assert_refused(&output, "1 clients got a wrong byte");
}

#[test]
fn load_fails_on_a_reply_that_comes_twice() {
    assert_refused(
        &load_against(|stream, line| write!(stream, "{line}{line}").unwrap()),
        "1 clients got a wrong byte",
    );
}

#[test]
fn load_fails_on_a_lost_client() {
    assert_refused(
        &load_against(|stream, _| stream.shutdown(Shutdown::Both).unwrap()),
        "1 were lost",
    );
    assert_refused(&load_against(|_, _| {}), "no reply for 2s");
}

#[test]
fn broadcast_reaches_every_client_and_its_sender() {
    let server = Served::start("broadcast --io-threads 2");
    let mut first = client(&server.address);
    first.write_all(b"one\n").unwrap();
    assert_eq!(read_line(&first), "one\n");
    // The first line may still be on its way to the other thread when the second client joins.
    assert!(server.exchange(b"two\n").ends_with(b"two\n"));
    assert_eq!(read_line(&first), "two\n");
}

#[test]
fn proxy_relays_both_ways_and_passes_the_end_of_input_on() {
    let echo = Served::start("echo --framing raw");
    let proxy =
        Served::start(&format!("proxy --to {}", echo.address.replace("127.0.0.1", "localhost")));
    assert_eq!(proxy.exchange(b"\0no framing\r\n\xFF"), b"\0no framing\r\n\xFF");
}

#[test]
fn metrics_count_frames_and_closes() {
    let server = Served::start("echo --metrics 127.0.0.1:0");
    server.exchange(b"a\nb\nc\n");
    let address = server.banner[3].strip_prefix("metrics on ").unwrap();
    let get = |path| {
        String::from_utf8(exchange(
            address,
            format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes(),
        ))
        .unwrap()
    };
    let closed = (0..600).find_map(|_| {
        std::thread::sleep(Duration::from_millis(20));
        Some(get("/metrics"))
            .filter(|page| page.contains("\nmillpond_closed_total{reason=\"eof\"} 1\n"))
    });
    assert!(closed.unwrap().contains("\nmillpond_frames_total 3\n"));
    assert!(get("/other").starts_with("HTTP/1.1 404"));
}

#[test]
fn a_bad_flag_gets_one_line_that_names_the_fix() {
    for (args, fix) in [
        ("serve echo --framing u64", "choose lines, raw"),
        ("serve echo --max-frame lots", "such as 65536, 64KiB"),
        ("serve echo --idle-timeout 5", "such as 500ms"),
        ("serve echo --io-threads 0", "1 or more"),
        ("serve echo --listen localhost", "HOST:PORT"),
        ("serve echo --memory 1MiB --max-connections 100", "raise the memory to"),
        ("serve echo --workers 8..4", "minimum no larger than the maximum"),
        ("serve echo --framing fixed:2MiB", "--max-frame 2097152"),
        ("serve echo --max-conections 5", "--max-connections"),
        ("serve proxy", "--to"),
        ("serve PROXY", "--to"),
        ("load 127.0.0.1:1 --framing u8 --size 300", "change --size or --framing"),
        ("load 127.0.0.1:1 --size 1GiB", "lower --size or --depth"),
    ] {
        assert_refused(&run(args), fix);
    }
}

#[test]
fn flags_are_taken_as_people_type_them() {
    let args = "serve echo --listen 0 --max-connections 0.1k --max-connections-per-address 10,000 \
        --idle-timeout never --log warning";
    let server = Served::spawn(&mut command(args), 3);
    let port = server.address.strip_prefix("127.0.0.1:").unwrap();
    let proxy =
        Served::start(&format!("proxy --to :{port} --listen :0 --idle-timeout off --log off"));
    let everywhere: std::net::SocketAddr = proxy.address.parse().unwrap();
    assert!(everywhere.ip().is_unspecified());
    let output = run(&format!("load {} --clients 2 --duration 20ms", everywhere.port()));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[cfg(target_os = "linux")]
fn backends_are_taken_by_the_kernels_names() {
    assert!(Served::start("echo --backend epoll").banner[1].starts_with("backend: mio"));
    // This is refused after the flags were read, so the kernel need not have io_uring.
    assert_refused(&run("serve echo --backend io_uring --to 1"), "--to is only for");
    assert_refused(&run("serve echo --backend kqueue"), "choose auto");
}

#[test]
fn a_busy_port_gets_one_line_that_names_the_fix() {
    let server = Served::start("echo");
    let second =
        run(&format!("serve echo --backend mio --max-connections 10 --listen {}", server.address));
    assert_refused(&second, "choose another");
}

#[cfg(unix)]
mod unix {
    use super::*;

    /// `millpond serve` on a free port, started by a shell after `prelude`.
    fn serve_after(prelude: &str, args: &str) -> Command {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("{prelude} \"$0\" serve {args} --listen 127.0.0.1:0"),
            MILLPOND,
        ]);
        command
    }

    impl Served {
        fn signal(&self, name: &str) {
            let kill = format!("kill -{name} {}", self.child.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        }

        #[track_caller]
        fn assert_exits_with_zero(&mut self) {
            let status = (0..6000).find_map(|_| {
                std::thread::sleep(Duration::from_millis(10));
                self.child.try_wait().unwrap()
            });
            assert_eq!(status.expect("it still runs").code(), Some(0));
        }
    }

    #[test]
    fn a_connection_limit_over_the_descriptor_limit_gets_one_line_that_names_the_fix() {
        for (service, fix) in [("echo", "ulimit -n"), ("proxy --to 1", "twice --max-connections")] {
            let args = format!("{service} --io-threads 1 --max-connections 1000");
            assert_refused(&serve_after("ulimit -n 256 && exec", &args).output().unwrap(), fix);
        }
    }

    #[test]
    fn the_defaults_start_under_a_low_descriptor_limit() {
        let start = |args: &str| Served::spawn(&mut serve_after("ulimit -n 1024 && exec", args), 3);
        let echo = start("echo");
        assert_eq!(start(&format!("proxy --to {}", echo.address)).exchange(b"hi\n"), b"hi\n");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn under_a_memory_limit_the_defaults_serve_and_too_much_is_refused_before_listening() {
        let limited = |args| serve_after("ulimit -v 600000 && exec", args);
        let server = Served::spawn(&mut limited("echo --io-threads 8"), 3);
        assert_eq!(server.exchange(b"hello\n"), b"hello\n");
        let refused = limited("echo --memory 1GiB").output().unwrap();
        assert_refused(&refused, "lower the memory");
        assert_eq!(refused.stdout, b"");
    }

    #[test]
    fn a_log_that_is_closed_full_or_blocked_neither_stops_nor_stalls_the_server() {
        let closed = std::io::pipe().unwrap().1;
        let (blocked, _unread) = std::os::unix::net::UnixStream::pair().unwrap();
        blocked.set_nonblocking(true).unwrap();
        while (&blocked).write(&[0; 512]).is_ok() {}
        blocked.set_nonblocking(false).unwrap();
        let mut logs = vec![Stdio::from(closed), std::os::fd::OwnedFd::from(blocked).into()];
        if cfg!(target_os = "linux") {
            logs.push(std::fs::File::options().write(true).open("/dev/full").unwrap().into());
        }
        for log in logs {
            let args = "echo --io-threads 1 --max-connections 100 --max-frame 8";
            let mut server = Served::spawn(serve_after("exec", args).stderr(log), 3);
            server.exchange(b"a line that is too long\n");
            let mut open = client(&server.address);
            open.write_all(b"hello\n").unwrap();
            assert_eq!(read_line(&open), "hello\n");
            server.signal("TERM");
            assert_eq!(read_line(&open), "");
            server.assert_exits_with_zero();
        }
    }

    #[test]
    fn nohup_protects_it_from_a_hangup() {
        let mut server =
            Served::spawn(&mut serve_after("exec nohup", "echo --max-connections 100"), 3);
        server.signal("HUP");
        std::thread::sleep(Duration::from_millis(200));
        assert_eq!(server.exchange(b"hello\n"), b"hello\n");
        server.signal("TERM");
        server.assert_exits_with_zero();
    }

    #[test]
    fn a_second_signal_ends_the_grace_with_a_reset() {
        let echo = Served::start("echo");
        for signal in ["INT", "TERM"] {
            // A relay runs on for the whole grace.
            let mut proxy = Served::start(&format!("proxy --to {}", echo.address));
            let mut stream = client(&proxy.address);
            stream.write_all(b"hello\n").unwrap();
            assert_eq!(read_line(&stream), "hello\n");
            proxy.signal(signal);
            let mut log = BufReader::new(proxy.child.stderr.take().unwrap()).lines();
            assert!(log.any(|line| line.unwrap().contains("stopping")));
            proxy.signal(signal);
            // The grace is 10 s.
            stream.set_read_timeout(Some(Duration::from_secs(9))).unwrap();
            assert_eq!(
                stream.read(&mut [0]).unwrap_err().kind(),
                std::io::ErrorKind::ConnectionReset
            );
            proxy.assert_exits_with_zero();
        }
    }

    #[test]
    fn a_signal_drains_and_exits_with_zero() {
        for signal in ["INT", "TERM"] {
            let mut server = Served::start("echo");
            let mut stream = client(&server.address);
            stream.write_all(b"hello\n").unwrap();
            assert_eq!(read_line(&stream), "hello\n");
            server.signal(signal);
            assert_eq!(read_line(&stream), "");
            server.assert_exits_with_zero();
        }
    }

    #[test]
    fn a_killed_server_can_be_started_again_at_once() {
        let path = std::env::temp_dir().join(format!("millpond-killed-{}", std::process::id()));
        for mut address in ["127.0.0.1:0".into(), format!("unix:{}", path.display())] {
            for _ in 0..8 {
                let server = Served::start(&format!("echo --listen {address}"));
                // It must be waiting for clients by the time that it is killed.
                std::thread::sleep(Duration::from_millis(50));
                address.clone_from(&server.address);
            }
        }
        std::fs::remove_file(path).unwrap();
    }

    #[test]
    fn load_and_serve_meet_on_a_unix_socket() {
        let path = std::env::temp_dir().join(format!("millpond-{}.sock", std::process::id()));
        let server = Served::start(&format!("echo --listen unix:{}", path.display()));
        let output = run(&format!("load {} --clients 3 --duration 20ms", server.address));
        std::fs::remove_file(path).unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
