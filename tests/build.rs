//! Notes what this machine lacks, so that the tests that need it show as ignored, and lists
//! the manual's pages, so that their examples are doctests.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    note_what_is_missing();
    list_pages()
}

fn list_pages() -> io::Result<()> {
    let root = Path::new(&env::var_os("CARGO_MANIFEST_DIR").expect("Cargo sets it")).join("..");
    let (docs, readme) = (root.join("docs"), root.join("README.md"));
    println!("cargo::rerun-if-changed={}", docs.display());
    let mut pages =
        fs::read_dir(docs)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    if readme.exists() {
        println!("cargo::rerun-if-changed={}", readme.display());
        pages.push(readme);
    }
    let mut source = String::new();
    for page in pages.iter().filter(|page| page.extension() == Some("md".as_ref())) {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
        source += &format!("#[doc = include_str!({page:?})]\nmod {} {{}}\n", name.to_lowercase());
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("Cargo sets it")).join("pages.rs"), source)
}

fn note_what_is_missing() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(uring_denied, ipv6_missing)");
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        println!("cargo::rustc-cfg=ipv6_missing");
    }
    let is_64_bit = env::var("CARGO_CFG_TARGET_POINTER_WIDTH").is_ok_and(|bits| bits == "64");
    if !(is_64_bit && kernel_allows_uring()) {
        println!("cargo::rustc-cfg=uring_denied");
    }
}

/// Asks the kernel and not millpond, so that a broken driver fails its tests.
#[allow(unreachable_code)]
fn kernel_allows_uring() -> bool {
    // The hosts that the `io-uring` crate has bindings for.
    #[cfg(all(
        target_os = "linux",
        any(
            target_arch = "x86_64",
            target_arch = "aarch64",
            target_arch = "riscv64",
            target_arch = "loongarch64",
            target_arch = "powerpc64"
        )
    ))]
    {
        let ring: io::Result<io_uring::IoUring> =
            io_uring::IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(1);
        return ring.and_then(|ring| ring.submit()).is_ok();
    }
    false
}
