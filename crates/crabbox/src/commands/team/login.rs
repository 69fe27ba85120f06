//! `crabbox login`, `logout` and `config set-broker`, which write the user's config file.

use std::io::{self, Read};

use crabbox_api::account::Identity;
use crabbox_api::http::check_base_url;
use crabbox_api::{Client, Credentials};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_providers::broker::{self, URL};
use serde_json::{Value, json};

use super::{browser, show};
use crate::args::lease::Json;
use crate::args::team::{Broker, Login, SetBroker};
use crate::config::edit::UserFile;
use crate::project::Project;
use crate::ui::{Ui, or_dash};

const LONGEST_TOKEN: u64 = 16 << 10;

fn read_token() -> Result<String> {
    let text = io::read_to_string(io::stdin().take(LONGEST_TOKEN + 1))
        .context(ErrorKind::Usage, || "read the token")?;
    let token = text.trim_start_matches('\u{feff}').trim();
    let is_fit = (1..=LONGEST_TOKEN as usize).contains(&token.len())
        && token.bytes().all(|byte| byte.is_ascii_graphic());
    is_fit
        .then(|| token.into())
        .ok_or_else(|| ErrorKind::Usage.error("standard input is not one token").hint("pipe the token alone"))
}

/// The file with the coordinator and the provider set, and that coordinator. What was for another one is dropped.
fn pointed(arguments: &Broker, project: &Project) -> Result<(UserFile, String)> {
    let url = match &arguments.url {
        Some(url) => check_base_url(url.trim())
            .map(|()| url.trim())
            .map_err(|why| ErrorKind::Usage.error(format!("--url: {why}")))?,
        None => project
            .settings
            .text(&URL)?
            .ok_or_else(|| ErrorKind::Usage.error("no coordinator is set").hint("pass --url"))?,
    };
    let (mut file, url) = (UserFile::open(&project.folders)?, url.trim_end_matches('/'));
    if file.get(&URL).is_some_and(|known| known.trim_end_matches('/') != url) {
        if file.has("broker", "access") {
            let error = ErrorKind::Usage
                .error(format!("{} has Access credentials for another coordinator", file.path.display()));
            return Err(error.hint("remove broker.access from it, or change broker.url there yourself"));
        }
        [&broker::TOKEN, &broker::ADMIN_TOKEN].into_iter().try_for_each(|setting| file.set(setting, None))?;
    }
    file.set(&URL, Some(url))?;
    if let Some(name) = &arguments.provider {
        let unknown = || {
            ErrorKind::Usage
                .error(format!("there is no provider {name:?}"))
                .hint("`crabbox providers` lists them")
        };
        file.put("broker.provider", Some(crabbox_providers::named(name).ok_or_else(unknown)?.name))?;
    }
    Ok((file, url.into()))
}

pub fn set_broker(arguments: &SetBroker, project: &Project) -> Result<()> {
    let (mut file, url) = pointed(&arguments.broker, project)?;
    for (is_given, setting) in
        [(arguments.broker.token_stdin, &broker::TOKEN), (arguments.admin_token_stdin, &broker::ADMIN_TOKEN)]
    {
        is_given.then(|| file.set(setting, Some(&read_token()?))).transpose()?;
    }
    arguments.mode.iter().try_for_each(|mode| file.set(&broker::MODE, Some(mode)))?;
    file.save()?;
    let [auth, admin] = [&broker::TOKEN, &broker::ADMIN_TOKEN]
        .map(|it| if file.get(it).is_some() { "configured" } else { "missing" });
    let (path, mode) = (file.path.display(), file.get(&broker::MODE).unwrap_or("managed"));
    let facts = json!({ "config": file.path, "broker": url, "mode": mode, "brokerAuth": auth, "brokerAdminAuth": admin });
    show(
        &arguments.broker.json,
        &facts,
        [format!("wrote {path} broker={url} mode={mode} auth={auth} admin_auth={admin}")],
    )
}

/// Nothing is stored until the coordinator has taken the token.
pub fn login(arguments: &Login, project: &Project, ui: &Ui) -> Result<()> {
    let (mut file, url) = pointed(&arguments.broker, project)?;
    let access = broker::credentials(&project.settings)?.access;
    let client =
        |token| Client::new(&url, Credentials { token, access: access.clone(), ..Credentials::default() });
    let token = if arguments.broker.token_stdin {
        read_token()
    } else {
        browser::login(&client(String::new()), !arguments.no_browser, ui)
    }?;
    let who: Identity = client(token.clone())
        .get("/whoami")
        .map_err(|failure| failure.error.hint("check the token and the URL"))?;
    file.set(&broker::TOKEN, Some(&token)).and_then(|()| file.save())?;
    let provider = file.get(&crabbox_providers::PROVIDER).unwrap_or_default();
    let facts = json!({ "config": file.path, "broker": url, "provider": provider, "identity": who, "tokenExpiresAt": who.token_expires_at });
    let line = format!(
        "logged in broker={url} provider={} user={} org={} config={}",
        or_dash(provider),
        who.owner,
        who.org,
        file.path.display()
    );
    show(&arguments.broker.json, &crate::runs::without_nulls(facts), [line])
}

pub fn logout(json: &Json, project: &Project, ui: &Ui) -> Result<()> {
    let mut file = UserFile::open(&project.folders)?;
    if let (Some(url), Some(token)) =
        (file.get(&URL), file.get(&broker::TOKEN).filter(|token| token.starts_with("cbxu_")))
    {
        let access = broker::credentials(&project.settings).unwrap_or_default().access;
        let revoked = Client::new(url, Credentials { token: token.into(), access, ..Credentials::default() })
            .send::<Value>("POST", "/auth/logout", &json!({}));
        if let Some(failure) = revoked.err().filter(|failure| failure.status != 401) {
            ui.warn(format!(
                "the token is not revoked, so a copy of it would still work: {}",
                failure.error.cause
            ));
        }
    }
    if file.get(&broker::TOKEN).is_some() {
        file.set(&broker::TOKEN, None).and_then(|()| file.save())?;
    }
    show(
        json,
        &json!({ "config": file.path, "brokerAuth": "missing" }),
        [format!("logged out config={} broker_auth=missing", file.path.display())],
    )
}
