//! The database. Changes are made one at a time across all replicas, which is what makes each cap exact.
//!
//! Changes that arrive together share one transaction, and so one wait for the disk. None is answered before that has ended.

mod dump;
mod engines;
mod sql;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use crabbox_core::{Context, ErrorKind, Result};

pub use self::dump::{backup, restore};
pub use self::engines::Cell;
use self::engines::{Engine, Fault};
pub use self::sql::Sql;
use self::sql::unavailable;
use crate::app::locked;
use crate::refusal::{Outcome, Refusal};

/// Each takes the database from the version before it. None is ever changed once it is released.
const MIGRATIONS: [&str; 1] = [include_str!("0001.sql")];
/// So that other replicas get their turn.
const LARGEST_BATCH: usize = 32;
const SQLITE_READERS: usize = 4;

#[derive(Clone)]
pub enum Place {
    Sqlite(PathBuf),
    /// With the number of connections for reading.
    Postgres(Box<postgres::Config>, usize),
}

/// `None` for a connection that may still be opened.
type Slot = Option<Box<dyn Engine>>;

pub struct Db {
    place: Place,
    writer: Mutex<Writer>,
    waiting: AtomicUsize,
    readers: (Mutex<Vec<Slot>>, Condvar),
    _sole_server: Option<File>,
}

#[derive(Default)]
struct Writer {
    engine: Option<Box<dyn Engine>>,
    /// How the open transaction ends, and how many changes it has.
    batch: Option<(Arc<OnceLock<Outcome<()>>>, usize)>,
}

impl Place {
    fn connect(&self) -> Result<Box<dyn Engine>, Fault> {
        match self {
            Self::Postgres(config, _) => engines::postgres(config),
            Self::Sqlite(folder) => engines::sqlite(&folder.join("coordinator.db")),
        }
    }
}

impl Writer {
    fn begin(&mut self, place: &Place) -> Outcome<()> {
        // One that has been idle may be from before a restart of the database.
        self.engine.take_if(|engine| engine.begin_writing().is_err());
        if self.engine.is_none() {
            self.engine = Some(
                place.connect().and_then(|mut it| it.begin_writing().map(|()| it)).map_err(unavailable)?,
            );
        }
        self.batch = Some(Default::default());
        Ok(())
    }

    /// After a failure the connection goes, and its transaction with it.
    fn end(&mut self, outcome: Outcome<()>) {
        let outcome = outcome.and_then(|()| {
            self.engine.iter_mut().try_for_each(|it| it.script("COMMIT")).map_err(unavailable)
        });
        self.engine.take_if(|_| outcome.is_err());
        self.batch.take().inspect(|(ending, _)| _ = ending.set(outcome));
    }
}

impl Db {
    pub fn open(place: &Place, serves: bool) -> Result<Self> {
        let (readers, _sole_server) = match place {
            Place::Postgres(_, readers) => (*readers, None),
            Place::Sqlite(folder) => {
                let made = DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(folder)
                    .and_then(|()| File::create(folder.join("lock")));
                let lock =
                    made.context(ErrorKind::Usage, || format!("keep a database in {}", folder.display()))?;
                if serves && lock.try_lock().is_err() {
                    let error = ErrorKind::Usage
                        .error(format!("another coordinator is serving {}", folder.display()));
                    return Err(error.hint("stop it, or use PostgreSQL for several"));
                }
                (SQLITE_READERS, Some(lock))
            }
        };
        let readers = (Mutex::new((0..readers).map(|_| None).collect()), Condvar::new());
        let db =
            Self { place: place.clone(), writer: Mutex::default(), waiting: 0.into(), readers, _sole_server };
        let version = db
            .write(migrate)
            .map_err(|it| ErrorKind::Other.error(format!("cannot open the database: {}", it.words())))?;
        if version > MIGRATIONS.len() {
            return Err(ErrorKind::Usage
                .error("a later version of the coordinator has used this database")
                .hint("run that version"));
        }
        Ok(db)
    }

    /// Whether other processes may be serving it too.
    pub fn is_shared(&self) -> bool {
        matches!(self.place, Place::Postgres(..))
    }

    /// `work` must refuse before it writes, or it takes the rest of its batch with it.
    pub fn write<T>(&self, work: impl FnOnce(&mut Sql) -> Outcome<T>) -> Outcome<T> {
        self.waiting.fetch_add(1, SeqCst);
        let mut writer = locked(&self.writer);
        self.waiting.fetch_sub(1, SeqCst);
        if writer.batch.is_none() {
            writer.begin(&self.place)?;
        }
        let Writer { engine: Some(engine), batch: Some((ending, size)) } = &mut *writer else {
            unreachable!("it has begun")
        };
        let (ending, mut sql) = (Arc::clone(ending), Sql::on(&mut **engine));
        let outcome = work(&mut sql);
        *size += 1;
        match &outcome {
            Err(refusal) if sql.has_failed || sql.has_written => {
                writer.end(Err(Refusal::unavailable("the database", refusal.words())))
            }
            _ if *size >= LARGEST_BATCH || self.waiting.load(SeqCst) == 0 => writer.end(Ok(())),
            _ => {}
        }
        drop(writer);
        // A refusal too may rest on a change that does not last.
        ending.wait().clone().and(outcome)
    }

    pub fn read<T>(&self, work: impl Fn(&mut Sql) -> Outcome<T>) -> Outcome<T> {
        let (pool, returned) = &self.readers;
        let taken = returned.wait_while(locked(pool), |pool| pool.is_empty());
        let mut slot = taken.unwrap_or_else(PoisonError::into_inner).pop().flatten();
        let attempt = |slot: &mut Slot| {
            let mut engine = slot.take().map_or_else(|| self.place.connect(), Ok).map_err(unavailable)?;
            let mut sql = Sql::on(&mut *engine);
            let outcome = work(&mut sql);
            *slot = (!sql.has_failed).then_some(engine);
            outcome
        };
        let was_open = slot.is_some();
        let outcome = attempt(&mut slot)
            .or_else(|refusal| if was_open && slot.is_none() { attempt(&mut slot) } else { Err(refusal) });
        locked(pool).push(slot);
        returned.notify_one();
        outcome
    }
}

/// Returns the version that it found.
fn migrate(sql: &mut Sql) -> Outcome<usize> {
    sql.run("CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)", &[])?;
    let found = sql.fact("version")?.parse().unwrap_or(0);
    for (version, script) in (1..).zip(MIGRATIONS).skip(found) {
        sql.with(|engine| engine.script(script))?;
        sql.set_fact("version", version)?;
    }
    Ok(found)
}
