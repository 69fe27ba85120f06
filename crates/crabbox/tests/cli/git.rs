//! Git on the runner gives the laptop's answers, and holds nothing that was excluded.

use std::path::Path;

use crabbox_testkit::{Outcome, Runner, World};

use crate::on_every_runner;

const STATUS: &str = "git rev-parse -q --verify HEAD || echo unborn; git branch --show-current
    git status --porcelain=v2 -uall && git diff && git diff --cached";
const FSCK: &str = "git fsck --full --no-dangling --no-progress 2>&1";

/// Asks Git the same on both sides, and returns the answer.
#[track_caller]
fn agree(world: &World, question: &str) -> String {
    let script = format!("set -e; {question}");
    let (there, here) = (world.remote(&script), world.sh(&script));
    assert_eq!(there, here, "the runner (left) and the laptop differ on: {question}");
    here
}

fn against(base: &str) -> String {
    format!(
        "{STATUS}; git merge-base --all {base} HEAD; git diff {base}...; git log --format=%H {base}..HEAD"
    )
}

fn commit(world: &World, path: &str, content: &str) {
    world.write(path, format!("{content}\n"));
    world.commit();
}

/// Pushes `main` to an origin that then vanishes, so that nothing can be fetched from it.
fn publish(world: &World) {
    world.sh("git init -q --bare ../origin.git; git remote add origin ../origin.git
        git push -qu origin main; git remote set-head origin main; rm -rf ../origin.git");
}

/// `origin/main` and the unpushed `feature`, which have both moved on since they parted.
fn diverge(world: &World) {
    commit(world, "a", "ancient");
    commit(world, "a", "at the fork");
    world.sh("git branch feature");
    commit(world, "upstream", "only on main");
    publish(world);
    world.sh("git switch -q feature");
    commit(world, "a", "on the feature");
    commit(world, "src/b", "unpushed");
}

fn configure(world: &World, sync_setting: &str) {
    world.write(".crabbox.yaml", format!("sync:\n  {sync_setting}\n"));
}

/// Every file in the runner's home, and every object of every repository in the workspace.
fn everything_on_the_runner(world: &World) -> String {
    let script = r#"find "$1" -type f -exec cat {} +
        find "$2" -name .git -exec git --no-replace-objects --git-dir {} cat-file --batch-all-objects --batch \;"#;
    let workdir = world.sync();
    assert!(workdir.starts_with(world.runner_home()));
    let places: [&Path; 2] = [world.runner_home(), &workdir];
    Outcome::of(world.command("sh").args(["-ec", script, "sh"]).args(places)).success().stdout
}

#[track_caller]
fn assert_no_secret(held: &str) {
    let leaks: Vec<_> =
        held.match_indices("SECRET-").filter_map(|(at, _)| held[at..].lines().next()).collect();
    assert!(leaks.is_empty(), "on the runner: {leaks:?}");
}

#[test]
fn every_kind_of_uncommitted_change_has_the_same_status() {
    on_every_runner(|world| {
        world.sh("for f in staged unstaged both gone removed moved mode kept; do echo $f > $f; done");
        world.commit();
        world.sh(
            "echo 2 >> staged; echo 2 >> both; echo new > added; git add .; echo 3 | tee -a both unstaged
            rm gone; git rm -q removed; git mv moved renamed; chmod +x mode; git rm -q --cached kept
            echo intent > intent; git add -N intent; mkdir new; echo new > new/file; ln -s staged link",
        );
        assert_eq!(agree(world, "git status --porcelain").lines().count(), 13);
        agree(world, &format!("{STATUS}; {FSCK}"));
        for step in ["git add -A", "git reset -q", "git stash -qu", "git stash pop -q"] {
            world.sh(step);
            agree(world, STATUS);
        }
    });
}

#[test]
fn a_conflict_has_the_same_three_sides() {
    on_every_runner(|world| {
        diverge(world);
        world.sh("git switch -q main; echo theirs > a; git commit -qam theirs; git switch -q feature
            git merge -q main || true");
        let answer = agree(world, &format!("{STATUS}; git show :1:a :2:a :3:a; {FSCK}"));
        assert!(answer.contains("u UU"), "{answer}");
        commit(world, "a", "resolved");
        agree(world, &against("origin/main"));
    });
}

#[test]
fn diffs_against_an_unreachable_origin_agree_as_head_moves() {
    on_every_runner(|world| {
        diverge(world);
        let question = format!("{}; git diff main...; {FSCK}", against("origin/main"));
        assert!(agree(world, &question).contains("+unpushed"));
        for step in [
            "echo more >> a; git commit -qam more",
            "git commit -q --amend -m amended",
            "git merge -q --no-edit origin/main",
            "git switch -q main",
            "git switch -q --detach feature~2",
            "git switch -q feature; git branch -m feature/renamed",
            "git reset -q --hard HEAD~1; git rebase -q origin/main",
            "git branch -m feature",
        ] {
            world.sh(step);
            agree(world, &question);
        }
    });
}

#[test]
fn a_side_branch_from_below_the_fork_adds_no_merge_base() {
    on_every_runner(|world| {
        diverge(world);
        world.sh("git switch -qc side main~2; echo side > side; git add side; git commit -qm side
            git switch -q feature; git merge -q --no-edit side");
        agree(world, &format!("{}; {FSCK}", against("origin/main")));
    });
}

#[test]
fn only_the_history_since_the_merge_base_travels() {
    on_every_runner(|world| {
        diverge(world);
        world.sh("git switch -qc other; echo elsewhere > a; git commit -qam other; git switch -q feature
            echo stashed > a; git stash -q");
        let held = everything_on_the_runner(world);
        assert!(held.contains("\nat the fork\n") && held.contains("\nonly on main\n"));
        for unneeded in ["\nancient\n", "\nelsewhere\n", "\nstashed\n"] {
            assert!(!held.contains(unneeded), "{unneeded:?} travelled");
        }
        assert_eq!(world.remote("git rev-list --count --all"), "4\n");
    });
}

#[test]
fn the_base_can_be_a_tag_or_a_commit() {
    on_every_runner(|world| {
        diverge(world);
        world.sh("git tag -am release v1 main~2; git tag light main~1; git tag -am next v2 HEAD~1");
        for base in ["refs/tags/v2", "v1", "light", world.sh("git rev-parse main~2").trim()] {
            configure(world, &format!("baseRef: \"{base}\""));
            agree(world, &format!("{}; git diff origin/main...; git describe; {FSCK}", against(base)));
        }
        configure(world, "baseRef: absent");
        assert!(
            world.run(&["--", "git", "status"]).success().stderr.contains("sync.baseRef names \"absent\"")
        );
    });
}

#[test]
fn a_shallow_clone_works_and_deepening_it_brings_the_merge_base() {
    on_every_runner(|world| {
        diverge(world);
        world.sh("git switch -q main; mv .git ../full.git; rm -rf ./*
            git clone -q --depth 1 --no-single-branch \"file://$PWD/../full.git\" .; git switch -q feature");
        agree(world, &format!("{STATUS}; git log --format=%H; {FSCK}"));
        world.sh("git fetch -q --unshallow");
        agree(world, &format!("{}; {FSCK}", against("origin/main")));
    });
}

#[test]
fn a_sparse_index_hides_paths_without_deleting_them() {
    on_every_runner(|world| {
        world.sh("mkdir shown hidden; echo 1 > shown/a; echo 2 > hidden/changed; echo bulky > hidden/still");
        world.commit();
        world.sh("git tag before; git sparse-checkout set --sparse-index shown; echo 3 >> shown/a");
        agree(world, &format!("{STATUS}; git ls-files -t; ls"));
        world.sh("git sparse-checkout add hidden; echo 4 >> hidden/changed; git commit -qam change
            git sparse-checkout set shown");
        agree(world, STATUS);
        configure(world, "baseRef: before");
        assert!(agree(world, &against("before")).contains("\n+4\n"));
        assert!(!everything_on_the_runner(world).contains("\nbulky\n"));
        world.sh("git sparse-checkout disable");
        agree(world, &format!("{}; {FSCK}", against("before")));
    });
}

#[test]
fn submodules_are_repositories_with_the_same_status() {
    on_every_runner(|world| {
        world.sh("git init -q ../lib; (cd ../lib; echo 1 > f; git add f; git commit -qm one)
            git submodule -q add \"$PWD/../lib\" vendor/lib; git submodule -q add \"$PWD/../lib\" unused
            git commit -qm submodules; git submodule -q deinit unused");
        let question =
            format!("{STATUS}; git submodule status | cut -d'(' -f1; cd vendor/lib; {STATUS}; {FSCK}");
        for step in
            ["true", "echo 2 >> f; echo new > new", "git add .; git commit -qm two", "cd ..; git add lib"]
        {
            world.sh(&format!("cd vendor/lib; {step}"));
            agree(world, &question);
        }
        world.sh("git rm -qf vendor/lib; git commit -qm gone; rmdir vendor");
        agree(world, &format!("{STATUS}; ls"));
    });
}

#[test]
fn a_linked_worktree_and_a_sha256_repository_get_a_repository_of_their_own() {
    on_every_runner(|world| {
        world.sh(
            "rm -rf .git; git init -q --object-format=sha256 ../first; cd ../first; echo 1 > a; git add a
            git commit -qm one; git worktree add -qb linked ../checkout",
        );
        commit(world, "b", "linked");
        world.write("a", "edited\n");
        assert!(agree(world, &format!("{}; {FSCK}", against("main"))).contains("+linked"));
    });
}

#[test]
fn what_a_command_does_to_the_repository_is_undone() {
    const COMMIT: &str =
        "git add -A; git -c user.name=R -c user.email=r@example.com commit -q --allow-empty -m R";
    on_every_runner(|world| {
        world.write("a", "not committed yet\n");
        world.remote(&format!("set -e; {COMMIT}"));
        assert!(agree(world, STATUS).starts_with("unborn"));

        diverge(world);
        world.write("a", "dirty\n");
        for deed in [
            COMMIT,
            &format!("git switch -qc elsewhere; {COMMIT}"),
            "git reset -q --hard HEAD~1; touch .git/index.lock",
            &format!("{COMMIT}; git gc -q --prune=now"),
            "rm -rf .git",
        ] {
            world.remote(&format!("set -e; {deed}"));
            agree(world, &format!("{}; {FSCK}", against("origin/main")));
        }
        world.remote("git pack-refs --all");
        world.sh("git branch -m renamed");
        agree(world, "git branch");
    });
}

#[test]
fn excluded_content_never_leaves_the_laptop() {
    on_every_runner(|world| {
        world.sh("git init -q ../lib; cd ../lib; echo SECRET-submodule > k.pem; echo open-submodule > f
            git add .; git commit -qm one");
        world.sh("mkdir vault; for f in still.pem changed.pem deleted.pem vault/old later.env; do
            echo SECRET-base-$f > $f; done; echo SECRET-moved > moved; echo open-base > open
            git submodule -q add \"$PWD/../lib\" lib");
        commit(world, ".crabboxignore", "*.pem\nvault");
        publish(world);
        world.sh("git switch -qc feature; git rm -q deleted.pem vault/old later.env; git mv moved moved.pem
            echo later.env > .gitignore; echo SECRET-passing > passing.pem; echo open-passing > open");
        commit(world, "changed.pem", "SECRET-committed");
        world.sh("git rm -q passing.pem");
        commit(world, "open", "open-head");
        world.sh("echo SECRET-staged > changed.pem; echo SECRET-added > added.pem; git add .
            echo SECRET-unstaged > changed.pem; echo SECRET-untracked > untracked.pem; echo SECRET-ignored > later.env");

        let held = everything_on_the_runner(world);
        assert_no_secret(&held);
        for open in ["open-base", "open-passing", "open-head", "open-submodule"] {
            assert!(held.contains(open), "the search misses {open}");
        }
        agree(world, "git rev-parse HEAD; git diff --cached --name-status; git diff origin/main... -- open");
        assert!(!world.remote("set -e; git status; git diff origin/main...; git log -p").contains("SECRET-"));

        // A later sync builds on the objects that the runner has.
        world.commit();
        assert_no_secret(&everything_on_the_runner(world));
        assert_eq!(world.remote("git status --porcelain"), "");
    });
}

#[test]
fn a_new_exclude_takes_content_back_and_lifting_it_sends_it_again() {
    on_every_runner(|world| {
        commit(world, "key", "SECRET-key");
        assert!(everything_on_the_runner(world).contains("SECRET-key"));
        world.write(".crabboxignore", "key\n");
        assert_no_secret(&everything_on_the_runner(world));
        agree(world, STATUS);
        world.sh("rm .crabboxignore");
        agree(world, &format!("{STATUS}; git show HEAD:key; {FSCK}"));
    });
}

#[test]
fn what_sync_include_leaves_out_stays_out_of_git_too() {
    on_every_runner(|world| {
        world.write("src/a", "open\n");
        configure(world, "include: [src]");
        commit(world, "private/b", "SECRET-outside");
        assert_no_secret(&everything_on_the_runner(world));
        agree(world, STATUS);
    });
}

#[test]
fn credentials_in_git_settings_never_travel() {
    on_every_runner(|world| {
        commit(world, "a", "open");
        world.sh("git remote add origin https://me:SECRET-password@127.0.0.1/team/app.git
            git remote add other 'https://SECRET-token@127.0.0.1/app.git?key=SECRET-query'
            git config remote.origin.pushurl https://me:SECRET-push@127.0.0.1/app.git
            git config branch.main.remote https://SECRET-branch@127.0.0.1/app.git
            git config submodule.lib.url https://me:SECRET-submodule@127.0.0.1/lib.git
            git config url.https://SECRET-rewrite@127.0.0.1/.insteadOf short:
            git config http.extraHeader 'Authorization: SECRET-header'
            echo SECRET-fetched > .git/FETCH_HEAD; echo SECRET-hook > .git/hooks/pre-push");
        assert_no_secret(&everything_on_the_runner(world));
        assert_eq!(world.remote("git remote get-url origin"), "https://127.0.0.1/team/app.git\n");
    });
}

#[test]
fn without_git_seed_the_runner_has_files_and_no_repository() {
    const LISTING: &str = "ls -A";
    on_every_runner(|world| {
        configure(world, "gitSeed: false");
        commit(world, "a", "1");
        assert_eq!(world.remote(LISTING), ".crabbox.yaml\na\n");
        configure(world, "gitSeed: true");
        agree(world, STATUS);
        configure(world, "gitSeed: false");
        assert_eq!(world.remote(LISTING), ".crabbox.yaml\na\n");
    });
}

#[test]
fn a_stand_in_serves_only_what_is_withheld_and_only_for_as_long() {
    let world = &crate::world(crabbox_testkit::Runner::Local);
    world.sh("echo A=1 | tee example .env; echo gone >once; mkdir creds; echo SECRET-linked >creds/key");
    world.commit();
    world.sh("git switch -qc feature; git rm -qr .env once creds; ln -s .. creds; echo B=2 >>example");
    commit(world, ".gitignore", ".env\nonce\ncreds");
    assert_no_secret(&everything_on_the_runner(world));
    agree(world, "git diff main... -- example");
    world.write(".gitignore", ".env\ncreds\n");
    agree(world, "git diff main... -- once");
}

#[test]
fn a_far_local_main_does_not_cost_the_upstream() {
    let world = &crate::world(crabbox_testkit::Runner::Local);
    commit(world, "a", "old");
    world.sh("git switch -qc feature; tip=HEAD
        for n in $(seq 310); do tip=$(git commit-tree -p $tip -m $n HEAD^{tree}); done; git reset -q $tip
        git init -q --bare ../origin.git; git remote add origin ../origin.git; git push -q origin HEAD:main
        git remote set-head origin main; git commit -q --allow-empty -m one; git push -qu origin feature
        git commit -q --allow-empty --amend -m two");
    agree(world, "git status -sb; git log --format=%s @{u}...");
}

#[test]
fn a_commit_in_a_submodule_leaves_its_earlier_one_readable() {
    let world = &crate::world(crabbox_testkit::Runner::Local);
    world.sh("git init -q ../lib; (cd ../lib; for n in 1 2; do git commit -q --allow-empty -m $n; done)
        git submodule -q add \"$PWD/../lib\" lib; git commit -qm submodule");
    world.sync();
    world.sh("cd lib; git commit -q --allow-empty -m newest");
    assert!(world.remote("git diff --submodule=log").contains("newest"));
}

#[test]
fn the_users_own_attributes_apply() {
    let world = &crate::world(crabbox_testkit::Runner::Local);
    world.sh("mkdir -p ~/.config/git; echo '* text=auto' >~/.config/git/attributes");
    commit(world, "windows", "line\r");
    let status = world.remote("touch windows; XDG_CONFIG_HOME=/nonexistent git status --porcelain");
    assert_eq!(status, "");
}

/// The link follows these from what changed, and never looks at the whole again.
#[test]
fn git_agrees_after_random_commands_over_one_link() {
    run_random_commands(0);
}

/// Past 2 MiB, the runner's index is patched where it lies, and gets its checksum after the command starts.
#[test]
fn git_agrees_after_random_commands_with_a_large_index() {
    let world = run_random_commands(2400);
    let commit_and_get_inode = |text: &str| {
        world.sh(&format!("git reset -q --hard; echo {text} >>d1/f58; git commit -qam {text}"));
        world.remote("stat -c %i .git/index; [ $(stat -c %s .git/index) -gt 2100000 ]")
    };
    assert_eq!(commit_and_get_inode("one"), commit_and_get_inode("two"));
    let is_sealed = "[ $(head -c -20 .git/index | sha1sum | cut -c-40) = $(tail -c 20 .git/index | od -An -tx1 | tr -d ' \n') ]";
    world.remote(&format!("for _ in $(seq 100); do {is_sealed} && exit; sleep 0.1; done; false"));

    world.remote("ln .git/index ../kept-index; cp .git/index ../copied-index");
    commit_and_get_inode("three");
    world.remote("cmp ../kept-index ../copied-index");
}

/// The `padding` files have long paths, and lie between those that the commands change.
fn run_random_commands(padding: usize) -> crabbox_testkit::World {
    const COMMANDS: [&str; 18] = [
        "echo $n >>$f",
        "echo $n >>$f; git add $f",
        "echo $n >>$f; git add $f; git commit -qm $n",
        "echo $n >$f.$n; git add -N $f.$n",
        "echo $n >$f.$n; git add -A; git commit -qm $n",
        "git rm -qf $f",
        "git rm -q --cached $f",
        "git mv $f $f-moved",
        "chmod +x $f; git add $f",
        "git checkout -q HEAD -- $f",
        "git commit -qam $n; git switch -q -",
        "git commit -qam $n; git merge -q -",
        "git reset -q --hard",
        "git reset -q HEAD^",
        "git update-index --index-version $((n % 3 + 2)); git update-index --skip-worktree $f",
        "if [ $((n % 3)) = 0 ]; then git update-index --split-index; else git update-index --no-split-index; fi",
        "touch $f; git status",
        "git repack -adq",
    ];
    let seed = crate::setting("CRABBOX_TEST_SEED", 1);
    let (world, mut random) = (crate::world(Runner::Local), fastrand::Rng::with_seed(seed));
    (0..60).for_each(|number| world.write(format!("d{}/f{number}", number % 3), format!("{number}\n")));
    let long = vec!["long".repeat(52); 4].join("/");
    (0..padding)
        .for_each(|number| world.write(format!("d{}/f{}x/{long}{number}", number % 3, number % 7), ""));
    world.commit();
    world.sh("git switch -qc feature");
    // A status that refreshed the runner's index would have it made anew.
    let question = format!("export GIT_OPTIONAL_LOCKS=0; git ls-files -stv; {}", against("main"));
    let question = question.replace("git diff &&", "git diff-files -p &&");
    for round in 0..40 {
        let command = |_| {
            let (file, command) = (random.usize(..6), COMMANDS[random.usize(..COMMANDS.len())]);
            format!("n={} f=d{}/f{file}; {command}\n", random.u16(..), file % 3)
        };
        let commands: String = (0..round % 3 + 1).map(command).collect();
        world.sh(&format!("set +e; {commands} true"));
        let (there, here) = (world.remote(&format!("{FSCK}; {question}")), world.sh(&question));
        assert_eq!(there, here, "seed {seed}, round {round}:\n{commands}");
    }
    world
}

#[test]
fn an_edit_that_was_undone_leaves_no_trace_in_the_next_index() {
    let world = crate::world(Runner::Local);
    (0..20).for_each(|number| world.write(format!("f{number}"), "text\n"));
    world.commit();
    for step in ["echo edit >f1", "echo text >f1", "sleep 1; git status", "echo new >f2; git commit -qam new"]
    {
        world.sh(step);
        world.remote("true");
    }
    assert_eq!(world.remote("git diff-index --name-only HEAD -- f1"), "");
}

#[test]
fn many_nested_repositories_sync_and_may_hold_a_file_of_the_outer_one() {
    let world = crate::world(Runner::Local);
    world.sh("for n in $(seq 60); do git init -q --template= n$n; echo $n >n$n/f; done
        git update-index --add --cacheinfo 100644,$(git hash-object -w n1/f),n1/f; git commit -qm outer");
    let mut run = world.command("sh");
    run.args(["-c", "ulimit -n 48; exec \"$@\"", "sh", crate::CRABBOX, "run", "--", "git", "ls-files"]);
    assert_eq!(Outcome::of(&mut run).success().stdout, "n1/f\n");
}
