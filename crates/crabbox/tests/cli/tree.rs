//! The command sees exactly the checkout, whatever happened to either side since the last run.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crabbox_testkit::{Outcome, Runner, World, noise, snapshot};

use crate::{on_every_runner, world};

/// Ages the files until their metadata is trusted, so that the fast path is what gets tested.
const SETTLE: &str = "sleep 0.1";

/// Names the paths that differ, because whole trees are too long to read.
#[track_caller]
pub fn assert_same_tree(checkout: &Path, workspace: &Path) {
    let (ours, theirs) = (snapshot(checkout), snapshot(workspace));
    let paths = ours.keys().chain(theirs.keys().filter(|path| !ours.contains_key(*path)));
    let sides = paths.map(|path| (path, ours.get(path), theirs.get(path)));
    let different: Vec<_> = sides.filter(|(_, ours, theirs)| ours != theirs).collect();
    assert!(different.is_empty(), "path, checkout, workspace: {different:#?}");
}

#[track_caller]
fn assert_syncs(world: &World) {
    assert_same_tree(&world.checkout, &world.sync());
}

pub fn paths_in(folder: &Path) -> Vec<String> {
    snapshot(folder).keys().map(|path| path.to_string_lossy().into()).collect()
}

/// How many files a sync with these flags writes and removes.
fn changes(world: &World, flags: &[&str]) -> [u64; 2] {
    let timing = world.run(&[&["--sync-only", "--timing-json"], flags].concat()).success().timing();
    ["syncFiles", "syncRemoved"].map(|field| timing[field].as_u64().expect(field))
}

#[test]
fn the_file_set_is_gits_own() {
    on_every_runner(|world| {
        world.sh("for f in edited deleted unstaged forced.log; do echo old >$f; done
            echo '*.log' >.gitignore; git add -f forced.log");
        world.commit();
        world.sh("echo new >edited; rm deleted; git rm -q --cached unstaged; mkdir empty; mkfifo pipe
            echo private >>.git/info/exclude; touch staged untracked ignored.log private; git add staged");
        let workspace = world.sync();
        let expected = [".gitignore", "edited", "forced.log", "staged", "unstaged", "untracked"];
        assert_eq!(paths_in(&workspace), expected);
        assert_eq!(fs::read(workspace.join("edited")).unwrap(), b"new\n");
    });
}

#[test]
fn a_repository_with_no_commit_syncs_even_when_empty() {
    on_every_runner(|world| {
        assert_eq!(world.remote("ls"), "");
        world.sh("echo a >staged; git add staged; echo b >untracked");
        assert_syncs(world);
    });
}

#[test]
fn submodules_and_nested_repositories_sync_with_their_edits() {
    on_every_runner(|world| {
        world.sh("make() { git init -q $1; echo $1 >$1/file; git -C $1 add .; git -C $1 commit -qm one; }
            make ../inner; make ../outer; make nested
            git -C ../outer submodule -q add ../inner deep; git -C ../outer commit -qm two
            git submodule -q add ../outer lib; git submodule -q update --init --recursive; git commit -qm one");
        assert_syncs(world);
        world.sh("echo edited >lib/deep/file; echo new >lib/new; rm lib/file; echo new >nested/new");
        assert_syncs(world);
        world.sh("git submodule -q deinit -f lib; rm -rf nested");
        assert_syncs(world);
        assert_eq!(world.remote("ls -A lib; ls"), "lib\n");
    });
}

#[test]
fn a_linked_worktree_gets_a_workspace_of_its_own() {
    on_every_runner(|world| {
        world.write("file", "main");
        world.commit();
        world.sh("git worktree add -q ../linked; echo linked >../linked/file; mkdir ../linked/sub");
        let (main, linked) = (world.sync(), world.root.join("linked"));
        let ran = Outcome::of(world.crabbox(&["run", "--", "pwd"]).current_dir(linked.join("sub"))).success();
        assert_same_tree(&linked, Path::new(ran.stdout.trim_end()));
        assert_same_tree(&world.checkout, &main);
    });
}

#[test]
fn symlinks_arrive_as_written_and_are_never_followed() {
    on_every_runner(|world| {
        world.sh("echo secret >../secret; mkdir real; echo a >real/file
            ln -s ../secret up; ln -s \"$PWD/../secret\" absolute; ln -s real folder; ln -s nowhere dangling
            ln -s loop loop; ln -s ./real//./file untidy; ln -s \"$(printf %0200d 0)\" long");
        world.commit();
        assert_syncs(world);
        world.sh("rm folder dangling; ln -s ./real folder; ln -s nowhera dangling");
        assert_syncs(world);
    });
}

#[test]
fn permissions_follow_the_checkout() {
    on_every_runner(|world| {
        let modes = || world.remote("ls -l a b c | cut -c 1-10");
        world.sh("echo a >a; echo b >b; echo c >c; chmod 755 a; chmod 600 b; chmod 444 c");
        world.commit();
        assert_eq!(modes(), "-rwxr-xr-x\n-rw-------\n-r--r--r--\n");
        world.sh("chmod 644 a c; chmod 775 b; echo d >c; chmod 444 c");
        assert_eq!(modes(), "-rw-r--r--\n-rwxrwxr-x\n-r--r--r--\n");
    });
}

#[test]
fn a_written_file_is_newer_than_what_was_built_and_the_others_are_untouched() {
    on_every_runner(|world| {
        world.sh("echo a >edited; echo a >kept");
        world.remote(&format!("touch built; {SETTLE}"));
        world.sh("echo b >edited; touch -t 200001010000 edited; touch kept");
        assert_eq!(world.remote("find edited kept -newer built"), "edited\n");
    });
}

#[test]
fn any_bytes_may_be_in_a_name() {
    let long = [b'n'; 255];
    let mut names: Vec<&[u8]> = vec![&long, b"new\nline", b"ends\n", b" a\tb ", b"-rf", b"-", b"*", b"[a]?"];
    names.extend([&br#"'"\n\"#[..], b"$HOME`x`", b"a|b", b"a=b", b":(top)", b"%s", b"\x01\x1e\r", b"~"]);
    names.push("日本語é".as_bytes());
    // APFS refuses names that are not UTF-8.
    names.extend(cfg!(target_os = "linux").then_some(&b"\xff\x81\xfe"[..]));
    on_every_runner(|world| {
        let write_all = |content| {
            for name in names.iter().map(|name| OsStr::from_bytes(name)) {
                world.write(Path::new(name).join(name), content);
            }
        };
        write_all("one");
        assert_syncs(world);
        world.commit();
        write_all("two");
        assert_syncs(world);
        world.remote(r#"for file in ./*/*; do printf bad >"$file"; done"#);
        assert_syncs(world);
        world.sh("rm -r ./*");
        assert_eq!(world.remote("ls"), "");
    });
}

const SHAPES: [(&str, &str); 3] = [
    ("file", "echo file >$name"),
    ("folder", "mkdir -p $name/sub; echo inside >$name/sub/file"),
    ("link", "ln -s ../real $name"),
];

/// Gives each pair of shapes a path, in the first shape of the pair or in the second.
fn reshape(side: usize) -> String {
    let pairs = SHAPES.iter().flat_map(|from| SHAPES.iter().map(move |to| [from, to]));
    let script = |pair: [&(&str, &str); 2]| {
        format!("name=swaps/{}-{}; rm -rf $name; {}\n", pair[0].0, pair[1].0, pair[side].1)
    };
    pairs.map(script).collect()
}

#[test]
fn files_folders_and_links_swap_in_every_direction_on_either_side() {
    on_every_runner(|world| {
        world.sh(&format!("mkdir -p swaps real/sub; echo real >real/sub/file; {}", reshape(0)));
        world.commit();
        world.remote(&reshape(1));
        assert_syncs(world);
        for side in [1, 0] {
            world.sh(&reshape(side));
            assert_syncs(world);
        }
    });
}

#[test]
fn paths_hidden_by_a_sparse_checkout_are_not_deletions() {
    on_every_runner(|world| {
        (0..200).for_each(|number| world.write(format!("hidden/{number}"), "x"));
        world.write("shown/file", "x");
        world.commit();
        assert_syncs(world);
        for index in ["--no-sparse-index", "--sparse-index"] {
            world.sh(&format!("git sparse-checkout set --cone {index} shown"));
            assert_eq!(world.remote("ls; git status --porcelain"), "shown\n");
        }
        world.sh("git sparse-checkout disable");
        assert_syncs(world);
    });
}

#[test]
fn an_edit_with_the_same_size_and_mtime_is_found_on_either_side() {
    let forge = |text| format!("touch -r file ../time; echo {text} >file; touch -r ../time file");
    on_every_runner(|world| {
        world.sh("echo aaa >file; touch -t 202001010000 file");
        world.commit();
        for (pause, text) in [(SETTLE, "bbb"), (":", "ccc")] {
            world.sh(pause);
            world.sync();
            world.sh(&forge(text));
            assert_eq!(world.remote("cat file"), format!("{text}\n"));
            world.sh(pause);
            world.remote(&forge("xxx"));
            assert_eq!(world.remote("cat file"), format!("{text}\n"));
        }
    });
}

#[test]
fn a_command_runs_only_on_a_tree_equal_to_the_checkout() {
    on_every_runner(|world| {
        world.sh("mkdir -p src/deep; echo a >a; echo b >src/b; echo c >src/deep/c; ln -s a link");
        world.commit();
        let describe = "find . -name .git -prune -o -print | LC_ALL=C sort; cat a src/b src/deep/c
            readlink link; ls -l a | cut -c 1-10";
        let expected = world.sh(describe);
        let mut previous = "nothing";
        for damage in [
            "echo more >>a; : >src/b; ln -sf src/b link",
            "rm -r a src",
            "chmod 755 a; mv src/b x; mv src/deep/c src/b; mv x src/deep/c",
            "rm a; mkfifo a",
            "echo x >src/deep/c; chmod 0 a src/deep; chmod 500 src .",
            "rm a; mkdir -p a/locked; touch a/locked/file; chmod 0 a/locked",
            "git rm -qrf .",
            r#"cd ..; rm -rf "$OLDPWD""#,
            ":",
        ] {
            assert_eq!(world.remote(&format!("{describe}; {damage}")), expected, "after {previous}");
            previous = damage;
        }
    });
}

#[test]
fn sync_removes_only_what_it_placed() {
    on_every_runner(|world| {
        world.sh("mkdir -p mixed ours/deep; touch kept mixed/source ours/deep/source excluded ignored");
        world.remote("mkdir target empty; touch target/app mixed/source.o beside");
        world.sh("rm -r mixed ours; echo excluded >.crabboxignore; echo ignored >.gitignore");
        let workspace = world.sync();
        let expected = [".crabboxignore", ".gitignore", "beside", "kept", "mixed/source.o", "target/app"];
        assert_eq!(paths_in(&workspace), expected);
        assert!(workspace.join("empty").is_dir() && !workspace.join("ours").exists());
        // A path that sync has given up belongs to the command.
        world.remote("touch excluded");
        assert!(world.sync().join("excluded").exists());
    });
}

#[test]
fn sync_writes_nothing_outside_the_workspace() {
    on_every_runner(|world| {
        world.sh("mkdir written removed; for f in written/a removed/b soft hard; do echo old >$f; done");
        world.remote(
            "mkdir ~/outside; for f in a b c d; do echo precious >~/outside/$f; done
            rm -r written removed soft hard
            for f in written removed new; do ln -s ~/outside $f; done; ln -s ~/outside/c soft; ln ~/outside/d hard",
        );
        let outside = world.runner_home().join("outside");
        let before = snapshot(&outside);
        world.sh("rm -r removed; mkdir new; for f in written/a new/e soft hard; do echo new >$f; done");
        assert_eq!(world.remote("cat written/a new/e soft hard; rm removed"), "new\n".repeat(4));
        assert_eq!(snapshot(&outside), before);
        for link in
            ["rm -rf .git; ln -s ~/outside .git", r#"cd ..; rm -rf "$OLDPWD"; ln -s ~/outside "$OLDPWD""#]
        {
            world.remote(link);
            assert_syncs(world);
            assert_eq!(snapshot(&outside), before, "after {link}");
        }
    });
}

#[test]
fn with_deletion_off_a_removed_file_stays_until_it_is_on_again() {
    on_every_runner(|world| {
        world.sh("touch gone kept swapped");
        let workspace = world.sync();
        world.sh("rm gone swapped; mkdir swapped; touch swapped/file");
        for _ in 0..2 {
            Outcome::of(world.crabbox(&["run", "--sync-only"]).env("CRABBOX_SYNC_DELETE", "false")).success();
            assert_eq!(paths_in(&workspace), ["gone", "kept", "swapped/file"]);
        }
        assert_syncs(world);
    });
}

#[test]
fn an_interrupted_sync_changes_nothing_and_runs_nothing() {
    for world in [Runner::Ssh, Runner::Plain].map(world) {
        world.sh("echo old >a; echo old >big; echo old >gone");
        let workspace = world.sync();
        let before = snapshot(&workspace);
        world.sh("echo new >a; rm gone");
        world.write("big", noise(3 << 20));
        world.relay().cut_after(1 << 20);
        world.relay().set_down(true);
        world.run(&["--", "touch", "ran"]).fails(255, "link lost");
        assert_eq!(snapshot(&workspace), before);
        world.relay().set_down(false);
        world.relay().cut_after(1 << 20);
        assert!(world.run(&["--", "true"]).success().stderr.contains("trying again"));
        assert_syncs(&world);
    }
}

#[test]
fn only_what_differs_is_sent() {
    on_every_runner(|world| {
        world.sh("echo a >a; echo b >b; echo c >c");
        assert_eq!(changes(world, &[]), [3, 0]);
        assert_eq!(changes(world, &[]), [0, 0]);
        world.sh("touch a; echo edited >b; rm c");
        assert_eq!(changes(world, &[]), [1, 1]);
    });
}

#[test]
fn a_laptop_that_lost_its_cache_still_knows_what_to_remove() {
    on_every_runner(|world| {
        world.sh("echo a >kept; echo a >gone; echo a >damaged");
        world.remote("echo b >damaged");
        world.sh(r#"rm gone; rm -r "$XDG_CACHE_HOME/crabbox/sync""#);
        assert_eq!(changes(world, &[]), [1, 1]);
        assert_syncs(world);
    });
}

#[test]
fn the_helper_and_plain_mode_can_take_turns() {
    let world = world(Runner::Ssh);
    for (turn, helper) in ["true", "false", "true", "false"].into_iter().enumerate() {
        world.sh(&format!("rm -f turn*; echo {turn} >turn{turn}; echo same >kept"));
        let mut run = world.crabbox(&["run", "--shell", "cat kept turn*; echo harm >kept"]);
        let ran = Outcome::of(run.env("CRABBOX_RUNNER_HELPER", helper)).success();
        assert_eq!(ran.stdout, format!("same\n{turn}\n"));
    }
}

#[test]
fn no_sync_takes_the_workspace_as_it_is() {
    on_every_runner(|world| {
        world.write("file", "one\n");
        world.remote("echo two >>file");
        world.write("new", "");
        assert_eq!(world.run(&["--no-sync", "--shell", "ls; cat file"]).success().stdout, "file\none\ntwo\n");
        assert_syncs(world);
    });
}

#[test]
fn checksum_repairs_the_workspace_and_keeps_build_output() {
    on_every_runner(|world| {
        world.sh("echo a >a; echo b >b");
        world.remote("echo x >a; echo c >built");
        // Plain mode cannot hash on the runner, so it sends everything.
        assert_eq!(changes(world, &["--checksum"]), [if world.runner == Runner::Plain { 2 } else { 1 }, 0]);
        assert_eq!(world.run(&["--no-sync", "--shell", "cat a b built"]).success().stdout, "a\nb\nc\n");
    });
}

#[test]
fn full_resync_starts_from_nothing_even_with_a_damaged_record() {
    on_every_runner(|world| {
        world.write("file", "content");
        world.remote("mkdir built; touch built/app; chmod 500 built; echo x | tee ../.crabbox/*/ledger");
        world.sh(r#"rm -r "$XDG_CACHE_HOME/crabbox/sync""#);
        world.run(&["--", "true"]).fails(6, "--full-resync");
        assert_eq!(world.run(&["--full-resync", "--", "ls"]).success().stdout, "file\n");
        assert_syncs(world);
    });
}
