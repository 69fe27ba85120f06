//! The folder of past runs, which any number of processes write at once.
//!
//! A run's record is lines of JSON, of which each adds fields to those before. Nothing is flushed to disk:
//! a power cut may lose the last runs, and a line that it cuts short adds nothing.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crabbox_core::{Context, Error, ErrorKind, Result, id};
use serde_json::{Map, Value, json};

use crate::index::{self, Entry, Field, WIDTH};
use crate::record::{Record, State};

const VERSION: u64 = 1;
const MOST_RUNS: usize = 100_000;
const MOST_BYTES: u64 = 1 << 30;
/// Ids are random, so one run in 256 applies the bounds, and no usual run pays for it.
const ID_THAT_PRUNES: &str = "00";
const BACKUPS_KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone)]
pub struct History {
    folder: PathBuf,
    backups: PathBuf,
}

/// An empty list allows any value.
#[derive(Default)]
pub struct Filter<'a> {
    /// An id or a slug.
    pub lease: Option<&'a str>,
    pub owners: Vec<&'a str>,
    pub orgs: Vec<&'a str>,
    pub state: Option<State>,
}

/// The one writer of a run's record. Its lock tells readers that the run is being followed.
pub struct Journal {
    pub record: Record,
    history: History,
    file: File,
    saved: Value,
}

fn append_to(file: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(file)
}

impl History {
    pub fn of(state: &Path) -> Self {
        Self { folder: state.join("runs"), backups: state.join("replaced") }
    }

    fn record_file(&self, run_id: &str) -> PathBuf {
        self.folder.join(format!("{run_id}.jsonl"))
    }

    pub fn log_file(&self, run_id: &str) -> PathBuf {
        self.folder.join(format!("{run_id}.log"))
    }

    fn index_file(&self) -> PathBuf {
        self.folder.join(format!("index.v{VERSION}"))
    }

    /// The folder for the files that a run's pull replaces.
    pub fn backups(&self, run_id: &str) -> PathBuf {
        _ = DirBuilder::new().mode(0o700).create(&self.backups);
        self.backups.join(run_id)
    }

    fn failed(&self, cause: io::Error) -> Error {
        let error =
            ErrorKind::Other.error(format!("cannot use the history in {}: {cause}", self.folder.display()));
        error.hint("set XDG_STATE_HOME to a folder that you can write")
    }

    /// Fails unless a run could be recorded.
    pub fn prepare(&self) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.and_then(|()| append_to(&self.index_file())).map(drop).map_err(|cause| self.failed(cause))
    }

    /// Needs `prepare` first.
    pub fn begin(&self, record: Record) -> Result<Journal> {
        let begin = || {
            let file = append_to(&self.record_file(&record.run_id))?;
            // A file system without locks only makes the run look deserted.
            _ = file.lock();
            let (history, saved) = (self.clone(), json!(Record::default()));
            let mut journal = Journal { record, history, file, saved };
            journal.write_changes(Map::from_iter([("version".into(), VERSION.into())]))?;
            journal.add_entry(State::Running, 0).map(|()| journal)
        };
        begin().map_err(|cause| self.failed(cause))
    }

    /// `None` if another process is recording the run.
    pub fn resume(&self, run_id: &str) -> Option<Journal> {
        let file = File::options().append(true).open(self.record_file(run_id)).ok()?;
        file.try_lock().ok()?;
        let record = self.find(run_id).ok()?;
        Some(Journal { saved: json!(record), record, history: self.clone(), file })
    }

    pub fn find(&self, run_id: &str) -> Result<Record> {
        let unknown = || {
            let error = ErrorKind::NotFound.error(format!("this machine has no record of a run {run_id:?}"));
            error.hint("`crabbox history` shows the ids, such as run_0123456789ab")
        };
        let file = id::is_run_id(run_id).then(|| File::open(self.record_file(run_id)).ok()).flatten();
        let (mut file, mut text) = (file.ok_or_else(unknown)?, Vec::new());
        // Asked first, so that a run that is just ending does not look deserted.
        let is_followed = file.try_lock_shared().map(|()| file.unlock()).is_err();
        file.read_to_end(&mut text).map_err(|cause| self.failed(cause))?;
        let lines = text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let fields: Map<_, _> = lines.flat_map(Map::into_iter).collect();
        if fields.get("version").ok_or_else(unknown)? != VERSION {
            let error = ErrorKind::Other.error(format!("a later version of Crabbox recorded {run_id}"));
            return Err(error.hint("use that version"));
        }
        let record: Record = serde_json::from_value(fields.into())
            .context(ErrorKind::Other, || format!("read {}", self.record_file(run_id).display()))?;
        Ok(Record { is_deserted: !is_followed && !record.detached && record.ended_at.is_none(), ..record })
    }

    /// Newest first.
    pub fn search(&self, filter: &Filter, limit: usize) -> Result<Vec<Record>> {
        let index = match fs::read(self.index_file()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.map_err(|cause| self.failed(cause))?,
        };
        let lease = filter.lease.map(|name| (name, id::slug(name)));
        let lease_keys = lease.as_ref().map(|(name, slug)| (index::key(name), index::key(slug)));
        let keys = |texts: &[&str]| texts.iter().map(|text| index::key(text)).collect::<Vec<_>>();
        let others = [(Field::Owner, keys(&filter.owners)), (Field::Org, keys(&filter.orgs))];
        let may_match = |entry: &Entry| {
            lease_keys.is_none_or(|(id, slug)| entry.has(Field::Lease, id) || entry.has(Field::Slug, slug))
                && others
                    .iter()
                    .all(|(it, keys)| keys.is_empty() || keys.iter().any(|key| entry.has(*it, *key)))
        };
        let matches = |record: &Record| {
            let allows = |texts: &[&str], text: &str| texts.is_empty() || texts.contains(&text);
            lease.as_ref().is_none_or(|(name, slug)| record.lease_id == *name || record.slug == *slug)
                && allows(&filter.owners, &record.owner)
                && allows(&filter.orgs, &record.org)
                && filter.state.is_none_or(|state| record.state() == state)
        };
        let candidates = index::runs(index::entries(&index).filter(may_match))
            .filter(|(_, end)| filter.state.zip(*end).is_none_or(|(state, end)| end.is(state)));
        let records = candidates.filter_map(|(start, _)| self.find(&start.run_id()).ok());
        Ok(records.filter(matches).take(limit).collect())
    }

    /// Removes the oldest runs. Only their number counts against those that have not ended.
    fn prune(&self, most_runs: usize, most_bytes: u64) -> io::Result<()> {
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        let (index, mut kept, mut bytes) = (fs::read(self.index_file())?, Vec::new(), 0);
        for (position, (start, end)) in index::runs(index::entries(&index)).enumerate() {
            bytes += end.map_or(0, Entry::bytes);
            if position < most_runs && (bytes <= most_bytes || end.is_none()) {
                kept.extend(end.into_iter().chain([start]).map(|entry| *entry.0));
            } else if id::is_run_id(&start.run_id()) {
                _ = fs::remove_file(self.record_file(&start.run_id()));
                _ = fs::remove_file(self.log_file(&start.run_id()));
            }
        }
        if kept.len() * WIDTH != index.len() {
            kept.reverse();
            let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
            draft.write_all(kept.as_flattened())?;
            draft.persist(self.index_file())?;
        }
        for entry in fs::read_dir(&self.backups).into_iter().flatten().flatten() {
            if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > BACKUPS_KEPT_FOR) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}

impl Journal {
    pub fn log_file(&self) -> PathBuf {
        self.history.log_file(&self.record.run_id)
    }

    fn write_changes(&mut self, mut line: Map<String, Value>) -> io::Result<()> {
        let current = json!(self.record);
        let changed = current.as_object().into_iter().flatten().filter(|(name, it)| self.saved[name] != **it);
        line.extend(changed.map(|(name, value)| (name.clone(), value.clone())));
        self.saved = current;
        self.file.write_all(format!("\n{}", Value::from(line)).as_bytes())
    }

    fn add_entry(&self, state: State, bytes: u64) -> io::Result<()> {
        // Keeps a pruning from replacing the index meanwhile.
        let folder = File::open(&self.history.folder)?;
        _ = folder.lock_shared();
        append_to(&self.history.index_file())?.write_all(&Entry::encode(&self.record, state, bytes))
    }

    /// The command's result matters more than its record, so a failure here is let pass.
    pub fn save(&mut self) {
        _ = self.write_changes(Map::new());
    }

    /// Saves the record of a run that has an exit code or an error.
    pub fn end(&mut self) {
        self.record.ended_at.get_or_insert_with(crate::now);
        self.save();
        let sizes = [self.file.metadata(), self.log_file().metadata()].map(|it| it.map_or(0, |it| it.len()));
        _ = self.add_entry(self.record.state(), sizes.iter().sum());
        if self.record.run_id.ends_with(ID_THAT_PRUNES) {
            _ = self.history.prune(MOST_RUNS, MOST_BYTES);
        }
    }

    /// For an id that was given up before its command started.
    pub fn forget(self) {
        _ = self.add_entry(State::Failed, 0);
        _ = fs::remove_file(self.history.record_file(&self.record.run_id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn begin(history: &History, number: u64, lease: &str) -> Journal {
        history.prepare().unwrap();
        let run_id = id::run_id(number << 16);
        history.begin(Record { run_id, lease_id: lease.into(), ..Record::default() }).unwrap()
    }

    fn end(mut journal: Journal, status: u8) {
        journal.record.exit_code = Some(status);
        journal.end();
    }

    fn numbers(history: &History, filter: &Filter) -> Vec<u64> {
        let records = history.search(filter, usize::MAX).unwrap();
        records.iter().map(|record| u64::from_str_radix(&record.run_id[4..], 16).unwrap()).collect()
    }

    #[test]
    fn a_search_finds_what_a_scan_would_however_runs_overlap_and_writes_are_cut() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let (history, mut open, mut truth) = (History::of(folder.path()), Vec::new(), Vec::new());
        for number in 0..400 {
            let lease = ["a", "b", "c"][random.usize(..3)];
            open.push((number, begin(&history, number as u64, lease)));
            truth.push((lease, State::Running));
            if random.u8(..10) == 0 {
                let cut = &Entry::encode(&open[0].1.record, State::Failed, 0)[..random.usize(..WIDTH)];
                append_to(&history.index_file()).unwrap().write_all(cut).unwrap();
                open[0].1.file.write_all(b"\n{\"exitCode\":7").unwrap();
            }
            while !open.is_empty() && random.bool() {
                let ((number, journal), status) =
                    (open.swap_remove(random.usize(..open.len())), random.u8(..3));
                truth[number].1 = if status == 0 { State::Succeeded } else { State::Failed };
                // Dropping it is what a killed client does.
                if status == 2 { drop(journal) } else { end(journal, status) }
            }
        }
        for (lease, state) in ["a", "b", "z"].into_iter().flat_map(|it| State::ALL.map(|state| (it, state))) {
            let expected: Vec<_> =
                (0..400).rev().filter(|it| truth[*it as usize] == (lease, state)).collect();
            let filter = Filter { lease: Some(lease), state: Some(state), ..Filter::default() };
            assert_eq!(numbers(&history, &filter), expected);
        }
    }

    #[test]
    fn pruning_removes_the_oldest_with_their_logs_and_spares_a_run_in_progress() {
        let folder = tempfile::tempdir().unwrap();
        let (history, all) = (History::of(folder.path()), Filter::default());
        let _running = begin(&history, 0, "a");
        for number in 1..=5 {
            let journal = begin(&history, number, "a");
            fs::write(journal.log_file(), [0; 9000]).unwrap();
            end(journal, 0);
        }
        history.prune(10, 30_000).unwrap();
        assert_eq!(numbers(&history, &all), [5, 4, 3, 0]);
        history.prune(2, 30_000).unwrap();
        assert_eq!(numbers(&history, &all), [5, 4]);
        assert_eq!(fs::read_dir(&history.folder).unwrap().count(), 5);
    }

    #[test]
    fn no_run_is_lost_to_other_writers_or_a_pruning() {
        let folder = tempfile::tempdir().unwrap();
        let history = &History::of(folder.path());
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for number in writer * 100..writer * 100 + 100 {
                        end(begin(history, number, "a"), 1);
                        // A second end makes the next pruning write the index anew.
                        end(history.resume(&id::run_id(number << 16)).unwrap(), 0);
                        history.prune(MOST_RUNS, MOST_BYTES).unwrap();
                    }
                });
            }
        });
        assert_eq!(
            numbers(history, &Filter { state: Some(State::Succeeded), ..Filter::default() }).len(),
            400
        );
    }

    #[test]
    fn version_one_stays_readable_and_a_later_one_is_refused() {
        let (folder, id) = (tempfile::tempdir().unwrap(), "run_0123456789ab");
        let history = History::of(folder.path());
        fs::create_dir(&history.folder).unwrap();
        let text = r#"{"version":1,"runId":"run_0123456789ab","command":["ls","a b"],"address":{"moon":1}}
            {"exitCode":3,"addedLater":true}"#;
        fs::write(history.record_file(id), text).unwrap();
        fs::write(history.index_file(), "0123456789abr0000aaaabbbbccccdddd\n").unwrap();
        let found = history.search(&Filter::default(), 9).unwrap();
        assert_eq!((found[0].command_line(), found[0].exit_code), ("ls 'a b'".into(), Some(3)));
        fs::write(history.record_file(id), text.replace(":1,", ":2,")).unwrap();
        assert!(history.find(id).unwrap_err().cause.contains("later version"));
    }
}
