//! From a class to the machine types that are tried for it.

use crabbox_core::labels::Labels;
use crabbox_core::money::Micros;
use crabbox_core::settings::Source;
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{Provider, TYPE};

use crate::acquire::Order;

#[derive(Default)]
pub(crate) struct Size {
    /// Empty where the provider has no sizes.
    pub server_type: String,
    pub hourly: Option<Micros>,
}

impl Order<'_> {
    /// In the order in which they are tried. An explicit type never falls back.
    pub(crate) fn sizes(&self, provider: &dyn Provider) -> Result<Vec<Size>> {
        let (settings, mut classes) = (self.request.settings, provider.classes());
        let is_flag = matches!(settings.source(&TYPE), Some(Source::Flag(_)));
        if classes.is_empty() {
            return match (is_flag, self.class_is_flag) {
                (false, false) => Ok(vec![Size::default()]),
                _ => Err(self.adapter.lacks(if is_flag {
                    "--type, as it is set up"
                } else {
                    "--class, as it is set up"
                })),
            };
        }
        let types =
            match settings.text(&TYPE)?.filter(|it| !it.is_empty() && (is_flag || !self.class_is_flag)) {
                Some(explicit) => vec![explicit.to_owned()],
                None => classes
                    .remove(&self.class.to_lowercase())
                    .filter(|types| !types.is_empty())
                    .ok_or_else(|| {
                        let error = self.adapter.lacks(format!("the class {:?}", self.class));
                        error.hint(format!(
                            "pass --type, or --class with one of {}",
                            Vec::from_iter(classes.into_keys()).join(", ")
                        ))
                    })?,
            };
        let size = |server_type: String| {
            if Labels::plain(&server_type) != server_type {
                let error = ErrorKind::Usage.error(format!("{server_type:?} is no machine type"));
                return Err(error.hint("use letters, digits, dots, dashes and underscores"));
            }
            Ok(Size { hourly: provider.hourly_price(&server_type)?, server_type })
        };
        types.into_iter().map(size).collect()
    }
}
