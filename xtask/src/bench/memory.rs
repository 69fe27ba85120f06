//! Peak resident memory on both sides of a run.

use std::fs::{self, File};
use std::io::Write;

use crabbox_testkit::{Outcome, installed};

use super::contender::Contender;
use super::project::{Probe, Project};
use super::table::Table;

/// Prints the peak, in KiB, of each helper process above the command.
const HELPER_PEAKS: &str = r#"pid=$$
while [ "$pid" -gt 1 ]; do
  case $(readlink /proc/$pid/exe) in */crabbox/runner/*) awk '/^VmHWM/ { print $2 }' /proc/$pid/status ;; esac
  pid=$(awk '/^PPid/ { print $2 }' /proc/$pid/status)
done"#;

pub fn many_files(project: &Project, table: &mut Table) {
    let ours = Contender::direct(project);
    for case in ["cold", "1 edit"] {
        table.add(format!("{} files, {case}", project.files), peaks(project, &ours, &project.edit(1)));
    }
}

/// The smaller file shows whether the peak grows with the size.
pub fn big_file(project: &Project, table: &mut Table) {
    for (label, mebibytes) in [("One 64 MiB file", 64), ("One 2 GiB file", 2048)] {
        let mut file = File::create(project.world.checkout.join("big")).unwrap();
        let (mut random, mut block) = (fastrand::Rng::with_seed(1), vec![0; 1 << 20]);
        for _ in 0..mebibytes {
            random.fill(&mut block);
            file.write_all(&block).unwrap();
        }
        let probe = Probe { script: "cksum big".into(), expected: project.world.sh("cksum big") };
        table.add(label.into(), peaks(project, &Contender::direct(project), &probe));
    }
}

fn peaks(project: &Project, ours: &Contender, probe: &Probe) -> Vec<String> {
    let report = project.world.root.join("peak");
    let run = ours.run(&format!("{}\n{HELPER_PEAKS}", probe.script));
    let mut time = project.world.command(installed("time"));
    time.args(["-f", "%M", "-o"]).arg(&report).arg(run.get_program()).args(run.get_args());
    time.envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let stdout = Outcome::of(&mut time).success().stdout;
    let runner = stdout.strip_prefix(&probe.expected).expect("the command did not see the edit");
    let largest = |lines: &str| lines.lines().map(|line| line.parse::<u32>().unwrap()).max().expect("a peak");
    let laptop = fs::read_to_string(report).unwrap();
    [largest(&laptop), largest(runner)].map(|kib| format!("{:.1} MiB", f64::from(kib) / 1024.0)).into()
}
