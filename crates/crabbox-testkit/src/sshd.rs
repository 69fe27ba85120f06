//! A real sshd with one made-up, unprivileged login.

use std::fs;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::thread::{self, JoinHandle};

use rustix::process::{getegid, geteuid};

use crate::listener::Listener;
use crate::{Outcome, installed};

const NOBODY: u32 = 65534;

/// Each connection gets an `sshd -i` of its own, so no port has to be guessed and no start awaited.
pub struct Sshd {
    pub home: PathBuf,
    folder: PathBuf,
    listener: Listener,
    servers: Mutex<mpsc::Receiver<JoinHandle<()>>>,
}

impl Sshd {
    pub const USER: &str = "crab";

    /// Keeps its files and the login's home in `folder`, which it creates.
    pub fn start(folder: &Path, shell: &str, authorized_key: &Path) -> Self {
        let home = folder.join("home");
        let (uid, gid) = login_ids();
        fs::create_dir_all(&home).unwrap();
        for path in [folder, &home] {
            chown(path, Some(uid), Some(gid)).unwrap();
        }
        let write = |name: &str, content: String| {
            fs::write(folder.join(name), content).unwrap();
            chown(folder.join(name), Some(uid), Some(gid)).unwrap();
            folder.join(name)
        };
        let (user, shell) = (Self::USER, installed(shell));
        let passwd =
            write("passwd", format!("{user}:x:{uid}:{gid}::{}:{}\n", home.display(), shell.display()));
        let group = write("group", format!("{user}:x:{gid}:\n"));
        write("authorized_keys", fs::read_to_string(authorized_key).unwrap());
        let config = write("config", include_str!("sshd_config").replace("FOLDER", folder.to_str().unwrap()));

        let mut command = Command::new(installed("sshd"));
        command.arg("-i").arg("-f").arg(config).arg("-E").arg(folder.join("log"));
        command.env_clear().env("LD_PRELOAD", "libnss_wrapper.so");
        command.env("NSS_WRAPPER_PASSWD", passwd).env("NSS_WRAPPER_GROUP", group);
        command.current_dir(folder).uid(uid).gid(gid).process_group(0).stderr(Stdio::null());
        let (started, servers) = mpsc::channel();
        let listener = Listener::start(move |stream| {
            let end = || OwnedFd::from(stream.try_clone().unwrap());
            let mut server = command.stdin(end()).stdout(end()).spawn().expect("run sshd");
            _ = started.send(thread::spawn(move || {
                _ = server.wait();
                _ = stream.shutdown(Shutdown::Both);
            }));
        });
        let sshd = Self { home, folder: folder.into(), listener, servers: Mutex::new(servers) };
        sshd.replace_host_key();
        sshd
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// As when a host is rebuilt: open connections end, and new ones meet another key.
    pub fn replace_host_key(&self) {
        let (key, (uid, gid)) = (self.folder.join("host_key"), login_ids());
        _ = fs::remove_file(&key);
        generate_key(&key);
        chown(key, Some(uid), Some(gid)).unwrap();
        self.listener.cut();
    }

    pub(crate) fn set_host_key(&self, private: &str) {
        fs::write(self.folder.join("host_key"), private).unwrap();
        fs::remove_file(self.folder.join("host_key.pub")).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }
}

impl Drop for Sshd {
    /// Ending the connections ends the servers and the clients' control masters.
    fn drop(&mut self) {
        self.listener.close();
        for server in self.servers.get_mut().unwrap().try_iter() {
            _ = server.join();
        }
    }
}

/// Root ignores permissions, so it would hide faults.
pub(crate) fn login_ids() -> (u32, u32) {
    if geteuid().is_root() { (NOBODY, NOBODY) } else { (geteuid().as_raw(), getegid().as_raw()) }
}

/// Writes a private key to `path`, and returns the path of its public half.
pub fn generate_key(path: &Path) -> PathBuf {
    let options = ["-q", "-t", "ed25519", "-N", "", "-C", "test", "-f"];
    Outcome::of(Command::new("ssh-keygen").args(options).arg(path)).success();
    path.with_added_extension("pub")
}
