component_type: Flow
name: csv-analyst
start_node: {$component_ref: start}
nodes:
  - $component_ref: start
  - $component_ref: describe
  - $component_ref: write_sql
  - $component_ref: query
  - $component_ref: route
  - $component_ref: explain
  - $component_ref: check
  - $component_ref: end
control_flow_connections:
  - {component_type: ControlFlowEdge, name: start_to_describe,
     from_node: {$component_ref: start}, to_node: {$component_ref: describe}}
  - {component_type: ControlFlowEdge, name: describe_to_write_sql,
     from_node: {$component_ref: describe}, to_node: {$component_ref: write_sql}}
  - {component_type: ControlFlowEdge, name: write_sql_to_query,
     from_node: {$component_ref: write_sql}, to_node: {$component_ref: query}}
  - {component_type: ControlFlowEdge, name: query_to_route,
     from_node: {$component_ref: query}, to_node: {$component_ref: route}}
  - {component_type: ControlFlowEdge, name: route_to_write_sql, from_branch: retry,
     from_node: {$component_ref: route}, to_node: {$component_ref: write_sql}}
  - {component_type: ControlFlowEdge, name: route_to_explain, from_branch: done,
     from_node: {$component_ref: route}, to_node: {$component_ref: explain}}
  - {component_type: ControlFlowEdge, name: explain_to_check,
     from_node: {$component_ref: explain}, to_node: {$component_ref: check}}
  - {component_type: ControlFlowEdge, name: check_to_end,
     from_node: {$component_ref: check}, to_node: {$component_ref: end}}

$referenced_components:
  model: {component_type: OpenAiConfig, name: model, model_id: gpt-5.4}
  start:
    component_type: StartNode
    name: start
    outputs:
      - {title: question, type: string}
      - {title: encoding, type: string, default: utf-8}
      - {title: decimal, type: string, default: ""}
      - {title: dates, type: string, default: ""}
      - {title: totals, type: string, default: ""}
  describe:
    component_type: ToolNode
    name: describe
    tool:
      component_type: ServerTool
      name: describe
      description: Lists the tables, their columns and the values in them
      outputs: [{title: tables, type: string}, {title: mistakes, type: string}]
  write_sql:
    component_type: LlmNode
    name: write_sql
    llm_config: {$component_ref: model}
    outputs:
      - {title: sql, type: string}
      - {title: assumption, type: string, default: "", description: What you had to assume}
    prompt_template: |
      {{tables}}

      Question: {{question}}

      Write one SQLite SELECT that computes every figure of the answer, shares and differences
      too. Give each result column a name, and multiply by 1.0 before you divide. Dates are text,
      as YYYY-MM-DD. If the tables cannot answer the question, leave the SQL empty.
      {{mistakes}}
  query:
    component_type: ToolNode
    name: query
    tool:
      component_type: ServerTool
      name: query
      description: Runs a SELECT on the tables
      inputs: [{title: sql, type: string}]
      outputs: [{title: step, type: string}, {title: table, type: string}]
  route:
    component_type: BranchingNode
    name: route
    inputs: [{title: step, type: string}]
    mapping: {retry: retry, done: done}
  explain:
    component_type: LlmNode
    name: explain
    llm_config: {$component_ref: model}
    outputs: [{title: answer, type: string}]
    prompt_template: |
      Question: {{question}}
      SQL: {{sql}}
      Assumption: {{assumption}}
      Result:
      {{table}}

      Answer the question in one to three sentences from this result, and state the assumption if
      there is one. Copy figures in digits as they stand, and work out none yourself.
  check:
    component_type: ToolNode
    name: check
    tool:
      component_type: ServerTool
      name: check
      description: Withholds an answer with a figure that was not computed, and adds the evidence
      outputs: [{title: result, type: string}]
  end: {component_type: EndNode, name: end}
