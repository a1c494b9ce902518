component_type: Flow
name: skills
start_node: {$component_ref: start}
nodes:
  - $component_ref: start
  - $component_ref: list_skills
  - $component_ref: agent
  - $component_ref: end
control_flow_connections:
  - {component_type: ControlFlowEdge, name: start_to_list_skills,
     from_node: {$component_ref: start}, to_node: {$component_ref: list_skills}}
  - {component_type: ControlFlowEdge, name: list_skills_to_agent,
     from_node: {$component_ref: list_skills}, to_node: {$component_ref: agent}}
  - {component_type: ControlFlowEdge, name: agent_to_end,
     from_node: {$component_ref: agent}, to_node: {$component_ref: end}}

$referenced_components:
  start:
    component_type: StartNode
    name: start
    outputs: [{title: task, type: string}]
  list_skills:
    component_type: ToolNode
    name: list_skills
    tool:
      component_type: ServerTool
      name: list_skills
      description: Lists the name and description of each skill
      outputs:
        - {title: skills, type: array, items: {type: object}}
        - {title: warnings, type: array, items: {type: string}}
  agent:
    component_type: AgentNode
    name: agent
    agent:
      component_type: Agent
      name: agent
      llm_config: {component_type: OpenAiConfig, name: model, model_id: gpt-5.4}
      system_prompt: |
        Do the user's `task`. `skills` lists the skills that you have. If a description matches the
        task, call load_skill and follow its instructions. Read a skill's other files only when
        you need them. The user must approve each script and command; if they decline, stop and
        say what is left. Scripts and commands start in the user's project, if there is one.
      tools:
        - component_type: ServerTool
          name: load_skill
          metadata: {read_only: true}
          description: Returns a skill's instructions, its directory and the paths of its files
          inputs: [{title: name, type: string}]
        - component_type: ServerTool
          name: read_skill_file
          metadata: {read_only: true}
          description: Reads a text file of a skill, starting at a line
          inputs:
            - {title: name, type: string}
            - {title: path, type: string}
            - {title: line, type: integer, default: 1}
        - component_type: ServerTool
          name: run_skill_script
          description: Runs a script of a skill, if the user approves
          requires_confirmation: true
          inputs:
            - {title: name, type: string}
            - {title: path, type: string}
            - {title: arguments, type: array, items: {type: string}, default: []}
        - component_type: ServerTool
          name: run_command
          description: Runs a shell command, if the user approves
          requires_confirmation: true
          inputs: [{title: command, type: string}]
  end: {component_type: EndNode, name: end}
