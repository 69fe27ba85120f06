//! What leases cost: a one-shot container, a long list and a long history.

use std::fs;
use std::path::Path;
use std::process::Command;

use crabbox_evidence::{Filter, History, Record};
use crabbox_testkit::{Cloud, Outcome, Runner, Vendor, World};

use super::Options;
use super::speed::{Race, timed};
use super::table::Table;

const CLAIMS: u64 = 1000;
const RUNS: u64 = 100_000;

pub fn container(program: &Path, options: &Options, table: &mut Table) {
    let mut cloud = Cloud::new(program, Vendor::Container);
    cloud.config["localContainer"]["runtime"] = "engine".into();
    cloud.save_config();
    let (world, image) = (&cloud.world, cloud.config["localContainer"]["image"].as_str().unwrap());
    world.write("file", "content");
    world.commit();
    let by_hand = format!(
        "id=$(engine run -d --rm --stop-timeout=0 --network=none {image} sleep 99); engine exec -i $id true; engine rm -fv $id"
    );
    let tools: [&dyn Fn(); 2] = [&|| _ = world.remote("true"), &|| _ = world.sh(&by_hand)];
    let mut race = Race::default();
    (0..options.repeats * 3).for_each(|_| race.lap(&tools, |tool| timed(tool)));
    table.add("A one-shot container beside create, exec and remove by hand".into(), race.cells());
}

pub fn list(program: &Path, options: &Options, table: &mut Table) {
    let cloud = Cloud::new(program, Vendor::Container);
    let run = |command: &mut Command| Outcome::of(command).success().stdout;
    run(&mut cloud.world.crabbox(&["warmup"]));
    let (claims, first) = (cloud.world.home.join(".local/state/crabbox/claims"), cloud.claims().remove(0));
    let first = first["leaseId"].as_str().unwrap();
    let text = fs::read_to_string(claims.join(format!("{first}.json"))).unwrap();
    for lease_id in (1..CLAIMS).map(|number| format!("cbx_{number:012x}")) {
        fs::write(claims.join(format!("{lease_id}.json")), text.replace(first, &lease_id)).unwrap();
    }
    let list = || assert_eq!(run(&mut cloud.world.crabbox(&["list"])).lines().count() as u64, CLAIMS);
    let mut race = Race::default();
    (0..options.repeats).for_each(|_| race.lap(&[()], |()| timed(list)));
    table.add(format!("`list` with {CLAIMS} claims"), race.cells());
    history(program, options, table);
}

fn history(program: &Path, options: &Options, table: &mut Table) {
    let world = World::new(program, Runner::Local);
    world.remote("true");
    let history = History::of(&world.home.join(".local/state/crabbox"));
    let real = history.search(&Filter::default(), 1).unwrap().remove(0);
    // Only the oldest of these has failed, and it alone had its lease.
    for number in 1..RUNS {
        let (run_id, lease_id) = (format!("run_{number:012x}"), format!("cbx_{:012x}", number.ilog2()));
        let exit_code = Some((number == 1).into());
        history.begin(Record { run_id, lease_id, exit_code, ..real.clone() }).unwrap().end();
    }
    for (words, lines) in
        [("history", 50), ("history --state failed", 1), ("history --lease cbx_000000000000", 1)]
    {
        let arguments: Vec<_> = words.split(' ').collect();
        let ask = || assert_eq!(Outcome::of(&mut world.crabbox(&arguments)).stdout.lines().count(), lines);
        let mut race = Race::default();
        (0..options.repeats).for_each(|_| race.lap(&[()], |()| timed(ask)));
        table.add(format!("`{words}` with {RUNS} runs"), race.cells());
    }
}
