//! Checkpoints on any provider: archives, recipes, and a container's commits.

use std::path::PathBuf;

use crabbox_testkit::{Cloud, Outcome, Runner, Vendor, World, noise};
use serde_json::{Value, json};

use crate::leases::{all_goes, answer, crabbox, on_every_vendor, warm_up};
use crate::{CRABBOX, on_every_runner, world};

fn checkpoint(world: &World, line: &str) -> Outcome {
    Outcome::of(world.crabbox(&["checkpoint"]).args(line.split(' ')))
}

fn ask(world: &World, line: &str) -> Value {
    serde_json::from_str(&checkpoint(world, &format!("{line} --json")).success().stdout).unwrap()
}

fn create(world: &World, flags: &str) -> String {
    ask(world, format!("create {flags}").trim())["id"].as_str().unwrap().into()
}

fn folder(world: &World, id: &str) -> PathBuf {
    world.home.join(".local/state/crabbox/checkpoints").join(id)
}

fn as_it_is(world: &World, script: &str) -> String {
    world.run(&["--no-sync", "--shell", script]).success().stdout
}

#[test]
fn an_archive_restores_the_workspace_exactly_and_the_next_run_is_not_stale() {
    const SURVEY: &str = r"find . -name .git -prune -o -name scripts -prune -o ! -type d -printf '%p %m %y %T@ %l\n' | sort; ls -d empty";
    on_every_runner(|world| {
        world.sh("echo one >kept; echo two >dropped; echo build >.gitignore");
        world.commit();
        world.remote("mkdir -p build/locked empty .crabbox/env; echo out >build/locked/'a b'; chmod 555 build/locked; ln -s kept link
            echo hidden >.crabbox/env/secret");
        let id = create(world, "--name first");
        let listing = world.sh(&format!("tar -tzf {:?}", folder(world, &id).join("workspace.tar.gz")));
        assert!(
            listing.contains("./build/locked/a b\n")
                && listing.contains("./.git/HEAD\n")
                && !listing.contains("secret")
        );
        let before = as_it_is(world, &format!("rm -r .crabbox/env; {SURVEY}"));

        world.sh("rm dropped; echo three >later");
        world.remote("echo junk >junk; chmod u+w build/locked; rm -r build empty");
        assert!(
            checkpoint(world, &format!("restore {id} --dry-run"))
                .success()
                .stdout
                .starts_with("would restore")
        );
        as_it_is(world, "test -e junk");
        checkpoint(world, &format!("restore {id}")).success();
        assert_eq!(as_it_is(world, SURVEY), before);
        assert_eq!(
            world.remote("cat build/*/* later; test ! -e dropped; git status --short dropped"),
            "out\nthree\n D dropped\n"
        );

        // Laid over, what either has synced goes once the checkout lacks it.
        world.remote("echo junk >junk");
        checkpoint(world, &format!("restore {id} --clear=false")).success();
        as_it_is(world, "cat junk later dropped");
        world.sh("rm later");
        assert_eq!(world.remote("ls; chmod u+w build/locked"), "build\nempty\njunk\nkept\nlink\n");
    });
}

#[test]
fn a_restore_that_cannot_finish_changes_nothing() {
    let world = &world(Runner::Ssh);
    checkpoint(world, "create").fails(7, "there is no folder");
    world.write("large", noise(3 << 20));
    world.sync();
    let id = create(world, "");
    assert_eq!(ask(world, "list").as_array().unwrap().len(), 1);
    world.remote("touch made");
    let (archive, restore) = (folder(world, &id).join("workspace.tar.gz"), format!("restore {id}"));
    world.relay().cut_after(1 << 20);
    assert_ne!(checkpoint(world, &restore).code, 0);
    for root in ["~", "..", "../.crabbox", ".crabbox/env"] {
        checkpoint(world, &format!("{restore} --workdir {root}")).fails(2, "or go there");
        checkpoint(world, &format!("create --workdir {root}")).fails(2, "cannot be of");
    }
    let run = world.run(&["--detach", "--", "sleep", "100"]).success().stdout;
    Outcome::of(world.crabbox(&["checkpoint", "restore", &id]).env("CRABBOX_RUN_QUEUE_TIMEOUT", "1ms"))
        .fails(7, "a run has the workspace");
    Outcome::of(&mut world.crabbox(&["cancel", run.trim()])).success();

    world.sh(&format!("printf damage | dd of={archive:?} bs=1 seek=2000000 conv=notrunc 2>&1"));
    checkpoint(world, &restore).fails(7, "failed on the runner");
    world.sh(&format!("truncate -s 100 {archive:?}"));
    checkpoint(world, &restore).fails(2, "lost its archive");
    assert_eq!(ask(world, &format!("inspect {id} --verify"))["localState"], "invalid_archive");
    assert_eq!(world.remote("ls"), "large\nmade\n");
}

#[test]
fn however_a_part_of_the_workspace_is_named_and_restored_nothing_stays_stale() {
    let world = &world(Runner::Local);
    for (from, to) in [(".", "."), ("src/..", "."), ("src", "src/"), (".", ". --clear=false")] {
        world.sh("rm -rf src; mkdir src; echo one >src/a; touch src/b src/c");
        world.sync();
        let id = create(world, &format!("--workdir {from}"));
        world.sh("echo two >src/a; rm src/b src/c; mkdir src/c; touch src/c/d");
        world.remote("cp src/a output");
        world.sh("echo one >src/a");
        checkpoint(world, &format!("restore {id} --workdir {to}")).success();
        assert_eq!(
            world.remote("{ [ ! -e output ] || [ ! src/a -ot output ]; } && find src -type f | sort"),
            "src/a\nsrc/c/d\n",
            "{from} {to}"
        );
        checkpoint(world, &format!("restore {id} --workdir {}", world.checkout.display()))
            .fails(2, "your checkout");
    }
}

#[test]
fn another_folder_can_be_archived_and_restored_elsewhere() {
    let world = &world(Runner::Ssh);
    world.remote(r#"mkdir -p "out/it's"; echo data >"out/it's/.file"; mkdir ~/target; touch ~/target/old"#);
    let id = create(world, "--workdir out");
    let said = checkpoint(world, &format!("restore {id} --workdir ~/target")).success().stdout;
    assert!(said.ends_with(&format!("workdir={}/target\n", world.runner_home().display())));
    assert_eq!(world.remote("cd ~/target; find . -type f"), "./it's/.file\n");
    checkpoint(world, &format!("fork {id}")).fails(2, "makes no new machines");
    checkpoint(world, "create --mode native").fails(2, "--mode archive");
}

#[test]
fn a_fork_of_an_archive_syncs_only_what_differs() {
    on_every_vendor(|cloud| {
        let world = &cloud.world;
        world.write("large", noise(200_000));
        world.sh("echo old >edited; touch dropped; git add -A; git commit -qm one; echo newer >>large; git commit -qam two; git branch -q other HEAD^");
        let source = warm_up(cloud, &[]);
        world.run(&["--id", &source, "--shell", "echo built >output"]).success();
        let id = create(world, &source);
        crabbox(cloud, &["stop", &source]).success();

        let fork = ask(world, &format!("fork {id}"));
        world.sh("echo new >edited; rm dropped; git add -A");
        let run = world
            .run(&[
                "--id",
                fork["leaseId"].as_str().unwrap(),
                "--timing-json",
                "--shell",
                "cat edited output; ls",
            ])
            .success();
        assert_eq!(run.stdout, "new\nbuilt\nedited\nlarge\noutput\n");
        assert_eq!((&run.timing()["syncFiles"], &run.timing()["syncBytes"]), (&json!(1), &json!(4)));
    });
}

#[test]
fn forks_are_numbered_and_stay_only_if_they_are_restored_and_kept() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    let (world, source) = (&cloud.world, warm_up(cloud, &[]));
    world.run(&["--id", &source, "--", "touch", "made"]).success();
    let id = create(world, &source);
    crabbox(cloud, &["stop", &source]).success();
    let plan = checkpoint(world, &format!("fork {id} --count 10 --slug x --dry-run -- echo {{{{index}}}}"))
        .success()
        .stdout;
    assert!(plan.lines().count() == 10 && plan.contains("slug=x-01 keep=true index=1/10 command=\"echo 1\""));
    checkpoint(world, &format!("fork {id} --count 101")).fails(2, "at most 100");

    let ran = checkpoint(
        world,
        &format!(
            "fork {id} --count 2 --slug x --keep=false -- echo {{{{slug}}}}:{{{{index}}}}/{{{{total}}}}"
        ),
    )
    .success();
    assert!(ran.stdout.contains("\nx-1:1/2\n") && ran.stdout.ends_with("\nx-2:2/2\n"));
    checkpoint(world, &format!("fork {id} --workdir /dev/null/x")).fails(7, "stopped=true");
    all_goes(cloud);
    assert_eq!(checkpoint(world, &format!("fork {id} --count 2 -- false")).code, 1);
    assert_eq!(answer(cloud, &["list"])[0]["labels"]["keep"], "true");
    assert_eq!(cloud.machines().len(), 1);
}

#[test]
fn records_are_listed_pruned_and_deleted() {
    let world = &world(Runner::Local);
    assert_eq!(checkpoint(world, "list").success().stdout, "no checkpoints\n");
    world.commit();
    world.sync();
    let [old, used, recipe] = ["", "", "--recipe-only"].map(|flags| create(world, flags));
    for (id, day) in [(&old, 1), (&used, 2), (&recipe, 3)] {
        let edit = format!(r#".createdAt = "2020-01-0{day}T00:00:00Z" | del(.lastUsedAt) | .novel = 1"#);
        world.sh(&format!(
            "cd {:?}; jq '{edit}' checkpoint.json >new; mv new checkpoint.json",
            folder(world, id)
        ));
    }
    let fresh = create(world, "--name a\nb");
    checkpoint(world, &format!("restore {used}")).success();
    checkpoint(world, &format!("restore {recipe}")).fails(2, "holds no files");
    let shown = ask(world, &format!("inspect {used}"));
    assert_eq!(
        (&shown["novel"], &shown["repo"]["head"]),
        (&json!(1), &json!(world.sh("git rev-parse HEAD").trim()))
    );
    let ids = || Vec::from_iter(checkpoint(world, "list").stdout.lines().map(|line| line[..20].to_owned()));
    assert_eq!(ids(), [&*fresh, &recipe, &used, &old]);

    checkpoint(world, "prune").fails(2, "--older-than");
    checkpoint(world, "prune --older-than 0").fails(2, "above zero");
    assert_eq!(checkpoint(world, "prune --older-than 7d --dry-run").success().stdout.lines().count(), 3);
    checkpoint(world, "prune --older-than 7d --unused-for 1h --kind archive").success();
    assert!(ids() == [&*fresh, &recipe, &used] && !folder(world, &old).exists());
    assert_eq!(
        checkpoint(world, &format!("delete {recipe}")).success().stdout,
        format!("checkpoint deleted id={recipe}\n")
    );
    assert!(checkpoint(world, &format!("delete {recipe}")).success().stdout.contains("absent"));
    checkpoint(world, "delete ../claims").fails(2, "no checkpoint id");

    std::fs::write(folder(world, &used).join("checkpoint.json"), "{").unwrap();
    assert_eq!(checkpoint(world, "list").fails(2, &used).stdout.lines().count(), 1);
}

#[test]
fn a_commit_holds_the_whole_container_and_outlives_it() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Container);
    let (world, source) = (&cloud.world, warm_up(cloud, &[]));
    world.write("large", noise(200_000));
    world.commit();
    world.run(&["--id", &source, "--shell", "echo tool >/bin/installed; echo built >output"]).success();
    let record = ask(world, &format!("create {source} --mode native --name My_Base"));
    let (id, tag) = (record["id"].as_str().unwrap(), record["native"]["name"].as_str().unwrap());
    assert!(record["kind"] == "docker-commit" && tag.starts_with("crabbox-checkpoint-my-base-"));
    assert!(!world.sh(&format!("engine image inspect --format '{{{{.Labels}}}}' {tag}")).contains(&source));
    crabbox(cloud, &["stop", &source]).success();

    checkpoint(world, &format!("fork {id} --slug copy")).success();
    let run =
        world.run(&["--id", "copy", "--timing-json", "--", "cat", "/bin/installed", "output"]).success();
    assert_eq!((&*run.stdout, &run.timing()["syncBytes"]), ("tool\nbuilt\n", &json!(0)));
    checkpoint(world, &format!("delete {id}")).fails(3, "stop its forks");
    assert_eq!(cloud.machines().len(), 1);
    crabbox(cloud, &["stop", "copy"]).success();

    let (image, base) =
        (record["native"]["imageId"].as_str().unwrap(), &cloud.config["localContainer"]["image"]);
    world.sh(&format!("engine tag {base} {tag}"));
    let moved = checkpoint(world, &format!("delete {id}"));
    world.sh(&format!("engine tag {image} {tag}"));
    moved.fails(4, "another image's");
    checkpoint(world, &format!("delete {id}")).success();
    world.sh(&format!("! engine image exists {image}"));

    let mounted = warm_up(
        cloud,
        &["--local-container-volume", &format!("{}:/work", world.root.join("boxes").display())],
    );
    checkpoint(world, &format!("create {mounted} --mode native")).fails(2, "/work is a mount");
    assert_eq!(ask(world, "list"), json!([]));
}
