//! A backup is a line of JSON for each row, between a header and a last line that counts them.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crabbox_core::{Context, ErrorKind, Result};

use super::engines::Fault;
use super::{Cell, Db, MIGRATIONS, Place};

const TABLES: [&str; 9] =
    ["facts", "leases", "shares", "counters", "tallies", "runs", "events", "logs", "notes"];

fn header() -> String {
    format!("crabbox coordinator backup {}", MIGRATIONS.len())
}

pub fn backup(place: &Place, path: &Path) -> Result<()> {
    if let Place::Sqlite(folder) = place
        && !folder.join("coordinator.db").exists()
    {
        return Err(ErrorKind::Usage
            .error(format!("there is no database in {}", folder.display()))
            .hint("pass --state-dir"));
    }
    let cannot = || format!("write the backup {}", path.display());
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .context(ErrorKind::Usage, cannot)?;
    let write = || {
        let (mut engine, mut output, mut count) = (place.connect()?, BufWriter::new(&file), 0);
        engine.begin_snapshot()?;
        writeln!(output, "{}", header())?;
        for table in TABLES {
            engine.each(&format!("SELECT * FROM {table}"), &[], &mut |row| {
                count += 1;
                Ok(writeln!(output, "{}", serde_json::json!([table, row]))?)
            })?;
        }
        writeln!(output, "end {count}").and_then(|()| output.flush())?;
        Ok::<_, Fault>(file.sync_all()?)
    };
    write().inspect_err(|_| _ = std::fs::remove_file(path)).context(ErrorKind::Other, cannot)
}

pub fn restore(place: &Place, path: &Path) -> Result<()> {
    let cannot = || format!("restore {}", path.display());
    let mut lines = BufReader::new(File::open(path).context(ErrorKind::Usage, cannot)?).lines();
    if lines.next().and_then(Result::ok).is_none_or(|line| line.trim_start_matches('\u{feff}') != header()) {
        let error = ErrorKind::Usage.error(format!("{} is no backup of this version", path.display()));
        return Err(error.hint("restore it with the version that wrote it, and then upgrade"));
    }
    let db = Db::open(place, true)?;
    let restored = db.write(|sql| {
        if !sql.fact("fleet")?.is_empty() {
            return Ok(false);
        }
        sql.run("DELETE FROM facts", &[])?;
        sql.with(|engine| {
            for (count, line) in lines.enumerate() {
                let line = line?;
                if line == format!("end {count}") {
                    return Ok(());
                }
                let (table, row): (String, Vec<Cell>) = serde_json::from_str(&line)?;
                let table =
                    TABLES.iter().find(|known| **known == table).ok_or("it names an unknown table")?;
                let places = Vec::from_iter((1..=row.len()).map(|at| format!("${at}"))).join(", ");
                engine.each(&format!("INSERT INTO {table} VALUES ({places})"), &row, &mut |_| Ok(()))?;
            }
            Err("it ends early".into())
        })
        .map(|()| true)
    });
    let in_use = ErrorKind::Usage.error("this database has been used").hint("restore into a new one");
    restored
        .map_err(|refusal| refusal.words().to_owned())
        .context(ErrorKind::Other, cannot)?
        .then_some(())
        .ok_or(in_use)
}
