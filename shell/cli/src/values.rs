//! The values that flags take.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use millpond::workers::Size;
use millpond::{Backend, Builder, Fixed, Framing, LengthField, Lines, Listener, Raw, Varint};
use socket2::SockAddr;
use thousands::Separable;
use tracing::level_filters::LevelFilter;

/// A framing, by its name on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Lines,
    Raw,
    Varint,
    Length(LengthField),
    Fixed(usize),
}

/// `HOST:PORT`, `:PORT` or `unix:PATH`. A port alone is on 127.0.0.1.
#[derive(Clone, Debug)]
pub struct Address(String);

/// How long something may take, if there is a limit.
pub type Timeout = Option<Duration>;

pub const FORMATS: &str =
    "lines, raw, u8, u16be, u16le, u32be, u32le, varint, fixed:N or hp-pack[:FLAG]";

impl Format {
    pub fn framing(self) -> Box<dyn Framing> {
        match self {
            Self::Lines => Box::new(Lines::LF),
            Self::Raw => Box::new(Raw),
            Self::Varint => Box::new(Varint::new()),
            Self::Length(field) => Box::new(field),
            Self::Fixed(size) => Box::new(Fixed::new(size)),
        }
    }

    pub fn apply(self, builder: Builder) -> Builder {
        match self {
            Self::Lines => builder.framing(Lines::LF),
            Self::Raw => builder.framing(Raw),
            Self::Varint => builder.framing(Varint::new()),
            Self::Length(field) => builder.framing(field),
            Self::Fixed(size) => builder.framing(Fixed::new(size)),
        }
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let (name, argument) =
            text.split_once(':').map_or((&*text, None), |(name, rest)| (name, Some(rest)));
        Ok(match (name, argument) {
            ("lines", None) => Self::Lines,
            ("raw", None) => Self::Raw,
            ("varint", None) => Self::Varint,
            ("u8", None) => Self::Length(LengthField::U8),
            ("u16be", None) => Self::Length(LengthField::U16_BE),
            ("u16le", None) => Self::Length(LengthField::U16_LE),
            ("u32be", None) => Self::Length(LengthField::U32_BE),
            ("u32le", None) => Self::Length(LengthField::U32_LE),
            ("fixed", Some(bytes)) => match size(bytes)? {
                0 => return Err("a fixed frame has at least 1 byte".into()),
                bytes => Self::Fixed(bytes),
            },
            ("hp-pack", flag) => {
                let flag = flag.unwrap_or("0");
                let flag = flag
                    .strip_prefix("0x")
                    .map_or(flag.parse(), |hex| u16::from_str_radix(hex, 16));
                let flag = flag.ok().filter(|&flag| flag <= 0x3FF);
                Self::Length(LengthField::hp_pack(
                    flag.ok_or("the flag is a number from 0 to 0x3FF")?,
                ))
            }
            _ => return Err(format!("choose {FORMATS}")),
        })
    }
}

impl Address {
    pub fn listener(&self) -> Listener {
        match (self.path(), self.0.strip_prefix(':').and_then(|port| port.parse().ok())) {
            #[cfg(unix)]
            (Some(path), _) => Listener::unix(path),
            // `[::]` takes IPv4 clients too. The second is for a host without IPv6.
            (_, Some(port)) => {
                let any: [SocketAddr; 2] =
                    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
                Listener::tcp(&any[..])
            }
            _ => Listener::tcp(&self.0),
        }
    }

    /// This address as something to connect to, where no host means this one.
    pub fn target(&self) -> String {
        let is_port = self.0.strip_prefix(':').is_some_and(|port| port.parse::<u16>().is_ok());
        if is_port { format!("127.0.0.1{self}") } else { self.0.clone() }
    }

    /// Every address that it names.
    pub fn resolve(&self) -> io::Result<Vec<SockAddr>> {
        match self.path() {
            Some(path) => Ok(vec![SockAddr::unix(path)?]),
            None => Ok(self.target().to_socket_addrs()?.map(SockAddr::from).collect()),
        }
    }

    fn path(&self) -> Option<&str> {
        self.0.strip_prefix("unix:")
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        match (text.split_once(':'), text.rsplit_once(':')) {
            (Some((scheme, path)), _)
                if scheme.eq_ignore_ascii_case("unix") && !path.is_empty() =>
            {
                cfg!(unix)
                    .then(|| Self(format!("unix:{path}")))
                    .ok_or("Unix sockets need a Unix system")
            }
            (_, Some((host, port))) if !host.contains('/') && port.parse::<u16>().is_ok() => {
                Ok(Self(text.into()))
            }
            _ if text.parse::<u16>().is_ok() => Ok(Self(format!("127.0.0.1:{text}"))),
            _ => Err("write HOST:PORT, such as 127.0.0.1:7878 or [::1]:7878, a port, or unix:PATH"),
        }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// `k`, `KB` and `KiB` all mean 1,024, as they do for memory everywhere else.
pub fn size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(ungrouped(text));
    let bytes = bytes.ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| "write a size such as 65536, 64KiB or 1MiB".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.to_ascii_lowercase())
        .map_err(|_| "write a duration with its unit, such as 500ms or 2s".into())
}

/// A duration, or a word for none.
pub fn timeout(text: &str) -> Result<Timeout, String> {
    match &*text.trim().to_ascii_lowercase() {
        "never" | "off" | "none" | "0" => Ok(None),
        text => duration(text).map(Some).map_err(|fix| format!("{fix}, or never")),
    }
}

/// `k` is 1,000 and `M` a million.
pub fn count(text: &str) -> Result<usize, &'static str> {
    let text = ungrouped(text);
    let count = match text.ends_with(['k', 'K', 'm', 'M']) {
        true => parse_size::parse_size(&text).ok().and_then(|count| count.try_into().ok()),
        false => text.replace('_', "").parse().ok(),
    };
    count.filter(|&count| count > 0).ok_or("write a whole number, 1 or more, such as 500 or 10k")
}

/// Drops the commas of `10,000`. Any others might be decimal commas, and stay to be refused.
fn ungrouped(text: &str) -> String {
    let (text, digits) = (text.trim(), text.trim().replace(',', ""));
    let is_grouped =
        digits.parse::<u64>().is_ok_and(|number| number.separate_with_commas() == text);
    if is_grouped { digits } else { text.into() }
}

pub fn log_level(text: &str) -> Result<LevelFilter, &'static str> {
    match &*text.trim().to_ascii_lowercase() {
        "warning" => Ok(LevelFilter::WARN),
        "none" => Ok(LevelFilter::OFF),
        name => name.parse().map_err(|_| "choose off, error, warn, info or debug"),
    }
}

pub fn workers(text: &str) -> Result<Size, &'static str> {
    let (min, max) = text.split_once("..").unwrap_or((text, text));
    let [min, max] =
        [min, max.trim_start_matches('=')].map(|number| number.trim().parse::<usize>());
    min.and_then(|min| Ok((min..=max?).into()))
        .map_err(|_| "write a number such as 8, or a range such as 4..64")
}

/// The kernel interface behind mio counts as its name, on the systems that have it.
pub fn backend(text: &str) -> Result<Backend, &'static str> {
    const LINUX: bool = cfg!(any(target_os = "linux", target_os = "android"));
    match &*text.trim().to_ascii_lowercase().replace(['_', '-'], "") {
        "auto" => Ok(Backend::Auto),
        "uring" | "iouring" => Ok(Backend::Uring),
        "mio" => Ok(Backend::Mio),
        "epoll" if LINUX => Ok(Backend::Mio),
        "kqueue" if cfg!(unix) && !LINUX => Ok(Backend::Mio),
        "iocp" => Ok(Backend::Iocp),
        _ => Err("choose auto, uring, mio or iocp"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_gives_the_same_bytes() {
        for text in ["65536", "64k", "64K", "64KB", "64KiB", "64kib", " 64 KiB\r", "65_536"] {
            assert_eq!(size(text), Ok(65_536), "{text:?}");
        }
        assert_eq!(size("1.5MiB"), Ok(1_572_864));
        for text in ["", "-1", "64 kilos", "1,5MiB", "99999999999999999999"] {
            assert!(size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_duration_needs_its_unit() {
        assert_eq!(duration("500MS"), Ok(Duration::from_millis(500)));
        assert_eq!(duration("1.5s"), Ok(Duration::from_millis(1500)));
        assert!(duration("5").is_err());
    }

    #[test]
    fn a_count_is_taken_in_each_spelling_that_has_one_meaning() {
        for text in ["10000", "10,000", "10_000", "10k", "10K", " 10 k", "0.01M"] {
            assert_eq!(count(text), Ok(10_000), "{text:?}");
        }
        for text in ["0", "0k", "k", "10.000", "10,00", "1,5k", "1,500k", "0,500", "10KiB", "-1"] {
            assert!(count(text).is_err(), "{text:?}");
        }
        assert_eq!(size("65,536"), Ok(65_536));
    }

    #[test]
    fn timeouts_and_the_log_can_be_turned_off() {
        for text in ["never", "OFF", "none", "0"] {
            assert_eq!(timeout(text), Ok(None), "{text}");
        }
        assert_eq!(timeout("2s"), Ok(Some(Duration::from_secs(2))));
        assert_eq!(log_level("WARNING"), Ok(LevelFilter::WARN));
        assert_eq!(log_level("off"), Ok(LevelFilter::OFF));
    }

    #[test]
    fn a_target_without_a_host_is_on_this_machine() {
        for text in ["7878", ":7878", "127.0.0.1:7878"] {
            assert_eq!(text.parse::<Address>().unwrap().target(), "127.0.0.1:7878");
        }
        for text in ["", ":", "65536", "localhost"] {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn framings_are_named_in_any_case() {
        assert_eq!("U32BE".parse(), Ok(Format::Length(LengthField::U32_BE)));
        assert_eq!("fixed:1k".parse(), Ok(Format::Fixed(1024)));
        for text in ["hp-pack:0x169", "HP-PACK:0X169", "hp-pack:361"] {
            assert_eq!(text.parse(), Ok(Format::Length(LengthField::hp_pack(0x169))));
        }
        for text in ["fixed", "fixed:0", "hp-pack:0x400", "lines:1", "u64"] {
            assert!(text.parse::<Format>().is_err(), "{text}");
        }
    }

    #[test]
    fn workers_are_a_number_or_a_range() {
        assert_eq!(workers("8"), Ok(8.into()));
        assert_eq!(workers("4..64"), Ok((4..=64).into()));
        assert_eq!(workers("4..=64"), Ok((4..=64).into()));
        assert!(workers("4-64").is_err());
    }
}
