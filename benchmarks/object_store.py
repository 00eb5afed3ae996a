"""A server on loopback that is as slow as an object store: late to the first byte, and slow per connection.

with serving("model.gser") as url:
    graphser.load(url)
"""

import contextlib
import http.server
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Iterator

LATENCY = 0.03  # seconds to the first byte
RATE = 80e6  # bytes a second, for each connection
_STEP = 1 << 20  # the bytes that are sent between two looks at the clock


@contextlib.contextmanager
def serving(path: str | os.PathLike[str], latency: float = LATENCY, rate: float = RATE) -> Iterator[str]:
    """Serve one file, with ranges, for the length of the block. Yield its URL."""
    with _Server(os.fspath(path), latency, rate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{urllib.parse.quote(os.path.basename(path))}"
        finally:
            server.shutdown()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # beyond it the kernel drops a connection, which is tried again a second later

    def __init__(self, path: str, latency: float, rate: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.path = path
        self.latency = latency
        self.rate = rate


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or a short body would wait for the headers to be acknowledged
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a client may leave at any time
            super().handle()

    def do_HEAD(self) -> None:
        self._send_headers()

    def do_GET(self) -> None:
        wanted = self._send_headers()
        began = time.perf_counter()
        sent = 0
        with open(self.server.path, "rb") as file:
            for position in wanted[::_STEP]:
                sent += self.connection.sendfile(file, position, min(_STEP, wanted.stop - position))
                time.sleep(max(0, began + sent / self.server.rate - time.perf_counter()))

    def _send_headers(self) -> range:
        """Answer after the latency, and return the positions of the bytes that are to follow."""
        time.sleep(self.server.latency)
        status = os.stat(self.server.path)
        wanted = range(status.st_size)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked:
            wanted = wanted[int(asked[1]) : int(asked[2]) + 1 if asked[2] else None]
            self.send_response(206 if wanted else 416)
            span = f"{wanted[0]}-{wanted[-1]}" if wanted else "*"
            self.send_header("Content-Range", f"bytes {span}/{status.st_size}")
        else:
            self.send_response(200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.send_header("Content-Length", str(len(wanted)))
        self.end_headers()
        return wanted

    def log_message(self, *args: object) -> None:
        pass
