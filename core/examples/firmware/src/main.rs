//! The memo handler on an MPS2 AN386 board, a Cortex-M4. Each of four UARTs is one connection.

#![no_std]
#![no_main]

mod board;
#[path = "../../memo/mod.rs"]
mod memo;

use millpond_core::io::{Polled, StreamDriver, StreamSlot};
use millpond_core::{Capacity, Config, Engine, Opened, static_storage};

use self::board::{UARTS, Uart};
use self::memo::{FRAMING, MAX_FRAME, Memo, Memos};

/// A line may end in two bytes. A UART brings few at a time, so its own buffer can be small.
const CAPACITY: Capacity =
    Capacity { own_buffer: 32, ..Capacity::minimal(UARTS, MAX_FRAME, MAX_FRAME + 2) };

/// Apart from `main`, so that the stack that this takes is free again afterwards.
#[inline(never)]
fn new_engine() -> Engine<'static, Memos> {
    let storage = static_storage!(CAPACITY, Memo).expect("this runs once");
    // A port whose reader is slow gets no more than its share of the memory.
    let config = Config { watermark: 32, ..Config::new(&FRAMING) };
    Engine::new(&Memos, config, storage)
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let mut engine = new_engine();
    let mut slots = [const { StreamSlot::new() }; UARTS];
    let mut driver = StreamDriver::new(&mut slots);

    let mut clock = board::Clock::start();
    let mut idle = Uart::enable_all().map(Some);
    loop {
        let now = clock.now();
        // A serial line has no connect: when one connection ends, the next begins.
        for port in &mut idle {
            if let Some(uart) = port.take() {
                let opened = driver.open(&mut engine, now, Polled::new(uart), &Opened::default());
                *port = opened.err().map(Polled::into_inner);
            }
        }
        driver.turn(&mut engine, now, &mut idle, |idle, stream, _reset| {
            let uart = stream.into_inner();
            let number = uart.number();
            idle[number] = Some(uart);
        });
        // Every millisecond's tick wakes it, which is soon enough for any deadline.
        cortex_m::asm::wfi();
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    cortex_m::asm::udf()
}
