//! What is known of a failed run, in one archive in the checkout.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use crabbox_core::{ErrorKind, Result, units};
use crabbox_evidence::Record;
use crabbox_evidence::log::Log;
use crabbox_link::{Found, Place, Wanted};
use crabbox_runner::wire::Stream;

use super::archive::Archive;
use super::{Artifact, destination};
use crate::runs::{self, Identity};

const MOST_BUNDLES: usize = 50;
/// Of each stream, so that a noisy failure is not slow to pack. `logs` has more.
const MOST_OUTPUT: usize = 256 << 10;
/// Where test tools usually leave what explains a failure.
const LEFTOVERS: [&str; 4] = ["*.log", "junit*.xml", "test-results/**", "playwright-report/**"];
const LARGEST_LEFTOVER: u64 = 16 << 20;
const MOST_LEFTOVER_BYTES: u64 = 64 << 20;

/// Files come from the runner only if it is `doomed`, since one that stays still has them.
pub fn write(record: &Record, log: &Log, doomed: Option<&Place>) -> Result<Artifact> {
    let folder = destination::own_folder(record.repo_root.as_ref(), "captures")?;
    let time = units::timestamp(SystemTime::now()).replace(['-', ':'], "");
    let mut archive = Archive::new(&folder, &format!("{}-{time}.tar.gz", record.run_id))?;
    let facts = format!("{:#}\n", runs::json(record, &Identity::given())).into_bytes();
    let [stdout, stderr] = [Stream::Stdout, Stream::Stderr].map(|stream| log.bytes(Some(stream)));
    let [stdout, stderr] = [&stdout, &stderr].map(|bytes| &bytes[bytes.len().saturating_sub(MOST_OUTPUT)..]);
    for (name, bytes) in [("crabbox-run.json", &facts[..]), ("stdout.log", stdout), ("stderr.log", stderr)] {
        archive.add(format!("crabbox-artifacts/{name}").as_bytes(), false, bytes.len() as u64, bytes)?;
    }
    if let Some(place) = doomed {
        let mut room = MOST_LEFTOVER_BYTES;
        let add = |Found { path, is_program, size, content, .. }: Found| {
            let Ok(content) = content else { return Ok(()) };
            room = room.checked_sub(size).ok_or_else(|| ErrorKind::Other.error("the bundle is full"))?;
            archive.add(&[b"crabbox-artifacts/remote/", &path[..]].concat(), is_program, size, content)
        };
        let wanted = LEFTOVERS.map(|glob| (Wanted::Glob(glob), LARGEST_LEFTOVER));
        // What has come by then is better than nothing.
        _ = place.gather(record.workdir.as_bytes(), &record.run_id, &wanted, add);
    }
    let (path, bytes) = archive.finish()?;
    prune(&folder);
    Ok(Artifact { kind: "failure-bundle", path, bytes })
}

fn prune(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_bundle = |name: &str| name.starts_with("run_") && name.ends_with("Z.tar.gz");
    let bundles = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_bundle));
    let mut bundles: Vec<_> =
        bundles.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()))).collect();
    bundles.sort();
    bundles.iter().rev().skip(MOST_BUNDLES).for_each(|(_, path)| _ = fs::remove_file(path));
}
