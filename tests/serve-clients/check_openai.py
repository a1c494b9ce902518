"""Checks the OpenAI front end with the official Python SDK. Usage: check_openai.py HEDDLE"""

import sys

import openai
from fixture import ANSWER, TOKEN, start_server

IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def build_messages(content):
    return [{"role": "user", "content": content}]


def assert_raises(error_type, call):
    try:
        call()
    except error_type:
        return
    raise AssertionError(f"expected {error_type.__name__}")


def check_completions(client, server):
    assert [model.id for model in client.models.list()] == ["clerk", "writer"]
    assert client.models.retrieve("writer").owned_by == "heddle"
    messages = build_messages([{"type": "text", "text": "Where is 7?"}, IMAGE_PART])
    for model, total_tokens in [("clerk", 24), ("writer", 12)]:
        request = {"model": model, "messages": messages}
        buffered = client.chat.completions.create(**request)
        assert "base64,AAAA" in str(server.model_requests[-1])
        options = {"stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**request, **options) as stream:
            streamed = stream.get_final_completion()
        for completion in [buffered, streamed]:
            [choice] = completion.choices
            assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
            assert completion.usage.total_tokens == total_tokens, completion


def check_errors_are_not_retried(client, server):
    def create(text, **options):
        request = {"model": "clerk", "messages": build_messages(text), **options}
        return list(client.chat.completions.create(**request))

    assert_raises(openai.NotFoundError, lambda: create("hello", model="absent"))
    unauthorized_client = client.with_options(api_key="incorrect")
    assert_raises(openai.AuthenticationError, unauthorized_client.models.list)
    for error_type, call in [
        (openai.InternalServerError, lambda: create("fail")),
        (openai.APIError, lambda: create("fail", stream=True)),
        (openai.ConflictError, lambda: create("stall", timeout=3)),
    ]:
        initial_call_count = server.count_tool_calls()
        assert_raises(error_type, call)
        assert server.count_tool_calls() == initial_call_count + 1, error_type


def main(heddle):
    with start_server(heddle) as server:
        # Strict validation checks each response against the SDK's types.
        client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key=TOKEN, _strict_response_validation=True
        )
        check_completions(client, server)
        check_errors_are_not_retried(client, server)
    print(f"openai {openai.__version__} (Python): ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
