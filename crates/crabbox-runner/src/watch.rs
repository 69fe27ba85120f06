//! Learning from the kernel which paths may have changed.
//!
//! inotify queues an event before the call that caused it returns, so emptying its queue is a barrier:
//! `take` names every write that finished before it was called, or says that it cannot.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use bstr::{BStr, BString};
use rustix::event::{PollFd, PollFlags, poll};

use crate::locked;
use crate::tree::below;

/// Past this, a scan is as quick as the list.
const MOST_CHANGES: usize = 100_000;
/// Gathers a burst into few reads. The kernel's queue holds far more than this time can bring.
const PAUSE: Duration = Duration::from_millis(5);

/// A hard link that is made from an unwatched folder causes no event here, and nor do writes through it.
/// Up to this many files are looked at for each run anyway. More are looked at between runs.
pub const ALWAYS_AUDITED: usize = 2048;

pub struct Watcher {
    shared: Arc<Shared>,
    root: PathBuf,
    identity: (u64, u64),
    /// Readable once there is a change under a label that starts with a slash. Closing it ends the thread that rings it.
    pub bell: UnixStream,
}

struct Shared {
    events: OwnedFd,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// A folder keeps its watch when it moves, so it can have several labels. A stale one only costs a look.
    labels: HashMap<i32, Vec<BString>>,
    changes: BTreeSet<BString>,
    /// Written and not yet closed. Writes through a memory map cause no event.
    open: BTreeSet<BString>,
    /// Files with other names, through which a write causes no event here.
    linked: BTreeSet<BString>,
    is_lost: bool,
}

fn identity(root: &Path) -> io::Result<(u64, u64)> {
    root.metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

impl Watcher {
    /// Watches nothing yet. It loses track if another folder takes the place of `root`.
    pub fn new(root: &Path) -> io::Result<Self> {
        let shared =
            Arc::new(Shared { events: kernel::open()?, state: Mutex::default(), changed: Condvar::new() });
        let ((rope, bell), reader) = (UnixStream::pair()?, shared.clone());
        rope.set_nonblocking(true).and_then(|()| bell.set_nonblocking(true))?;
        thread::spawn(move || {
            loop {
                let mut ready =
                    [PollFd::new(&reader.events, PollFlags::IN), PollFd::new(&rope, PollFlags::IN)];
                if poll(&mut ready, None).is_ok() && !ready[1].revents().is_empty() {
                    return;
                }
                let mut state = locked(&reader.state);
                kernel::drain(&reader.events, &mut state);
                state.changes.range(below(b"")).next().inspect(|_| _ = (&rope).write(b"!"));
                drop(state);
                reader.changed.notify_all();
                thread::sleep(PAUSE);
            }
        });
        Ok(Self { shared, root: root.into(), identity: identity(root)?, bell })
    }

    /// Reports changes in `folder` as `label` and the name. Returns whether there is such a folder.
    ///
    /// Fails at the system's limit on watches, and on a filesystem that others can change unseen.
    pub fn add(&self, folder: &Path, label: &[u8]) -> io::Result<bool> {
        // Held from the start, so that no event finds its watch without a label.
        let mut state = locked(&self.shared.state);
        let Some(watch) = kernel::add(&self.shared.events, folder)? else { return Ok(false) };
        let labels = state.labels.entry(watch).or_default();
        if !labels.iter().any(|known| known == label) {
            labels.push(label.into());
        }
        Ok(true)
    }

    /// Has every `take` name this file, which has several names. Returns whether that is news.
    pub fn distrust(&self, path: &BStr) -> bool {
        locked(&self.shared.state).linked.insert(path.into())
    }

    /// The paths at or below which something may have changed since the last call. `None` means any.
    pub fn take(&self) -> Option<BTreeSet<BString>> {
        let state = &mut *locked(&self.shared.state);
        kernel::drain(&self.shared.events, state);
        state.is_lost |= identity(&self.root).ok() != Some(self.identity);
        let mut changes = std::mem::take(&mut state.changes);
        changes.extend(state.open.iter().chain(&state.linked).cloned());
        (!state.is_lost).then_some(changes)
    }

    /// Waits until there is something to take.
    pub fn wait(&self, patience: Duration) {
        let is_quiet = |state: &mut State| state.changes.is_empty() && !state.is_lost;
        let waited = self.shared.changed.wait_timeout_while(locked(&self.shared.state), patience, is_quiet);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::mem::MaybeUninit;

    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
    use rustix::io::Errno;

    use super::*;

    /// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs. Network and FUSE mounts change unseen.
    const LOCAL_FILESYSTEMS: [u32; 8] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010, 0xca45_1a4e];

    pub fn open() -> io::Result<OwnedFd> {
        Ok(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)
    }

    pub fn add(events: &OwnedFd, folder: &Path) -> io::Result<Option<i32>> {
        let content = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::DELETE_SELF;
        let manner = WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW | WatchFlags::EXCL_UNLINK;
        let added = inotify::add_watch(events, folder, content | names | manner);
        match added.and_then(|watch| Ok((watch, rustix::fs::statfs(folder)?.f_type as u32))) {
            Ok((watch, filesystem)) if LOCAL_FILESYSTEMS.contains(&filesystem) => Ok(Some(watch)),
            Ok(_) => Err(io::Error::other("this filesystem does not report every change")),
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(Errno::NOSPC) => Err(io::Error::other("fs.inotify.max_user_watches is used up")),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn drain(events: &OwnedFd, state: &mut State) {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        loop {
            match reader.next() {
                Ok(event) => note(state, &event),
                Err(Errno::INTR) => {}
                Err(cause) => return state.is_lost |= cause != Errno::AGAIN,
            }
        }
    }

    fn note(state: &mut State, event: &inotify::Event) {
        let what = event.events();
        state.is_lost |= what.intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT)
            || state.changes.len() > MOST_CHANGES;
        if what.contains(ReadFlags::IGNORED) {
            // Any other folder's end shows in its parent.
            state.is_lost |=
                state.labels.remove(&event.wd()).is_some_and(|labels| labels.contains(&"".into()));
        }
        let Some(name) = event.file_name().filter(|_| !state.is_lost) else { return };
        for label in state.labels.get(&event.wd()).into_iter().flatten() {
            let path = BString::from([label, name.to_bytes()].concat());
            if what.contains(ReadFlags::MODIFY) {
                state.open.insert(path.clone());
            } else if !what.contains(ReadFlags::ATTRIB) {
                state.open.remove(&path);
            }
            state.changes.insert(path);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    use super::*;

    pub fn open() -> io::Result<OwnedFd> {
        Err(io::Error::other("only Linux has a watcher"))
    }

    pub fn add(_: &OwnedFd, _: &Path) -> io::Result<Option<i32>> {
        open().map(|_| None)
    }

    pub fn drain(_: &OwnedFd, state: &mut State) {
        state.is_lost |= state.changes.len() > MOST_CHANGES;
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_write_counts_at_once_and_a_replaced_root_loses_track() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        std::fs::create_dir(&root).unwrap();
        let watcher = Watcher::new(&root).unwrap();
        assert!(watcher.add(&root, b"").unwrap());
        for name in (0..200).map(|number| number.to_string()) {
            std::fs::write(root.join(&name), "x").unwrap();
            assert!(watcher.take().unwrap().contains(name.as_bytes()));
        }
        std::fs::rename(&root, outer.path().join("old")).unwrap();
        std::fs::create_dir(&root).unwrap();
        assert_eq!(watcher.take(), None);
    }

    #[test]
    fn a_filesystem_without_events_is_refused() {
        let watcher = Watcher::new("/proc".as_ref()).unwrap();
        assert!(watcher.add("/proc".as_ref(), b"").is_err());
    }
}
