//! Wall-clock time, with the contenders taking turns.

use std::io::{Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use crabbox_testkit::{Outcome, noise};

use super::contender::{Contender, Tool};
use super::project::{Probe, Project};
use super::table::Table;
use super::{Case, Options};

const OUTPUT_BYTES: usize = 256 << 20;

pub fn runs_table(options: &Options) -> Table {
    let rsyncs = ["rsync, Git's list", "rsync, whole folder"].into_iter().filter(|_| !options.alone);
    let others = rsyncs.chain(options.peer.as_ref().map(|_| "Peer"));
    Table::new(&["Case", "Floor", "crabbox"].into_iter().chain(others).collect::<Vec<_>>())
}

/// Ours comes first.
fn contenders<'a>(project: &'a Project, port: u16, options: &'a Options) -> Vec<Contender<'a>> {
    let rsyncs = [Tool::ListedRsync, Tool::WholeRsync].into_iter().filter(|_| !options.alone);
    let tools = [Tool::Crabbox(&project.program)]
        .into_iter()
        .chain(rsyncs)
        .chain(options.peer.as_deref().map(Tool::Crabbox));
    tools.map(|tool| Contender::new(project, tool, port)).collect()
}

/// Each contender's times for one case.
#[derive(Default)]
pub struct Race {
    times: Vec<Vec<Duration>>,
}

impl Race {
    /// A different contender goes first each time, so that caches and drift favour none.
    pub fn lap<T>(&mut self, contenders: &[T], measure: impl Fn(&T) -> Duration) {
        self.times.resize(contenders.len(), Vec::new());
        let first = self.times[0].len();
        for index in (first..).take(contenders.len()).map(|index| index % contenders.len()) {
            self.times[index].push(measure(&contenders[index]));
        }
    }

    /// In milliseconds.
    pub fn medians(self) -> Vec<f64> {
        self.times.into_iter().map(median_ms).collect()
    }

    /// The medians, the others' also as multiples of ours.
    pub fn cells(self) -> Vec<String> {
        let medians = self.medians();
        let others = medians[1..].iter().map(|ms| format!("{ms:.0} ms ({:.2}x)", ms / medians[0]));
        [format!("{:.0} ms", medians[0])].into_iter().chain(others).collect()
    }
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() * 500.0
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn deliver(contender: &Contender, probe: &Probe) -> Duration {
    timed(|| {
        let stdout = Outcome::of(&mut contender.run(&probe.script)).success().stdout;
        assert_eq!(stdout, probe.expected, "the command did not see the edit");
    })
}

/// An echo over an ssh stream that is already open.
fn floor(project: &Project, port: u16) -> String {
    let ssh = Contender::new(project, Tool::ListedRsync, port);
    let mut cat = ssh.run_without_sync("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (cat.stdin.take().unwrap(), cat.stdout.take().unwrap());
    let echo = |_| timed(|| input.write_all(b"x").and_then(|()| output.read_exact(&mut [0])).unwrap());
    let times = (0..15).map(echo).collect();
    drop(input);
    cat.wait().unwrap();
    format!("{:.1} ms", median_ms(times))
}

/// Sync and run: cold, and then warm in the workspaces that the last cold lap left.
pub fn runs(project: &Project, round_trip: u64, options: &Options, table: &mut Table) {
    type Change = fn(&Project) -> Option<Probe>;
    let warm: [(_, _, Change); 5] = [
        (Case::Unchanged, "unchanged", |_| None),
        (Case::OneEdit, "1 edit", |project| Some(project.edit(1))),
        (Case::HundredEdits, "100 edits", |project| Some(project.edit(100))),
        (Case::Commit, "commit of 100", |project| Some(project.commit(100))),
        (Case::Switch, "switch of 100", |project| Some(project.switch(100))),
    ];
    let warm: Vec<_> = warm.into_iter().filter(|(case, ..)| options.wants(*case)).collect();
    if warm.is_empty() && !options.wants(Case::Cold) {
        return;
    }
    let (world, relay) = (&project.world, project.world.relay());
    relay.set_delay(Duration::from_millis(round_trip));
    relay.set_rate(options.mbits.map(|mbits| mbits * 1_000_000));
    let port = if round_trip == 0 && options.mbits.is_none() { world.sshd().port() } else { relay.port() };
    let floor = floor(project, port);
    let mut report = |case, race: Race| {
        table.add(
            format!("{}, {round_trip} ms, {case}", project.name),
            [vec![floor.clone()], race.cells()].concat(),
        );
    };

    let mut probe = project.edit(1);
    let (mut race, mut field) = (Race::default(), Vec::new());
    for _ in 0..if options.wants(Case::Cold) { options.cold_repeats } else { 1 } {
        field = contenders(project, port, options);
        field[0].remove_helper();
        race.lap(&field, |contender| {
            // So that nobody pays for writing back what the one before wrote.
            rustix::fs::sync();
            deliver(contender, &probe)
        });
    }
    if options.wants(Case::Cold) {
        report("cold", race);
    }
    field.iter().for_each(Contender::check_tree);
    rustix::fs::sync();

    for (_, name, change) in warm {
        let mut race = Race::default();
        for lap in 0..=options.repeats {
            probe = change(project).unwrap_or(probe);
            // The first is not counted, as it also settles what the case before left.
            let mut uncounted = Race::default();
            if lap == 0 { &mut uncounted } else { &mut race }
                .lap(&field, |contender| deliver(contender, &probe));
        }
        report(name, race);
    }
    field.iter().for_each(Contender::check_tree);
}

/// Ours beside the standard tool: one lap that is not counted, and then the others.
fn duel(project: &Project, options: &Options, work: impl Fn(&Contender)) -> Vec<String> {
    let tools = [Tool::Crabbox(&project.program), Tool::ListedRsync];
    let field = tools.map(|tool| Contender::new(project, tool, project.world.sshd().port()));
    field.iter().for_each(&work);
    let mut race = Race::default();
    for _ in 0..options.repeats {
        race.lap(&field, |contender| timed(|| work(contender)));
    }
    race.cells()
}

pub fn sync_plan(project: &Project, options: &Options, table: &mut Table) {
    let cells = duel(project, options, |contender| _ = Outcome::of(&mut contender.list_changes()).success());
    table.add(format!("`sync-plan` beside `git status`, {}", project.name), cells);
}

pub fn output(project: &Project, options: &Options, table: &mut Table) {
    let file = project.world.root.join("output");
    std::fs::write(&file, noise(OUTPUT_BYTES)).unwrap();
    rustix::fs::sync();
    let cells = duel(project, options, |contender| {
        let mut command = contender.run_without_sync(&format!("cat {}", file.display()));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut stdout, mut buffer, mut received) = (child.stdout.take().unwrap(), vec![0; 1 << 20], 0);
        while let Ok(length @ 1..) = stdout.read(&mut buffer) {
            received += length;
        }
        assert!(child.wait().unwrap().success() && received == OUTPUT_BYTES, "got {received} bytes");
    });
    table.add("256 MiB of output beside bare `ssh`".into(), cells);
}
