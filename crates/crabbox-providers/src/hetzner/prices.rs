//! Machine classes, and what an hour costs.

use std::env;

use crabbox_core::money::Micros;
use crabbox_core::{ErrorKind, Result};
use serde_json::Value;

use super::api::{Api, text, unreadable};

pub(super) const CLASSES: [(&str, &[&str]); 6] = [
    ("tiny", &["ccx13", "cpx22", "cx23"]),
    ("small", &["ccx23", "cpx32", "cx33"]),
    ("standard", &["ccx33", "cpx62", "cx53"]),
    ("fast", &["ccx43", "cpx62", "cx53"]),
    ("large", &["ccx53", "ccx43", "cpx62", "cx53"]),
    ("beast", &["ccx63", "ccx53", "ccx43", "cpx62", "cx53"]),
];
/// Hetzner writes sixteen.
const DECIMALS: usize = 18;

pub(super) fn usual(server_type: &str) -> Micros {
    Micros(match server_type {
        "cx53" => 80_000,
        "cpx62" => 180_000,
        "ccx33" => 360_000,
        "ccx43" => 540_000,
        "ccx53" => 720_000,
        "ccx63" => 1_080_000,
        _ => 500_000,
    })
}

/// Rounded up, so that a spending cap errs on the safe side.
fn convert(amount: &str, dollars_each: Micros) -> Option<Micros> {
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    let is_fit = !whole.is_empty() && fraction.len() <= DECIMALS;
    let scaled: u128 = format!("{whole}{fraction:0<DECIMALS$}").parse().ok().filter(|_| is_fit)?;
    let micros = scaled.checked_mul(dollars_each.0.into())?.div_ceil(10u128.pow(DECIMALS as u32));
    micros.try_into().ok().map(Micros)
}

pub(super) fn euro() -> Result<Micros> {
    let given = env::var("CRABBOX_EUR_TO_USD").unwrap_or_default();
    let rate = Some(given.trim()).filter(|it| !it.is_empty()).unwrap_or("1.08").parse().ok();
    rate.filter(|rate| *rate > Micros(0)).ok_or_else(|| {
        let error = ErrorKind::Usage.error(format!("CRABBOX_EUR_TO_USD is {given:?}"));
        error.hint("give a rate such as 1.08, with at most six decimals")
    })
}

/// With VAT and the IPv4 address, in the dearest of the locations. `None` if none of them has the type.
pub(super) fn hourly(api: &Api, server_type: &str, locations: &[String]) -> Result<Option<Micros>> {
    let pricing = &api.call("GET", "/pricing", None)?["pricing"];
    let rate = match pricing["currency"].as_str() {
        Some("EUR") => euro()?,
        Some("USD") => Micros(1_000_000),
        _ => return Err(unreadable("its currency")),
    };
    let dearest = |goods: &str, field: &str, name: &str| {
        let offers = pricing[goods]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|offer| text(&offer[field]).eq_ignore_ascii_case(name));
        let prices = offers.filter_map(|offer| offer["prices"].as_array()).flatten();
        let read = |price: &Value| convert(&text(&price["price_hourly"]["gross"]), rate);
        prices.filter(|price| locations.contains(&text(&price["location"]))).filter_map(read).max()
    };
    let address = dearest("primary_ips", "type", "ipv4").unwrap_or_default();
    Ok(dearest("server_types", "name", server_type).map(|price| Micros(price.0.saturating_add(address.0))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_price_is_converted_exactly_and_then_rounded_up() {
        let converted = |amount| convert(amount, Micros(1_080_000)).map(|price| price.0);
        let amounts = ["0.5", "2", "0.0915000000000000", "0.0000000000000001"];
        assert_eq!(amounts.map(converted), [540_000, 2_160_000, 98_820, 1].map(Some));
        assert_eq!(["", "-1", "1e3", "0,5", "99999999999999999999"].map(converted), [None; 5]);
    }
}
