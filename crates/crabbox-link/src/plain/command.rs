//! The command's own session, and its supervision from this side.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use bstr::BString;
use crabbox_core::{Context, Error, ErrorKind, Result, shell};
use crabbox_runner::command::{INTERRUPTED, KILLED, LINGER, OWN_GRACE, login, terminal};
use crabbox_runner::frame;
use crabbox_runner::wire::{
    Control as Order, Ending, Event, Exit, Feedback, Reply, Request, Sample, Signal, Start, Stream, Streams,
};

use super::control::Control;
use super::{Replies, new_mark};
use crate::connection::{BUFFER, pass_until, rest_of_line};
use crate::launch::Place;

/// A login shell on the runner that is starting up, or waiting for its script.
pub(super) struct Shell {
    run_id: String,
    streams: Streams,
    stdin: File,
    /// The process group, once the shell is ready.
    group: String,
    wakes: Receiver<Wake>,
    waker: Sender<Wake>,
    /// Lets the readers of its output go on.
    gates: Vec<Sender<Replies>>,
}

enum Wake {
    Began(String),
    /// Whether the login files returned.
    Ready(bool),
    /// A stream reached its last mark, which on stdout has the status and the samples.
    Marked(String),
    /// A stream ended, and whether that was after its last mark.
    Closed(bool),
    Order(Order),
    Abandoned,
}

fn lost() -> Error {
    ErrorKind::LinkLost.error("link lost: the command's connection closed")
}

impl Shell {
    pub fn spawn(place: &Place, run_id: &str, streams: Streams, read_login_files: bool) -> Result<Self> {
        let (mark, is_terminal) = (new_mark(), matches!(streams, Streams::Terminal(_)));
        let (launcher, manner) =
            (login::launcher(read_login_files), if is_terminal { "terminal" } else { "" });
        let call =
            shell::call("run_shell", [mark.as_bytes(), run_id.as_bytes(), &launcher, manner.as_bytes()]);
        let mut command = place.transport.command(&place.script(include_str!("run.sh"), &call), is_terminal);
        let mut start = || {
            let file = |end: OwnedFd| File::from(end);
            let ends = if let Streams::Terminal(size) = streams {
                let ours = terminal::attach(&mut command, size)?;
                if place.transport.is_remote() {
                    command.stderr(Stdio::null());
                }
                (ours.try_clone()?, ours, None)
            } else {
                let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
                command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
                (file(stdin.1.into()), file(stdout.0.into()), Some(file(stderr.0.into())))
            };
            let mut child = command.spawn()?;
            thread::spawn(move || child.wait());
            io::Result::Ok(ends)
        };
        let (stdin, stdout, stderr) =
            start().context(ErrorKind::Workspace, || "start a shell on the runner")?;
        let (waker, wakes) = mpsc::channel();
        let outputs = [Some((stdout, true)), stderr.map(|stderr| (stderr, false))].into_iter().flatten();
        let gates = outputs.map(|(stream, is_stdout)| {
            let ((opener, gate), mark, waker) = (mpsc::channel(), mark.clone(), waker.clone());
            thread::spawn(move || {
                let whole = read_output(stream, is_stdout, mark.as_bytes(), &waker, &gate).is_some();
                waker.send(Wake::Closed(whole))
            });
            opener
        });
        let gates = gates.collect();
        Ok(Self { run_id: run_id.into(), streams, stdin, group: String::new(), wakes, waker, gates })
    }

    /// `None` if the login files exit, hang or become another shell.
    pub fn ready(mut self, control: &mut Control) -> Result<Option<Self>> {
        loop {
            match self.wakes.recv_timeout(login::PATIENCE) {
                Ok(Wake::Began(group)) => self.group = group,
                Ok(Wake::Ready(true)) => return Ok(Some(self)),
                _ if self.group.is_empty() => return Err(lost()),
                _ => return self.end_all(control).map(|()| None),
            }
        }
    }

    fn end_all(&self, control: &mut Control) -> Result<()> {
        control
            .ask(&[&b"set +e\n"[..], &shell::call("end_run", [&self.run_id, &self.group]), b":"].concat())
            .map(drop)
    }

    pub fn run(
        mut self,
        start: &Start,
        mut control: Control,
        mut requests: BufReader<UnixStream>,
        replies: &Replies,
    ) -> Result<()> {
        // On a full disk, a command that frees space must still be able to run.
        let marker = shell::call(r#">"$state/running" echo"#, [&self.run_id, &self.group]);
        control.ask(&[marker.trim_ascii_end(), b" || :"].concat())?;
        let prelude: &[u8] = match self.streams {
            Streams::Terminal(_) => b"stty \"$crabbox_stty\"; unset crabbox_stty\n",
            Streams::Pipes => b"",
        };
        self.stdin.write_all(&login::line(&[prelude, &start.script].concat())).map_err(|_| lost())?;
        self.gates.iter().for_each(|gate| _ = gate.send(replies.clone()));
        let waker = self.waker.clone();
        let driver = thread::spawn(move || {
            while let Ok(request) = frame::read(&mut requests) {
                if let Request::Run(Feedback::Control(_, order)) = request {
                    _ = waker.send(Wake::Order(order));
                }
            }
            waker.send(Wake::Abandoned)
        });
        let exited = self.supervise(&mut control, start.timeout, replies)?;
        control.tell(br#"rm -f "$state/running""#);
        let held = start.holds.then_some(control);
        replies.send(&Reply::Event(exited));
        _ = held.as_ref().map(|_| driver.join());
        Ok(())
    }

    fn supervise(
        mut self,
        control: &mut Control,
        timeout: Option<Duration>,
        replies: &Replies,
    ) -> Result<Event> {
        let share = || self.stdin.try_clone().context(ErrorKind::Other, || "share the command's input");
        let terminal = matches!(self.streams, Streams::Terminal(_)).then(share).transpose()?;
        let stdin = std::mem::replace(&mut self.stdin, File::open("/dev/null").map_err(|_| lost())?);
        let mut input = Some(feed(stdin, replies.clone()));
        let (mut unmarked, mut open) = (self.gates.len(), self.gates.len());
        let (mut last_words, mut stopped, mut deadline) = (String::new(), false, None::<Instant>);
        let (mut ending, timeout_at) = (Ending::Exited, timeout.map(|timeout| Instant::now() + timeout));
        while open > 0 {
            let until = deadline.or(timeout_at);
            let patience = until.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            let mut wake = self.wakes.recv_timeout(patience);
            if wake.is_err() && deadline.is_none() {
                (ending, wake) = (
                    Ending::TimedOut,
                    Ok(Wake::Order(Order::Stop { signal: Signal::Terminate, grace: OWN_GRACE })),
                );
            }
            match wake {
                Ok(Wake::Order(Order::Input(bytes))) => _ = input.as_ref().map(|input| input.send(bytes)),
                Ok(Wake::Order(Order::EndOfInput)) => {
                    let last = input.take().filter(|_| terminal.is_some());
                    _ = last.map(|input| input.send(terminal::END_OF_INPUT.into()));
                }
                Ok(Wake::Order(Order::Resize(size))) => {
                    _ = terminal.as_ref().map(|it| terminal::resize(it, size))
                }
                Ok(Wake::Order(Order::Stop { signal, grace })) => {
                    let (name, group) = (signal_name(signal), &self.group);
                    control.ask(
                        format!("kill -s {name} -- -{group} || kill -{name} -{group} || :").as_bytes(),
                    )?;
                    (stopped, deadline) = (true, Instant::now().checked_add(grace));
                }
                Ok(Wake::Marked(said)) => {
                    (last_words, unmarked) = (last_words + &said, unmarked - 1);
                    if unmarked == 0 {
                        deadline = Some(Instant::now() + if stopped { Duration::ZERO } else { LINGER });
                    }
                }
                Ok(Wake::Closed(whole)) if whole || stopped => open -= 1,
                Ok(_) => return Err(lost()),
                Err(_) => break,
            }
        }
        let mut parts = last_words.split(';');
        let status = parts.next().and_then(|status| status.parse().ok());
        if stopped || (terminal.is_some() && status == Some(INTERRUPTED)) {
            self.end_all(control)?;
        }
        let ending = if stopped && ending == Ending::Exited { Ending::Stopped } else { ending };
        Ok(Event::Exited(
            Exit { status: status.unwrap_or(KILLED), ending },
            parts.filter_map(sample).collect(),
        ))
    }
}

/// Reads what `sample` in `run.sh` prints.
fn sample(text: &str) -> Option<Sample> {
    let size = |position| text.split(' ').nth(position)?.parse().ok();
    Sample::new(text.split(' '), [size(4)?, size(5)?, size(6)?, size(7)?, 0])
}

/// Follows one stream through its marks. `None` if it ends before the last one.
fn read_output(
    stream: File,
    is_stdout: bool,
    mark: &[u8],
    waker: &Sender<Wake>,
    gate: &Receiver<Replies>,
) -> Option<()> {
    let mut reader = BufReader::with_capacity(BUFFER, stream);
    let first = pass_until(&mut reader, mark, |_| {}).and_then(|()| rest_of_line(&mut reader)).ok()?;
    if is_stdout {
        _ = waker.send(Wake::Began(first));
        let mut said = [0; login::READY.len()];
        _ = waker.send(Wake::Ready(reader.read_exact(&mut said).is_ok() && said == login::READY));
    }
    let replies = gate.recv().ok()?;
    let stream = if is_stdout { Stream::Stdout } else { Stream::Stderr };
    let deliver = |bytes: &[u8]| {
        if !bytes.is_empty() {
            replies.send_frames(&stream.frame(bytes));
        }
    };
    let last = pass_until(&mut reader, mark, deliver).and_then(|()| rest_of_line(&mut reader)).ok()?;
    _ = waker.send(Wake::Marked(last));
    // There is no further mark: this passes on what the command's last children still write.
    _ = pass_until(&mut reader, mark, deliver);
    Some(())
}

fn feed(mut stdin: File, replies: Replies) -> Sender<BString> {
    let (input, pending) = mpsc::channel::<BString>();
    thread::spawn(move || {
        let mut taken = 0;
        for bytes in pending.iter().map_while(|bytes| stdin.write_all(&bytes).ok().map(|()| bytes)) {
            taken += bytes.len() as u64;
            replies.send(&Reply::InputTaken(taken));
        }
    });
    input
}

fn signal_name(signal: Signal) -> &'static str {
    match signal {
        Signal::Hangup => "HUP",
        Signal::Interrupt => "INT",
        Signal::Quit => "QUIT",
        Signal::Terminate => "TERM",
        Signal::Kill => "KILL",
    }
}
