//! The settings, all from variables. A bad one stops the start, since a limit that is ignored is no limit.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crabbox_core::money::Micros;
use crabbox_core::{Error, ErrorKind, Result};
use ipnet::IpNet;

use crate::cost::Caps;
use crate::db::Place;
use crate::refusal::{given, or};

const DAY: u64 = 86_400;
const FOR_EVER: u64 = 36_500 * DAY;

pub struct Config {
    pub listen: SocketAddr,
    pub admin_token: String,
    pub shared_token: String,
    pub shared_owner: String,
    pub default_org: String,
    pub github: Option<GitHub>,
    /// The team's origin and the application's audience.
    pub access: Option<(String, String)>,
    pub proxy: Proxy,
    pub caps: Caps,
    /// By `provider:type`.
    pub rates: BTreeMap<String, Micros>,
    /// How long a create that gave no answer may take to show.
    pub settling: Duration,
    pub outage_grace: Duration,
    pub shutdown_timeout: Duration,
    pub run_retention: Duration,
    pub lease_retention: Duration,
    pub sweep_interval: Duration,
    pub sweep_grace: Duration,
}

pub struct GitHub {
    pub client_id: String,
    pub client_secret: String,
    pub session_secret: String,
    pub callback: String,
    pub api: String,
    pub token_url: String,
    pub orgs: Vec<String>,
    /// As `team` or `org/team`.
    pub teams: Vec<String>,
    pub admins: Vec<String>,
    pub revoked: Vec<String>,
    pub token_life: Duration,
    pub recheck: Duration,
}

pub struct Proxy {
    pub ranges: Vec<IpNet>,
    pub secret: String,
    pub user_header: String,
    pub org: String,
}

fn text(name: &str) -> String {
    std::env::var(name).unwrap_or_default().trim().into()
}

fn own(name: &str) -> String {
    text(&format!("CRABBOX_{name}"))
}

fn wrong(name: &str, why: impl Display) -> Error {
    ErrorKind::Usage.error(format!("{name}: {why}")).hint("correct that variable")
}

fn parsed<T: FromStr<Err: Display>>(name: &str, default: &str) -> Result<T> {
    or(&text(name), default).parse().map_err(|why| wrong(name, why))
}

fn seconds(name: &str, default: &str, unit: u64) -> Result<Duration> {
    parsed::<u32>(name, default).map(|count| Duration::from_secs((u64::from(count) * unit).min(FOR_EVER)))
}

fn retention(name: &str, default: &str) -> Result<Duration> {
    seconds(name, default, DAY).map(|time| if time.is_zero() { Duration::from_secs(FOR_EVER) } else { time })
}

/// Of the variable, and of its singular.
fn list(name: &str) -> Vec<String> {
    let both = format!("{},{}", own(name), own(name.trim_end_matches('S')));
    both.to_lowercase().split(',').filter_map(given).collect()
}

fn url(name: &str, default: &str) -> Result<String> {
    let url = or(&text(name), default);
    crabbox_api::http::check_base_url(&url)
        .map(|()| url.trim_end_matches('/').into())
        .map_err(|why| wrong(name, why))
}

pub fn place(state_dir: Option<PathBuf>) -> Result<Place> {
    if let Some(url) = given(&text("DATABASE_URL")) {
        let url = url
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        // The parser's words could quote a password.
        let mut config: postgres::Config =
            url.parse().map_err(|_| wrong("DATABASE_URL", "that is no PostgreSQL URL"))?;
        config
            .connect_timeout(Duration::from_millis(parsed("CRABBOX_DATABASE_CONNECT_TIMEOUT_MS", "10000")?));
        return Ok(Place::Postgres(
            config.into(),
            parsed::<usize>("CRABBOX_DATABASE_POOL_SIZE", "10")?.max(2) - 1,
        ));
    }
    let usual = || {
        given(&text("XDG_STATE_HOME")).map(PathBuf::from).or(Some(std::env::home_dir()?.join(".local/state")))
    };
    let folder = state_dir
        .or(given(&own("STATE_DIR")).map(PathBuf::from))
        .or_else(|| Some(usual()?.join("crabbox-coordinator")));
    folder
        .map(Place::Sqlite)
        .ok_or(ErrorKind::Usage.error("cannot find a home for the database").hint("pass --state-dir"))
}

fn github(tokens: [&str; 2]) -> Result<Option<GitHub>> {
    let Some(client_id) = given(&own("GITHUB_CLIENT_ID")) else { return Ok(None) };
    let needed = |name: &str| given(&text(name)).ok_or_else(|| wrong(name, "GitHub login needs it"));
    let (session_secret, orgs) = (needed("CRABBOX_SESSION_SECRET")?, list("GITHUB_ALLOWED_ORGS"));
    if tokens.contains(&&*session_secret) {
        return Err(wrong(
            "CRABBOX_SESSION_SECRET",
            "whoever has a token could sign logins with it, so it must differ",
        ));
    }
    let accounts = |name: &str| {
        let (accounts, is_id) = (list(name), |it: &String| {
            it.strip_prefix("github:").is_some_and(|id| id.parse::<u64>().is_ok())
        });
        let refusal = wrong(
            &format!("CRABBOX_{name}"),
            "logins and addresses can change hands, so give github:<numeric id>",
        );
        accounts.iter().all(is_id).then_some(accounts).ok_or(refusal)
    };
    needed("CRABBOX_PUBLIC_URL")?;
    Ok(Some(GitHub {
        client_id,
        client_secret: needed("CRABBOX_GITHUB_CLIENT_SECRET")?,
        session_secret,
        callback: url("CRABBOX_PUBLIC_URL", "")? + "/v1/auth/github/callback",
        api: url("CRABBOX_GITHUB_API_URL", "https://api.github.com")?,
        token_url: url("CRABBOX_GITHUB_TOKEN_URL", "https://github.com/login/oauth/access_token")?,
        orgs: Some(orgs)
            .filter(|orgs| !orgs.is_empty())
            .ok_or_else(|| wrong("CRABBOX_GITHUB_ALLOWED_ORGS", "GitHub login needs it"))?,
        teams: list("GITHUB_ALLOWED_TEAMS"),
        admins: accounts("GITHUB_ADMIN_OWNERS")?,
        revoked: accounts("GITHUB_REVOKED_USERS")?,
        token_life: seconds("CRABBOX_USER_TOKEN_TTL_SECONDS", "15552000", 1)?
            .clamp(Duration::from_secs(3600), Duration::from_secs(365 * DAY)),
        recheck: seconds("CRABBOX_GITHUB_MEMBERSHIP_CACHE_SECONDS", "300", 1)?.min(Duration::from_secs(3600)),
    }))
}

fn access() -> Result<Option<(String, String)>> {
    match [own("ACCESS_TEAM_DOMAIN"), own("ACCESS_AUD")].map(|it| given(&it)) {
        [None, None] => Ok(None),
        [Some(team), Some(audience)] => {
            let origin = if team.contains("://") { team } else { format!("https://{team}") };
            Ok(Some((origin.trim_end_matches('/').into(), audience)))
        }
        _ => Err(wrong("CRABBOX_ACCESS_TEAM_DOMAIN", "it and CRABBOX_ACCESS_AUD need each other")),
    }
}

fn proxy() -> Result<Proxy> {
    let range = |text: &String| text.parse().or(text.parse::<IpAddr>().map(IpNet::from));
    let ranges = list("TRUSTED_PROXY_CIDRS").iter().map(range).collect::<Result<Vec<_>, _>>();
    let (ranges, user_header) =
        (ranges.map_err(|why| wrong("CRABBOX_TRUSTED_PROXY_CIDRS", why))?, own("TRUSTED_USER_HEADER"));
    if ranges.is_empty() && !user_header.is_empty() {
        return Err(wrong("CRABBOX_TRUSTED_PROXY_CIDRS", "CRABBOX_TRUSTED_USER_HEADER needs it"));
    }
    Ok(Proxy { ranges, secret: own("TRUSTED_PROXY_SECRET"), user_header, org: own("TRUSTED_USER_ORG") })
}

fn caps() -> Result<Caps> {
    let [fleet, owner, org] = ["", "_PER_OWNER", "_PER_ORG"].map(|whose| {
        let count: u32 = parsed(&format!("CRABBOX_MAX_ACTIVE_LEASES{whose}"), "0")?;
        let Micros(budget) = parsed(&format!("CRABBOX_MAX_MONTHLY_USD{whose}"), "0")?;
        Ok::<_, Error>((i64::from(count), budget.try_into().unwrap_or(i64::MAX)))
    });
    let levels = [fleet?, owner?, org?];
    Ok(Caps {
        counts: levels.map(|(count, _)| count),
        budgets: levels.map(|(_, budget)| budget),
        capacity_admins: list("CAPACITY_ADMIN_OWNERS"),
        capacity_admin_count: parsed::<u32>("CRABBOX_MAX_ACTIVE_LEASES_PER_CAPACITY_ADMIN", "0")?.into(),
    })
}

fn rates() -> Result<BTreeMap<String, Micros>> {
    const NAME: &str = "CRABBOX_COST_RATES_JSON";
    let rates: BTreeMap<String, f64> =
        serde_json::from_str(&or(&text(NAME), "{}")).map_err(|why| wrong(NAME, why))?;
    let exact = |(key, rate): (String, f64)| match key.contains(':') {
        true => Ok((key.to_lowercase(), format!("{rate:.6}").parse().map_err(|why| wrong(NAME, why))?)),
        false => Err(wrong(NAME, format!("{key:?} is not provider:type"))),
    };
    rates.into_iter().map(exact).collect()
}

impl Config {
    pub fn read(listen: Option<SocketAddr>) -> Result<Self> {
        let (admin_token, shared_token) = (own("ADMIN_TOKEN"), own("SHARED_TOKEN"));
        let (github, proxy) = (github([&admin_token, &shared_token])?, proxy()?);
        if admin_token.is_empty()
            && shared_token.is_empty()
            && github.is_none()
            && proxy.user_header.is_empty()
        {
            let error = ErrorKind::Usage.error("nobody could use a coordinator with no token");
            return Err(error.hint(
                "set CRABBOX_SHARED_TOKEN or CRABBOX_ADMIN_TOKEN, as to the output of `openssl rand -hex 32`",
            ));
        }
        if !admin_token.is_empty() && admin_token == shared_token {
            return Err(wrong(
                "CRABBOX_SHARED_TOKEN",
                "it would make each of its holders an admin, so it must differ",
            ));
        }
        Ok(Self {
            listen: listen.unwrap_or((Ipv4Addr::LOCALHOST, parsed("PORT", "8080")?).into()),
            admin_token,
            shared_token,
            shared_owner: own("SHARED_OWNER"),
            default_org: or(&own("DEFAULT_ORG"), "unknown"),
            github,
            access: access()?,
            proxy,
            caps: caps()?,
            rates: rates()?,
            settling: seconds("CRABBOX_CREATE_SETTLING_SECONDS", "600", 1)?,
            outage_grace: seconds("CRABBOX_OUTAGE_GRACE_SECONDS", "180", 1)?,
            shutdown_timeout: Duration::from_millis(parsed("CRABBOX_SHUTDOWN_TIMEOUT_MS", "120000")?),
            run_retention: retention("CRABBOX_RUN_RETENTION_DAYS", "30")?,
            lease_retention: retention("CRABBOX_LEASE_RETENTION_DAYS", "400")?,
            sweep_interval: seconds("CRABBOX_ORPHAN_SWEEP_INTERVAL_SECONDS", "900", 1)?,
            sweep_grace: seconds("CRABBOX_ORPHAN_SWEEP_GRACE_SECONDS", "900", 1)?,
        })
    }
}
