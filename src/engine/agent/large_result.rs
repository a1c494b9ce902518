//! Shortens a tool result that exceeds the size limit, and saves all of it in the workspace.

use crate::base::error::Result;
use crate::base::limit::Limit;
use crate::base::redact;
use crate::engine::context::NodeContext;
use crate::format::archive::Sha256;
use crate::service::workspace::Workspace;

/// Returns `content`, or its head and tail around a marker that names the file with all of it. The
/// result exceeds the limit only if the marker takes more than half of that.
pub fn shorten_tool_result(
    context: NodeContext<'_>,
    workspace: &Workspace,
    content: String,
) -> Result<String> {
    let max_bytes = match context.engine().limits.max_tool_result_bytes {
        Limit::Max(max_bytes) if content.len() as u64 > max_bytes => max_bytes as usize,
        _ => return Ok(content),
    };
    // A session stores the file, and a cut could split a secret.
    let content = redact::mask_secrets(&content);
    if content.len() <= max_bytes {
        return Ok(content.into_owned());
    }
    // A name that depends only on the content keeps recordings reproducible.
    let file_name = format!("{}.txt", &Sha256::hash_bytes(content.as_bytes()).to_string()[..12]);
    let location = match workspace.write_result_file(&file_name, content.as_bytes()) {
        Ok(path) => format!("all of it is in the workspace file {}", path.display()),
        Err(error) if error.is_recoverable() => {
            context.emit_warning(&format!("cannot save a large tool result: {}", error.message()));
            "it could not be saved".into()
        }
        Err(error) => return Err(error),
    };
    let total_bytes = content.len();
    let marker = format!(
        "\n[... The middle of this result is omitted. It has {total_bytes} bytes; {location} ...]\n"
    );
    let part_bytes = max_bytes.saturating_sub(marker.len()).max(max_bytes / 2) / 2;
    let head = &content[..content.floor_char_boundary(part_bytes)];
    let tail = &content[content.ceil_char_boundary(total_bytes - part_bytes)..];
    Ok([head, &marker, tail].concat())
}
