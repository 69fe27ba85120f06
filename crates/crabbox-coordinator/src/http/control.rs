//! `/v1/control`: a run's events as they come, and heartbeats, over one WebSocket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crabbox_api::lease::Heartbeat;
use crabbox_api::run::Event;
use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{Instant, MissedTickBehavior, interval, interval_at, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use super::call::LARGEST_LIMIT;
use super::{Call, Reply, Seat, blocking};
use crate::app::random_hex;
use crate::refusal::{Outcome, Refusal};
use crate::{leases, runs};

const LARGEST_MESSAGE: usize = 64 << 10;
/// Of a frame's events, in bytes. The original's CLI reads no frame over 32 KiB.
const FRAME_ROOM: usize = 31 << 10;
const MOST_SUBSCRIPTIONS: usize = 32;
/// How soon an event that another replica has stored is passed on.
const POLL: Duration = Duration::from_millis(250);
/// How often the peer is pinged and its credential checked again.
const PING: Duration = Duration::from_secs(30);
static SOCKETS: Semaphore = Semaphore::const_new(2048);

struct Socket {
    call: Arc<Call>,
    stream: WebSocketStream<TokioIo<Upgraded>>,
    /// For each run, the last event that was sent and the size of a page.
    subscriptions: BTreeMap<String, (i64, i64)>,
}

pub(super) fn accept(call: Call, upgrade: OnUpgrade, seat: Seat) -> Outcome<Reply> {
    let room = SOCKETS
        .try_acquire()
        .map_err(|_| Refusal::new(503, "busy", "there are too many sockets, so use HTTP"))?;
    let key = derive_accept_key(call.sender.header("sec-websocket-key").as_bytes());
    tokio::spawn(async move {
        let (_held, Ok(upgraded)) = ((room, seat), upgrade.await) else { return };
        let limits = WebSocketConfig::default()
            .read_buffer_size(4096)
            .max_message_size(Some(LARGEST_MESSAGE))
            .max_frame_size(Some(LARGEST_MESSAGE));
        let stream =
            WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Server, Some(limits)).await;
        Socket { call: call.into(), stream, subscriptions: BTreeMap::new() }.serve().await;
    });
    Ok(Reply::new(
        101,
        &[("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &key)],
        Vec::new(),
    ))
}

fn error(code: &str, message: &str) -> Value {
    json!({ "type": "error", "code": code, "message": message })
}

/// Each step gives `None` once the socket is to end.
impl Socket {
    async fn send(&mut self, message: Message) -> Option<()> {
        timeout(PING, self.stream.send(message)).await.ok()?.ok()
    }

    async fn say(&mut self, frame: Value) -> Option<()> {
        self.send(Message::text(frame.to_string())).await
    }

    async fn close(&mut self, code: CloseCode) -> Option<()> {
        self.send(Message::Close(Some(CloseFrame { code, reason: "".into() }))).await.and(None)
    }

    async fn serve(&mut self) -> Option<()> {
        let (mut news, mut is_leaving) =
            (self.call.app.news.subscribe(), self.call.app.is_leaving.subscribe());
        let (mut polls, mut pings, mut heard_at) =
            (interval(POLL), interval_at(Instant::now() + PING, PING), Instant::now());
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.say(json!({ "type": "hello", "protocol": 1, "clientID": random_hex::<8>(), "features": ["heartbeat"] })).await?;
        loop {
            let is_following = !self.subscriptions.is_empty();
            tokio::select! {
                message = self.stream.next() => {
                    heard_at = Instant::now();
                    match message?.ok()? {
                        Message::Text(text) => self.obey(&text).await?,
                        Message::Binary(_) => self.say(error("invalid_message", "frames are text")).await?,
                        _ => {}
                    }
                }
                run_id = news.recv(), if is_following => self.catch_up(run_id.ok()).await?,
                _ = polls.tick(), if is_following && self.call.app.db.is_shared() => self.catch_up(None).await?,
                _ = pings.tick() => self.check(heard_at).await?,
                () = async { _ = is_leaving.wait_for(|is| *is).await } => self.close(CloseCode::Restart).await?,
            }
        }
    }

    async fn check(&mut self, heard_at: Instant) -> Option<()> {
        let call = self.call.clone();
        let is_revoked =
            blocking(move || call.sender.identify(&call.app).is_err_and(|refusal| refusal.status < 500))
                .await;
        match is_revoked || heard_at.elapsed() > PING * 3 {
            true => self.close(CloseCode::Policy).await,
            false => self.send(Message::Ping(Default::default())).await,
        }
    }

    async fn obey(&mut self, text: &str) -> Option<()> {
        let Ok(frame) = serde_json::from_str::<Value>(text) else {
            return self.say(error("invalid_json", "a frame is one JSON object")).await;
        };
        let named = |field: &str| frame[field].as_str().unwrap_or_default().to_owned();
        match (frame["type"].as_str(), crabbox_api::parse::<Heartbeat>(text.as_bytes())) {
            (Some("ping"), _) => self.say(json!({ "type": "pong" })).await,
            (Some("ack"), _) => Some(()),
            (Some("heartbeat"), Ok(beat)) => {
                let (call, name) = (self.call.clone(), named("leaseID"));
                self.say(match blocking(move || leases::touch(&call.app, &name, call.who(), beat)).await {
                    Ok(lease) => json!({ "type": "heartbeat", "leaseID": lease.id, "ok": true, "expiresAt": lease.expires_at }),
                    Err(refusal) => json!({ "type": "heartbeat", "leaseID": named("leaseID"), "ok": false, "error": refusal.body["error"] }),
                })
                .await
            }
            (Some("subscribe_run"), _)
                if self.subscriptions.len() < MOST_SUBSCRIPTIONS
                    || self.subscriptions.contains_key(&named("runID")) =>
            {
                let limit =
                    frame["limit"].as_i64().filter(|&limit| limit > 0).unwrap_or(100).min(LARGEST_LIMIT);
                self.subscriptions.insert(named("runID"), (frame["after"].as_i64().unwrap_or(0), limit));
                self.send_events(named("runID"), true).await
            }
            (None | Some("heartbeat" | "subscribe_run"), _) => {
                self.say(error("invalid_message", "that frame is malformed, or one subscription too many"))
                    .await
            }
            _ => self.say(error("unknown_type", "that type is not known")).await,
        }
    }

    /// On that run, or with `None` on all.
    async fn catch_up(&mut self, only: Option<String>) -> Option<()> {
        let meant =
            self.subscriptions.keys().filter(|run_id| only.as_ref().is_none_or(|only| only == *run_id));
        for run_id in Vec::from_iter(meant.cloned()) {
            self.send_events(run_id, false).await?;
        }
        Some(())
    }

    async fn send_events(&mut self, run_id: String, mut must_answer: bool) -> Option<()> {
        while let Some(&(after, limit)) = self.subscriptions.get(&run_id) {
            let (call, id) = (self.call.clone(), run_id.clone());
            let mut events =
                match blocking(move || runs::events_after(&call.app, &id, call.who(), after, limit)).await {
                    Ok(events) => events,
                    Err(refusal) if refusal.status >= 500 => return self.close(CloseCode::Again).await,
                    Err(_) => {
                        self.subscriptions.remove(&run_id);
                        return self.say(error("not_found", "there is no such run")).await;
                    }
                };
            let (found, mut size) = (events.len(), 0);
            let fits = |event: &&Event| {
                size += json!(event).to_string().len() + 1;
                size <= FRAME_ROOM
            };
            events.truncate(events.iter().take_while(fits).count().max(1));
            let last = events.last().map_or(after, |event| event.seq);
            self.subscriptions.insert(run_id.clone(), (last, limit));
            if std::mem::take(&mut must_answer) || !events.is_empty() {
                self.say(json!({ "type": "run_events", "runID": run_id, "events": events, "nextSeq": last }))
                    .await?;
            }
            if events.len() == found && (found as i64) < limit {
                break;
            }
        }
        Some(())
    }
}
