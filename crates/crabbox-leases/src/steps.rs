//! What making and deleting a machine take, whether claim files or a coordinator's database are the journal.

use crabbox_core::labels::Labels;
use crabbox_core::settings::Settings;
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{Adapter, CLASS, Identity, Machine, Power, Provider, TYPE, asked_type};

/// In the order in which they are tried. An explicit type never falls back. Where there are no sizes, one is empty.
pub fn types(adapter: &Adapter, settings: &Settings, provider: &dyn Provider) -> Result<Vec<String>> {
    let (class, mut classes) = (settings.text(&CLASS)?.unwrap_or_default(), provider.classes());
    let types = match (adapter.rules.sizing, asked_type(settings)?) {
        (_, None) if provider.coordinator().is_some() => return Ok(vec![String::new()]),
        (_, Some(explicit)) if provider.coordinator().is_some() => vec![explicit.to_owned()],
        (Some(sizing), _) => vec![sizing.effective_type(settings)?],
        _ if classes.is_empty() => {
            let flag = [&TYPE, &CLASS].into_iter().find(|it| settings.is_flag(it)).and_then(|it| it.flag);
            return flag.map_or(Ok(vec![String::new()]), |flag| {
                Err(adapter.lacks(format!("--{flag}, as it is set up")))
            });
        }
        (_, Some(explicit)) => vec![explicit.to_owned()],
        _ => classes.remove(&class.to_lowercase()).filter(|types| !types.is_empty()).ok_or_else(|| {
            let (error, known) = (adapter.lacks(format!("the class {class:?}")), classes.into_keys());
            error.hint(format!("pass --type, or --class with one of {}", Vec::from_iter(known).join(", ")))
        })?,
    };
    let Some(odd) = types.iter().find(|it| Labels::plain(it) != **it) else { return Ok(types) };
    let error = ErrorKind::Usage.error(format!("{odd:?} is no machine type"));
    Err(error.hint("use letters, digits, dots, dashes and underscores"))
}

/// Asks for each type in turn, for as long as the answer is that there is none to be had.
///
/// `journal` makes each intent durable first. It is given the refusals so far, and may refuse a type itself.
/// A create whose outcome is unknown is looked up, and never sent again.
pub fn make(
    adapter: &Adapter,
    provider: &dyn Provider,
    types: &[String],
    mut journal: impl FnMut(&str, &[String]) -> Result<Identity>,
) -> Result<Machine> {
    let mut refusals = Vec::new();
    for server_type in types {
        let create = |identity: Identity| match provider.create(&identity) {
            Err(error) if error.kind == ErrorKind::ResultUnknown || identity.attempt.is_some() => {
                provider.find(&identity).ok().flatten().ok_or(error)
            }
            made => made,
        };
        match journal(server_type, &refusals).and_then(create) {
            Err(error) if error.kind == ErrorKind::NoCapacity => refusals.push(error.cause),
            made => return made,
        }
    }
    let error =
        ErrorKind::NoCapacity.error(format!("{} has no capacity: {}", adapter.name, refusals.join("; ")));
    Err(error.hint("try again later, or ask for another size"))
}

/// Deletes the machine that the lease is bound to. A failure counts only if it is not known to be gone.
pub fn delete(
    provider: &dyn Provider,
    lease: &Identity,
    confirm_absence: impl FnOnce() -> Result<()>,
) -> Result<()> {
    provider.delete(lease).or_else(|error| match provider.find(lease) {
        Ok(None) => confirm_absence().and_then(|()| provider.sweep(lease)),
        Ok(Some(Machine { power: Power::Deleting, .. })) => provider.sweep(lease),
        _ => Err(error),
    })
}

/// What another account lacks may well be in the `recorded` one.
pub fn confirm_account(provider: &dyn Provider, recorded: &str) -> Result<()> {
    if recorded.is_empty() || provider.account()?.is_some_and(|account| account == recorded) {
        return Ok(());
    }
    let error = ErrorKind::Usage.error("the provider is logged in to another account than it was then");
    Err(error.hint("log in to that account"))
}
