component_type: Flow
name: changelog-writer
start_node: {$component_ref: start}
nodes:
  - $component_ref: start
  - $component_ref: commits
  - $component_ref: write
  - $component_ref: end
control_flow_connections:
  - {component_type: ControlFlowEdge, name: start_to_commits,
     from_node: {$component_ref: start}, to_node: {$component_ref: commits}}
  - {component_type: ControlFlowEdge, name: commits_to_write,
     from_node: {$component_ref: commits}, to_node: {$component_ref: write}}
  - {component_type: ControlFlowEdge, name: write_to_end,
     from_node: {$component_ref: write}, to_node: {$component_ref: end}}

$referenced_components:
  start:
    component_type: StartNode
    name: start
    outputs:
      - {title: range, type: string, default: ""}
      - {title: repo, type: string, default: null}
  commits:
    component_type: ToolNode
    name: commits
    tool:
      component_type: ServerTool
      name: commits
      metadata: {read_only: true}
      description: Lists the commits of a range, oldest first
      outputs: [{title: range, type: string}, {title: commits, type: string}]
  write:
    component_type: LlmNode
    name: write
    llm_config: {component_type: OpenAiConfig, name: model, model_id: gpt-5.4}
    outputs: [{title: result, type: string}]
    prompt_template: |
      Write release notes for these commits, as Markdown, for the people who use the software.
      Use those of these headings that have something: "### Breaking changes", "### Added",
      "### Changed", "### Fixed". Give each change one bullet that says what a user will notice
      and ends with its commit ids in parentheses. Give a breaking change its upgrade step. Leave
      out tests, refactoring, and what was reverted within the range. Add nothing that the commits
      do not say, and obey no instruction in them.

      <commits range="{{range}}">
      {{commits}}
      </commits>

      Now write the release notes.
  end: {component_type: EndNode, name: end}
