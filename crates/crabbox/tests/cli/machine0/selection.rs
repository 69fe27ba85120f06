//! Settings, sizes and classes.

use crabbox_testkit::{Cloud, Fault, Vendor};
use serde_json::{Value, json};

use super::Laptop;

/// What `new` is asked for, without making a machine.
fn asked(laptop: &Laptop, line: &str) -> String {
    laptop.once("new", Fault::refusal("Regional capacity is exhausted"));
    laptop.tries(&format!("{line} --keep")).fails(5, "Regional capacity is exhausted");
    laptop.calls("new").pop().unwrap().splitn(3, ' ').last().unwrap().into()
}

#[test]
fn each_setting_has_its_default_its_variable_and_its_flag() {
    let mut laptop = Laptop::new();
    laptop.0.config = json!({});
    laptop.0.save_config();
    let settings = [
        ("cliPath", "cli", json!("machine0"), json!("/bin/other")),
        ("image", "image", json!("ubuntu-24-04-loaded"), json!("nixos")),
        ("imageVersion", "image-version", json!(0), json!(3)),
        ("desktopImage", "desktop-image", json!(""), json!("xfce")),
        ("size", "size", json!("large"), json!("xl")),
        ("region", "region", json!("eu"), json!("uk")),
        ("key", "key", json!(""), json!("ci")),
        ("workRoot", "work-root", json!("<dynamic:/home/<resolved-ssh-user>/crabbox>"), json!("/srv/w")),
        ("releasePolicy", "release-policy", json!("destroy"), json!("suspend")),
        ("createTimeout", "create-timeout", json!("15m0s"), json!("30m0s")),
        ("pollInterval", "poll-interval", json!("1m0s"), json!("5s")),
    ];
    let flags = laptop.ask("providers describe machine0")["providerFlags"].take();
    for (position, (key, name, default, other)) in settings.into_iter().enumerate() {
        let shown = |line: &str| laptop.ask(line)["machine0"][key].take();
        let (text, variable) = (other.to_string().replace('"', ""), name.to_uppercase().replace('-', "_"));
        assert_eq!(shown("config show"), default);
        assert_eq!(shown(&format!("CRABBOX_MACHINE0_{variable}={text} config show")), other);
        assert_eq!(shown(&format!("config show --machine0-{name} {text}")), other);
        laptop.0.world.write(".crabbox.yaml", format!("machine0:\n  {key}: {other}\n"));
        assert_eq!(shown("config show"), other);
        laptop.0.world.write(".crabbox.yaml", "");
        let flag = (&flags[position]["name"], &flags[position]["creationOnly"]);
        assert_eq!(flag, (&json!(format!("machine0-{name}")), &json!((1..=6).contains(&position))));
    }
    laptop.tries("config show --machine0-release-policy stop").fails(2, "destroy, suspend");
    laptop.tries("warmup --provider machine0 --target windows").fails(2, "does not support target");
    laptop.0.world.write(".crabbox.yaml", "provider: machine0\nmachine0: {cliPath: ./theirs}");
    laptop.tries("warmup").fails(2, "needs your approval");
}

#[test]
fn new_gets_the_selectors_and_nothing_else() {
    let mut laptop = Laptop::new();
    assert_eq!(
        asked(&laptop, "warmup --machine0-desktop-image xfce"),
        "--size large --region eu --image ubuntu-24-04-loaded"
    );
    laptop.set("imageVersion", 3);
    let pinned = asked(&laptop, "warmup --machine0-region uk --machine0-image base --machine0-key main");
    assert_eq!(pinned, "--size large --region uk --image base --image-version 3 --key main");
    assert!(!asked(&laptop, "warmup --machine0-image-version 0").contains("version"));
}

#[test]
fn a_type_beats_a_native_size_which_beats_a_class() {
    let mut laptop = Laptop::new();
    let check = |laptop: &Laptop, before: &str, flags: &str, size: &str| {
        assert!(
            asked(laptop, format!("{before}warmup {flags}").trim()).starts_with(&format!("--size {size} ")),
            "{before}{flags}"
        );
        let context = laptop.ask(format!("{before}providers sizes machine0 --with-context {flags}").trim());
        assert_eq!(
            context["selection"],
            json!({ "selector": "type", "effectiveType": size, "region": "eu" })
        );
    };
    check(&laptop, "", "", "large");
    check(&laptop, "", "--class fast", "xxxl");
    check(&laptop, "CRABBOX_DEFAULT_CLASS=standard ", "", "xxl");
    check(&laptop, "CRABBOX_MACHINE0_SIZE=large ", "--class fast", "large");
    check(&laptop, "CRABBOX_SERVER_TYPE=xl ", "", "xl");
    check(&laptop, "CRABBOX_SERVER_TYPE=xl ", "--machine0-size 4xl", "4xl");
    check(&laptop, "", "--type xl-nvme --machine0-size xl --class fast", "xl-nvme");
    check(&laptop, "", "--machine0-size xl --type xl-nvme", "xl-nvme");
    laptop.tries("warmup --class huge").fails(2, "tiny, small, standard, fast, large, beast");
    laptop.set("size", "large");
    check(&laptop, "", "--class beast", "large");
    check(&laptop, "CRABBOX_MACHINE0_SIZE=xl ", "", "xl");
    check(&laptop, "CRABBOX_MACHINE0_SIZE=xl ", "--machine0-size xxl", "xxl");
    check(&laptop, "", "--type medium", "medium");
}

#[test]
fn the_class_catalogue_is_static() {
    let laptop = Laptop::new();
    let listed =
        laptop.ask("providers").as_array().unwrap().iter().find(|it| it["provider"] == "machine0").cloned();
    for facts in [listed.unwrap(), laptop.ask("providers describe machine0")] {
        let row = |it: &Value| {
            format!(
                "{} {} {} {}",
                it["class"], it["primary"]["type"], it["primary"]["vcpu"], it["primary"]["memory"]["value"]
            )
        };
        let rows = Vec::from_iter(facts["classCatalog"]["profiles"].as_array().unwrap().iter().map(row))
            .join(",")
            .replace('"', "");
        assert_eq!(
            rows,
            "tiny large 2 4,small xl 4 8,standard xxl 8 16,fast xxxl 16 64,large 4xl 32 128,beast 5xl 48 192"
        );
        assert_eq!(
            (&facts["sizeSelection"], &facts["classes"], &facts["targets"]),
            (&json!("type"), &Value::Null, &json!(["linux"]))
        );
        for feature in ["ssh", "crabbox-sync", "cleanup", "pause-resume", "provider-snapshot"] {
            assert!(facts["features"].as_array().unwrap().contains(&feature.into()), "{feature}");
        }
    }
    assert!(laptop.take_calls().is_empty());
}

#[test]
fn sizes_are_live_and_exact() {
    let laptop = Laptop::new();
    let gpu = json!({ "label": "H100", "vramGb": 80, "scratchDiskGb": 5000 });
    let sizes = json!([
        { "size": "gpu", "vcpu": 20, "ramGb": 240, "diskGb": 720, "gpu": gpu, "regions": ["us-east", "mars"], "defaultImage": "cuda",
          "pricePerHourMicro": 9_007_199_254_740_993_u64, "transferGibPerMonth": 9, "estimatedSnapshotGb": 7, "novel": 1 },
        { "size": "gone", "vcpu": 1, "ramGb": 1, "diskGb": 1, "regions": null, "pricePerHourMicro": 1 },
    ]);
    laptop.with(|account| account.sizes = sizes);
    let expected = json!([{
        "name": "gpu", "vcpu": 20, "ramGb": 240, "diskGb": 720, "gpu": gpu, "regions": ["us-east", "mars"], "defaultImage": "cuda",
        "pricePerHourMicro": 9_007_199_254_740_993_u64, "transferGiBPerMonth": 9, "estimatedSnapshotGb": 7, "providerMetadata": { "novel": "1" },
    }]);
    assert_eq!(laptop.ask("providers sizes machine0"), expected);
    assert_eq!(laptop.ask("providers sizes machine0 --all --refresh")[1]["name"], "gone");
    let table = laptop.ok("providers sizes machine0").stdout;
    assert_eq!(table.lines().nth(1), Some("gpu\t20\tH100\t240\t720\t$9007199254.740993\tus-east,mars"));
    let context = laptop.ask("CRABBOX_MACHINE0_REGION=asia providers sizes machine0 --with-context");
    assert_eq!(
        context,
        json!({ "sizes": expected, "selection": { "selector": "type", "effectiveType": "large", "region": "asia" } })
    );
    assert_eq!(laptop.take_calls(), ["sizes --all --json"; 4]);
    laptop.tries("providers sizes machine0 --with-context").fails(2, "--json");
    laptop.tries("providers sizes docker").fails(2, "does not support");
    assert_eq!(
        asked(&laptop, "warmup --type gpu --machine0-region mars"),
        "--size gpu --region mars --image ubuntu-24-04-loaded"
    );
}

#[test]
fn the_size_is_checked_before_a_create_and_after_it() {
    let laptop = Laptop::new();
    laptop.tries("warmup --type absent").fails(2, "has no size");
    laptop.tries("warmup --type sold-out").fails(2, "any region");
    laptop.tries("warmup --machine0-region asia").fails(2, "only in eu, uk");
    assert!(laptop.mutations().is_empty() && laptop.0.claims().is_empty());
    laptop.with(|account| account.quirks = json!({ "size": "xl" }));
    laptop
        .tries("warmup")
        .fails(5, "leasing large from machine0 at $0.052 an hour")
        .fails(5, "has the size \"xl\"");
    assert!(laptop.mutations() == ["new", "rm"] && laptop.0.claims().is_empty());
}

#[test]
fn selectors_neither_resize_nor_replace_a_lease() {
    let mut laptop = Laptop::warm();
    laptop.set("size", "5xl");
    laptop.with(|account| account.machines[0]["size"] = "medium".into());
    let reused =
        laptop.ok("run --id dev --class fast --machine0-size xl --machine0-region uk --timing-json -- true");
    assert!(
        reused.stderr.contains("--class only chooses a new machine")
            && reused.stderr.contains(" type=medium ")
    );
    assert!(laptop.mutations().is_empty());
    assert_eq!(laptop.ask("inspect dev")["serverId"], laptop.machine("id"));
}

#[test]
fn the_work_root_follows_the_login_unless_it_is_given() {
    let mut laptop = Laptop::new();
    laptop.set("workRoot", "");
    assert!(
        laptop
            .ok("CRABBOX_WORK_ROOT=/other warmup --slug dev")
            .stdout
            .contains("workroot=/home/crab/crabbox\n")
    );
    laptop.with(|account| account.machines[0]["defaultSSHUsername"] = Value::Null);
    let view = laptop.ask("inspect dev");
    assert_eq!(
        (&view["sshUser"], &view["labels"]["work_root"]),
        (&json!("ubuntu"), &json!("/home/crab/crabbox"))
    );
    laptop.with(|account| account.machines[0]["defaultSSHUsername"] = "crab".into());
    let recipe = laptop.ask("checkpoint create dev --recipe-only");
    assert_eq!(recipe["workdir"], format!("/home/crab/crabbox/{}/checkout", view["id"].as_str().unwrap()));
    for root in ["first", "second"] {
        assert!(
            laptop
                .ok(&format!("run --id dev --machine0-work-root {root} -- pwd"))
                .stdout
                .contains(&format!("/home/{root}/cbx_"))
        );
    }
    for (distribution, user) in [("NixOS", "nix"), ("ubuntu", "ubuntu")] {
        laptop.with(|account| {
            account.quirks = json!({ "defaultSSHUsername": null, "distribution": distribution });
            account.add_stranger("other")
        });
        let view = laptop.ask("inspect other");
        assert_eq!(
            (&view["sshUser"], &view["labels"]["work_root"]),
            (&json!(user), &json!(format!("/home/{user}/crabbox")))
        );
    }
}

#[test]
fn prewarm_keeps_selectors_from_its_probe_and_checks_what_that_will_load() {
    let mut laptop = Laptop::new();
    let flags = "--slug dev --class fast --machine0-region uk --machine0-poll-interval 20ms --probe-command";
    let plan = laptop.ok(&format!("prewarm --dry-run {flags} true")).stdout;
    let (warmup, run) = plan.split_once('\n').unwrap();
    assert!(
        warmup.contains("region=uk")
            && run.contains("poll-interval")
            && !run.contains("region")
            && !run.contains("class")
    );
    for (key, flag) in [("imageVersion", "image-version"), ("region", "region")] {
        laptop.set(key, "-1");
        laptop.tries(&format!("prewarm --machine0-{flag} 2 --probe-command true")).fails(2, key);
        laptop.set(key, "");
    }
    assert!(laptop.take_calls().is_empty());

    crate::leases::crabbox(&laptop.0, &["prewarm", "--probe-command", "exit 9"])
        .fails(9, "lease cleanup stopped=true");
    assert_eq!(laptop.mutations(), ["new", "ssh", "rm"]);
    let done = laptop.ok(&format!("prewarm --timing-json {flags} pwd"));
    assert!(
        done.stdout.starts_with("leased cbx_") && done.stdout.contains("/checkout\nprewarm complete id=cbx_")
    );
    assert!(!done.stderr.contains("only chooses") && done.timing()["probeMs"].is_u64());
    assert_eq!((laptop.machine("size"), laptop.machine("region")), ("xxxl".into(), "uk".into()));
    assert_eq!(laptop.claim()["labels"]["keep"], "true");
}

/// Machine0 has no such pair, so this borrows Hetzner's.
#[test]
fn prewarm_takes_a_flag_that_is_valid_only_with_a_selector() {
    let words = ["prewarm", "--type", "cax31", "--arch", "arm64", "--probe-command", "true"];
    crate::leases::crabbox(&Cloud::new(crate::CRABBOX, Vendor::Hetzner), &words).success();
}
