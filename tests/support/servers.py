"""A mock OpenAI-compatible server on loopback."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def build_completion(content, **choice):
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": content}, **choice}]}), {}


def decode_request_image(request):
    url = request["messages"][0]["content"][0]["image_url"]["url"]
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))


def describe_dominant_color(request, _request_count):
    """Return a report within the vocabulary of the tests' small text encoder."""
    return build_completion(("rose", "leaf", "sky")[decode_request_image(request).mean(axis=(0, 1)).argmax()] + " seen")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        with self.server.lock:
            self.server.requests.append(request | {"path": self.path, "headers": dict(self.headers)})
            request_count = len(self.server.requests)
        status, body, headers = self.server.respond(request, request_count)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body.encode())} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def mock_server(respond=describe_dominant_color):
    """Yield a server with `url`, `requests` and `respond(request, request_count) -> (status, body, headers)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.requests, server.lock = respond, [], threading.Lock()
        server.handle_error = lambda *_: None  # a client that has timed out disconnects before the reply
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
