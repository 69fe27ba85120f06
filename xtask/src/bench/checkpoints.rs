//! Archiving a workspace and restoring it, beside `tar` over ssh.

use std::cell::RefCell;
use std::fs::File;

use crabbox_testkit::Outcome;

use super::Options;
use super::contender::{Contender, Tool};
use super::project::Project;
use super::speed::{Race, timed};
use super::table::Table;

pub fn archive(project: &Project, options: &Options, duels: &mut Table, costs: &mut Table) {
    let (relay, file) = (project.world.relay(), project.world.root.join("workspace.tar.gz"));
    relay.set_delay(std::time::Duration::from_millis(
        options.round_trip.iter().copied().max().unwrap_or_default(),
    ));
    relay.set_rate(options.mbits.map(|mbits| mbits * 1_000_000));
    let [ours, ssh] = [Tool::Crabbox(&project.program), Tool::ListedRsync]
        .map(|tool| Contender::new(project, tool, relay.port()));
    let run = |mut command| Outcome::of(&mut command).success().stdout;
    let (workspace, id) = (run(ours.run("pwd")), RefCell::new(String::new()));
    let (workspace, mut races) = (workspace.trim(), <[Race; 3]>::default());
    // Each restore goes where nothing is, as on a new machine.
    let clear = || {
        run(ssh.run_without_sync(&format!("mv {workspace} {workspace}.old{}; sync", project.serial())));
    };
    let pack: [&dyn Fn(); 2] = [
        &|| {
            *id.borrow_mut() =
                run(ours.crabbox(&["checkpoint", "create"])).split(['=', ' ']).nth(3).unwrap().into()
        },
        &|| {
            let mut tar = ssh.run_without_sync(&format!("tar czf - -C {workspace} ."));
            assert!(tar.stdout(File::create(&file).unwrap()).status().unwrap().success());
        },
    ];
    let unpack: [&dyn Fn(); 2] =
        [&|| _ = run(ours.crabbox(&["checkpoint", "restore", &id.borrow()])), &|| {
            let mut tar = ssh.run_without_sync(&format!("mkdir {workspace} && tar xzf - -C {workspace}"));
            assert!(tar.stdin(File::open(&file).unwrap()).status().unwrap().success());
        }];
    for _ in 0..options.cold_repeats {
        let times = [0, 1].map(|tool| {
            let packed = timed(pack[tool]);
            clear();
            [packed, timed(unpack[tool])]
        });
        races[0].lap(&times, |[packed, _]| *packed);
        races[1].lap(&times, |[_, unpacked]| *unpacked);
        races[2].lap(&times, |[packed, unpacked]| *packed + *unpacked);
    }
    for (race, what) in
        races.into_iter().zip(["Archiving beside `tar czf`", "Restoring beside `tar xzf`", "Both"])
    {
        duels.add(format!("{what}, {}", project.name), race.cells());
    }
    clear();
    unpack[0]();
    let (probe, before) = (project.edit(1), relay.bytes_sent());
    let took = timed(|| assert_eq!(run(ours.run(&probe.script)), probe.expected));
    ours.check_tree();
    let cost = format!("{} KiB sent, {} ms", (relay.bytes_sent() - before) >> 10, took.as_millis());
    costs.add(format!("The first run after a restore, {}, 1 edit", project.name), vec![cost]);
}
