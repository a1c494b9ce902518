"""A chat completions server on loopback, which does as little as it can.

The URL selects the reply: /DELTAS/MILLISECONDS/v1.
"""

import functools
import json
import socketserver
import ssl
import threading
import time


def encode_event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": "bench"}
    data = f"data: {json.dumps({**chunk, 'choices': [choice]})}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


@functools.cache
def build_response(deltas):
    head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked"
    events = encode_event({"content": "word "}) * deltas
    return f"{head}\r\n\r\n".encode() + events + encode_event({}, "stop") + b"0\r\n\r\n"


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def read_requests(self):
        """Yields the request line of each request, and discards its headers and body."""
        while request := self.rfile.readline():
            length = 0
            while header := self.rfile.readline().strip().lower():
                if header.startswith(b"content-length:"):
                    length = int(header.split(b":")[1])
            self.rfile.read(length)
            yield request

    def handle(self):
        for request in self.read_requests():
            _, deltas, delay_ms, _ = request.split()[1].split(b"/", 3)
            if int(delay_ms):
                time.sleep(int(delay_ms) / 1000)
            self.wfile.write(build_response(int(deltas)))


class ModelServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scheme = "https" if certificate else "http"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_url(self, deltas=1, delay_ms=0):
        return (
            f"{self.scheme}://127.0.0.1:{self.server_address[1]}/{deltas}/{delay_ms}/v1"
        )
