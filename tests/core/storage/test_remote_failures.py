"""URLs on a real network: ranges side by side, and servers that refuse, stall, redirect or change."""

import contextlib
import email.utils
import gc
import gzip
import http.server
import io
import os
import re
import threading
import time
import traceback
import urllib.parse
from pathlib import Path

import aiohttp
import fsspec
import huggingface_hub
import pytest
import safetensors.torch
import torch
from helpers import assert_same
from simulated_gpu import simulated_gpu
from torch import nn

import graphser
from graphser._core import open_graph, verify_blocks
from graphser._core.storage import pacing, web, writer
from graphser.graph import CHUNK

PATIENCE = 30  # seconds for which a server waits for what must happen, before it lets the test fail


class Handler(http.server.BaseHTTPRequestHandler):
    """Lets the server's `answer` function deal with each request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.wanted = range(int(asked[1]), int(asked[2]) + 1) if asked else None
        self.is_for_values = bool(asked) and self.wanted.start > 512
        with self.server.changed:
            self.server.requests.append((self.path, self.wanted))
            self.number = len(self.server.requests)
        self.server.answer(self)

    do_HEAD = do_GET

    def send(self, data=None, *, ranges=True, at_most=None, stop_after=None, **headers):
        body = memoryview(self.server.data if data is None else data)
        is_range = ranges and self.wanted is not None
        if is_range:
            size, start = len(body), self.wanted.start
            body = body[start : self.wanted.stop][:at_most]
            span = f"{start}-{start + len(body) - 1}" if body else "*"
            headers["Content-Range"] = f"bytes {span}/{size}"
        self.reply((206 if body else 416) if is_range else 200, len(body), **headers)
        if self.command == "GET":
            self.wfile.write(body[:stop_after])
        self.close_connection = stop_after is not None

    def reply(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, data):
        super().__init__(("127.0.0.1", 0), Handler)
        self.data = data
        self.answer = Handler.send
        self.requests = []
        self.changed = threading.Condition()
        self.at_once = self.most_at_once = 0
        self.finished = threading.Event()
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/net.gser"

    def hold_until(self, count):
        """Keep a request waiting until there have been `count` at once."""
        with self.changed:
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.most_at_once >= count, PATIENCE)
            self.at_once -= 1


@pytest.fixture(scope="module")
def model():
    return nn.Linear(1500, 2000)  # three ranges


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setattr(pacing, "FIRST_PAUSE", 0.001)
    with Server(graphser.dumps(model)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


def scattered(server, count):
    """Serve tensors of which `only=` takes every other, so that each is a range. Return that `only`."""
    server.data = graphser.dumps({f"t{n:03}": torch.full([99], float(n)) for n in range(2 * count)})
    return [f"t{n:03}" for n in range(1, 2 * count, 2)]


def send_three_together(request):
    if request.is_for_values and len(request.wanted) > CHUNK // 2:
        request.server.hold_until(3)
    request.send()


def verify(url):
    with open_graph(url) as graph:
        verify_blocks(graph)


@pytest.mark.parametrize(
    "read",
    [
        graphser.load,
        lambda url: graphser.load(url, dtype=torch.float16),
        graphser.state_dict,
        verify,
        lambda url: graphser.dumps(graphser.inspect(url)),
    ],
    ids=["load", "dtype", "state_dict", "verify", "copy"],
)
def test_ranges_are_fetched_side_by_side(server, read):
    server.answer = send_three_together
    read(server.url)
    assert server.most_at_once == 3


def test_a_base_is_fetched_side_by_side_with_the_same_query(server, model):
    tuned, stored = nn.Sequential(model, nn.Linear(2, 2)), io.BytesIO()
    graphser.save(tuned, stored, base=server.url)
    server.answer = lambda request: (
        send_three_together(request) if request.path == "/net.gser?a::b" else request.send(stored.getvalue())
    )
    assert_same(graphser.load(f"{server.origin}/tuned.gser?a::b"), tuned)
    assert server.most_at_once == 3


def test_no_more_than_sixteen_ranges_are_under_way(server):
    only = scattered(server, 80)

    def answer(request):
        if request.number > 30:  # by now the client has opened up
            server.hold_until(16)
        request.send()

    server.answer = answer
    assert [tensor[0] for tensor in graphser.load(server.url, only=only).values()] == list(range(1, 160, 2))
    assert server.most_at_once == 16


def test_a_header_takes_two_requests(server):
    graphser.inspect(server.url)
    assert len(server.requests) == 2


def test_a_server_that_takes_one_request_at_a_time(server):
    only, busy = scattered(server, 30), threading.Lock()

    def answer(request):
        if not busy.acquire(blocking=False):
            return request.reply(503)
        time.sleep(0.005)
        busy.release()
        request.send()

    server.answer = answer
    assert len(graphser.load(server.url, only=only)) == 30


def drop(request):
    request.close_connection = True


FAILURES = {
    "429": lambda request: request.reply(429, Retry_After="soon"),
    "500": lambda request: request.reply(500),
    "503": lambda request: request.reply(503, Retry_After=0),
    "no answer": drop,
    "half an answer": lambda request: request.send(stop_after=100),
}


@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_each_request_survives_a_few_failures(server, model, fail):
    def answer(request):
        is_early = server.requests.count((request.path, request.wanted)) <= 3
        return fail(request) if is_early else request.send()

    server.answer = answer
    assert_same(graphser.load(server.url), model)


@pytest.mark.parametrize(("status", "attempts"), [(502, 6), (429, 6), (403, 1), (404, 1), (501, 1)])
def test_retries_are_bounded(server, status, attempts):
    server.answer = lambda request: request.reply(status)
    with pytest.raises(graphser.FormatError, match=f"net.gser': the server answered {status}"):
        graphser.load(server.url)
    assert len(server.requests) == attempts


@pytest.mark.parametrize("as_date", [False, True])
def test_no_request_comes_before_retry_after(server, as_date):
    times = []

    def answer(request):
        times.append(time.time())
        if request.number > 1:
            return request.send()
        server.not_before = int(times[0]) + 1 if as_date else times[0] + 1
        request.reply(
            429, Retry_After=email.utils.formatdate(server.not_before, usegmt=True) if as_date else 1
        )

    server.answer = answer
    graphser.inspect(server.url)
    assert times[1] >= server.not_before


def test_a_wait_that_is_too_long_is_reported(server):
    server.answer = lambda request: request.reply(503, Retry_After=3600)
    with pytest.raises(graphser.FormatError, match="503 Service Unavailable and asks to wait for 3,600 s"):
        graphser.load(server.url)
    assert len(server.requests) == 1


def test_a_chain_over_http_is_retried_and_sent_as_it_is(server, model, tmp_path):
    server.answer = lambda request: request.reply(503) if request.number == 2 else request.send()
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    assert_same(graphser.load(f"simplecache::{server.url}?sig=a%2Fb", storage_options=options), model)
    assert {path for path, _wanted in server.requests} == {"/net.gser?sig=a%2Fb"}


def test_a_stall_times_out_but_a_long_download_does_not(server, model, monkeypatch):
    monkeypatch.setattr(web, "STALL", 0.5)
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.01))
    gave_up = []

    def answer(request):
        if request.number == 3:
            request.send(stop_after=100)
            request.connection.settimeout(PATIENCE)
            gave_up.append(request.connection.recv(1) == b"")
        else:
            time.sleep(0.02)
            request.send()

    server.answer = answer
    assert_same(graphser.load(server.url, storage_options={"skip_instance_cache": True}), model)
    assert gave_up == [True]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_failure_does_not_wait_for_the_other_ranges(server, device):
    outwaited = []

    def answer(request):
        if not request.is_for_values:
            return request.send()
        server.hold_until(3)
        if request.wanted.start < CHUNK // 1024:
            return request.reply(403)
        outwaited.append(not server.finished.wait(PATIENCE / 2))

    server.answer = answer
    with simulated_gpu(), pytest.raises(graphser.FormatError, match="403"):
        graphser.load(server.url, device=device)
    assert not outwaited


ODD_SERVERS = {
    "short ranges": lambda request: request.send(at_most=1 << 20),
    "no ranges, and a drop": lambda request: request.send(
        ranges=False, stop_after=5 << 20 if request.number == 2 else None
    ),
    "ranges only at first": lambda request: request.send(ranges=not request.is_for_values),
    "mirrors with their own tags": lambda request: request.send(ETag=f'"{request.number}"'),
}


@pytest.mark.parametrize("answer", ODD_SERVERS.values(), ids=ODD_SERVERS)
def test_odd_servers(server, model, answer):
    server.answer = answer
    assert_same(graphser.load(server.url), model)


def test_a_server_that_always_compresses(server):
    model = nn.Linear(30, 30)
    packed = gzip.compress(graphser.dumps(model))
    server.answer = lambda request: request.send(packed, ranges=False, Content_Encoding="gzip")
    assert_same(graphser.load(server.url), model)


def test_an_empty_object_is_called_empty(server):
    server.data = b""
    with pytest.raises(graphser.FormatError, match="empty"):
        graphser.load(server.url)


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("target", "sent"),
    [
        ("/epoch%3d3/../n%7Et.gser?type=a%2Fb&sig=a%2fb%2B+c%3D&name*=UTF-8''a::b", None),
        ("/my net.gser?a b=100%&sig=%2F", "/my%20net.gser?a%20b=100%25&sig=%2F"),
    ],
)
def test_a_url_is_sent_byte_for_byte(server, model, target, sent, redirected):
    def answer(request):
        if request.path == "/net.gser":
            return request.reply(302, Location=server.origin + target)
        return request.send() if request.path == (sent or target) else request.reply(403)

    server.answer = answer
    assert_same(graphser.load(server.url if redirected else server.origin + target), model)


def test_a_name_outside_ascii_is_quoted(server):
    graphser.inspect(f"{server.origin}/größe.gser")
    assert server.requests[0][0] == "/gr%C3%B6%C3%9Fe.gser"


@pytest.mark.parametrize("given", ["directly", "by protocol", "configured"])
def test_the_users_options_win(server, monkeypatch, given):
    seen = []

    async def note(request, send):
        seen.append((request.session.timeout.total, request.headers["Token"], request.url.raw_query_string))
        return await send(request)

    client = {"timeout": aiohttp.ClientTimeout(total=77), "middlewares": [note]}
    options = {"headers": {"Token": "t"}, "encoded": False, "client_kwargs": client}
    if given == "configured":
        monkeypatch.setitem(fsspec.config.conf, "https", options)
    passed = {"directly": options, "by protocol": {"http": options}, "configured": None}[given]
    graphser.inspect(f"{server.url}?a=%7E", storage_options=passed)
    assert seen == [(77, "t", "a=~")] * 2


def test_the_users_own_session_is_used(server):
    async def get_client(**kwargs):
        return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=77), headers={"Own": "1"}, **kwargs)

    server.answer = lambda request: request.send() if "Own" in request.headers else request.reply(403)
    assert graphser.inspect(server.url, storage_options={"get_client": get_client}).nodes


REFUSALS = {
    "a status": lambda request: request.send_error(403, urllib.parse.unquote(request.path)),
    "a circle": lambda request: request.reply(302, Location="/other?a='b c'&token=hunter2"),
    "a bad redirect": lambda request: request.reply(302, Location="ftp:other?a b&token=hunter2"),
    "an echo": lambda request: request.wfile.write(request.path.rpartition("=")[2].encode() + b"\r\n\r\n"),
    "no answer": drop,
    "another file": lambda request: request.send(b"<html>"),
}


@pytest.mark.parametrize("answer", REFUSALS.values(), ids=REFUSALS)
def test_no_part_of_a_query_is_in_an_error(server, answer):
    server.answer = answer
    url = f"{server.origin}/my net.gser?name=UTF-8''a \"b\"&to=me@home&sig=swordfish"
    with pytest.raises(graphser.FormatError, match="/my net.gser'") as caught:
        graphser.load(url)
    assert not re.search("UTF-8|home&|swordfish|hunter2", "".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize(
    ("answered", "has_tags", "width"), [(1, True, 2000), (3, True, 2000), (3, False, 2000), (2, False, 9)]
)
def test_a_replaced_object_is_not_called_damaged(server, answered, has_tags, width):
    torch.manual_seed(1)  # the served model may have been drawn with the tests' usual seed
    newer = graphser.dumps(nn.Linear(1500, width), metadata={"epoch": 2})

    def answer(request):
        is_new = request.number > answered
        request.send(newer if is_new else None, **({"ETag": f'"{is_new}"'} if has_tags else {}))

    server.answer = answer
    with pytest.raises(graphser.FormatError, match="net.gser' has been replaced"):
        graphser.load(server.url)


def test_an_object_replaced_by_a_far_smaller_one(server):
    server.answer = lambda request: request.send(b"gone" if request.number > 1 else None)
    with pytest.raises(graphser.FormatError, match="has been replaced"):
        graphser.load(server.url)


def test_the_end_of_a_line_is_no_part_of_a_url(server):
    graphser.inspect(f"{server.url}\r\n")
    assert {path for path, _wanted in server.requests} == {"/net.gser"}


def test_a_failure_does_not_wait_for_the_other_ranges_of_a_driver(server):
    outwaited = []

    def answer(request):
        if request.is_for_values and request.wanted.start > CHUNK:
            server.hold_until(3)
            outwaited.append(not server.finished.wait(PATIENCE / 2))
        elif request.is_for_values and len(request.wanted) > CHUNK // 2:
            server.hold_until(3)
            request.reply(403)
        else:
            request.send(ETag='"1"')

    server.answer = answer
    options = {"endpoint_url": server.origin, "anon": True, "client_kwargs": {"region_name": "us-east-1"}}
    with pytest.raises(graphser.FormatError, match="PermissionError"):
        graphser.load("s3://bucket/net.gser", storage_options=options)
    assert not outwaited


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_two_versions_of_a_file_without_checksums_are_not_mixed(server, header):
    older, newer = (safetensors.torch.save({"w": torch.full([CHUNK // 2], n)}) for n in (1.0, 2.0))

    def answer(request):
        is_new = request.wanted.start > CHUNK
        request.send(newer if is_new else older, **{header: is_new})

    server.answer = answer
    with pytest.raises(graphser.FormatError, match="has been replaced"):
        graphser.state_dict(server.url)


@pytest.fixture
def hub(monkeypatch):
    """The files that reach a mock of the Hugging Face Hub."""
    uploaded = {}

    def upload_file(_api, *, path_or_fileobj, path_in_repo, **_others):
        uploaded[path_in_repo] = Path(path_or_fileobj).read_bytes()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "_repo_and_revision_exist", lambda *_: (True, None))
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_file", upload_file)
    return uploaded


def test_a_save_to_the_hub(hub, model):
    graphser.save(model, "hf://me/models/net.gser")
    assert hub == {"net.gser": graphser.dumps(model)}


def test_a_load_from_the_hub_fetches_side_by_side(hub, model, monkeypatch):
    data, together = graphser.dumps(model), threading.Barrier(3, timeout=PATIENCE)

    def fetch_range(_file, start, end):
        if end - start > CHUNK // 2:
            together.wait()
        return data[start:end]

    monkeypatch.setattr(huggingface_hub.HfFileSystem, "info", lambda *_, **__: {"size": len(data)})
    monkeypatch.setattr(huggingface_hub.HfFileSystemFile, "_fetch_range", fetch_range)
    assert_same(graphser.load("hf://me/models/net.gser"), model)


def test_a_failed_save_to_the_hub_uploads_nothing(hub, model, monkeypatch, tmp_path):
    def interrupted(graph, file, **how):
        file.write(bytes(2 * CHUNK))
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "write", interrupted)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        graphser.save(model, "hf://me/models/net.gser")
    gc.collect()
    assert not hub and not os.listdir(tmp_path)
