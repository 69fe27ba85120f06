//! Resources other than time: memory on both sides, an idle link's cost, and bytes sent.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::thread;
use std::time::Duration;

use crabbox_testkit::{Outcome, installed};

use super::contender::{Contender, Tool};
use super::project::{Probe, Project};
use super::table::Table;

const IDLE_TIME: Duration = Duration::from_secs(20);
/// Prints the peak, in KiB, of each helper process above the command.
const HELPER_PEAKS: &str = r#"pid=$$
while [ "$pid" -gt 1 ]; do
  case $(readlink /proc/$pid/exe) in */crabbox/runner/*) awk '/^VmHWM/ { print $2 }' /proc/$pid/status ;; esac
  pid=$(awk '/^PPid/ { print $2 }' /proc/$pid/status)
done"#;

pub fn many_files(project: &Project, table: &mut Table) {
    let ours = Contender::direct(project);
    for case in ["cold", "1 edit"] {
        peaks(format!("{}, {case}", project.name), project, &ours, &project.edit(1), table);
    }
    let link = ours.link();
    thread::sleep(Duration::from_secs(2));
    let before = cpu_nanos(link);
    thread::sleep(IDLE_TIME);
    let cpu = (cpu_nanos(link) - before) as f64 / 1e6;
    let cost =
        format!("{}, {cpu:.1} ms of CPU in {} s", mebibytes(status(link, "VmRSS")), IDLE_TIME.as_secs());
    table.add(format!("Idle link, {}", project.name), vec![cost]);
}

/// The smaller file shows whether the peak grows with the size.
pub fn big_file(project: &Project, table: &mut Table) {
    for (label, mebibytes) in [("one 64 MiB file", 64), ("one 2 GiB file", 2048)] {
        peaks(
            label.into(),
            project,
            &Contender::direct(project),
            &write_big(project, mebibytes, None),
            table,
        );
    }
}

pub fn insertion(project: &Project, table: &mut Table) {
    let (relay, ours) = (project.world.relay(), Tool::Crabbox(&project.program));
    let ours = Contender::new(project, ours, relay.port());
    let sent = [None, Some(512)].map(|insert_at| {
        let (probe, before) = (write_big(project, 1024, insert_at), relay.bytes_sent());
        assert_eq!(Outcome::of(&mut ours.run(&probe.script)).success().stdout, probe.expected);
        relay.bytes_sent() - before
    });
    table.add("1 KiB inserted into a 1 GiB file".into(), vec![format!("{} KiB sent", sent[1] >> 10)]);
}

/// Random bytes, the same each time but for 1 KiB before the MiB at `insert_at`.
fn write_big(project: &Project, mebibytes: u32, insert_at: Option<u32>) -> Probe {
    let mut file = BufWriter::new(File::create(project.world.checkout.join("big")).unwrap());
    let (mut random, mut block) = (fastrand::Rng::with_seed(1), vec![0; 1 << 20]);
    for number in 0..mebibytes {
        random.fill(&mut block);
        file.write_all(&[7; 1024][..if insert_at == Some(number) { 1024 } else { 0 }]).unwrap();
        file.write_all(&block).unwrap();
    }
    file.flush().unwrap();
    Probe { script: "cksum big".into(), expected: project.world.sh("cksum big") }
}

/// Each side's figure is the sum of its processes' peaks: client and link, helper and supervisor.
fn peaks(label: String, project: &Project, ours: &Contender, probe: &Probe, table: &mut Table) {
    let report = project.world.root.join("peak");
    let run = ours.run(&format!("{}\n{HELPER_PEAKS}", probe.script));
    let mut time = project.world.command(installed("time"));
    time.args(["-f", "%M", "-o"]).arg(&report).arg(run.get_program()).args(run.get_args());
    time.envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let stdout = Outcome::of(&mut time).success().stdout;
    let runner = stdout.strip_prefix(&probe.expected).expect("the command did not see the edit");
    let sum = |lines: &str| lines.lines().map(|line| line.parse::<u64>().unwrap()).sum::<u64>();
    let laptop = sum(&fs::read_to_string(report).unwrap()) + status(ours.link(), "VmHWM");
    let peaks = format!("{} on the laptop, {} on the runner", mebibytes(laptop), mebibytes(sum(runner)));
    table.add(format!("Peak memory, {label}"), vec![peaks]);
}

pub fn mebibytes(kibibytes: u64) -> String {
    format!("{:.0} MiB", kibibytes as f64 / 1024.0)
}

pub fn status(pid: i32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn cpu_nanos(pid: i32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let counters =
        threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
    counters.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
