//! Every race: its traffic, and the command that starts each contestant.

use millpond_cli::load::Pace;

use crate::traffic::{Echo, Traffic};

pub struct Row {
    pub set: &'static str,
    pub name: &'static str,
    pub traffic: Traffic,
    /// Names and commands. The first is the one that the others are compared with.
    pub contestants: Vec<(&'static str, String)>,
    /// A server that the contestants relay to.
    pub upstream: Option<&'static str>,
    /// Whether the server has one core, and the clients another.
    pub pinned: bool,
}

const KIB: usize = 1024;

pub fn all() -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |set, name, traffic, contestants| {
        let upstream =
            matches!(name, "proxy-small" | "proxy-bulk").then_some("{peer} mio echo {upstream}");
        rows.push(Row { set, name, traffic, contestants, upstream, pinned: name != "two-threads" });
    };
    let echo = |clients, sizes, depth| Echo {
        clients,
        sizes,
        depth,
        framing: "u32be",
        pace: Pace::Flat,
        idle: 0,
    };
    let (ping_pong, pipelined) = (echo(256, &[64], 1), echo(64, &[32], 128));
    let (burst, bulk) = (echo(64, &[16], 1024), echo(16, &[16 * KIB], 4));
    let echoers = |flags: &str| {
        let peers = [
            ("bare-mio", "mio"),
            ("bare-uring", "uring"),
            ("monoio", "monoio"),
            ("compio", "compio"),
            ("ringline", "ringline"),
        ];
        let peers = peers.map(|(name, program)| (name, peer(program, "echo")));
        with(with(ours(&format!("echo --framing u32be {flags}")), peers), on_tokio("echo", "1"))
    };
    let crowded = "--max-connections 19100";

    for (name, shape) in [
        ("ping-pong", ping_pong),
        ("crowd", echo(3000, &[256], 1)),
        ("pipelined", pipelined),
        ("burst", burst),
        ("bulk", bulk),
    ] {
        add("main", name, Traffic::Echo(shape), echoers(""));
    }
    let workers = || {
        with(
            with(ours("echo --framing u32be --workers 1"), on_tokio("worker", "")),
            [("bare-mio-no-worker", peer("mio", "echo"))],
        )
    };
    add("main", "worker", Traffic::Echo(echo(64, &[64], 32)), workers());
    let broadcasters =
        with(vec![("bare-mio", peer("mio", "broadcast"))], on_tokio("broadcast", ""));
    add(
        "main",
        "broadcast",
        Traffic::Broadcast { clients: 1000, senders: 32 },
        with(ours("broadcast --framing u32be"), broadcasters),
    );
    let asking = [("bare-uring-with-address", peer("uring", "echo-with-address"))];
    add("main", "connect", Traffic::Connect { at_once: 64 }, with(echoers(""), asking));
    add(
        "main",
        "memory",
        Traffic::Memory(echo(15_000, &[KIB], 1)),
        echoers("--max-connections 15000"),
    );

    for (name, shape, flags) in [
        ("one-client", echo(1, &[64], 1), ""),
        ("19000-clients", echo(19_000, &[64], 1), crowded),
        ("1-byte", echo(32, &[1], 300), ""),
        ("1KiB", echo(200, &[KIB], 8), ""),
        ("100KiB", echo(8, &[100 * KIB], 3), ""),
        ("1MiB", echo(4, &[KIB * KIB], 1), ""),
        ("mixed", echo(24, &[1, 40, 700, 9, 5000, 120, 70_000, 33, 300, 18_000, 2], 11), ""),
        ("trickle", Echo { pace: Pace::Trickle(5), ..echo(100, &[200], 1) }, ""),
        ("few-among-many", Echo { idle: 10_000, ..echo(8, &[64], 4) }, crowded),
    ] {
        add("shapes", name, Traffic::Echo(shape), echoers(flags));
    }
    let two = "{millpond} serve echo --listen 127.0.0.1:{port} --framing u32be --io-threads 2";
    let two = vec![("millpond", two.into()), ("millpond-mio", format!("{two} --backend mio"))];
    add("shapes", "two-threads", Traffic::Echo(pipelined), with(two, on_tokio("echo", "2")));
    add(
        "shapes",
        "p99",
        Traffic::Latency(Echo { pace: Pace::Rate(20_000.0), ..ping_pong }),
        echoers(""),
    );
    add("shapes", "idle", Traffic::Idle(echo(5000, &[64], 1)), echoers(""));
    add("shapes", "worker-one-by-one", Traffic::Echo(ping_pong), workers());
    add("shapes", "worker-bulk", Traffic::Echo(bulk), workers());

    for (name, shape) in [
        ("interfaces-small", ping_pong),
        ("interfaces-pipelined", pipelined),
        ("interfaces-bulk", bulk),
    ] {
        let others = ["closure", "handler", "handle"]
            .map(|interface| (interface, peer("millpond", interface)));
        let on_mio =
            [("closure-mio", "closure"), ("handler-mio", "handler"), ("handle-mio", "handle")]
                .map(|(name, interface)| (name, peer("millpond-mio", interface)));
        let others = others.into_iter().chain(on_mio);
        add(
            "interfaces",
            name,
            Traffic::Echo(shape),
            with(with(ours("echo --framing u32be"), others), on_tokio("echo", "1")),
        );
    }

    for framing in
        ["lines", "raw", "u8", "u16be", "u16le", "u32le", "varint", "fixed:32", "hp-pack:0x169"]
    {
        let peers = with(vec![("bare-mio", peer("mio", "lines"))], on_tokio("lines", ""));
        let peers = peers.into_iter().filter(|_| framing == "lines");
        add(
            "framings",
            framing,
            Traffic::Echo(Echo { framing, ..pipelined }),
            with(ours(&format!("echo --framing {framing}")), peers),
        );
    }

    for (name, shape) in [("proxy-small", echo(64, &[64], 1)), ("proxy-bulk", bulk)] {
        let haproxy = ("haproxy", "haproxy -db -f {haproxy.cfg}".into());
        add(
            "programs",
            name,
            Traffic::Echo(shape),
            with(ours("proxy --to 127.0.0.1:{upstream}"), [haproxy]),
        );
    }
    for (name, depth) in [("http", 1), ("http-pipelined", 16)] {
        add(
            "programs",
            name,
            Traffic::Http { depth },
            vec![
                ("millpond", "{examples}/http 127.0.0.1:{port} 1".into()),
                ("bare-mio", peer("mio", "http")),
                ("hyper", peer("hyper", "http")),
                ("tokio-by-hand", peer("tokio", "http")),
                ("nginx", "nginx -e stderr -p {scratch} -c {nginx.conf}".into()),
            ],
        );
    }
    for (name, command, depth) in [
        ("get", "get", 1),
        ("set", "set", 1),
        ("get-pipelined", "get", 64),
        ("set-pipelined", "set", 64),
    ] {
        let redis = "redis-server {redis.conf}".into();
        add(
            "programs",
            name,
            Traffic::Redis { command, depth },
            vec![
                ("millpond", "{examples}/redis 127.0.0.1:{port} 1".into()),
                ("redis-server", redis),
            ],
        );
    }
    for (name, shape) in
        [("tls-small", echo(64, &[64], 1)), ("tls-pipelined", pipelined), ("tls-bulk", bulk)]
    {
        let [(_, codec), by_hand] = on_tokio("tls", "{scratch}/cert.pem {scratch}/key.pem");
        add(
            "programs",
            name,
            Traffic::Tls(shape),
            with(
                ours(
                    "echo --framing u32be --tls-cert {scratch}/cert.pem --tls-key {scratch}/key.pem",
                ),
                [("tokio-rustls", codec), by_hand],
            ),
        );
    }
    rows
}

fn ours(arguments: &str) -> Vec<(&'static str, String)> {
    let command = |backend| {
        format!(
            "{{millpond}} serve {arguments} --listen 127.0.0.1:{{port}} --io-threads 1 --backend {backend}"
        )
    };
    vec![("millpond", command("uring")), ("millpond-mio", command("mio"))]
}

fn peer(name: &str, service: &str) -> String {
    format!("{{peer}} {name} {service} {{port}}")
}

/// tokio with its codec, and with the framing written by hand.
fn on_tokio(service: &str, arguments: &str) -> [(&'static str, String); 2] {
    [
        ("tokio", format!("{{tokio}}-{service} {{port}} {arguments}")),
        ("tokio-by-hand", format!("{} {arguments}", peer("tokio", service))),
    ]
}

fn with<T>(mut first: Vec<T>, more: impl IntoIterator<Item = T>) -> Vec<T> {
    first.extend(more);
    first
}
