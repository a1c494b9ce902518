component_type: Agent
name: assistant
system_prompt: You are a helpful assistant. Use your tools where they help to answer the query.
inputs:
  - {title: query, type: string}
llm_config: {component_type: OpenAiConfig, name: model, model_id: gpt-5.4}
tools:
  # A ServerTool is the executable of the same name in tools/.
  - component_type: ServerTool
    name: example_tool
    description: Repeats a message
    inputs:
      - {title: message, type: string}
