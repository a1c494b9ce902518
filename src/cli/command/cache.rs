//! `heddle cache`: lists and removes cached bundles and downloads.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::inspect::escape_json_controls;
use crate::base::error::Result;
use crate::base::{text, time};
use crate::bundle::cache::{Cache, CacheItem};
use crate::cli::args::Args;
use crate::cli::args::commands::CACHE_CLEAN;
use crate::cli::terminal;
use crate::platform::fs::format_size;

pub fn run(args: &Args) -> Result<u8> {
    let cache =
        Cache::from_environment(false)?.and_then(|cache| cache.open(&terminal::print_event));
    let items = cache.as_ref().map_or_default(Cache::list_items);
    if args.command.id == CACHE_CLEAN {
        return remove_items(&items).map(|()| 0);
    }
    let entries = items.iter().filter(|item| item.info.is_object());
    let format_time = |item: &CacheItem| {
        time::format_iso8601(SystemTime::UNIX_EPOCH + Duration::from_millis(item.last_used_ms))
    };
    if args.has_flag("--json") {
        let rows = entries.map(|item @ CacheItem { info, size, .. }| {
            json!({"sha256": info["sha256"], "kind": info["kind"], "name": info["name"], "size": size,
                   "last_used": format_time(item)})
        });
        return terminal::print_stdout(&escape_json_controls(&rows.collect::<Value>().to_string()))
            .map(|()| 0);
    }
    let mut table = String::new();
    for item in entries {
        let [digest, kind, name] = ["sha256", "kind", "name"].map(|field| {
            text::escape_controls(item.info[field].as_str().unwrap_or("(incomplete)"))
        });
        let (size, last_used) = (format_size(item.size), format_time(item));
        table += &format!("{digest:64}  {kind:8}  {size:>10}  {last_used:.19}Z  {name}\n");
    }
    terminal::print_stdout(&table)?;
    terminal::print_notice(&match cache.filter(|_| !table.is_empty()) {
        Some(Cache { directory, max_bytes, .. }) => {
            let total_size = format_size(items.iter().map(|item| item.size).sum());
            format!("{total_size} of {} in {}", format_size(max_bytes), directory.display())
        }
        None => "The cache is empty.".into(),
    });
    Ok(0)
}

fn remove_items(items: &[CacheItem]) -> Result<()> {
    let (mut removed_count, mut removed_bytes, mut kept_count) = (0, 0, 0);
    for item in items {
        let is_entry = usize::from(item.info.is_object());
        if item.remove_if_unused()? {
            removed_count += is_entry;
            removed_bytes += item.size;
        } else {
            kept_count += is_entry;
        }
    }
    if kept_count > 0 {
        terminal::print_notice(&format!("Kept {} in use.", text::format_count(kept_count, "item")));
    }
    let removed_items = text::format_count(removed_count, "item");
    terminal::print_stdout(&format!("Removed {removed_items} ({})", format_size(removed_bytes)))
}
