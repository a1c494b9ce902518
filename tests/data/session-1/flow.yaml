# The flow of the session in store/. Its third turn waits for `publish` to be approved.
component_type: Flow
name: desk
start_node: &start {component_type: StartNode, id: start, name: start, inputs: [{title: query}]}
nodes:
  - *start
  - &inner
    component_type: FlowNode
    id: inner
    name: inner
    subflow:
      component_type: Flow
      name: writing
      start_node: &begin {component_type: StartNode, id: begin, name: begin, inputs: [{title: query}]}
      nodes:
        - *begin
        - &writer
          component_type: AgentNode
          id: writer
          name: writer
          agent:
            component_type: Agent
            name: writer
            system_prompt: You write.
            llm_config: {component_type: OpenAiConfig, name: llm, model_id: test-model}
            tools:
              - {component_type: ServerTool, name: draft}
              - {component_type: ServerTool, name: publish, requires_confirmation: true}
        - &done {component_type: EndNode, id: done, name: done, outputs: [{title: result}]}
      control_flow_connections:
        - {component_type: ControlFlowEdge, name: c, from_node: *begin, to_node: *writer}
        - {component_type: ControlFlowEdge, name: d, from_node: *writer, to_node: *done}
  - &end {component_type: EndNode, id: end, name: end}
control_flow_connections:
  - {component_type: ControlFlowEdge, name: a, from_node: *start, to_node: *inner}
  - {component_type: ControlFlowEdge, name: b, from_node: *inner, to_node: *end}
