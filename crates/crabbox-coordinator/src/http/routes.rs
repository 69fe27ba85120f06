//! Every route, with who may use it. The OpenAPI description is made from this table.

use crabbox_api::account::{Identity, LoginPoll, LoginStart, LoginStarted, LoginState, Problem, UsageReport};
use crabbox_api::lease::{
    Cancel, Canceled, Create, Heartbeat, Leases, OneLease, Pool, Readiness, Registration, Release, Share,
    Shared, Unshare,
};
use crabbox_api::run::{Begin, Event, Events, Finish, OneEvent, OneRun, Runs, Sample};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use self::Access::{Admin, Anyone, Member};
use super::{Call, Reply};
use crate::auth::login;
use crate::leases::{self, admin, create, registration};
use crate::refusal::{Outcome, Refusal};
use crate::{cost, runs};

pub(super) const CONTROL: &str = "GET /v1/control";
pub(super) const READY: &str = "GET /v1/ready";
const LEASE_FILTERS: &[&str] = &["state", "provider", "owner", "org", "limit"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Anyone,
    Member,
    Admin,
}

type Shape = Option<fn(&mut SchemaGenerator) -> Schema>;

pub(super) struct Route {
    /// Its method and its path.
    pub name: &'static str,
    pub access: Access,
    pub handler: fn(&Call) -> Outcome<Reply>,
    pub largest_body: usize,
    summary: &'static str,
    query: &'static [&'static str],
    takes: Shape,
    /// `None` for text.
    gives: Shape,
}

const fn route<T: JsonSchema>(
    name: &'static str,
    access: Access,
    handler: fn(&Call) -> Outcome<Reply>,
    summary: &'static str,
) -> Route {
    let gives: Shape = Some(SchemaGenerator::subschema_for::<T>);
    Route { name, access, handler, largest_body: 1 << 20, summary, query: &[], takes: None, gives }
}

impl Route {
    const fn taking<T: JsonSchema>(self) -> Self {
        Self { takes: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    const fn with(self, query: &'static [&'static str]) -> Self {
        Self { query, ..self }
    }

    const fn in_text(self) -> Self {
        Self { gives: None, ..self }
    }

    /// What stands for its `{id}`, if the path is its own.
    pub fn matches<'a>(&self, path: &'a str) -> Option<&'a str> {
        let own = self.name.split_once(' ')?.1;
        let Some((before, after)) = own.split_once("{id}") else { return (own == path).then_some("") };
        path.strip_prefix(before)?.strip_suffix(after).filter(|name| !name.is_empty() && !name.contains('/'))
    }
}

#[rustfmt::skip]
pub(super) static ROUTES: &[Route] = &[
    route::<OneLease>("POST /v1/leases/{id}/heartbeat", Member, leases::heartbeat, "Push a lease's idle deadline back").taking::<Heartbeat>(),
    route::<OneLease>("POST /v1/leases", Member, create::post, "Make a lease, and answer once its machine exists").taking::<Create>(),
    route::<OneLease>("PUT /v1/leases/{id}", Member, create::put, "The same with a fixed id, which can be repeated").taking::<Create>(),
    route::<Canceled>("POST /v1/leases/{id}/cancel-create", Member, create::cancel, "Give up a create, also before it arrives").taking::<Cancel>(),
    route::<Leases>("GET /v1/leases", Member, leases::list, "The leases that the caller may see, newest first").with(LEASE_FILTERS),
    route::<OneLease>("GET /v1/leases/{id}", Member, leases::get, "A lease, by its id or its slug"),
    route::<OneLease>("POST /v1/leases/{id}/release", Member, leases::release, "End a lease; its machine is deleted afterwards").taking::<Release>(),
    route::<Shared>("GET /v1/leases/{id}/share", Member, leases::get_share, "Who else may use a lease"),
    route::<Shared>("PUT /v1/leases/{id}/share", Member, leases::put_share, "Replace that").taking::<Share>(),
    route::<Shared>("DELETE /v1/leases/{id}/share", Member, leases::delete_share, "Take it from a user, the org or all").taking::<Unshare>(),
    route::<OneLease>("PUT /v1/leases/{id}/registration", Member, registration::register, "Tell of a lease that the caller manages").taking::<Registration>(),
    route::<Readiness>("GET /v1/providers/{id}/readiness", Member, admin::readiness, "Whether a provider has its credentials"),
    route::<UsageReport>("GET /v1/usage", Member, cost::usage, "A month's cost, and the caps").with(&["scope", "owner", "org", "month"]),
    route::<OneRun>("POST /v1/runs", Member, runs::begin, "Begin a run's record").taking::<Begin>(),
    route::<Runs>("GET /v1/runs", Member, runs::list, "The runs that the caller may see, newest first").with(&["leaseID", "owner", "org", "state", "limit"]),
    route::<OneRun>("GET /v1/runs/{id}", Member, runs::get, "A run"),
    route::<OneEvent>("POST /v1/runs/{id}/events", Member, runs::add_event, "Add an event").taking::<Event>(),
    route::<Events>("GET /v1/runs/{id}/events", Member, runs::events, "A run's events").with(&["after", "limit"]),
    route::<OneRun>("POST /v1/runs/{id}/telemetry", Member, runs::add_telemetry, "Add a sample").taking::<Sample>(),
    Route { largest_body: 64 << 20, ..route::<OneRun>("POST /v1/runs/{id}/finish", Member, runs::finish, "End a run; the first finish stands").taking::<Finish>() },
    route::<()>("GET /v1/runs/{id}/logs", Member, runs::log, "A finished run's output").in_text(),
    route::<()>(CONTROL, Member, |_| Err(Refusal::bare(426, "websocket_required")), "A WebSocket for events and heartbeats"),
    route::<Identity>("GET /v1/whoami", Member, |call| Reply::ok(call.who()), "Who the caller is"),
    route::<LoginStarted>("POST /v1/auth/github/start", Anyone, login::start, "Begin a login").taking::<LoginStart>(),
    route::<()>("GET /v1/auth/github/callback", Anyone, login::callback, "Where GitHub sends the browser").with(&["code", "state"]),
    route::<LoginState>("POST /v1/auth/github/poll", Anyone, login::poll, "Ask for the login's token, which is given once").taking::<LoginPoll>(),
    route::<Value>("POST /v1/auth/logout", Anyone, login::logout, "Revoke the user's token that is sent"),
    route::<Pool>("GET /v1/pool", Admin, admin::pool, "The machines that the providers have").with(&["provider"]),
    route::<Leases>("GET /v1/admin/leases", Admin, leases::list, "Everybody's leases").with(LEASE_FILTERS),
    route::<OneLease>("POST /v1/admin/leases/{id}/release", Admin, leases::release, "End anybody's lease").taking::<Release>(),
    route::<OneLease>("POST /v1/admin/leases/{id}/delete", Admin, admin::delete, "The same, and wait until its machine is gone").with(&["anyAccount"]),
    route::<Value>("GET /v1/admin/orphan-sweep", Admin, admin::show_orphans, "The labelled machines that no lease has"),
    route::<Value>("POST /v1/admin/orphan-sweep", Admin, admin::delete_orphans, "Delete those that are provably ours"),
    route::<()>("GET /metrics", Admin, metrics, "Metrics for Prometheus").in_text(),
    route::<Value>("GET /v1/health", Anyone, |_| Reply::ok(&json!({ "ok": true, "service": "crabbox-coordinator" })), "Whether the process answers"),
    route::<Value>(READY, Anyone, ready, "Whether its database does too"),
    route::<Value>("GET /v1/openapi.json", Anyone, |_| Reply::ok(&openapi()), "This description"),
];

/// Whether any route has the path, and the one for the method, with what stands for its `{id}`.
pub(super) fn find<'a>(method: &str, path: &'a str) -> (bool, Option<(&'static Route, &'a str)>) {
    let mut candidates = ROUTES.iter().filter_map(|route| Some((route, route.matches(path)?))).peekable();
    let (is_known, method) = (candidates.peek().is_some(), if method == "HEAD" { "GET" } else { method });
    (is_known, candidates.find(|(route, _)| route.name.split(' ').next() == Some(method)))
}

fn ready(call: &Call) -> Outcome<Reply> {
    call.app.db.read(|sql| sql.fact("version")).and_then(|_| Reply::ok(&json!({ "ok": true })))
}

fn metrics(call: &Call) -> Outcome<Reply> {
    let metrics = &call.app.metrics;
    for (gauge, name) in
        [(&metrics.active_leases, cost::ACTIVE), (&metrics.undeleted_machines, cost::UNDELETED)]
    {
        gauge.set(
            call.app
                .db
                .read(|sql| sql.cell("SELECT amount FROM counters WHERE name = $1", &[name.into()]))?
                .integer(),
        );
    }
    Ok(Reply::new(
        200,
        &[("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        metrics.text().into(),
    ))
}

pub fn openapi() -> Value {
    let mut schemas = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into())
        .into_generator();
    let (problem, mut paths) = (schemas.subschema_for::<Problem>(), json!({}));
    let content = |schema: Schema| json!({ "application/json": { "schema": schema } });
    for route in ROUTES {
        let (method, path) = route.name.split_once(' ').expect("a route has both");
        let parameter = |name, place| json!({ "name": name, "in": place, "required": place == "path", "schema": { "type": "string" } });
        let parameters = path
            .contains("{id}")
            .then(|| parameter("id", "path"))
            .into_iter()
            .chain(route.query.iter().map(|name| parameter(name, "query")));
        let success =
            route.gives.map_or(json!({ "text/plain": {}, "application/openmetrics-text": {} }), |gives| {
                content(gives(&mut schemas))
            });
        let mut operation = json!({
            "summary": route.summary,
            "parameters": Vec::from_iter(parameters),
            "security": if route.access == Anyone { json!([]) } else { json!([{ "token": Vec::from_iter((route.access == Admin).then_some("admin")) }]) },
            "responses": { "2XX": { "description": "Done", "content": success }, "default": { "description": "Refused", "content": content(problem.clone()) } },
        });
        route
            .takes
            .inspect(|takes| operation["requestBody"] = json!({ "content": content(takes(&mut schemas)) }));
        paths[path][method.to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0", "info": { "title": "Crabbox coordinator", "version": env!("CARGO_PKG_VERSION") }, "paths": paths,
        "components": { "schemas": schemas.take_definitions(true), "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    })
}
