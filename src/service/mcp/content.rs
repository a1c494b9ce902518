//! Converts the result of `tools/call` to text and attachments.

use serde_json::Value;

use super::connection::build_server_error;
use crate::base::base64::decode_base64;
use crate::base::error::Result;
use crate::service::http_tool::Reply;
use crate::service::model::Attachment;

/// Returns `result` as a reply whose text has a placeholder for each binary block. Fails with that
/// text if `result` has `isError`.
pub fn parse_tool_result(mut result: Value) -> Result<Reply> {
    let structured = result.get_mut("structuredContent").map(Value::take);
    let structured = structured.filter(|value| !value.is_null());
    let blocks = result["content"].as_array().map_or(&[][..], Vec::as_slice);
    let mut attachments = Vec::new();
    let mut parts: Vec<_> = blocks.iter().map(|it| format_block(it, &mut attachments)).collect();
    if let Some(structured) = &structured
        && !blocks.iter().any(|block| block["type"] == "text")
    {
        // Servers repeat binary blocks in the structured content.
        let payloads = blocks.iter().filter_map(get_base64_data);
        let text =
            payloads.filter(|data| !data.is_empty()).fold(structured.to_string(), |text, data| {
                text.replace(&Value::from(data).to_string(), "\"[binary data]\"")
            });
        parts.insert(0, text);
    }
    let text = parts.join("\n");
    if result["isError"] == true {
        let message = if text.is_empty() { "it failed without a message" } else { &text };
        return Err(build_server_error(message));
    }
    Ok(Reply { text, status: None, structured, attachments })
}

fn get_base64_data(block: &Value) -> Option<&str> {
    block["data"].as_str().or(block["resource"]["blob"].as_str())
}

/// Returns the text of `block`, and adds an image or a PDF to `attachments`.
fn format_block(block: &Value, attachments: &mut Vec<Attachment>) -> String {
    let block_type = block["type"].as_str().unwrap_or("unknown");
    let source = if block_type == "resource" { &block["resource"] } else { block };
    let mut text = source["text"].as_str().map(String::from);
    if block_type == "text" {
        return text.unwrap_or_default();
    }
    let mut label = format!("[{block_type}");
    for key in ["uri", "name", "mimeType", "description"] {
        if let Some(value) = source[key].as_str() {
            label.extend([if key == "description" { ": " } else { " " }, value]);
        }
    }
    if let Some(data) = get_base64_data(block) {
        let media_type = source["mimeType"].as_str().unwrap_or_default();
        let is_text = media_type.starts_with("text/") || media_type.ends_with("json");
        match Attachment::from_base64(media_type, data, None) {
            Ok(attachment) => attachments.push(attachment),
            Err(_) if is_text => {
                text = decode_base64(data).and_then(|bytes| String::from_utf8(bytes).ok());
                if text.is_none() {
                    label += ", omitted because it is not UTF-8";
                }
            }
            Err(_) => label += ", omitted",
        }
    }
    label.push(']');
    text.map_or(label.clone(), |text| format!("{label}\n{text}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_block_type_has_a_text_form() {
        let blob = json!({"uri": "a://b", "mimeType": "text/csv", "blob": "eCx5"});
        let output = parse_tool_result(json!({"structuredContent": {}, "content": [
            {"type": "text", "text": "found"},
            {"type": "resource", "resource": {"uri": "a://t", "text": "body"}},
            {"type": "resource", "resource": blob},
            {"type": "resource_link", "uri": "a://l", "name": "Link", "description": "more"},
            {"type": "audio", "mimeType": "audio/wav", "data": "QUJD"},
        ]}));
        let expected = "found\n[resource a://t]\nbody\n[resource a://b text/csv]\nx,y\n\
                        [resource_link a://l Link: more]\n[audio audio/wav, omitted]";
        assert_eq!(output.unwrap().text, expected);
        assert_eq!(parse_tool_result(json!({})).unwrap().text, "");
    }

    #[test]
    fn a_text_resource_that_is_not_utf8_is_omitted() {
        let resource = json!({"mimeType": "text/plain", "blob": "Y2Fm6Q=="});
        let reply =
            parse_tool_result(json!({"content": [{"type": "resource", "resource": resource}]}));
        assert_eq!(reply.unwrap().text, "[resource text/plain, omitted because it is not UTF-8]");
    }

    #[test]
    fn an_image_is_an_attachment_and_never_text() {
        let image = json!({"type": "image", "mimeType": "image/png", "data": "QUJD"});
        let result = json!({"content": [image], "structuredContent": {"n": 1, "png": "QUJD"}});
        let reply = parse_tool_result(result).unwrap();
        assert_eq!(reply.text, "{\"n\":1,\"png\":\"[binary data]\"}\n[image image/png]");
        assert_eq!(&*reply.attachments[0].data, "QUJD");
    }
}
