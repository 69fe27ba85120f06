//! Serving HTTP. Connections are tasks on one thread, and each handler gets a thread that may block.

mod call;
mod control;
mod routes;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crabbox_core::{Context, ErrorKind, Result};
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

pub use self::call::{Call, Reply};
pub use self::routes::openapi;
use self::routes::{Access, CONTROL, READY, Route};
use crate::app::App;
use crate::auth::Sender;
use crate::refusal::{Outcome, Refusal};
use crate::watch::log;

const MOST_CONNECTIONS: u32 = 4096;
/// Also how long a connection may be idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
/// Up to this much of a body is read before its sender is known.
const SMALL_BODY: u64 = 64 << 10;
const SMALL_BODY_TIMEOUT: Duration = Duration::from_secs(10);
const LARGE_BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// How many bytes of large bodies are held at once.
static BODY_ROOM: Semaphore = Semaphore::const_new(512 << 20);
/// For that room, for the database to show that it is ready, and for it to hear that this replica has left.
const SHORT_WAIT: Duration = Duration::from_secs(5);

/// A connection counts for as long as anything has this.
type Seat = Arc<OwnedSemaphorePermit>;

pub fn serve(app: Arc<App>) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1024).build();
    let runtime = runtime.context(ErrorKind::Other, || "start")?;
    let served = runtime.block_on(listen(&app));
    _ = runtime.block_on(async { timeout(SHORT_WAIT, blocking(move || crate::upkeep::leave(&app))).await });
    runtime.shutdown_background();
    served
}

async fn listen(app: &Arc<App>) -> Result<()> {
    let cannot = || format!("listen on {}", app.config.listen);
    let listener = TcpListener::bind(app.config.listen).await.context(ErrorKind::Usage, cannot);
    let listener = listener.map_err(|error| error.hint("choose another address with PORT or --listen"))?;
    let [interrupt, terminate] = [SignalKind::interrupt(), SignalKind::terminate()]
        .map(|kind| signal(kind).context(ErrorKind::Other, cannot));
    let (mut interrupt, mut terminate, seats) =
        (interrupt?, terminate?, Arc::new(Semaphore::new(MOST_CONNECTIONS as usize)));
    let address = listener.local_addr().context(ErrorKind::Other, cannot)?.to_string();
    log(
        "info",
        "listening",
        json!({ "address": address, "replica": app.replica, "database": if app.db.is_shared() { "postgresql" } else { "sqlite" } }),
    );
    let accept = async {
        while let Ok(seat) = seats.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, peer)) => _ = tokio::spawn(attend(app.clone(), stream, peer.ip(), seat.into())),
                Err(cause) => {
                    log("error", "accept.failed", json!({ "error": cause.to_string() }));
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    tokio::select! { () = accept => {}, _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    drop(listener);
    app.is_leaving.send_replace(true);
    let drain = async {
        _ = seats.acquire_many(MOST_CONNECTIONS).await;
        while app.workload() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::select! { _ = timeout(app.config.shutdown_timeout, drain) => {}, _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    log("info", "stopped", json!({ "unfinished": app.workload() }));
    Ok(())
}

async fn attend(app: Arc<App>, stream: TcpStream, peer: IpAddr, seat: Seat) {
    _ = stream.set_nodelay(true);
    let mut is_leaving = app.is_leaving.subscribe();
    let service = hyper::service::service_fn(move |request| {
        let (app, seat) = (app.clone(), seat.clone());
        async move { Ok::<_, Infallible>(answer(app, request, peer, seat).await.0) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(64 << 10);
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        _ = connection.as_mut() => return,
        () = async { _ = is_leaving.wait_for(|is| *is).await } => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a handler does not panic")
}

async fn answer(app: Arc<App>, request: Request<Incoming>, peer: IpAddr, seat: Seat) -> Reply {
    let (start, method, path) = (Instant::now(), request.method().clone(), request.uri().path().to_owned());
    let (is_known, found) = routes::find(method.as_str(), &path);
    let (owner, outcome) = match found {
        Some((route, name)) => {
            handle(app.clone(), route, name, request, peer, seat).await.unwrap_or_else(|it| (None, Err(it)))
        }
        None => (
            None,
            Err(if is_known { Refusal::bare(405, "method_not_allowed") } else { Refusal::not_found() }),
        ),
    };
    let error = outcome.as_ref().err().map(|refusal| refusal.words().to_owned());
    let reply = outcome.unwrap_or_else(|refusal| Reply::json(refusal.status, &refusal.body));
    let (status, took, route) =
        (reply.0.status().as_u16(), start.elapsed(), found.map_or("unknown", |(route, _)| route.name));
    app.metrics.note_request(route.into(), status, took);
    // The query can hold a login's code.
    if error.is_some() || !(method == "GET" || path.ends_with("/heartbeat") || path.ends_with("/events")) {
        let fields = json!({ "method": method.as_str(), "path": format!("{path:.200}"), "status": status, "ms": took.as_millis(), "owner": owner, "error": error });
        log(if status < 500 { "info" } else { "error" }, "request", fields);
    }
    reply
}

impl Call {
    fn authorize(&mut self, access: Access) -> Outcome<()> {
        if self.who.is_none() && access != Access::Anyone {
            self.who = Some(self.sender.identify(&self.app)?);
        }
        let is_allowed = access != Access::Admin || self.who().admin;
        is_allowed.then_some(()).ok_or_else(|| Refusal::new(403, "forbidden", "admin token required"))
    }
}

/// Also returns who asked, if that came to be known. A handler goes on to its end if its client leaves.
async fn handle(
    app: Arc<App>,
    route: &'static Route,
    name: &str,
    mut request: Request<Incoming>,
    peer: IpAddr,
    seat: Seat,
) -> Outcome<(Option<String>, Outcome<Reply>)> {
    let upgrade = (route.name == CONTROL && request.headers().contains_key("sec-websocket-key"))
        .then(|| hyper::upgrade::on(&mut request));
    let ((head, body), too_large) = (request.into_parts(), || Refusal::bare(413, "request_too_large"));
    let query =
        form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let name = form_urlencoded::parse(format!("={name}").as_bytes()).map(|(_, name)| name).collect();
    let mut call = Call {
        app,
        sender: Sender { headers: head.headers, peer },
        who: None,
        name,
        query,
        body: Default::default(),
    };
    // Only a browser sends this, and a page elsewhere must not act with what a proxy adds for its user.
    if call.sender.header("authorization").is_empty()
        && route.access != Access::Anyone
        && !call.sender.header("origin").is_empty()
    {
        return Err(Refusal::new(403, "forbidden", "a request from a page needs a token"));
    }
    let is_large = body.size_hint().upper().is_none_or(|length| length > SMALL_BODY);
    if is_large || upgrade.is_some() {
        call = blocking(move || call.authorize(route.access).map(|()| call)).await?;
    }
    if let Some(upgrade) = upgrade {
        return Ok((Some(call.who().owner.clone()), control::accept(call, upgrade, seat)));
    }
    let largest = if route.access == Access::Anyone { SMALL_BODY as usize } else { route.largest_body };
    if body.size_hint().lower() > largest as u64 {
        return Err(too_large());
    }
    let length = body.size_hint().upper().map_or(largest, |length| length as usize);
    let (room, patience) = match length as u64 {
        0..=SMALL_BODY => (None, SMALL_BODY_TIMEOUT),
        _ => {
            let room = timeout(SHORT_WAIT, BODY_ROOM.acquire_many(length as u32)).await;
            (Some(room.map_err(|_| Refusal::new(503, "busy", "try again shortly"))?), LARGE_BODY_TIMEOUT)
        }
    };
    call.body = match timeout(patience, Limited::new(body, largest).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(cause)) if cause.is::<http_body_util::LengthLimitError>() => return Err(too_large()),
        _ => return Err(Refusal::new(408, "request_timeout", "the body did not arrive")),
    };
    let handled = blocking(move || {
        let (_held, outcome) =
            ((room, seat), call.authorize(route.access).and_then(|()| (route.handler)(&call)));
        (call.who.map(|who| who.owner), outcome)
    });
    match route.name {
        READY => {
            timeout(SHORT_WAIT, handled).await.map_err(|late| Refusal::unavailable("the database", late))
        }
        _ => Ok(handled.await),
    }
}
