component_type: Agent
name: assistant
system_prompt: You are a helpful assistant. Answer the user's query.
inputs:
  - {title: query, type: string}
outputs:
  - {title: result, type: string}
llm_config:
  component_type: OpenAiCompatibleConfig
  name: local
  model_id: local
  url: service://llm/v1
