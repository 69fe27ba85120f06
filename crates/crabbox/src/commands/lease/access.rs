//! `crabbox ssh`, `connect`, `cp` and `tunnel`.

use std::io::{self, IsTerminal};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::thread;

use crabbox_core::{Context, ErrorKind, Result, shell};

use super::with_lease;
use crate::args::lease::{Copy, Enter, Tunnel};
use crate::commands::run::job::place;
use crate::project::Project;
use crate::ui::{Ui, print};

const REMOTE: &[u8] = b"SANDBOX:";

pub fn ssh(arguments: &Enter, as_json: bool, project: &Project, ui: &Ui) -> Result<()> {
    with_lease(arguments.lease.get(), arguments.reclaim, project, ui, |held, _| {
        let words = held.transport.login_words();
        if as_json { crate::ui::print_json(&words) } else { print(shell::call("", words).trim_ascii_start()) }
    })
}

pub fn connect(arguments: &Enter, project: &Project, ui: &Ui) -> Result<u8> {
    with_lease(arguments.lease.get(), arguments.reclaim, project, ui, |held, stopper| {
        let mut shell = place(project, held).shell(&project.workspace_name(), io::stdin().is_terminal());
        stopper.leave_interrupts_to_child();
        let status = shell
            .status()
            .context(ErrorKind::Unreachable, || format!("connect to {}", held.transport.name()))?;
        Ok(status.code().map_or(u8::MAX, |code| code as u8))
    })
}

pub fn copy(arguments: &Copy, project: &Project, ui: &Ui) -> Result<()> {
    let [from, to] = [&arguments.from, &arguments.to].map(|path| path.as_bytes().strip_prefix(REMOTE));
    if from.is_some() == to.is_some() {
        return Err(ErrorKind::Usage
            .error("exactly one of the two paths must start with SANDBOX:")
            .hint("try `crabbox cp file SANDBOX:/tmp`"));
    }
    with_lease(arguments.id.as_deref(), false, project, ui, |held, _| {
        let (place, workspace) = (place(project, held), project.workspace_name());
        ui.progress("copying");
        let copied = match from {
            Some(from) => place.download(&workspace, from, arguments.to.as_ref()),
            None => place.upload(
                &workspace,
                arguments.from.as_ref(),
                to.unwrap_or_default(),
                arguments.follow_links,
            ),
        };
        ui.end_progress();
        copied
    })
}

pub fn tunnel(arguments: &Tunnel, project: &Project, ui: &Ui) -> Result<()> {
    let cannot = || format!("listen on port {}", arguments.local_port);
    let listener = (TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.local_port))
        .context(ErrorKind::Usage, cannot))
    .map_err(|error| error.hint("choose another with --local-port, or leave that out"))?;
    with_lease(arguments.id.as_deref(), arguments.reclaim, project, ui, |held, _| {
        held.transport.probe(":")?;
        print(format!("http://{}\n", listener.local_addr().context(ErrorKind::Other, cannot)?))?;
        let place = &place(project, held);
        thread::scope(|scope| {
            for client in listener.incoming().flatten() {
                scope
                    .spawn(move || place.forward(client, arguments.port).inspect_err(|error| ui.warn(error)));
            }
        });
        Ok(())
    })
}
