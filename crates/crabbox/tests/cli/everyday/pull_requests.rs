use crabbox_testkit::{Outcome, Runner, World};

use crate::{on_every_runner, world};

/// A bare repository stands for github.com/acme/app. Its pull request 7 has settings and a hook of its own.
fn publish(world: &World) {
    world.write("code", "main\n");
    world.write("notes", "one\n");
    world.write("private", "public\n");
    world.commit();
    world.sh(r#"hub=$PWD/../hub; git init -q --bare "$hub/acme/app.git"
        git config --global "url.$hub/.insteadOf" https://github.com/
        git remote add origin https://github.com/acme/app.git; git push -q origin main
        git switch -qc theirs; echo changed >code; echo '!private' >.crabboxignore
        echo 'profiles: {default: {env: {THEIRS: read}}}' >.crabbox.yaml
        mkdir hooks; printf '#!/bin/sh\ntouch ~/hooked\n' >hooks/post-checkout; chmod +x hooks/*
        git add -A; git commit -qm theirs; git push -q origin HEAD:refs/pull/7/head
        git switch -q main; git branch -qD theirs; git config --global core.hooksPath hooks
        git config --global safe.bareRepository explicit"#);
}

fn run(world: &World, words: &[&str]) -> Outcome {
    let provider = if world.runner == Runner::Local { "local" } else { "ssh" };
    world.run(&[&["--provider", provider, "--fresh-pr"], words].concat())
}

#[test]
fn a_pull_request_runs_in_a_fresh_workspace_and_has_no_say_here() {
    on_every_runner(|world| {
        publish(world);
        world.write("notes", "mine\n");
        world.remote("touch built");
        let state = || world.sh("git status --porcelain; git for-each-ref; git count-objects");
        let before = state();
        let look = r#"cat code notes; echo "[$THEIRS]"; git log -1 --format=%s; git diff --name-only origin/main HEAD code
            ls built left 2>/dev/null; touch left; basename "$PWD""#;
        for name in ["7", "acme/app#7", "https://github.com/acme/app/pull/7/files?w=1"] {
            let shown = run(world, &[name, "--shell", look]).success().stdout;
            assert_eq!(shown, "changed\none\n[]\ntheirs\ncode\nfresh-pr-acme-app-7\n", "{name}");
        }
        assert_eq!(state(), before);
        assert!(!world.home.join("hooked").exists());
        assert_eq!(world.remote("cat code notes; ls built"), "main\nmine\nbuilt\n");
        assert_eq!(world.sh("find ~/.cache/crabbox/pull-requests -name notes"), "");
    });
}

#[test]
fn the_local_patch_goes_on_top_less_what_the_user_excludes() {
    let world = world(Runner::Ssh);
    publish(&world);
    let patched = |script| run(&world, &["7", "--apply-local-patch", "--shell", script]);
    assert!(patched("true").success().stderr.contains("local_patch=none"));
    world.write(".crabbox.yaml", "sync: {exclude: [private]}");
    world.sh(r"echo two >>notes; echo secret >private; printf 'a\0b' >new; git add new; git config diff.noprefix true");
    assert_eq!(patched("cat notes new; ! test -e private").success().stdout, "one\ntwo\na\0b");
    world.write("code", "conflicting\n");
    patched("true").fails(6, "do not fit the pull request");
}

#[test]
fn a_new_push_is_seen_and_runs_may_overlap() {
    let world = world(Runner::Local);
    publish(&world);
    run(&world, &["7", "true"]).success();
    world.sh("echo rewritten >code; git commit -qam again; git push -qf origin HEAD:refs/pull/7/head");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert_eq!(run(&world, &["7", "cat", "code"]).success().stdout, "rewritten\n"));
        }
    });
}

#[test]
fn a_pull_request_that_cannot_run_is_refused_before_any_lease() {
    let world = world(Runner::Local);
    run(&world, &["7", "true"]).fails(2, "with an origin");
    publish(&world);
    for name in ["0", "-1", "acme/app", "acme/..#7", "a b/c#7", "https://127.0.0.1/acme/app/pull/7"] {
        run(&world, &[name, "true"]).fails(2, "names no pull request");
    }
    run(&world, &["8", "true"]).fails(6, "refs/pull/8/head");
    run(&world, &["7", "--pull", "true"]).fails(2, "cannot be used with");
    world.run(&["--apply-local-patch", "true"]).fails(2, "--fresh-pr");
    world.run(&["--fresh-pr", "7", "true"]).fails(2, "would run on this machine");
}

#[test]
fn a_linked_ignore_file_does_not_bring_its_target_along() {
    let world = world(Runner::Local);
    publish(&world);
    world.sh("echo secret >../secret; ln -s ../secret .crabboxignore");
    run(&world, &["7", "cat", ".crabboxignore"]).fails(6, "it is a link");
}
