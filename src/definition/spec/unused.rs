//! Warns about misspelled and misplaced fields, which have no effect.

use std::collections::HashMap;

use super::diagnostics::{ComponentLabel, quote_names};
use super::reader::Reader;
use super::references::visit_components;
use super::serialize::to_camel_case;
use crate::base::error::Error;
use crate::base::text;
use crate::format::document::DocumentNode;

/// The fields that every component accepts.
const COMMON_FIELDS: &str = "component_type name id description metadata inputs outputs branches \
                      $referenced_components agentspec_version air_version";
const MODEL_FIELDS: &str = "model_id api_key default_generation_parameters retry_policy provider \
                     api_provider api_type key_file cert_file ca_file";
const MODELS_WITH_URL: &str = "OpenAiCompatibleConfig VllmConfig OllamaConfig LlmConfig";
const SUMMARIZERS: &str = "MessageSummarizationTransform ConversationSummarizationTransform";
const REMOTE_TRANSPORTS: &str =
    "StreamableHTTPTransport SSETransport StreamableHTTPmTLSTransport SSEmTLSTransport";

/// Type names and their additional fields. A type that is not listed is not checked.
const FIELDS_BY_TYPE: &[(&str, &str)] = &[
    ("Flow", "start_node nodes control_flow_connections data_flow_connections"),
    ("ControlFlowEdge", "from_node to_node from_branch"),
    ("DataFlowEdge", "source_node source_output destination_node destination_input"),
    ("StartNode EndNode", "branch_name"),
    ("LlmNode", "llm_config prompt_template"),
    ("ToolNode", "tool"),
    ("AgentNode SpecializedAgent", "agent"),
    ("BranchingNode", "mapping"),
    ("FlowNode CatchExceptionNode", "subflow"),
    ("MapNode ParallelMapNode", "subflow reducers"),
    ("ParallelFlowNode", "subflows"),
    ("InputMessageNode OutputMessageNode", "message"),
    (
        "ApiNode RemoteTool",
        "url http_method query_params headers sensitive_headers data url_allow_list retry_policy \
         api_spec_uri",
    ),
    ("Agent", "llm_config system_prompt tools toolboxes transforms human_in_the_loop"),
    (
        SUMMARIZERS,
        "llm summarization_instructions datastore max_cache_size max_cache_lifetime cache_collection_name",
    ),
    ("MessageSummarizationTransform", "max_message_size summarized_message_template"),
    (
        "ConversationSummarizationTransform",
        "max_num_messages max_num_characters min_num_messages summarized_conversation_template",
    ),
    ("SpecializedAgent", "agent_specialization_parameters"),
    ("AgentSpecializationParameters", "additional_instructions additional_tools human_in_the_loop"),
    ("Swarm", "first_agent relationships handoff"),
    ("ManagerWorkers", "group_manager workers"),
    (
        "ServerTool BuiltinTool RemoteTool ClientTool MCPTool MCPToolBox MCPToolSpec",
        "requires_confirmation",
    ),
    ("BuiltinTool", "tool_type tool_version executor_name"),
    ("MCPTool MCPToolBox", "client_transport"),
    ("MCPToolBox", "tool_filter"),
    ("StdioTransport", "command args env cwd session_parameters"),
    (
        REMOTE_TRANSPORTS,
        "url headers sensitive_headers auth retry_policy session_parameters key_file cert_file \
         ca_file",
    ),
    ("OpenAiConfig GeminiConfig", MODEL_FIELDS),
    ("GeminiConfig", "auth"),
    (MODELS_WITH_URL, MODEL_FIELDS),
    (MODELS_WITH_URL, "url"),
];

/// Commonly misplaced fields: their names, the suffix of the type name, and the hint.
const MISPLACED_FIELD_HINTS: [(&str, &str, &str); 5] = [
    (
        "temperature max_tokens top_p",
        "",
        "put it in the config's \"default_generation_parameters\"",
    ),
    (
        "url base_url",
        "Config",
        "calls go to the provider; use an OpenAiCompatibleConfig with a url",
    ),
    ("requires_confirmation", "", "put it on the tool"),
    ("configuration", "Tool", "the tool gets only its arguments"),
    ("retry_policy", "", "it works on an LLM config, a request or a remote transport"),
];

/// The search for a suggestion is slow, so at most this many unknown fields are examined.
const MAX_SUGGESTION_SEARCHES: usize = 200;

impl<'a> Reader<'a> {
    /// Calls `visit` on each component of the spec and of the external entries that it uses.
    pub fn visit_source_components(
        &self,
        root: DocumentNode<'a>,
        visit: &mut dyn FnMut(DocumentNode<'a>),
    ) {
        let external_entries =
            self.references.used_external_entries.iter().map(|(_, entry)| *entry);
        std::iter::once(root)
            .chain(external_entries)
            .for_each(|document| visit_components(document, visit));
    }

    pub fn find_unused_fields(&self, root: DocumentNode<'a>) -> Vec<Error> {
        let (mut fields_by_type, mut warnings, mut search_count) = (HashMap::new(), Vec::new(), 0);
        self.visit_source_components(root, &mut |component| {
            let text =
                |name| component.get(name).and_then(DocumentNode::as_text).unwrap_or_default();
            let label = ComponentLabel { type_name: text("component_type"), name: text("name") };
            if fields_by_type.len() == MAX_SUGGESTION_SEARCHES
                || search_count == MAX_SUGGESTION_SEARCHES
            {
                return;
            }
            let known_fields = fields_by_type
                .entry(label.type_name)
                .or_insert_with(|| list_known_fields(label.type_name));
            if known_fields.is_empty() || self.manifests.find_component(label.type_name).is_some() {
                return;
            }
            for (key_node, (key, value)) in component.keys().zip(component.members()) {
                if search_count < MAX_SUGGESTION_SEARCHES
                    && known_fields.iter().all(|name| name != key)
                    && !is_empty_value(value)
                {
                    search_count += 1;
                    let warning =
                        || key_node.new_error(format!("{key_node} of {label} has no effect"));
                    warnings.extend(
                        find_field_hint(key, label, known_fields)
                            .map(|hint| warning().with_hint(hint)),
                    );
                }
            }
        });
        warnings
    }
}

fn contains_word(words: &str, word: &str) -> bool {
    words.split(' ').any(|fields_by_type| fields_by_type == word)
}

/// Returns the field names of `type_name`, in snake_case and in camelCase.
fn list_known_fields(type_name: &str) -> Vec<String> {
    let rows = FIELDS_BY_TYPE.iter().filter(|(types, _)| contains_word(types, type_name));
    let mut rows = rows.map(|(_, fields)| *fields).peekable();
    let common = rows.peek().map(|_| COMMON_FIELDS);
    let names = common.into_iter().chain(rows).flat_map(|fields| fields.split(' '));
    names.flat_map(|name| [name.into(), to_camel_case(name)]).collect()
}

fn is_empty_value(value: DocumentNode<'_>) -> bool {
    match value.as_text() {
        _ if value.as_bool().is_some() => value.as_bool() == Some(false),
        Some(text) => text.is_empty(),
        None => value.as_f64().is_none() && value.items().len() + value.members().len() == 0,
    }
}

/// Returns a hint for the unknown field `key`, or `None` if it resembles no Agent Spec field.
fn find_field_hint(
    key: &str,
    label: ComponentLabel<'_>,
    known_fields: &[String],
) -> Option<String> {
    let misplaced = MISPLACED_FIELD_HINTS.iter().find(|(keys, type_suffix, _)| {
        contains_word(keys, key) && label.type_name.ends_with(type_suffix)
    });
    let find_similar = || text::find_closest_match(key, known_fields.iter().map(String::as_str));
    let find_owner_type = || {
        FIELDS_BY_TYPE.iter().find(|(_, fields)| contains_word(fields, key))?.0.split(' ').next()
    };
    (misplaced.map(|(.., hint)| hint.to_string()))
        .or_else(|| {
            find_similar()
                .map(|find_similar| format!("did you mean {}?", quote_names([find_similar])))
        })
        .or_else(|| {
            find_owner_type().map(|find_owner_type| {
                format!("it is a field of other types, such as {find_owner_type}")
            })
        })
}
