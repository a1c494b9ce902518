#!/usr/bin/env python3
"""A scripted MCP server: `mcp_server.py stdio`, or `mcp_server.py http [CERT KEY CA]`.

Over HTTP it prints its port, and serves /mcp (JSON responses), /events (responses as events) and
/sse. It appends what it receives to the file $JOURNAL, as JSON lines. $MODE selects a variant:
stateless, exit-on-discovery, ignore-discovery or hang-on-first-start.
"""

import json
import os
import queue
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODE = os.environ.get("MODE")
PAGES = {
    None: {"names": ["shout", "divide"], "nextCursor": "more"},
    "more": {"names": ["fail", "files.read", "files_read"]},
}
LIST_CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
client_responses = queue.Queue()
server_messages = queue.Queue()
write_lock = threading.Lock()
session_number = 0


def write_journal(**entry):
    if "JOURNAL" in os.environ:
        with write_lock, open(os.environ["JOURNAL"], "a") as file:
            file.write(json.dumps(entry) + "\n")


def build_text_result(*parts):
    return {"content": [{"type": "text", "text": part} for part in parts]}


def build_form(field_name):
    schema = {"properties": {field_name: {"type": "integer"}}, "required": [field_name]}
    params = {"message": "Which order?", "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def elicit_statelessly(params):
    """Ask for `first`, then `second`. The state is valid only in this process."""
    pid, answers = json.loads(params.get("requestState", f"[{os.getpid()}, []]"))
    if pid != os.getpid():
        return None
    answers += params.get("inputResponses", {}).values()
    if len(answers) == 2:
        return build_text_result(json.dumps({"answers": answers}))
    return {
        "resultType": "input_required",
        "inputRequests": {"form": build_form(["first", "second"][len(answers)])},
        "requestState": json.dumps([pid, answers]),
    }


def call_tool(params, request_id, send_message, token):
    global session_number
    name, arguments = params["name"], params["arguments"]

    def request_client(**fields):
        # The server's own requests reuse the id of the one that it is working on.
        send_message({"jsonrpc": "2.0", "id": request_id, **fields})
        response = client_responses.get()
        return response.get("result", response.get("error", {}).get("code"))

    if name == "shout":
        return build_text_result(arguments["word"].upper())
    if name == "divide":
        values = divmod(arguments["a"], arguments["b"])
        structured = dict(zip(("quotient", "remainder"), values))
        return {
            **build_text_result("divided", "exactly"),
            "structuredContent": structured,
        }
    if name == "fail":
        return {**build_text_result(f"rejected {token}"), "isError": True}
    if name in ("files.read", "files_read", "token"):
        return build_text_result(token if name == "token" else name)
    if name == "environment":
        values = {"cwd": os.getcwd(), "level": os.environ.get("LEVEL")}
        return build_text_result(json.dumps(values))
    if name == "request":
        results = {it: request_client(method=it) for it in ("ping", "roots/list")}
        return build_text_result(json.dumps(results))
    if name == "elicit" and MODE == "stateless":
        return elicit_statelessly(params)
    if name in ("elicit", "files.elicit"):
        answers = [request_client(**build_form(it)) for it in ("first", "second")]
        return build_text_result(json.dumps({"answers": answers}))
    if name == "image":
        return {"content": [{"type": "image", "mimeType": "image/png", "data": "QUJD"}]}
    if name == "add_tool":
        PAGES["more"]["names"].append("added")
        send_message(LIST_CHANGED)
        return build_text_result("added")
    if name == "expire":
        session_number += 1
        return build_text_result("expired")
    if name == "crash":
        print("out of memory", file=sys.stderr, flush=True)
        os._exit(3)
    if name == "hang":
        threading.Event().wait()
    return None


def list_tools(params):
    page = PAGES[params.get("cursor")]
    word = {"type": "string", "x-mcp-header": "Word"}
    names = page["names"] + os.environ.get("EXTRA_TOOLS", "").split()
    tools = [
        {
            "name": name,
            "description": f"Served {name}",
            "inputSchema": {"type": "object", "properties": {"word": word}},
            "annotations": {"readOnlyHint": name.startswith("files")},
        }
        for name in names
    ]
    return {"tools": tools, "nextCursor": page.get("nextCursor"), "ttlMs": 3_600_000}


def handle_message(message, send_message, token=""):
    """Return the response to `message`, or None if it needs none."""
    method, params = message.get("method"), message.get("params", {})
    if not method:
        client_responses.put(message)
    if not method or "id" not in message or method == "subscriptions/listen":
        return None
    result, capabilities = None, {"tools": {"listChanged": True}}
    if method == "server/discover":
        if MODE == "exit-on-discovery":
            os._exit(1)
        if MODE == "ignore-discovery":
            return None
        if MODE == "stateless":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}
    elif (MODE == "stateless") != ("_meta" in params):
        pass
    elif method == "initialize":
        result = {"protocolVersion": "2025-03-26", "capabilities": capabilities}
    elif method == "tools/list":
        result = list_tools(params)
    else:
        result = call_tool(params, message["id"], send_message, token)
    error = {"code": -32602, "message": "no such request"}
    fields = {"result": result} if result else {"error": error}
    return {"jsonrpc": "2.0", "id": message["id"], **fields}


def serve_stdio():
    def send_message(message):
        if message:
            with write_lock:
                print(json.dumps(message), flush=True)

    def respond(message):
        send_message(handle_message(message, send_message))

    if MODE == "hang-on-first-start" and not os.path.exists("started"):
        os.mkdir("started")
        threading.Event().wait()
    print("a banner that is not a message", flush=True)
    for line in sys.stdin:
        message = json.loads(line)
        write_journal(message=message)
        threading.Thread(target=respond, args=[message], daemon=True).start()
    write_journal(message={"method": "(end of input)"})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def record_request(self, message=None):
        headers = {name.lower(): value for name, value in self.headers.items()}
        write_journal(
            verb=self.command, path=self.path, message=message, headers=headers
        )

    def send_event(self, data, name="message"):
        self.wfile.write(f"event: {name}\r\ndata: {data}\r\n\r\n".encode())

    def do_GET(self):
        self.record_request()
        if self.path == "/resumed" and "Last-Event-ID" not in self.headers:
            return self.send_head(405)
        self.send_head(200, Content_Type="text/event-stream")
        message_urls = {
            "/sse": "/messages?session=7",
            "/foreign": f"//localhost:{self.server.server_port}/messages",
        }
        if self.path in message_urls:
            self.send_event(message_urls[self.path], "endpoint")
        while True:
            self.send_event(json.dumps(server_messages.get()))

    def do_DELETE(self):
        self.record_request()
        self.send_head(200)

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.record_request(message)
        token = self.headers.get("Authorization", "")
        redirects = {
            "/mcp/": "/mcp",
            "/foreign": f"//localhost:{self.server.server_port}/mcp",
        }
        if self.path in redirects:
            return self.send_head(307, Location=redirects[self.path])
        if self.path == "/messages?session=7":
            self.send_head(202, Content_Length=0)
            if response := handle_message(message, server_messages.put, token):
                server_messages.put(response)
            return None
        session_id = f"session-{session_number}"
        if self.headers.get("Mcp-Session-Id", session_id) != session_id:
            return self.send_head(404)
        response = handle_message(message, server_messages.put, token)
        if not response:
            return self.send_head(202, Content_Length=0)
        if self.path == "/resumed" and message["method"] == "tools/call":
            self.send_head(200, Content_Type="text/event-stream")
            server_messages.put(response)
            return self.wfile.write(b"id: 41\nretry: 1\ndata:\n\n")
        if self.path == "/events":
            self.send_head(
                200, Content_Type="text/event-stream", Mcp_Session_Id=session_id
            )
            self.send_event('{"jsonrpc": "2.0", "method": "notifications/message"}')
            return self.send_event(json.dumps(response))
        body = json.dumps(response).encode()
        self.send_head(
            200,
            Content_Type="application/json",
            Content_Length=len(body),
            Mcp_Session_Id=session_id,
        )
        return self.wfile.write(body)


def serve_http(cert=None, key=None, ca=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if cert:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
        context.load_cert_chain(cert, key)
        context.verify_mode = ssl.CERT_REQUIRED
        server.socket = context.wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    {"stdio": serve_stdio, "http": serve_http}[sys.argv[1]](*sys.argv[2:])
