//! Talks to the firmware example under QEMU, and measures the RAM that it really used.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

const PATIENCE: Duration = Duration::from_secs(60);
/// As in the firmware's `memory.x`.
const RAM: usize = 8 * 1024;
/// What the start-up code fills the stack with.
const PAINT: u8 = 0xCC;

struct Qemu(Child);

struct Uart(BufReader<TcpStream>);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Qemu {
    fn start() -> (Self, [Uart; 4]) {
        let firmware = env::var("MILLPOND_FIRMWARE").expect("MILLPOND_FIRMWARE names the ELF file");
        let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let mut command = Command::new("qemu-system-arm");
        command.args("-M mps2-an386 -display none -nic none -monitor stdio -kernel".split(' '));
        command.arg(firmware).stdin(Stdio::piped()).stdout(Stdio::null());
        for listener in &listeners {
            let address = listener.local_addr().unwrap();
            command.args(["-serial", &format!("tcp:{address},nodelay=on")]);
        }
        let mut qemu = Self(command.spawn().expect("qemu-system-arm is installed"));
        let uarts = listeners.map(|listener| {
            listener.set_nonblocking(true).unwrap();
            let stream = wait_for(|| {
                assert_eq!(qemu.0.try_wait().unwrap(), None, "QEMU has exited");
                Some(listener.accept().ok()?.0)
            });
            stream.set_nonblocking(false).unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            Uart(BufReader::new(stream))
        });
        (qemu, uarts)
    }

    fn ram(mut self) -> Vec<u8> {
        let path = format!("{}/ram-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        let monitor = self.0.stdin.as_mut().unwrap();
        writeln!(monitor, "pmemsave 0x20000000 {RAM} {path:?}\nquit").unwrap();
        wait_for(|| self.0.try_wait().unwrap());
        let ram = fs::read(&path).unwrap();
        fs::remove_file(path).unwrap();
        ram
    }
}

impl Uart {
    fn say(&mut self, text: &str) -> &mut Self {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
        self
    }

    fn expect(&mut self, text: &str) -> &mut Self {
        let mut reply = vec![0; text.len()];
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(String::from_utf8_lossy(&reply), text);
        self
    }

    fn line(&mut self) -> String {
        self.0.by_ref().lines().next().unwrap().unwrap()
    }
}

fn wait_for<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "QEMU does not answer");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs qemu-system-arm, and the firmware in MILLPOND_FIRMWARE"]
fn four_uarts_serve_the_memo_handler_within_the_ram() {
    let (qemu, mut uarts) = Qemu::start();
    for (number, uart) in uarts.iter_mut().enumerate() {
        uart.expect("ready\n").say(&format!("set memo {number}\n")).expect("ok\n");
    }
    // Every port at once has largest frames, at an offset that spreads them over pages.
    let texts = ["a", "b", "c", "d"].map(|letter| letter.repeat(256 - "echo ".len()));
    for (uart, text) in uarts.iter_mut().zip(&texts) {
        uart.say(&format!("get\necho {text}\necho {text}\r\n"));
    }
    for (number, (uart, text)) in uarts.iter_mut().zip(&texts).enumerate() {
        uart.expect(&format!("memo {number}\n{text}\n{text}\n"));
    }

    // A close ends the session, and a frame that is too large ends only its own.
    uarts[0].say("quit\n").expect("bye\nready\n").say("get\n").expect("\n");
    uarts[1].say(&"x".repeat(257)).expect("bad line\nready\n");
    assert_eq!(uarts[2].say("get\n").line(), "memo 2");

    let ram = qemu.ram();
    let runs = ram.split(|&byte| byte != PAINT).map(<[u8]>::len);
    let untouched = runs.max().unwrap();
    println!("RAM: {} bytes, with the deepest stack", RAM - untouched);
    assert!(untouched >= 256, "only {untouched} bytes lie between the stack and the statics");
}
