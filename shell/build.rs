//! Sets `cfg(uring)` for the targets that have the io_uring driver.

use std::env;

/// The processors that the `io-uring` crate has bindings for. `Cargo.toml` lists them too.
const ARCHITECTURES: [&str; 5] = ["x86_64", "aarch64", "riscv64", "loongarch64", "powerpc64"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(uring)");
    let target = |key| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") == "linux"
        && target("POINTER_WIDTH") == "64"
        && ARCHITECTURES.contains(&target("ARCH").as_str())
    {
        println!("cargo::rustc-cfg=uring");
    }
}
