//! Builds and starts the contestants, and reads what they cost.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, io};

const SERVER_CORE: &[usize] = &[0];
const CLIENT_CORE: &[usize] = &[1];

/// Configuration files, by the name that a command has them under.
const FILES: [(&str, &str); 3] = [
    (
        "haproxy.cfg",
        "global\n nbthread 1\n maxconn 2000\n tune.bufsize 131072\n\
         defaults\n mode tcp\n timeout connect 5s\n timeout client 60s\n timeout server 60s\n\
         listen relay\n bind 127.0.0.1:{port}\n server upstream 127.0.0.1:{upstream}\n",
    ),
    (
        "nginx.conf",
        "daemon off; master_process off; pid {scratch}/nginx.pid; events { worker_connections 1024; }\n\
         http { access_log off; keepalive_requests 1000000000; server_tokens off;\n\
         server { listen 127.0.0.1:{port}; location / { return 200 'Hello, world!'; } } }\n",
    ),
    ("redis.conf", "bind 127.0.0.1\nport {port}\nsave \"\"\ndir {scratch}\n"),
];

pub struct Bench {
    pub scratch: tempfile::TempDir,
    /// Where the product's release build is.
    product: PathBuf,
    upstream: u16,
}

pub struct Server {
    child: Child,
    pub address: SocketAddr,
    pub failed: bool,
}

impl Bench {
    pub fn prepare(build: bool) -> Self {
        let here = Path::new(env!("CARGO_MANIFEST_DIR"));
        let root = here.join("../..");
        for (folder, targets) in [
            (&*root, "-p millpond-cli"),
            (&root, "-p millpond --example http --example redis"),
            (here, "--bin peer --bin tokio-*"),
        ] {
            let mut cargo = Command::new(env!("CARGO"));
            cargo
                .current_dir(folder)
                .args(["build", "--quiet", "--release"])
                .args(targets.split(' '));
            assert!(!build || cargo.status().unwrap().success(), "cannot build {targets}");
        }
        let scratch = tempfile::tempdir().unwrap();
        let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        fs::write(scratch.path().join("cert.pem"), identity.cert.pem()).unwrap();
        fs::write(scratch.path().join("key.pem"), identity.signing_key.serialize_pem()).unwrap();

        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls are given a valid `rlimit`.
        unsafe {
            libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
            libc::setrlimit(
                libc::RLIMIT_NOFILE,
                &libc::rlimit { rlim_cur: limit.rlim_max, ..limit },
            );
        }
        pin(CLIENT_CORE).expect("the race needs two cores");
        let target = root.join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
        Self { scratch, product: target.join("release"), upstream: free_port() }
    }

    pub fn start(&self, command: &str, pinned: bool) -> io::Result<Server> {
        self.launch(command, free_port(), if pinned { SERVER_CORE } else { &[0, 1] })
    }

    pub fn start_upstream(&self, command: &str) -> Server {
        self.launch(command, self.upstream, CLIENT_CORE).unwrap()
    }

    fn launch(&self, command: &str, port: u16, cores: &'static [usize]) -> io::Result<Server> {
        let path = |path: PathBuf| path.display().to_string();
        let mut values = vec![
            ("port", port.to_string()),
            ("upstream", self.upstream.to_string()),
            ("scratch", path(self.scratch.path().into())),
            ("millpond", path(self.product.join("millpond"))),
            ("examples", path(self.product.join("examples"))),
            ("peer", path(std::env::current_exe()?.with_file_name("peer"))),
            ("tokio", path(std::env::current_exe()?.with_file_name("tokio"))),
        ];
        let fill = |text: &str, values: &[(&str, String)]| {
            values.iter().fold(text.to_string(), |text, (name, value)| {
                text.replace(&format!("{{{name}}}"), value)
            })
        };
        for (name, text) in FILES {
            let file = self.scratch.path().join(name);
            fs::write(&file, fill(text, &values))?;
            values.push((name, path(file)));
        }
        let mut words = command.split_whitespace().map(|word| fill(word, &values));
        let mut command = Command::new(words.next().expect("a command has a program"));
        command.args(words).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: `pin` makes one system call, which is safe between fork and exec.
        let child = unsafe { command.pre_exec(|| pin(cores)) }.spawn()?;
        let server = Server { child, address: (Ipv4Addr::LOCALHOST, port).into(), failed: false };
        for _ in 0..500 {
            std::thread::sleep(Duration::from_millis(10));
            if TcpStream::connect(server.address).is_ok() {
                return Ok(server);
            }
        }
        Err(io::Error::other("it never listened"))
    }
}

impl Server {
    /// The processor time of all its threads so far, in user and kernel mode, in nanoseconds.
    pub fn cpu(&self) -> f64 {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call is given a valid place for its result.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.child.id() as i32, &mut clock)
                | libc::clock_gettime(clock, &mut time)
        };
        assert_eq!(failed, 0, "the server has gone");
        time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
    }

    /// Waits until it has stopped using the processor, as it does once its clients have all gone.
    pub fn settle(&self) {
        for _ in 0..200 {
            let before = self.cpu();
            std::thread::sleep(Duration::from_millis(5));
            if self.cpu() - before < 500_000.0 {
                return;
            }
        }
    }

    pub fn resident_mib(&self) -> io::Result<f64> {
        millpond_bench::resident_mib(self.child.id())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

fn pin(cores: &[usize]) -> io::Result<()> {
    // SAFETY: a set of zeros is valid, and the call is told its size.
    let result = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
