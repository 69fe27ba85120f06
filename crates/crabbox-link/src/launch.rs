//! Getting from a connection to something that speaks the helper's protocol.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crabbox_core::{Context, ErrorKind, Result, id, shell, units};
use crabbox_runner::wire::{GREETING, HELLO};
use flate2::Compression;
use flate2::bufread::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::job::Notice;
use crate::plain;
use crate::transport::Transport;

/// How long a login, or any one step of installing the helper, may take.
const PATIENCE: Duration = Duration::from_secs(60);
/// What `uname -sm` prints, and the suffix of the helper built for it.
const PLATFORMS: [(&str, &str); 4] = [
    ("Linux x86_64", "linux-x86_64"),
    ("Linux aarch64", "linux-aarch64"),
    ("Darwin x86_64", "macos-x86_64"),
    ("Darwin arm64", "macos-aarch64"),
];

/// A lease's folder on a runner, and what this side keeps for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub checkout: OsString,
    pub transport: Transport,
    /// Relative to the runner's home. Empty for the default.
    pub work_root: String,
    pub lease_id: String,
    /// The folder that holds the helpers, or `None` for plain mode.
    pub helpers: Option<OsString>,
    /// A folder on this side. Losing it only makes the next run slower.
    pub cache: OsString,
}

impl Place {
    pub(crate) fn ledger_file(&self) -> PathBuf {
        Path::new(&self.cache).join("ledger")
    }

    fn helpers(&self) -> Vec<Helper> {
        self.helpers.as_deref().map(Path::new).map(helpers_in).unwrap_or_default()
    }

    /// The names under which the runner may keep the helper.
    pub(crate) fn helper_digests(&self) -> Vec<String> {
        self.helpers().iter().map(|helper| id::fingerprint(&[&helper.program])).collect()
    }

    /// A script that defines `functions`, enters the lease's folder and makes the `call`.
    pub(crate) fn script(&self, functions: &str, call: &[u8]) -> Vec<u8> {
        let lines =
            [include_str!("enter.sh"), functions].into_iter().flat_map(str::lines).map(str::trim_start);
        let definitions = bstr::join("\n", lines.filter(|line| !line.starts_with('#')));
        let enter = shell::call("enter_lease", [&self.work_root, &self.lease_id]);
        let refuse = format!(" || {{ echo '{GREETING}refused'; exit 1; }}\n");
        bstr::concat([&definitions[..], b"\n", enter.trim_ascii_end(), refuse.as_bytes(), call])
    }
}

struct Helper {
    platform: &'static str,
    program: Vec<u8>,
}

impl Helper {
    /// First comes a line with the program that unpacks it, and its length.
    fn send(&self, mut stream: &UnixStream, compresses: bool) -> io::Result<()> {
        let mut packed = Vec::new();
        let (unpack, bytes) = match compresses {
            true => GzEncoder::new(&self.program[..], Compression::new(2))
                .read_to_end(&mut packed)
                .map(|_| ("gunzip", &packed))?,
            false => ("cat", &self.program),
        };
        stream
            .write_all(format!("{unpack} {}\n", bytes.len()).as_bytes())
            .and_then(|()| stream.write_all(bytes))
    }
}

fn helpers_in(folder: &Path) -> Vec<Helper> {
    let own = format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH);
    let find = |(platform, suffix): (_, &str)| {
        let name = if suffix == own { "crabbox-runner".into() } else { format!("crabbox-runner-{suffix}") };
        Some(Helper { platform, program: fs::read(folder.join(name)).ok()? })
    };
    PLATFORMS.into_iter().filter_map(find).collect()
}

/// A connection on which the runner is choosing between the helper and plain mode.
pub(crate) struct Launch {
    pub connection: Connection,
    helpers: Vec<Helper>,
    mark: String,
    first_request: Vec<u8>,
}

impl Launch {
    /// Returns at once. If the runner has the helper, the request is answered without another round trip.
    pub fn begin(place: &Place, first_request: Vec<u8>) -> Result<Self> {
        let helpers = place.helpers();
        let mark = format!("{:032x}", fastrand::u128(..));
        let offers = helpers.iter().flat_map(|Helper { platform, program }| {
            [platform.to_string(), id::fingerprint(&[program]), program.len().to_string()]
        });
        let call = shell::call("launch", [mark.clone()].into_iter().chain(offers));
        let mut connection =
            Connection::open(&place.transport, &place.script(include_str!("launch.sh"), &call))?;
        // If this fails, reading tells why.
        _ = connection.input.write_all(&first_request);
        Ok(Self { connection, helpers, mark, first_request })
    }

    /// Returns the connection on which the first request will be answered, and whether it is to a helper.
    pub fn finish(self, place: &Place, notify: &dyn Fn(Notice)) -> Result<(Connection, bool)> {
        let Self { mut connection, helpers, mark, first_request } = self;
        let mut is_pending = true;
        loop {
            let greeting = (connection.output.set_read_timeout(Some(PATIENCE)))
                .and_then(|()| connection.input.set_write_timeout(Some(PATIENCE)))
                .and_then(|()| connection.line_after(GREETING.as_bytes()))
                .map_err(|cause| match cause.kind() {
                    io::ErrorKind::WouldBlock => format!("no answer for {}", units::duration(PATIENCE)),
                    _ => connection.last_words(),
                })
                .map_err(|reason| place.transport.unreachable(&reason))?;
            if greeting == HELLO {
                if !is_pending {
                    _ = connection.input.write_all(&first_request);
                }
                return Ok((connection, true));
            }
            _ = write!(connection.input, "\n{mark}\n");
            is_pending = false;
            match greeting.split_once(' ').unwrap_or((&greeting, "")) {
                (form @ ("upload" | "upload-gzip"), platform) => {
                    notify(Notice::Step("installing the helper".into()));
                    let helper = helpers.iter().find(|helper| helper.platform == platform);
                    let compresses = form == "upload-gzip" && place.transport.is_remote();
                    _ = helper.map(|helper| helper.send(&connection.input, compresses));
                }
                ("plain", reason) => {
                    notify(match place.helpers {
                        Some(_) => Notice::Plain(reason.into()),
                        None => Notice::Step("using plain mode".into()),
                    });
                    return Ok((stand_in(place, connection, &first_request)?, false));
                }
                ("refused", _) => {
                    let cause =
                        format!("cannot use the work root on the runner: {}", connection.last_words());
                    let hint = "set the work root to a folder that the runner's user can write";
                    return Err(ErrorKind::Workspace.error(cause).hint(hint));
                }
                _ => {
                    let cause = format!("the helper says {greeting:?}, where this crabbox needs {HELLO:?}");
                    let hint = "install crabbox and crabbox-runner from the same build";
                    return Err(ErrorKind::Other.error(cause).hint(hint));
                }
            }
        }
    }
}

fn stand_in(place: &Place, shell: Connection, first_request: &[u8]) -> Result<Connection> {
    let start = || {
        shell.lift_timeouts();
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(first_request)?;
        let place = place.clone();
        thread::spawn(move || plain::serve(&place, shell, theirs));
        Connection::over(ours)
    };
    start().context(ErrorKind::Other, || "start plain mode")
}
