#!/usr/bin/env python3
"""Writes a GGUF with constructed weights and a chat template: scripted_model.py FILE [PADDING_MIB]

The model exercises a real llama-server without a download. It calls the tool `disk_free` when
the prompt offers tools and has no tool result, and otherwise answers with ANSWER. Any other
text takes one token per byte. PADDING_MIB adds zero weights, to test large files.
It needs the Python packages gguf and numpy.
"""

import sys

import gguf
import numpy as np

ANSWER = "The answer is 42."
CALL = '\n{"name": "disk_free", "arguments": {"mount": "/var"}}\n</tool_call>'
TEMPLATE = """\
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == 'tool' %}<tool_response>{% endif %}{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
WIDTH = 64
# Dimensions of the residual stream, at which rotary embedding is negligible.
CONSTANT, ANY, TOOLS, RESULT, CALL_START, CALL_END, ANSWER_END, SHOULD_CALL = range(
    56, 64
)


def write_model(path: str, padding_mib: int) -> None:
    control = ["<unk>", "<|im_start|>", "<|im_end|>"]
    features = {"<tools>": TOOLS, "<tool_response>": RESULT, "<tool_call>": CALL_START}
    features |= {CALL: CALL_END, ANSWER: ANSWER_END}
    tokens = control + [f"<0x{byte:02X}>" for byte in range(256)] + [*features, "▁"]
    types = [2, 3, 3] + [6] * 256 + [4] * len(features) + [1]
    hidden_width = max(WIDTH, padding_mib * 2**20 // (3 * 4 * WIDTH))

    embedding = np.zeros((len(tokens), WIDTH), "<f4")
    embedding[:, CONSTANT] = 1
    for index, token in enumerate(tokens):
        embedding[index, features.get(token, ANY)] = 1
    query, key, value, projection = np.zeros((4, WIDTH, WIDTH), "<f4")
    # Attention selects a tool result if there is one, and otherwise the tool list.
    query[CONSTANT, CONSTANT] = 1
    key[CONSTANT, TOOLS], key[CONSTANT, RESULT] = 5, 10
    value[SHOULD_CALL, TOOLS] = 1
    projection[SHOULD_CALL, SHOULD_CALL] = 0.2
    output = np.zeros_like(embedding)
    output[tokens.index(ANSWER), CONSTANT] = 10
    output[tokens.index("<tool_call>"), SHOULD_CALL] = 20
    output[tokens.index(CALL), CALL_START] = 40
    output[tokens.index("<|im_end|>"), [CALL_END, ANSWER_END]] = 40

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(hidden_width)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(WIDTH)
    writer.add_rope_freq_base(1e38)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(TEMPLATE)
    ones = np.ones(WIDTH, "<f4")
    zeros = np.zeros((hidden_width, WIDTH), "<f4")
    for name, tensor in {
        "token_embd": embedding,
        "output": output,
        "output_norm": ones,
        "blk.0.attn_norm": ones,
        "blk.0.attn_q": query,
        "blk.0.attn_k": key,
        "blk.0.attn_v": value,
        "blk.0.attn_output": projection,
        "blk.0.ffn_norm": ones,
        "blk.0.ffn_gate": zeros,
        "blk.0.ffn_up": zeros,
        "blk.0.ffn_down": zeros.reshape(WIDTH, hidden_width),
    }.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    write_model(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 0)
