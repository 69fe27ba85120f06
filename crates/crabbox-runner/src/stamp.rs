//! Telling from metadata alone that a file has not changed.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::tree::Kind;

const SECOND: i64 = 1_000_000_000;

/// A hash of the metadata that any write changes. It covers ctime, which no program can set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(NonZeroU64);

impl Stamp {
    /// Of whatever the path leads to, settled or not.
    pub fn of(path: impl AsRef<Path>) -> Option<Self> {
        Some(Metadata::from(rustix::fs::stat(path.as_ref()).ok()?).stamp())
    }
}

/// Differs after a restart. Zero where the system does not tell.
pub(crate) fn boot() -> u64 {
    std::fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| xxhash_rust::xxh3::xxh3_64(&id))
}

/// Files whose content something was derived from.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Witnesses {
    files: Vec<(OsString, Option<Stamp>)>,
    is_unsettled: bool,
}

impl Witnesses {
    /// `read_at` must be from before the file was read. It need not exist.
    pub fn add(&mut self, file: PathBuf, read_at: Time) {
        let metadata = rustix::fs::stat(&file).ok().map(Metadata::from);
        self.is_unsettled |= metadata.is_some_and(|metadata| metadata.settled_stamp(read_at).is_none());
        self.files.push((file.into(), metadata.map(|metadata| metadata.stamp())));
    }

    pub fn are_unchanged(&self) -> bool {
        !self.is_unsettled && self.files.iter().all(|(file, stamp)| Stamp::of(file) == *stamp)
    }
}

/// Nanoseconds since the epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(i64);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64))
    }

    pub fn new(seconds: i64, nanos: i64) -> Self {
        Self(seconds.wrapping_mul(SECOND).wrapping_add(nanos))
    }

    pub(crate) fn nanos(self) -> i64 {
        self.0
    }

    /// Seconds and nanoseconds, cut to 32 bits as Git's index keeps them.
    pub fn split(self) -> [u32; 2] {
        [self.0.div_euclid(SECOND) as u32, self.0.rem_euclid(SECOND) as u32]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// Type and permission bits.
    pub mode: u32,
    pub size: u64,
    pub inode: u64,
    pub modified: Time,
    pub changed: Time,
    pub owner: [u32; 2],
    /// Whether it is a file with several hard links.
    pub has_other_names: bool,
}

impl From<Stat> for Metadata {
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between platforms")]
    fn from(stat: Stat) -> Self {
        Self {
            mode: stat.st_mode as u32,
            size: stat.st_size as u64,
            inode: stat.st_ino as u64,
            modified: Time::new(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed: Time::new(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            owner: [stat.st_uid, stat.st_gid],
            has_other_names: stat.st_nlink > 1 && FileType::from_raw_mode(stat.st_mode).is_file(),
        }
    }
}

impl Metadata {
    /// `None` for sockets, devices and pipes, which never sync.
    pub fn kind(&self) -> Option<Kind> {
        match FileType::from_raw_mode(self.mode as _) {
            FileType::RegularFile => Some(Kind::File),
            FileType::Symlink => Some(Kind::Link),
            FileType::Directory => Some(Kind::Folder),
            _ => None,
        }
    }

    /// The permission bits that sync. Only files have any.
    pub fn permissions(&self) -> u16 {
        if self.kind() == Some(Kind::File) { self.mode as u16 & 0o777 } else { 0 }
    }

    pub fn stamp(&self) -> Stamp {
        let fields = [self.mode.into(), self.size, self.inode, self.modified.0 as u64, self.changed.0 as u64];
        let hash = xxhash_rust::xxh3::xxh3_64(fields.map(u64::to_le_bytes).as_flattened());
        Stamp(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN))
    }

    /// For Git's index. Git replaces it by renaming, so even a fresh stamp tells, and sealing it changes nothing.
    pub(crate) fn index_stamp(&self) -> Stamp {
        Self { changed: Time::default(), ..*self }.stamp()
    }

    /// The stamp, unless the file is so fresh that another write could get the same timestamps.
    ///
    /// `now` must be taken before the metadata and the content are read.
    pub fn settled_stamp(&self, now: Time) -> Option<Stamp> {
        // Whole seconds mean a coarse filesystem, of which FAT's two seconds are the worst.
        let tick = if self.changed.0 % SECOND == 0 { 3 * SECOND } else { SECOND / 20 };
        (self.changed.0.saturating_add(tick) < now.0).then(|| self.stamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_or_future_timestamp_is_not_trusted() {
        let settled = |seconds, nanos| {
            let metadata = Metadata { changed: Time::new(seconds, nanos), ..Metadata::default() };
            metadata.settled_stamp(Time::new(100, 500_000_000)).is_some()
        };
        assert!(settled(100, 400_000_000));
        assert!(!settled(100, 490_000_000));
        assert!(!settled(200, 1));
        assert!(!settled(99, 0), "a filesystem with whole seconds needs longer");
        assert!(settled(96, 0));
    }
}
