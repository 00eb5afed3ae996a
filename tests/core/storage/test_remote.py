"""URLs, against an S3 server and an HTTP server that these tests start on loopback."""

import contextlib
import http.server
import io
import os
import re
import sys
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from helpers import assert_same, run_code
from moto.server import ThreadedMotoServer
from torch import nn

import graphser
from graphser import cli
from graphser._core import open_graph
from graphser._core.storage import remote, writer


@pytest.fixture(scope="module", autouse=True)
def isolated():
    """Nothing may be looked up outside: no metadata service, profile or proxy."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture(scope="module")
def s3(isolated):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "dummy-key",
        "secret": "dummy-secret",
        "client_kwargs": {"region_name": "eu-west-1"},
        "default_block_size": 5 << 20,
    }
    fsspec.filesystem("s3", **options).mkdir("models")
    yield options
    server.stop()


class Handler(http.server.BaseHTTPRequestHandler):
    """The first part of the path says how the server behaves."""

    def do_GET(self):
        style, data = self.path.split("/")[1], self.server.data
        wanted = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if style == "ranges" else None
        )
        if style.isdigit():
            return self.send_error(int(style))
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        if style != "sizeless":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(1500, 2000), nn.BatchNorm1d(2000))  # 12 MB, so several chunks and parts


@pytest.fixture
def web(model):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.sent, server.host = graphser.dumps(model), 0, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_s3_round_trip_and_a_header_only_inspect(s3, model, monkeypatch):
    url = "s3://models/nets/net.gser"
    graphser.save(model, url, metadata={"epoch": 3}, storage_options=s3)
    assert fsspec.filesystem("s3", **s3).cat(url) == graphser.dumps(model, metadata={"epoch": 3})
    assert_same(graphser.load(url, storage_options=s3), model)

    fetched, fetch = [], sys.modules["s3fs.core"]._fetch_range
    monkeypatch.setattr(
        "s3fs.core._fetch_range", lambda *a, **k: fetched.append(fetch(*a, **k)) or fetched[-1]
    )
    graph = graphser.inspect(url, storage_options=s3)
    assert graph.metadata == {"epoch": 3}
    assert 0 < sum(map(len, fetched)) < 4096
    assert torch.equal(graph.param_values()["1"]["weight"], model[1].weight)
    assert sum(map(len, fetched)) < 50_000


@pytest.mark.parametrize("failure", [OSError("the disk is gone"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("url", ["s3://models/kept.gser", "memory://kept.gser"])
def test_a_failed_upload_leaves_the_old_object(s3, model, monkeypatch, url, failure):
    options, old, write = s3 if url.startswith("s3") else None, nn.Linear(2, 3), writer.write
    graphser.save(old, url, storage_options=options)

    def failing(graph, file, **how):
        write(graph, file, **how)  # so that parts are uploaded already
        raise failure

    monkeypatch.setattr(writer, "write", failing)
    with pytest.raises(graphser.SaveError if isinstance(failure, OSError) else KeyboardInterrupt):
        graphser.save(model, url, storage_options=options)
    assert_same(graphser.load(url, storage_options=options), old)
    assert fsspec.filesystem("s3", **s3).list_multipart_uploads("models") == []


def test_cached_listings_hide_no_change(s3):
    system, url = fsspec.filesystem("s3", **s3), "s3://models/listed/b.gser"
    graphser.save(nn.Linear(1, 1), "s3://models/listed/a.gser", storage_options=s3)
    assert len(system.ls("models/listed")) == 1
    graphser.save(nn.Linear(1, 1), url, storage_options=s3)
    assert len(system.ls("models/listed")) == 2
    fsspec.filesystem("s3", **s3, skip_instance_cache=True).pipe(url, graphser.dumps(nn.Linear(9, 9)))
    assert graphser.load(url, storage_options=s3).in_features == 9


def test_s3_ranges_are_fetched_side_by_side(s3, model, monkeypatch):
    url, fetch = "s3://models/wide.gser", sys.modules["s3fs.core"]._fetch_range
    graphser.save(model, url, storage_options=s3)
    together = threading.Barrier(3, timeout=30)

    def fetch_together(system, bucket, key, version, start, end, **others):
        if end - start > 1 << 20:
            together.wait()
        return fetch(system, bucket, key, version, start, end, **others)

    monkeypatch.setattr("s3fs.core._fetch_range", fetch_together)
    assert_same(graphser.load(url, storage_options=s3), model)


@pytest.mark.parametrize("url", ["s3://models/moving.gser", "memory://moving.gser"])
def test_an_object_that_is_replaced_after_its_header_was_read(s3, url):
    options = s3 if url.startswith("s3") else None
    graphser.save(nn.Linear(30, 30), url, storage_options=options)
    graph = graphser.inspect(url, storage_options=options)
    graphser.save(nn.Linear(30, 30), url, storage_options=options)
    with pytest.raises(graphser.FormatError, match="moving.gser' has been replaced"):
        graphser.load(graph)


def test_an_s3_object_that_is_replaced_while_it_is_open(s3):
    url = "s3://models/open.gser"
    graphser.save(nn.Linear(30, 30), url, storage_options=s3)
    with open_graph(url, s3) as graph:
        graphser.save(nn.Linear(30, 30), url, storage_options=s3)
        with pytest.raises(graphser.FormatError, match="open.gser' has been replaced"):
            graphser.load(graph)


def test_s3_errors_name_the_url(s3):
    with pytest.raises(graphser.FormatError, match="'s3://models/absent.gser': it does not exist"):
        graphser.load("s3://models/absent.gser", storage_options=s3)
    with pytest.raises(graphser.SaveError, match="'s3://no-bucket/net.gser'"):
        graphser.save(nn.Linear(1, 1), "s3://no-bucket/net.gser", storage_options=s3)
    with pytest.raises(graphser.FormatError, match="'s3://models/net.gser'") as caught:
        graphser.load("s3://someone:hunter2/swordfish@models/net.gser", storage_options=s3)
    assert not re.search("hunter2|swordfish", str(caught.value))


def test_the_commands_take_urls(s3, web, monkeypatch, capsys):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3)  # as FSSPEC_S3_* variables would
    source, target = f"http://{web.host}/ranges/net.gser?signature=swordfish", "s3://models/frozen.gser"
    assert cli.main(["convert", source, target, "--freeze"]) == 0
    assert cli.main(["verify", source, target]) == 0
    assert cli.main(["inspect", target]) == 0
    printed = capsys.readouterr().out
    assert printed.count(": ok") == 2 and "BatchNorm1d" in printed and "swordfish" not in printed
    assert not graphser.load(target, storage_options=s3)[0].weight.requires_grad


def test_an_upload_that_outlasts_the_script_is_finished(s3):
    """A host's name is looked up on a thread pool, and those close when the interpreter exits."""
    options = s3 | {"endpoint_url": s3["endpoint_url"].replace("127.0.0.1", "localhost")}
    code = f"""
        import graphser
        graph = graphser.inspect("s3://models/early.gser", storage_options={s3!r})
        graphser.save_async(graph, "s3://models/late.gser", storage_options={options!r})
    """
    graphser.save(nn.Linear(4, 5), "s3://models/early.gser", storage_options=s3)
    run_code(code, timeout=300)
    assert graphser.load("s3://models/late.gser", storage_options=s3).out_features == 5


@pytest.mark.parametrize("style", ["ranges", "plain", "sizeless"])
def test_http_servers_of_every_kind(web, model, style):
    assert_same(graphser.load(f"http://{web.host}/{style}/net.gser"), model)


def test_inspect_over_http_fetches_only_the_header(web):
    assert len(graphser.inspect(f"http://{web.host}/ranges/net.gser").nodes) == 3
    assert web.sent == 8 + int.from_bytes(web.data[:8], "little")


def test_damage_and_error_pages_are_detected(web):
    url = f"http://{web.host}/ranges/net.gser"
    with pytest.raises(graphser.RestoreError, match="local file"):
        graphser.load(url, mmap=True)
    web.data = web.data[:-100] + b"\1" + web.data[-99:]
    with pytest.raises(graphser.FormatError, match="net.gser.* is damaged"):
        graphser.load(url)
    web.data = b"<html>Please log in</html>"
    with pytest.raises(graphser.FormatError, match="HTML"):
        graphser.load(url)


@pytest.mark.parametrize("status", [403, 404])
def test_no_traceback_holds_credentials(web, status):
    url = f"http://someone:hunter2@{web.host}/{status}/net.gser?signature=swordfish"
    with pytest.raises(
        graphser.FormatError, match=f"'http://{web.host}/{status}/net.gser'.*{status}"
    ) as read:
        graphser.load(url)
    with pytest.raises(graphser.SaveError, match="does not support") as written:
        graphser.save(nn.Linear(1, 1), url)
    for caught in (read, written):
        assert not re.search("someone|hunter2|swordfish", "".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:p@ss@host:8080/a.gser?sig=1&b=2", "https://host:8080/a.gser"),
        ("https://token@host/a.gser", "https://host/a.gser"),
        ("simplecache::ftp://user:pass@host/a.gser", "simplecache::ftp://host/a.gser"),
        ("hf://org/model@main/a.gser", "hf://org/model@main/a.gser"),
        ("http://host:80/a@b.gser", "http://host:80/a@b.gser"),
        ("https://host/my a.gser?name=UTF-8''a b&sig=1", "https://host/my a.gser"),
        ("https://host?to=me@home&sig=1", "https://"),
        ("runs/me@home/what?.gser", "runs/me@home/what?.gser"),
    ],
)
def test_what_is_shown_of_a_location(url, shown):
    assert remote.without_credentials(url) == shown


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("http", "remote")])
def test_a_missing_package_names_the_extra(web, monkeypatch, protocol, extra):
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(graphser.FormatError, match=re.escape(f"pip install 'graphser[{extra}]'")):
        graphser.load(f"{protocol}://{web.host}/net.gser")


def test_an_unknown_protocol_is_named():
    with pytest.raises(graphser.FormatError, match="not known: s4"):
        graphser.load("s4://models/net.gser")


def test_a_file_url_is_a_path(tmp_path):
    model, url = nn.Linear(2, 3), f"file://{tmp_path}/net.gser"
    graphser.save(model, url)
    assert_same(graphser.load(url, mmap=True), model)
    assert os.listdir(tmp_path) == ["net.gser"]


@pytest.mark.parametrize("host", ["", "localhost"])
def test_a_file_url_is_decoded(tmp_path, host):
    model, path = nn.Linear(2, 3), tmp_path / "epoch=3 größe #1 100%25?::.gser"
    url = path.as_uri().replace("file://", f"file://{host}")
    graphser.save(model, url)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(graphser.load(url), model)


@pytest.mark.parametrize("path", ["a\0b", Path("a\0b"), "file:///a%00b"], ids=["str", "Path", "URL"])
@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (graphser.load, graphser.FormatError),
        (graphser.state_dict, graphser.FormatError),
        (lambda path: graphser.save({}, path), graphser.SaveError),
        (lambda path: graphser.save({}, io.BytesIO(), base=path), graphser.SaveError),
        (lambda path: graphser.save_async({}, path), graphser.SaveError),
    ],
    ids=["load", "state_dict", "save", "base", "save_async"],
)
def test_a_path_with_a_nul_is_refused(path, use, kind):
    with pytest.raises(kind, match="has a NUL") as caught:
        use(path)
    assert isinstance(caught.value, ValueError)


def test_a_url_that_names_a_folder_is_refused():
    with pytest.raises(graphser.SaveError, match="names a folder"):
        graphser.save({}, "memory://run/")
