"""The tests' plugin. `body.py` beside it defines a function for each method, from params to result.

The first argument names a journal, which gets this process's id and every message that it reads.
"""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

NO_RESPONSE = object()
calls = []


def write_journal(entry):
    if len(sys.argv) > 1:
        with open(sys.argv[1], "a") as journal:
            journal.write(json.dumps(entry) + "\n")


def write_stdout(text):
    sys.stdout.write(text)
    sys.stdout.flush()


def send_message(**message):
    write_stdout(json.dumps(message) + "\n")


def read_message():
    message = json.loads(sys.stdin.readline() or sys.exit(0))
    write_journal(message)
    return message


def handle_request(message):
    calls.append(message["id"])
    try:
        result = globals()[message["method"]](message["params"])
        if result is not NO_RESPONSE:
            send_message(id=message["id"], result=result)
    except RuntimeError as error:
        send_message(id=message["id"], error={"message": str(error)})
    calls.pop()


def wait_for_response(request_id=None):
    """Handle heddle's requests until the response to `request_id` arrives."""
    while True:
        message = read_message()
        if "method" in message:
            handle_request(message)
        elif message["id"] == request_id:
            return message


def request_host(method, **params):
    request_id = f"q{len(calls)}"
    send_message(id=request_id, method=method, params={"call": calls[-1], **params})
    return wait_for_response(request_id)


def block_forever():
    signal.pause()


def init(_):
    return {"protocol": 1}


def execute(_):
    return {"output": {"ran": True}}


def before(_):
    return {"action": "proceed"}


def after(_):
    return {"action": "pass"}


def cancel(_):
    return {}


shutdown = cancel

write_journal({"pid": os.getpid()})
# Each test writes its own handlers, which need the names above.
exec(textwrap.dedent(Path("body.py").read_text()))  # noqa: S102
wait_for_response()
