//! From a class to the machine types that are tried for it.

use crabbox_core::labels::Labels;
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{CLASS, Provider, TYPE, asked_type};

use crate::acquire::Order;

impl Order<'_> {
    /// In the order in which they are tried. An explicit type never falls back. Where there are no sizes, one is empty.
    pub(crate) fn types(&self, provider: &dyn Provider) -> Result<Vec<String>> {
        let (settings, mut classes) = (self.request.settings, provider.classes());
        let class = settings.text(&CLASS)?.unwrap_or_default();
        let types = match (self.adapter.rules.sizing, asked_type(settings)?) {
            (Some(sizing), _) => vec![sizing.effective_type(settings)?],
            _ if classes.is_empty() => {
                let flag = [&TYPE, &CLASS].into_iter().find(|it| settings.is_flag(it)).and_then(|it| it.flag);
                return flag.map_or(Ok(vec![String::new()]), |flag| {
                    Err(self.adapter.lacks(format!("--{flag}, as it is set up")))
                });
            }
            (_, Some(explicit)) => vec![explicit.to_owned()],
            _ => {
                classes.remove(&class.to_lowercase()).filter(|types| !types.is_empty()).ok_or_else(|| {
                    let (error, known) =
                        (self.adapter.lacks(format!("the class {class:?}")), classes.into_keys());
                    error.hint(format!(
                        "pass --type, or --class with one of {}",
                        Vec::from_iter(known).join(", ")
                    ))
                })?
            }
        };
        let Some(odd) = types.iter().find(|it| Labels::plain(it) != **it) else { return Ok(types) };
        let error = ErrorKind::Usage.error(format!("{odd:?} is no machine type"));
        Err(error.hint("use letters, digits, dots, dashes and underscores"))
    }
}
