//! What is chosen to sync, how `sync-plan` explains it, and what is refused before a runner is reached.

use crabbox_testkit::{Outcome, Runner, World};
use serde_json::{Value, json};

use crate::tree::paths_in;
use crate::world;

fn plan(world: &World, arguments: &[&str]) -> Outcome {
    Outcome::of(world.crabbox(&["sync-plan"]).args(arguments))
}

fn plan_json(world: &World, arguments: &[&str]) -> Value {
    serde_json::from_str(&plan(world, &[&["--json"], arguments].concat()).success().stdout).unwrap()
}

fn sync_with(world: &World, variable: &str, value: &str) -> Outcome {
    Outcome::of(world.crabbox(&["run", "--sync-only"]).env(variable, value))
}

fn commit_many(world: &World) {
    (0..200).for_each(|number| world.write(format!("many/{number}"), number.to_string()));
    world.commit();
}

#[test]
fn a_mass_deletion_is_refused_staged_or_not_until_it_is_allowed() {
    let world = world(Runner::Local);
    commit_many(&world);
    let workspace = world.sync();
    for deletion in ["rm -r many", "git add -A"] {
        world.sh(deletion);
        world
            .run(&["--", "touch", "ran"])
            .fails(6, "200 tracked files")
            .fails(6, "CRABBOX_ALLOW_MASS_DELETIONS=1");
        assert_eq!(paths_in(&workspace).len(), 200);
    }
    sync_with(&world, "CRABBOX_ALLOW_MASS_DELETIONS", "1").success();
    assert!(paths_in(&workspace).is_empty());
}

#[test]
fn a_smaller_deletion_a_staged_move_and_a_committed_deletion_pass() {
    let world = world(Runner::Local);
    commit_many(&world);
    for (change, files) in [
        ("find many -type f ! -name 0 -exec rm {} +", 1),
        ("git checkout -q .; git mv many moved", 200),
        ("git rm -qrf moved; git commit -qm gone", 0),
    ] {
        world.sh(change);
        assert_eq!(paths_in(&world.sync()).len(), files, "{change}");
    }
}

#[test]
fn a_large_sync_is_refused_before_connecting_unless_it_is_forced() {
    let world = world(Runner::Ssh);
    world.sh("echo 0123456789 | tee a b >c");
    sync_with(&world, "CRABBOX_SYNC_FAIL_FILES", "3")
        .fails(6, "sync.failFiles")
        .fails(6, "--force-sync-large");
    sync_with(&world, "CRABBOX_SYNC_FAIL_BYTES", "33").fails(6, "sync.failBytes");
    assert_eq!(world.relay().bytes_sent(), 0);
    world.write(".crabbox.yaml", "sync:\n  failFiles: 3\n");
    world.run(&["--sync-only"]).fails(6, "sync.failFiles");
    world.run(&["--sync-only", "--force-sync-large"]).success();
    sync_with(&world, "CRABBOX_SYNC_ALLOW_LARGE", "true").success();
}

#[test]
fn the_size_limits_measure_what_is_dirty_or_else_everything() {
    let world = world(Runner::Local);
    world.sh("touch a b c");
    world.commit();
    let warned = || sync_with(&world, "CRABBOX_SYNC_WARN_FILES", "3").success().stderr.contains("large sync");
    assert!(warned());
    world.write("a", "edited");
    assert!(!warned());
}

#[test]
fn a_folder_that_is_no_git_checkout_is_refused_before_connecting() {
    let world = world(Runner::Ssh);
    world.sh("rm -rf .git; touch file");
    world.run(&["--", "true"]).fails(6, "not in a Git checkout").fails(6, "git init");
    plan(&world, &[]).fails(6, "not in a Git checkout");
    assert_eq!(world.relay().bytes_sent(), 0);
}

#[test]
fn a_path_that_is_too_deep_is_named() {
    let world = world(Runner::Local);
    world.write("d/".repeat(200) + "deepest", "");
    assert_eq!(paths_in(&world.sync()).len(), 1);
    world.write("d/".repeat(201) + "beyond", "");
    world.run(&["--sync-only"]).fails(6, "beyond: it is more than 200 folders deep");
}

#[test]
fn the_ignore_file_may_have_a_byte_order_mark_and_crlf() {
    let world = world(Runner::Local);
    world.sh("mkdir -p logs src/logs; touch first a.pem keep.pem logs/a src/logs/a '#note'");
    world.write(".crabboxignore", "\u{feff}first\r\n#note\r\n\r\n*.pem\r\n!keep.pem\r\n./logs/\r\n");
    world.commit();
    assert_eq!(paths_in(&world.sync()), ["#note", ".crabboxignore", "keep.pem", "src/logs/a"]);
    world.write(".crabboxignore", b"\xff\xfea\0");
    world.run(&["--sync-only"]).fails(2, ".crabboxignore");
}

#[test]
fn built_in_excludes_drop_only_untracked_files_and_can_be_overruled() {
    let world = world(Runner::Local);
    world.write("dist/tracked", "");
    world.commit();
    for path in ["dist/built", "web/node_modules/a", "src/target/mod.rs", ".crabbox/logs/a"] {
        world.write(path, "");
    }
    assert_eq!(paths_in(&world.sync()), ["dist/tracked"]);
    world.write(".crabboxignore", "!src/target\n!.crabbox\ndist\n");
    assert_eq!(paths_in(&world.sync()), [".crabboxignore", "src/target/mod.rs"]);
}

#[test]
fn includes_narrow_the_set_and_excludes_add_up_across_layers() {
    let world = world(Runner::Local);
    for path in ["a.toml", "docs/b.toml", "docs/src/c", "src/d", "src/e.key", "src/deep/keys/f"] {
        world.write(path, "");
    }
    world.write(".crabbox.yaml", "sync:\n  include: [src, '*.toml']\n  exclude: ['**/keys/*']\n");
    world.commit();
    let user_file = Outcome::of(&mut world.crabbox(&["config", "path"])).success().stdout;
    world.write(user_file.trim_end(), "sync:\n  exclude: ['*.key']\n");
    assert_eq!(paths_in(&world.sync()), ["a.toml", "src/d"]);
}

#[test]
fn sync_plan_lists_the_largest_files_without_connecting() {
    let world = world(Runner::Ssh);
    world.write("assets/large", [0; 3000]);
    world.write("small", "x");
    world.write("node_modules/huge", [0; 9000]);
    let text = plan(&world, &[]).success().stdout;
    assert!(text.contains("2 files") && !text.contains("huge"), "{text}");
    assert!(text.find("assets/large").unwrap() < text.find("small").unwrap(), "{text}");
    assert!(!plan(&world, &["--limit", "1"]).success().stdout.contains("small"));
    assert_eq!(world.relay().bytes_sent(), 0);
}

#[test]
fn sync_plan_reports_sizes_and_the_guardrail_as_json() {
    let world = world(Runner::Local);
    world.write("dist/tracked", [0; 100]);
    world.write("gone", "x");
    world.commit();
    world.sh("rm gone; echo 123456789 >new");
    let report = plan_json(&world, &[]);
    for (pointer, expected) in [
        ("/candidate/files", json!(2)),
        ("/candidate/bytes", json!(110)),
        ("/dirtyDelta/files", json!(2)),
        ("/dirtyDelta/bytes", json!(10)),
        ("/deletedTrackedPaths", json!(1)),
        ("/protectedTrackedFiles/count", json!(1)),
        ("/guardrail/status", json!("ok")),
        ("/topFiles/0/path", json!("dist/tracked")),
        ("/topDirs/0/path", json!("dist")),
    ] {
        assert_eq!(report.pointer(pointer), Some(&expected), "{pointer} in {report:#}");
    }
}

#[test]
fn sync_plan_names_the_rule_that_decided() {
    let world = world(Runner::Local);
    world.sh("mkdir dist src; touch dist/tracked src/main gone
        printf '# logs\\n*.log\\n' >.gitignore; printf '*.pem\\n!public.pem\\n' >.crabboxignore");
    world.commit();
    world.sh("rm gone; touch dist/built new a.log a.pem public.pem");
    for (path, synced, reason) in [
        ("src/main", true, "tracked by Git"),
        ("src", true, "1 synced file"),
        ("new", true, "untracked"),
        ("dist/tracked", true, "`dist` (built in) does not apply"),
        ("public.pem", true, "`!public.pem` (.crabboxignore:2)"),
        ("dist/built", false, "`dist` (built in)"),
        ("a.log", false, "`*.log` (.gitignore:2)"),
        ("a.pem", false, "`*.pem` (.crabboxignore:1)"),
        ("gone", false, "deleted"),
        ("missing", false, "no such file"),
        (".git/config", false, "Git's own files"),
    ] {
        let text = plan(&world, &["--why", path]).success().stdout;
        assert!(text.contains(reason), "{path}: {text}");
        assert_eq!(plan_json(&world, &["--why", path])["synced"], synced, "{path}");
    }
    let mut from_below = world.crabbox(&["sync-plan", "--why", "../a.pem"]);
    let text = Outcome::of(from_below.current_dir(world.checkout.join("src"))).success().stdout;
    assert!(text.contains("`*.pem`"), "{text}");
}
