//! House rules that no compiler checks.

use std::fs;
use std::path::{Path, PathBuf};

/// Each may depend only on those before it.
const CRATES: [&str; 10] = [
    "crabbox-core",
    "crabbox-runner",
    "crabbox-sync",
    "crabbox-link",
    "crabbox-api",
    "crabbox-providers",
    "crabbox-leases",
    "crabbox-evidence",
    "crabbox-coordinator",
    "crabbox",
];
const LONGEST_FILE: usize = 600;

fn crates() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let below = |path: PathBuf| match path.extension() {
        Some(extension) if extension == "rs" => vec![(path.clone(), fs::read_to_string(path).unwrap())],
        _ if path.is_dir() => sources(&path),
        _ => Vec::new(),
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| below(entry.unwrap().path())).collect()
}

#[test]
fn crates_depend_only_on_those_before_them() {
    for (position, name) in CRATES.iter().enumerate() {
        let manifest = fs::read_to_string(crates().join(name).join("Cargo.toml")).unwrap();
        for later in &CRATES[position..] {
            assert!(!manifest.contains(&format!("\n{later}.workspace")), "{name} depends on {later}");
        }
    }
}

#[test]
fn no_file_outgrows_one_job() {
    for (path, text) in sources(crates()) {
        assert!(text.lines().count() <= LONGEST_FILE, "split {}", path.display());
    }
}

#[test]
fn only_the_providers_crate_names_a_provider() {
    for name in ["crabbox-core", "crabbox-leases", "crabbox"] {
        for (path, text) in sources(&crates().join(name).join("src")) {
            // `ssh` and `local` are also a command and a kind of network.
            let mut names = crabbox_providers::ADAPTERS.iter().map(|adapter| adapter.name);
            let is_named = |it: &str| {
                text.contains(&format!("{it:?}")) && (name != "crabbox" || !["ssh", "local"].contains(&it))
            };
            assert!(!names.any(is_named), "{}", path.display());
        }
    }
}

#[test]
fn every_test_that_the_architecture_names_exists() {
    let page = fs::read_to_string(crates().join("../docs/architecture.md")).unwrap();
    assert_tests_exist(page.split_once("## Invariants").unwrap().1);
}

pub fn assert_tests_exist(page: &str) {
    let code: String = sources(crates()).into_iter().map(|(_, text)| text).collect();
    let is_name = |word: &&str| word.matches('_').count() > 2 && word.starts_with(char::is_lowercase);
    let named = page.split('`').skip(1).step_by(2).filter(is_name);
    let named: Vec<_> = named.collect();
    assert!(!named.is_empty());
    for test in named {
        assert!(code.contains(&format!("fn {test}(")), "no test is called {test}");
    }
}
