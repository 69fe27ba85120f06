//! Wall-clock time, with the contenders taking turns.

use std::io::Read;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crabbox_testkit::Outcome;

use super::contender::Contender;
use super::project::{Probe, Project};
use super::table::Table;
use super::{Case, Options};

const OUTPUT_BYTES: usize = 256 << 20;

pub fn table(options: &Options) -> Table {
    let headings = ["Case", "crabbox", "Baseline", "Speed-up", "Peer", "Speed-up"];
    Table::new(&headings[..if options.peer.is_some() { 6 } else { 4 }])
}

/// Ours, the baseline, and the peer if there is one.
fn contenders<'a>(project: &'a Project, port: u16, options: &'a Options) -> Vec<Contender<'a>> {
    let programs =
        [Some(project.program.as_path()), None].into_iter().chain(options.peer.as_deref().map(Some));
    programs.map(|program| Contender::new(project, program, port)).collect()
}

/// Each contender's times for one case.
#[derive(Default)]
struct Race {
    times: Vec<Vec<Duration>>,
}

impl Race {
    /// A different contender goes first each time, so that caches and drift favour none.
    fn lap(&mut self, contenders: &[Contender], measure: impl Fn(&Contender) -> Duration) {
        self.times.resize(contenders.len(), Vec::new());
        let first = self.times[0].len();
        for index in (first..).take(contenders.len()).map(|index| index % contenders.len()) {
            self.times[index].push(measure(&contenders[index]));
        }
    }

    fn report(self, label: String, table: &mut Table) {
        let medians: Vec<_> = self.times.into_iter().map(median_ms).collect();
        let others =
            medians[1..].iter().flat_map(|ms| [format!("{ms:.0} ms"), format!("{:.2}x", ms / medians[0])]);
        table.add(label, [format!("{:.0} ms", medians[0])].into_iter().chain(others).collect());
    }
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() * 500.0
}

fn timed(work: impl FnOnce()) -> Duration {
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

/// Sync and run: cold, and then warm in the workspaces that the last cold lap left.
pub fn runs(project: &Project, round_trip: u64, options: &Options, table: &mut Table) {
    let warm = [
        (Case::Unchanged, "unchanged", 0),
        (Case::OneEdit, "1 edit", 1),
        (Case::HundredEdits, "100 edits", 100),
    ];
    let warm: Vec<_> = warm.into_iter().filter(|(case, ..)| options.wants(*case)).collect();
    if warm.is_empty() && !options.wants(Case::Cold) {
        return;
    }
    let world = &project.world;
    world.relay().set_delay(Duration::from_millis(round_trip));
    let port = if round_trip == 0 { world.sshd().port() } else { world.relay().port() };
    let label = |case| format!("{} files, {round_trip} ms, {case}", project.files);

    let mut probe = project.edit(1);
    let (mut race, mut field) = (Race::default(), Vec::new());
    for _ in 0..if options.wants(Case::Cold) { options.cold_repeats } else { 1 } {
        field = contenders(project, port, options);
        race.lap(&field, |contender| {
            contender.remove_helper();
            deliver(contender, &probe)
        });
    }
    if options.wants(Case::Cold) {
        race.report(label("cold"), table);
    }
    field.iter().for_each(Contender::check_tree);

    for (_, name, edits) in warm {
        // Not counted: the first run after a change of case also settles what the one before left.
        Race::default().lap(&field, |contender| deliver(contender, &probe));
        let mut race = Race::default();
        for _ in 0..options.repeats {
            if edits > 0 {
                probe = project.edit(edits);
            }
            race.lap(&field, |contender| deliver(contender, &probe));
        }
        race.report(label(name), table);
    }
    field.iter().for_each(Contender::check_tree);
}

/// Runs one lap that is not counted, and then the others.
fn warm_race(project: &Project, options: &Options, work: impl Fn(&Contender)) -> Race {
    let field = contenders(project, project.world.sshd().port(), options);
    field.iter().for_each(&work);
    let mut race = Race::default();
    for _ in 0..options.repeats {
        race.lap(&field, |contender| timed(|| work(contender)));
    }
    race
}

pub fn sync_plan(project: &Project, options: &Options, table: &mut Table) {
    let race =
        warm_race(project, options, |contender| _ = Outcome::of(&mut contender.list_changes()).success());
    race.report(format!("{} files, `sync-plan` beside `git status`", project.files), table);
}

pub fn output(project: &Project, options: &Options, table: &mut Table) {
    let race = warm_race(project, options, |contender| {
        let mut command = contender.run_without_sync(&format!("head -c {OUTPUT_BYTES} /dev/zero"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut stdout, mut buffer, mut received) = (child.stdout.take().unwrap(), vec![0; 1 << 20], 0);
        while let Ok(length @ 1..) = stdout.read(&mut buffer) {
            received += length;
        }
        assert!(child.wait().unwrap().success() && received == OUTPUT_BYTES, "got {received} bytes");
    });
    race.report("256 MiB of output beside bare `ssh`".into(), table);
}
