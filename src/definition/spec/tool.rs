//! Reads tools, toolboxes and MCP transports.

use std::sync::Arc;
use std::time::Duration;

use super::class::ExpectedClass;
use super::field::Field;
use super::reader::{RawComponent, Reader};
use super::{
    RemoteServer, StdioServer, Tool, ToolFilter, ToolKind, Toolbox, Transport, TransportKind,
};

const DEFAULT_READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The memory of a required tool's label and location, including a long file name.
const REQUIRED_TOOL_BYTES: usize = 2048;

impl<'a> Reader<'a> {
    pub fn read_tool(&mut self, field: Field<'a>) -> Option<Arc<Tool>> {
        self.read_component(field, ExpectedClass::TOOL)
            .and_then(|component| self.read_cached(component, Self::parse_tool))
    }

    fn parse_tool(&mut self, component: RawComponent<'a>) -> Option<Tool> {
        let mut signature = self.read_signature(component);
        let requires_confirmation = self.read_requires_confirmation(component);
        let kind = match component.label.type_name {
            "RemoteTool" => ToolKind::Remote(self.read_request(component, &mut signature.inputs)),
            "MCPTool" => ToolKind::Mcp(self.read_client_transport(component)?),
            "ClientTool" => ToolKind::Client,
            "BuiltinTool" => {
                let tool_type = self.require_string_field(component, "tool_type");
                self.require_server_tool(tool_type, component)
            }
            _ => self.require_server_tool(component.to_name(), component),
        };
        let metadata = self.get_field(component, "metadata").filter(|field| field.node.is_object());
        let declared = metadata.and_then(|metadata| self.get_member(metadata, "read_only"));
        let is_read_only = match (declared.and_then(|field| field.node.as_bool()), &kind) {
            (None, ToolKind::Remote(request)) => Some(request.method.eq_ignore_ascii_case("GET")),
            (None, ToolKind::Mcp(_)) => None,
            (declared, _) => Some(declared == Some(true)),
        };
        Some(Tool {
            is_read_only,
            name: component.to_name(),
            description: self.read_description(component),
            inputs: signature.inputs.unwrap_or_default(),
            outputs: signature.outputs.unwrap_or_default(),
            requires_confirmation,
            kind,
        })
    }

    fn require_server_tool(
        &mut self,
        lookup_name: String,
        component: RawComponent<'a>,
    ) -> ToolKind {
        self.charge_memory(REQUIRED_TOOL_BYTES, component.node);
        self.required_tools.push((lookup_name.clone(), component));
        ToolKind::Server { lookup_name }
    }

    fn read_requires_confirmation(&mut self, component: RawComponent<'a>) -> bool {
        self.read_boolean_field(component, "requires_confirmation").unwrap_or(false)
    }

    pub fn read_toolbox(&mut self, field: Field<'a>) -> Option<Arc<Toolbox>> {
        self.read_component(field, ExpectedClass::TOOLBOX)
            .and_then(|component| self.read_cached(component, Self::parse_toolbox))
    }

    fn parse_toolbox(&mut self, component: RawComponent<'a>) -> Option<Toolbox> {
        let filter = self.get_field(component, "tool_filter").map(|list| {
            let entries = self.read_entries(list).into_iter().flatten();
            entries.filter_map(|entry| self.read_tool_filter(entry)).collect()
        });
        let requires_confirmation = self.read_requires_confirmation(component);
        let transport = self.read_client_transport(component)?;
        Some(Toolbox { name: component.to_name(), transport, requires_confirmation, filter })
    }

    fn read_tool_filter(&mut self, entry: Field<'a>) -> Option<ToolFilter> {
        if entry.node.as_text().is_some() {
            let (name, inputs) = (self.read_string(entry)?.into(), Vec::new());
            return Some(ToolFilter {
                name,
                description: None,
                inputs,
                requires_confirmation: false,
            });
        }
        let component = self.read_component(entry, ExpectedClass::TOOL_SPEC)?;
        Some(ToolFilter {
            name: component.to_name(),
            description: self.read_string_field(component, "description"),
            inputs: self.read_signature(component).inputs.unwrap_or_default(),
            requires_confirmation: self.read_requires_confirmation(component),
        })
    }

    fn read_client_transport(&mut self, owner: RawComponent<'a>) -> Option<Arc<Transport>> {
        self.require_field(owner, "client_transport").and_then(|field| self.read_transport(field))
    }

    /// Reads a transport. Identical definitions share one `Transport`, and therefore one connection.
    pub fn read_transport(&mut self, field: Field<'a>) -> Option<Arc<Transport>> {
        let component = self.read_component(field, ExpectedClass::TRANSPORT)?;
        self.charge_memory(2 * component.node.estimate_size(), component.node)?;
        let serialized = component.node.to_value().to_string();
        let node = *self.transports.entry(serialized).or_insert(component.node);
        self.read_cached(RawComponent { node, ..component }, Self::parse_transport)
    }

    fn parse_transport(&mut self, component: RawComponent<'a>) -> Option<Transport> {
        let kind = match component.label.type_name {
            "StdioTransport" => TransportKind::Stdio(self.read_stdio_server(component)),
            "SSETransport" | "SSEmTLSTransport" => {
                TransportKind::Sse(self.read_remote_server(component))
            }
            _ => TransportKind::Streamable(self.read_remote_server(component)),
        };
        let session = self
            .get_field(component, "session_parameters")
            .and_then(|field| self.expect_object(field));
        let read_timeout = session.and_then(|it| self.read_timeout(it, "read_timeout_seconds"));
        let read_timeout = read_timeout.unwrap_or(DEFAULT_READ_TIMEOUT);
        Some(Transport {
            type_name: component.label.type_name.into(),
            name: component.to_name(),
            read_timeout,
            kind,
        })
    }

    fn read_stdio_server(&mut self, component: RawComponent<'a>) -> StdioServer {
        let env = self.get_field(component, "env");
        StdioServer {
            command: self.require_string_field(component, "command"),
            args: self
                .get_field(component, "args")
                .map(|list| self.read_string_list(list))
                .unwrap_or_default(),
            env: self.read_string_pairs(env),
            cwd: self.read_string_field(component, "cwd"),
        }
    }

    fn read_remote_server(&mut self, component: RawComponent<'a>) -> RemoteServer {
        if let Some(auth) = self.get_field(component, "auth") {
            self.read_component(
                auth,
                ExpectedClass("null (use \"sensitive_headers\" to authenticate)", &[]),
            );
        }
        let headers = self.get_field(component, "headers");
        RemoteServer {
            url: self.require_string_field(component, "url"),
            headers: self.read_stringified_object(headers),
            sensitive_headers: self.read_sensitive_headers(component),
            tls: self.read_tls(component),
            retry: self.read_retry_policy(component),
        }
    }
}
