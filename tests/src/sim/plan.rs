//! The sizes, settings and wire formats of one run.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;
use std::time::Duration;

use millpond_core::engine::Blocks;
use millpond_core::framing::{Delimiter, Encoder, Fixed, Framing, LengthField, Lines, Raw, Varint};
use millpond_core::{Capacity, Config};

use super::choices::Choices;

pub struct Plan {
    pub engines: usize,
    pub capacity: Capacity,
    pub config: Config<'static>,
    /// The odds against a fault, at each chance for one.
    pub fault_odds: usize,
    /// The odds against a hook doing more than it must.
    pub whim_odds: usize,
    /// The odds against the driver putting something off.
    pub delay_odds: usize,
    pub roles: &'static [Role],
    /// Whether social connections differ in their formats.
    pub mixed: bool,
}

/// What the handler does with a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It gets only its own replies.
    Private,
    /// It is in groups, and anybody may send to it.
    Social,
    /// It is tied to an outbound connection.
    Relay,
}

/// A framing, and the payloads that it can carry.
#[derive(Clone, Copy)]
pub struct Format {
    pub framing: &'static dyn Framing,
    pub shortest: usize,
    pub longest: usize,
    /// Its frames have no boundaries.
    pub raw: bool,
    /// Bytes that are not a frame, if there are any such.
    pub malformed: &'static [u8],
}

/// What a hook panics with on purpose. Any other panic is a failed check.
pub struct PlannedPanic;

/// The most that any format here adds to a payload.
pub const OVERHEAD: usize = 5;
/// The first formats have boundaries, and carry any payload from four bytes up.
pub const FLEXIBLE: usize = 8;
pub static FORMATS: [Format; 10] = [
    Format::new(&LengthField::U16_BE, 0),
    Format::new(&LengthField::U32_LE, 0),
    Format { malformed: &[1, 0, 0, 0], ..Format::new(&LengthField::hp_pack(0x169), 1) },
    Format::new(&LengthField::U16_LE.offset(2), 2),
    Format { malformed: &[0x80; 5], ..Format::new(&Varint::new(), 0) },
    Format::new(&Lines::LF, 0),
    Format::new(&Lines::CRLF, 0),
    Format::new(&Delimiter::new(b"<>!"), 0),
    Format { longest: 7, ..Format::new(&Fixed::new(7), 7) },
    Format { raw: true, ..Format::new(&Raw, 1) },
];

impl Plan {
    pub fn draw(choices: &mut Choices) -> Self {
        use Role::{Private, Relay, Social};
        let engines = choices.pick(&[1, 1, 2, 3]);
        let config = Config {
            watermark: choices.pick(&[1, 16, 100, 1000, 128 * 1024]),
            lag_limit: choices.pick(&[1, 200, 8 << 20, 8 << 20]),
            receive_depth: choices.pick(&[1, 1, 2, 4]),
            idle_timeout: choices.one_in(6).then_some(Duration::from_secs(20)),
            tick: choices.one_in(5).then_some(Duration::from_millis(300)),
            seed: choices.below(256) as u64,
            guard: |hook| match catch_unwind(AssertUnwindSafe(hook)) {
                Err(failure) if !failure.is::<PlannedPanic>() => resume_unwind(failure),
                result => result.is_ok(),
            },
            ..Config::new(FORMATS[0].framing)
        };
        Self {
            engines,
            capacity: draw_capacity(choices),
            config,
            fault_odds: choices.pick(&[60_000, 1000, 200, 40]),
            whim_odds: choices.pick(&[50, 6, 2]),
            delay_odds: choices.pick(&[200, 4, 2]),
            mixed: choices.one_in(2),
            roles: choices.pick(&[&[Private][..], &[Social], &[Relay], &[Private, Social, Relay]]),
        }
    }

    pub fn format(&self, role: Role, choices: &mut Choices) -> Format {
        match role {
            Role::Social if self.mixed => choices.pick(&FORMATS[..FLEXIBLE]),
            Role::Social => FORMATS[self.config.seed as usize % FLEXIBLE],
            Role::Private | Role::Relay => choices.pick(&FORMATS),
        }
    }
}

impl Format {
    const fn new(framing: &'static dyn Framing, shortest: usize) -> Self {
        Self { framing, shortest, longest: usize::MAX, raw: false, malformed: &[] }
    }

    /// A payload of at most `max_frame` bytes.
    pub fn draw(&self, choices: &mut Choices, max_frame: usize) -> &'static [u8] {
        let longest = self.longest.min(max_frame).min(choices.pick(&[12, usize::MAX]));
        text(choices.below(256), choices.size(self.shortest, longest))
    }

    pub fn write(&self, payload: &[u8], wire: &mut Vec<u8>) {
        let mut buffer = vec![0; payload.len() + OVERHEAD];
        let mut out = Encoder::new(&mut buffer);
        self.framing.encode(payload, &mut out).expect("the format carries this payload");
        out.finish().expect("it fits").iter().for_each(|part| wire.extend_from_slice(part));
    }
}

/// Letters with no pattern, so that bytes out of place do not match.
pub fn text(start: usize, len: usize) -> &'static [u8] {
    static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..1 << 16).map(|_| rng.u8(b'a'..=b'z')).collect()
    });
    &TEXT[start..start + len]
}

fn draw_capacity(choices: &mut Choices) -> Capacity {
    let connections = choices.pick(&[1, 2, 3, 4, 6, 8]);
    let max_frame = choices.pick(&[8, 30, 30, 100, 100, 300, 300, 5000, 5000]);
    let max_wire = max_frame + OVERHEAD;
    let mut capacity =
        Capacity { outbox: true, ..Capacity::minimal(connections, max_frame, max_wire) };
    if choices.one_in(12) {
        capacity = Capacity::fit(connections, max_frame, max_wire, 64 * 1024).expect("enough");
    } else {
        if !choices.one_in(8) {
            let size = choices.size(max_wire / 8 + 1, 3 * max_wire);
            capacity.receive = Blocks { size, count: choices.pick(&[0, 1, 2, 4, 12]) };
            capacity.own_buffer = choices.size(max_wire / 16 + 1, max_wire);
            capacity.frame_buffers = choices.pick(&[1, 2, 4]);
            capacity.pages.size =
                (max_wire.next_power_of_two() >> choices.below(5)).clamp(16, 4096);
        }
        let least = capacity.min_pages();
        capacity.pages.count = least + choices.pick(&[0, 1, least / 2, least, 6 * least]);
    }
    Capacity {
        timers: choices.pick(&[2, 32]),
        memberships: choices.pick(&[3, 16]),
        messages: choices.pick(&[0, 1, 8]),
        jobs: choices.pick(&[0, 0, 1, 3]),
        outbox: true,
        ..capacity
    }
}
