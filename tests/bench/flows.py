"""Agent Spec documents of any size."""

import itertools
import json

MODEL = {"component_type": "OpenAiConfig", "name": "model", "model_id": "bench"}
NUMBER = [{"title": "n", "type": "integer"}]


def build_node(kind, name, **fields):
    return {"component_type": kind, "id": name, "name": name, **fields}


def build_chain(middle, name="bench", ports=()):
    """A flow from a start node through each of `middle` to an end node."""
    nodes = [
        build_node("StartNode", f"{name}-start", outputs=ports),
        *middle,
        build_node("EndNode", f"{name}-end", outputs=ports),
    ]
    references = [{"$component_ref": node["id"]} for node in nodes]
    edge = {"component_type": "ControlFlowEdge", "name": "next"}
    return {
        "component_type": "Flow",
        "name": name,
        "start_node": references[0],
        "nodes": references,
        "control_flow_connections": [
            {**edge, "from_node": first, "to_node": second}
            for first, second in itertools.pairwise(references)
        ],
        "$referenced_components": {node["id"]: node for node in nodes},
    }


def build_tool(name):
    return {"component_type": "ServerTool", "name": name, "description": f"Runs {name}"}


def build_tool_chain(count, name="step"):
    return build_chain(
        build_node("ToolNode", f"call-{n}", tool=build_tool(name)) for n in range(count)
    )


def build_branching_chain(count):
    """A flow of `count` nodes that start no process and call no model."""
    fields = {
        "mapping": {},
        "inputs": [{"title": "way", "type": "string", "default": "on"}],
    }
    return build_chain(
        build_node("BranchingNode", f"hop-{n}", **fields) for n in range(count - 2)
    )


def build_llm_node(name="ask"):
    return build_node(
        "LlmNode", name, llm_config=MODEL, prompt_template="Say something."
    )


def build_agent_flow(tools=()):
    fields = {
        "llm_config": MODEL,
        "system_prompt": "You help.",
        "tools": list(map(build_tool, tools)),
    }
    return build_chain(
        [build_node("AgentNode", "turn", agent=build_node("Agent", "helper", **fields))]
    )


def build_map_flow(kind, middle):
    """Runs `middle` for each number of the input `iterated_n`."""
    return build_chain(
        [build_node(kind, "each", subflow=build_chain(middle, "item", NUMBER))]
    )


def format_yaml(value, indent=""):
    """The lines of `value` in block style."""
    if not value or not isinstance(value, dict | list):
        is_plain = (
            isinstance(value, str)
            and value.replace("-", "").isalpha()
            and len(value) > 5
        )
        return [indent + (value if is_plain else json.dumps(value))]
    lines = []
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        label = f"{indent}{key}:" if isinstance(value, dict) else f"{indent}-"
        if item and isinstance(item, dict | list):
            lines += [label, *format_yaml(item, indent + "  ")]
        else:
            lines.append(f"{label} {format_yaml(item)[0]}")
    return lines
