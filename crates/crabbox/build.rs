//! Links the helper statically on GNU/Linux, so that it runs on Alpine and on older distributions.
//!
//! `-C target-feature=+crt-static` does the same, but Cargo can pass it only to a whole build, where
//! it breaks procedural macros. So the helper's link alone gets `-static-pie`, and a search path in
//! which each shared library that Rust asks for is a linker script naming the static ones.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const ARCHIVES: &str = "GROUP(-l:libc.a -l:libm.a -l:libpthread.a -l:libdl.a -l:libgcc_eh.a -l:libgcc.a)";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |name| env::var(format!("CARGO_CFG_TARGET_{name}")).unwrap_or_default();
    if target("OS") != "linux" || target("ENV") != "gnu" || target("FEATURE").contains("crt-static") {
        return;
    }
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let found = Command::new(linker).arg("-print-file-name=libc.a").output();
    if !found.is_ok_and(|output| output.stdout.starts_with(b"/")) {
        println!("cargo::warning=no libc.a (glibc-static): runners with another libc will use plain mode");
        return;
    }
    let folder = env::var("OUT_DIR").expect("Cargo sets OUT_DIR");
    for library in ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"] {
        fs::write(Path::new(&folder).join(format!("lib{library}.so")), ARCHIVES)
            .expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-arg-bin=crabbox-runner=-L{folder}");
    println!("cargo::rustc-link-arg-bin=crabbox-runner=-static-pie");
}
