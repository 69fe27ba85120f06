//! `crabbox providers sizes`: a provider's live catalogue.

use crabbox_core::money::Micros;
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{Adapter, Kind, Size};
use serde_json::json;

use crate::args::lease::Sizes;
use crate::project::Project;
use crate::ui::{print, print_json, printable};

pub fn sizes(adapter: &Adapter, arguments: &Sizes, as_json: bool, project: &Project) -> Result<()> {
    let (Kind::Managed(open), Some(sizing)) = (&adapter.kind, adapter.rules.sizing) else {
        return Err(adapter.lacks("a live catalogue of sizes"));
    };
    if arguments.with_context && !as_json {
        return Err(ErrorKind::Usage.error("--with-context adds to the JSON").hint("pass --json too"));
    }
    let effective = arguments.with_context.then(|| sizing.effective_type(&project.settings)).transpose()?;
    let mut sizes = open(&project.request())?.sizes()?;
    sizes.retain(|size| arguments.all || !size.regions.is_empty());
    if let Some(effective) = effective {
        let selection = json!({ "selector": "type", "effectiveType": effective, "region": project.settings.text(sizing.region)? });
        return print_json(&json!({ "sizes": sizes, "selection": selection }));
    }
    if as_json {
        return print_json(&sizes);
    }
    let line = |Size { name, vcpu, gpu, ram_gb, disk_gb, price_per_hour_micro, regions, .. }: &Size| {
        let [name, gpu, regions] =
            [name.as_str(), gpu.as_ref().map_or("-", |gpu| &gpu.label), &regions.join(",")].map(printable);
        format!("{name}\t{vcpu}\t{gpu}\t{ram_gb}\t{disk_gb}\t{}\t{regions}\n", Micros(*price_per_hour_micro))
    };
    print(
        String::from("SIZE\tCPU\tGPU\tRAM_GB\tDISK_GB\tPRICE_PER_HOUR\tREGIONS\n")
            + &String::from_iter(sizes.iter().map(line)),
    )
}
