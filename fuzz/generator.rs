//! Turns fuzzer bytes into a well-formed spec, plugin manifest and settings.
//!
//! One byte can select a repetition or a nesting of thousands, so a short input reaches the sizes at
//! which a quadratic or exponential algorithm shows. The output is repetitive and compresses well.

/// No repetition makes a fragment longer than this.
const MAX_FRAGMENT_BYTES: usize = 3 << 20;
/// The number of `$referenced_components` entries in each chain.
const CHAIN_LENGTH: usize = 40;
const MAX_DEPTH: usize = 4;
/// Replaced with the index of each repeated copy, to make names and keys distinct.
const INDEX: &str = "#";
/// Replaced with a reference to the next entry of a chain.
const NEXT: &str = "@";

pub struct Generator<'a> {
    bytes: &'a [u8],
}

fn format_reference(key: &str) -> String {
    format!(r#"{{"$component_ref":"{key}"}}"#)
}

fn format_component(type_name: &str, name: &str, fields: &str) -> String {
    let separator = if fields.is_empty() { "" } else { "," };
    format!(r#"{{"component_type":"{type_name}","name":"{name}"{separator}{fields}}}"#)
}

impl<'a> Generator<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes }
    }

    /// Returns a number below `limit`, or 0 once the input is exhausted.
    fn next_below(&mut self, limit: usize) -> usize {
        self.bytes.split_off_first().map_or(0, |byte| usize::from(*byte) % limit)
    }

    fn choose(&mut self, options: &[&'static str]) -> &'static str {
        options[self.next_below(options.len())]
    }

    fn next_count(&mut self) -> usize {
        match self.next_below(64) {
            63 => 100_000,
            62 => 3000,
            58.. => 40,
            small => 1 + small % 3,
        }
    }

    /// Returns copies of `fragment` joined by `separator`, each with its own index.
    fn repeat_fragment(&mut self, fragment: &str, separator: &str) -> String {
        let count = self.next_count().min(MAX_FRAGMENT_BYTES / (fragment.len() + 8)).max(1);
        let copies = (0..count).map(|index| fragment.replace(INDEX, &index.to_string()));
        copies.collect::<Vec<_>>().join(separator)
    }

    /// Returns `inner` inside up to 40 levels of `prefix` and `suffix`.
    fn nest_fragment(&mut self, prefix: &str, inner: &str, suffix: &str) -> String {
        let depth = self.next_count().min(40);
        [&prefix.repeat(depth), inner, &suffix.repeat(depth)].concat()
    }

    /// Returns a reference into the chain `prefix`. An earlier entry expands to more.
    fn generate_reference(&mut self, prefix: &str) -> String {
        let distance = self.next_below(CHAIN_LENGTH) * self.next_below(CHAIN_LENGTH) / CHAIN_LENGTH;
        format_reference(&format!("{prefix}{}", CHAIN_LENGTH - distance))
    }

    fn generate_string(&mut self) -> String {
        let fragment = self.choose(&[
            "a", "{{x}}", "{{v#}}", "{", "{{a.", "{% ", "$V# ", "\\u0001", "\u{7f}", "é",
        ]);
        format!("\"{}\"", self.repeat_fragment(fragment, ""))
    }

    fn generate_value(&mut self, depth: usize) -> String {
        let kind = self.next_below(if depth < MAX_DEPTH { 7 } else { 4 });
        let child = if kind >= 4 { self.generate_value(depth + 1) } else { String::new() };
        match kind {
            0 => self.choose(&["0", "0.5", "true", "null", "{}", "[]", "1#"]).replace(INDEX, "0"),
            1 => self.generate_string(),
            2 => self.repeat_fragment("9", ""),
            3 => self.generate_reference("value"),
            4 => format!("[{}]", self.repeat_fragment(&child, ",")),
            5 => format!("{{{}}}", self.repeat_fragment(&format!(r#""k#":{child}"#), ",")),
            _ => self.nest_fragment("[", &child, "]"),
        }
    }

    fn generate_pattern(&mut self) -> String {
        let term =
            self.choose(&["a", "(a?)", "(a|b|)*", "[^a]", "(a+)+", "\\\\w{0,99}", "(a?){999}"]);
        format!("\"{}{}\"", self.repeat_fragment(term, ""), self.choose(&["", "b", "$"]))
    }

    /// Returns the members of a schema, without braces.
    fn generate_keywords(&mut self, depth: usize) -> String {
        let kind = self.next_below(if depth < MAX_DEPTH { 12 } else { 6 });
        let child = if kind >= 6 { self.generate_schema(depth + 1) } else { String::new() };
        let name =
            self.choose(&["\"integer\"", "\"array\"", "\"object\"", "\"string\"", "\"null\""]);
        match kind {
            0 => format!(r#""type":{name}"#),
            1 => format!(r#""type":[{}]"#, self.repeat_fragment(name, ",")),
            2 => format!(
                r#""{}":{}"#,
                self.choose(&["default", "const", "minimum"]),
                self.generate_value(1)
            ),
            3 => format!(r#""pattern":{}"#, self.generate_pattern()),
            4 => format!(r#""required":[{}]"#, self.repeat_fragment("\"k0\"", ",")),
            5 => {
                let option = self.generate_value(2);
                format!(r#""enum":[{},0]"#, self.repeat_fragment(&option, ","))
            }
            6 => format!(r#""anyOf":[{}]"#, self.repeat_fragment(&child, ",")),
            7 => format!(r#""items":{child}"#),
            8 => {
                let properties = self.repeat_fragment(&format!(r#""k#":{child}"#), ",");
                format!(r#""type":"object","properties":{{{properties}}}"#)
            }
            9 => {
                let prefix = self.choose(&[
                    r#"{"type":["array","array"],"items":"#,
                    r#"{"type":"array","items":"#,
                    r#"{"type":["object","object"],"additionalProperties":"#,
                ]);
                format!(r#""anyOf":[{}]"#, self.nest_fragment(prefix, &child, "}"))
            }
            10 => format!(r#""type":"object","additionalProperties":{child}"#),
            _ => format!(r#"{},"items":{child}"#, self.generate_keywords(depth + 1)),
        }
    }

    fn generate_schema(&mut self, depth: usize) -> String {
        match self.next_below(6) {
            5 => self.generate_reference("schema"),
            _ => format!("{{{}}}", self.generate_keywords(depth)),
        }
    }

    /// Returns the field `name` with a property `x`, and possibly many others.
    fn generate_properties(&mut self, name: &str) -> String {
        let keywords = self.generate_keywords(0);
        let others = self.repeat_fragment(&format!(r#"{{"title":"p#",{keywords}}}"#), ",");
        format!(r#""{name}":[{{"title":"x",{keywords}}},{others}]"#)
    }

    fn generate_tool(&mut self) -> String {
        let (type_name, fields) = match self.next_below(3) {
            0 => ("ServerTool", self.generate_properties("inputs")),
            1 => {
                let [url, data] = [self.generate_string(), self.generate_value(0)];
                ("RemoteTool", format!(r#""url":{url},"http_method":"GET","data":{data}"#))
            }
            _ => {
                let fields = format!(r#""command":"c#","args":[{}]"#, self.generate_string());
                (
                    "MCPTool",
                    format!(
                        r#""client_transport":{}"#,
                        format_component("StdioTransport", "s", &fields)
                    ),
                )
            }
        };
        format_component(type_name, "t#", &fields)
    }

    fn generate_agent(&mut self) -> String {
        let (prompt, tool) = (self.generate_string(), self.generate_tool());
        let (tools, config) = (self.repeat_fragment(&tool, ","), format_reference("config"));
        format_component(
            "Agent",
            "a#",
            &format!(r#""llm_config":{config},"system_prompt":{prompt},"tools":[{tools}]"#),
        )
    }

    /// Returns a node. `subflow` is the JSON of the flow that it may contain.
    fn generate_node(&mut self, subflow: &str) -> String {
        let (type_name, fields) = match self.next_below(7) {
            0 => ("OutputMessageNode", format!(r#""message":{}"#, self.generate_string())),
            1 => ("Step", format!(r#""v":{}"#, self.generate_value(0))),
            2 => ("ToolNode", format!(r#""tool":{}"#, self.generate_tool())),
            3 => ("AgentNode", format!(r#""agent":{}"#, self.generate_reference("agent"))),
            4 => (
                "ParallelFlowNode",
                format!(r#""subflows":[{}]"#, self.repeat_fragment(subflow, ",")),
            ),
            5 => (
                "BranchingNode",
                format!(r#""mapping":{{{}}}"#, self.repeat_fragment(r#""k#":"b#""#, ",")),
            ),
            _ => (
                self.choose(&["FlowNode", "MapNode", "CatchExceptionNode"]),
                format!(r#""subflow":{subflow}"#),
            ),
        };
        format_component(type_name, "n#", &format!(r#""id":"n#",{fields}"#))
    }

    /// Returns a flow whose first node is connected, and whose copies of that node are not.
    fn generate_flow(&mut self, subflow: &str) -> String {
        let by_id = |id: &str| format_component("EndNode", id, &format!(r#""id":"{id}""#));
        let [start, end] = [("StartNode", "start", "outputs"), ("EndNode", "end", "inputs")].map(
            |(type_name, id, field)| {
                format_component(
                    type_name,
                    id,
                    &format!(r#""id":"{id}",{}"#, self.generate_properties(field)),
                )
            },
        );
        let node = self.generate_node(subflow);
        let nodes = if self.next_below(8) == 7 {
            self.repeat_fragment(&node, ",")
        } else {
            node.replace(INDEX, "0")
        };
        let control_edges = [("start", "n0"), ("n0", "end")].map(|(from, to)| {
            format_component(
                "ControlFlowEdge",
                "e",
                &format!(r#""from_node":{},"to_node":{}"#, by_id(from), by_id(to)),
            )
        });
        let endpoints = format!(
            r#""source_node":{},"source_output":"x","destination_node":{},"destination_input":"x""#,
            by_id("start"),
            by_id("end")
        );
        let data_edges =
            self.repeat_fragment(&format_component("DataFlowEdge", "d", &endpoints), ",");
        let fields = format!(
            r#""start_node":{},"nodes":[{start},{nodes},{end}],"control_flow_connections":[{}],"data_flow_connections":[{data_edges}]"#,
            by_id("start"),
            control_edges.join(",")
        );
        format_component("Flow", "f", &fields)
    }

    /// Returns the table entries of a chain: `link` with each `NEXT` resolved, ending in `last`.
    fn format_chain(prefix: &str, link: &str, last: &str) -> String {
        let link = if link.len() * CHAIN_LENGTH < MAX_FRAGMENT_BYTES { link } else { NEXT };
        let entries = (0..CHAIN_LENGTH).map(|index| {
            let next = format_reference(&format!("{prefix}{}", index + 1));
            format!(
                r#""{prefix}{index}":{},"#,
                link.replace(NEXT, &next).replace(INDEX, &index.to_string())
            )
        });
        format!(r#"{}"{prefix}{CHAIN_LENGTH}":{last}"#, entries.collect::<String>())
    }

    pub fn generate_spec(&mut self) -> String {
        let subflow = self.generate_reference("flow");
        let root = self.generate_flow(&subflow);
        let schema_link = self.choose(&[
            r#"{"anyOf":[@,@]}"#,
            r#"{"type":["array","array"],"items":@}"#,
            r#"{"type":"object","properties":{"a":@,"b":@}}"#,
        ]);
        let agent_link = self.choose(&[
            r#"{"component_type":"SpecializedAgent","name":"a#","agent":@,"agent_specialization_parameters":{"component_type":"AgentSpecializationParameters","name":"p","additional_instructions":"{{v#}}"}}"#,
            r#"{"component_type":"ManagerWorkers","name":"a#","group_manager":{"$component_ref":"agent40"},"workers":[@]}"#,
        ]);
        let chains = [
            Self::format_chain(
                "value",
                self.choose(&["[@,@]", r#"{"a":@,"b":@}"#, NEXT]),
                &self.generate_string(),
            ),
            Self::format_chain(
                "schema",
                schema_link,
                &format!("{{{}}}", self.generate_keywords(MAX_DEPTH)),
            ),
            Self::format_chain("agent", agent_link, &self.generate_agent()),
            Self::format_chain("flow", &self.generate_flow(NEXT), &self.generate_flow(&subflow)),
        ];
        let config = format_component("OpenAiConfig", "c", r#""model_id":"m""#);
        format!(
            r#"{{"$component_ref":"root","$referenced_components":{{"root":{root},"config":{config},{}}}}}"#,
            chains.join(",")
        )
    }

    /// Returns a plugin manifest that provides the node `Step` and the middleware `Gate`.
    pub fn generate_plugin(&mut self) -> String {
        let [step, gate] = [(); 2]
            .map(|()| format!(r#""schema":{{"properties":{{"v":{}}}}}"#, self.generate_schema(0)));
        let components = format!(
            r#"{{"componentType":"Step",{step}}},{{"componentType":"Gate","kind":"middleware","seams":{{"node":["before"]}},{gate}}}"#
        );
        let tools = self.repeat_fragment(r#"{"name":"t#","path":"main"}"#, ",");
        format!(
            r#"{{"name":"kit","version":"1","command":["./main"],"components":[{components}],"tools":[{tools}]}}"#
        )
    }

    /// Returns a `heddle.json` with settings for `Gate`.
    pub fn generate_manifest(&mut self) -> String {
        let fields = r#""format":1,"name":"demo","flow":"flow.json","plugins":["kit/plugin.json"]"#;
        format!(r#"{{{fields},"pluginConfig":{{"Gate":{{"v":{}}}}}}}"#, self.generate_value(0))
    }
}
