//! `run --pull`.

use crabbox_testkit::{Outcome, Runner, snapshot};

use crate::running::Run;
use crate::{on_every_runner, world};

#[test]
fn what_the_command_changed_comes_back_and_is_listed() {
    on_every_runner(|world| {
        world.sh("mkdir src old; for f in src/a src/same mode old/gone becomes-folder; do echo 1 >$f; done
            printf 'out/\n*.log\n' >.gitignore; echo '*.pem' >.crabboxignore");
        world.commit();
        world.remote("echo earlier >leftover");
        std::thread::sleep(std::time::Duration::from_millis(50));
        let script =
            "echo 2 >src/a; echo 1 >src/same; chmod +x mode; rm -r old becomes-folder; ln -s src/a link
            mkdir -p new/deep out node_modules becomes-folder; echo 3 | tee new/deep/snap becomes-folder/f
            touch out/built new/x.log key.pem node_modules/dep .git/evil; git add -A; exit 5";
        let pulled = world.run(&["--pull", "--shell", script]).fails(5, "command failed");
        let mut listed: Vec<_> =
            pulled.stderr.lines().filter_map(|line| line.strip_prefix("pulled ")).collect();
        listed.sort();
        let expected = "added: becomes-folder/f, added: link, added: new/deep/snap, modified: mode, \
            modified: src/a, removed: becomes-folder, removed: old/gone";
        assert_eq!(listed.join(", "), expected);
        let state = "cat link new/deep/snap; ./mode 2>/dev/null || echo $?; git diff --cached; ls -A; ls .git/evil || :";
        let names = ".crabbox .crabboxignore .git .gitignore becomes-folder link mode new src";
        assert_eq!(
            world.sh(state).split_whitespace().collect::<Vec<_>>().join(" "),
            format!("2 3 127 {names}")
        );
    });
}

#[test]
fn a_newer_local_edit_is_never_overwritten() {
    on_every_runner(|world| {
        world.sh("for f in edited deleted-there deleted-here calm; do echo 1 >$f; done");
        let script = "echo theirs | tee edited deleted-here calm both-new; rm deleted-there; echo ready; cat";
        let mut run = Run::start(world, &["--pull", "--stdin", "--shell", script]);
        run.says("ready");
        world.sh("echo ours | tee edited deleted-there both-new; rm deleted-here");
        drop(run.child.stdin.take());
        assert_eq!(run.exits(0).matches("not pulled, as it has changed here too").count(), 4);
        assert_eq!(
            world.sh("ls -A | wc -l; cat edited deleted-there both-new calm"),
            "5\nours\nours\nours\ntheirs\n"
        );
    });
}

#[test]
fn the_runner_cannot_write_outside_the_checkout_or_into_git() {
    on_every_runner(|world| {
        world.sh("mkdir ../outside; ln -s ../outside ignored-link; ln -s .git/hooks hooks; ln -s ../outside/f file-link
            echo ignored-link >.git/info/exclude");
        let git_before = world.sh("find .git -type f -exec cksum {} +");
        let script =
            "rm hooks file-link; echo x >file-link; mkdir -p ignored-link hooks/d .GIT git~1 sub/.git
            for d in ignored-link hooks hooks/d .GIT git~1 sub/.git .git; do echo x >$d/pre-commit; done";
        world.run(&["--pull", "--shell", script]).success();
        assert_eq!(world.sh("find .git -type f -exec cksum {} +"), git_before);
        assert!(snapshot(&world.root.join("outside")).is_empty());
        assert_eq!(world.sh("find . -name pre-commit | sort"), "./hooks/d/pre-commit\n./hooks/pre-commit\n");
    });
}

#[test]
fn pulling_works_without_the_link_and_after_it_was_lost() {
    let world = world(Runner::Ssh);
    world.write("file", "0\n");
    let mut run = world.crabbox(&["run", "--pull", "--shell", "echo 1 >>file"]);
    Outcome::of(run.env("CRABBOX_LINK_ENABLED", "false")).success();
    let mut run = Run::start(&world, &["--pull", "--stdin", "--shell", "echo 2 >>file; echo ready; cat"]);
    run.says("ready");
    world.relay().cut();
    drop(run.child.stdin.take());
    run.exits(0);
    assert_eq!(world.sh("cat file"), "0\n1\n2\n");
}

#[test]
fn a_moved_folder_arrives_and_what_git_lacks_is_backed_up() {
    on_every_runner(|world| {
        world.sh("mkdir -p src/deep; echo 1 | tee src/clean src/dirty; git add .; git commit -qm one
            echo 2 >src/dirty; echo 3 >src/deep/untracked");
        world.sync();
        std::thread::sleep(std::time::Duration::from_millis(50));
        let stderr = world.run(&["--pull", "--", "mv", "src", "lib"]).success().stderr;
        assert_eq!(world.sh("ls; cat lib/clean lib/dirty lib/deep/untracked"), "lib\n1\n2\n3\n");
        let backups = stderr.split_once("replaced are in ").unwrap().1.lines().next().unwrap();
        assert_eq!(
            world.sh(&format!("cd {backups}; grep -r . | sort")),
            "src/deep/untracked:3\nsrc/dirty:2\n"
        );

        world.sh("mv lib/dirty lib/renamed");
        assert_eq!(world.remote("ls lib"), world.sh("ls lib"));
    });
}

#[test]
fn ignore_rules_count_as_git_reads_them_and_as_the_command_leaves_them() {
    on_every_runner(|world| {
        world.write(".gitignore", "out/*\n!out/keep\n");
        let script = "mkdir out env; touch out/keep out/drop env/big secret; echo '*' >env/.gitignore
            echo secret >>.gitignore";
        world.run(&["--pull", "--shell", script]).success();
        assert_eq!(world.sh("ls . out env | xargs"), ".: env out env: out: keep\n");
    });
}

#[test]
fn nothing_is_pulled_from_a_command_that_was_cut_short() {
    let world = world(Runner::Local);
    world.write("file", "whole");
    world
        .run(&["--pull", "--timeout", "300ms", "--shell", ": >file; sleep 100"])
        .fails(124, "nothing was pulled");
    assert_eq!(world.sh("cat file"), "whole");
}

#[test]
fn nothing_is_pulled_after_another_checkout_has_had_the_workspace() {
    let world = world(Runner::Ssh);
    world.sh("echo ours >file; git init -q ../other/checkout; echo theirs >../other/checkout/file");
    let mut first = Run::command(&world, &["--pull", "--shell", "echo more >>file; echo ready; sleep 0.5"]);
    let mut first = Run::of(first.env("CRABBOX_STATIC_ID", "shared")).watched();
    first.says("ready");
    first.signal(rustix::process::Signal::STOP);
    let mut second = world.crabbox(&["run", "--reclaim", "--", "true"]);
    Outcome::of(second.env("CRABBOX_STATIC_ID", "shared").current_dir(world.root.join("other/checkout")))
        .success();
    first.signal(rustix::process::Signal::CONT);
    assert!(first.exits(6).contains("another run has had the workspace"));
    assert_eq!(world.sh("cat file"), "ours\n");
}
