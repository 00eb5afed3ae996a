"""Every example in the docs runs, every link leads somewhere, and the reference lists all that is public."""

import argparse
import functools
import http.server
import multiprocessing
import os
import re
import runpy
import threading

import boto3
import pages
import pytest
from helpers import ROOT, python
from moto.server import ThreadedMotoServer

import graphser
from graphser import cli

REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# The pages' addresses. The first stands for the page's folder, and the second for an empty bucket.
WEB_FOLDER = "https://example.com/models/"
BUCKET = "my-bucket"

# Each page gets a process of its own, forked from one that has done the slow imports once.
SLOW_IMPORTS = ["torch", "torch._dynamo", "gpytorch", "botorch", "matplotlib.figure", "s3fs"]


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def environment():
    """Point S3's drivers at a local server, with no profile, proxy or metadata service to ask."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        server.stop()


@pytest.fixture(scope="module")
def bucket(environment):
    return boto3.Session().resource("s3").create_bucket(Bucket=BUCKET)


@pytest.fixture
def run_page(tmp_path, environment, bucket):
    """Give a function that runs a page's examples, and returns the log if they fail."""
    folder = tmp_path / "folder"
    folder.mkdir()
    bucket.objects.delete()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)

    def run(markdown):
        markdown = markdown.replace(WEB_FOLDER, f"http://127.0.0.1:{server.server_port}/")
        log = tmp_path / "log.txt"
        process = context.Process(target=pages.run, args=(markdown, folder, environment, log))
        process.start()
        process.join(timeout=900)
        process.kill()
        return None if process.exitcode == 0 else f"status {process.exitcode}\n{read(log)}"

    yield run
    server.shutdown()
    server.server_close()


@each_page
def test_the_examples_run(page, run_page):
    if failure := run_page(read(page)):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("Text.\n\n- An item.\n\n  ```python\n  missing\n  ```", 'page.py", line 6'),
        ("```python\nprint(3, 0.5)\n```\n\n```text\n4 0.5\n```", "but the output is\n3 0.5"),
        ("```console\n$ graphser inspect missing.gser\n```", "`graphser inspect missing.gser` failed"),
        ("```console\n$ graphser verify missing.gser\nmissing.gser: ok\n```", "the page shows"),
        ("```python\nimport sys\nsys.audit('socket.getaddrinfo', 'far.invalid')\n```", "may not use"),
        ("```py\nmissing\n```", "unknown language"),
    ],
)
def test_a_wrong_example_fails(markdown, complaint, run_page):
    assert complaint in run_page(markdown)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def without_blocks(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


@each_page
def test_the_links_work_on_a_git_host(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_blocks(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: graphser\.([\w.]+)", read(REFERENCE / "api.md"), re.MULTILINE)
    public = [*graphser.__all__, *(f"distributed.{name}" for name in graphser.distributed.__all__)]
    assert set(public) - set(listed) == set()


def flags_by_command(parser):
    """Return the flags of each command under a parser, by a name such as "graphser repo list"."""
    found = {}
    flags = set()
    for action in parser._actions:
        flags.update(action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                found |= flags_by_command(subparser)
    return found | {parser.prog: flags - {"-h", "--help"}}


def test_the_commands_page_lists_every_command_and_flag():
    listed = {}
    for section in re.split(r"^#+ ", without_blocks(REFERENCE / "commands.md"), flags=re.MULTILINE):
        if heading := re.match(r"`(graphser.*)`", section):
            first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
            listed[heading[1]] = set(re.findall(r"`(--?[a-z-]+)", first_cells))
    assert listed == flags_by_command(cli._parser())


def test_the_demo():
    output = python(ROOT / "examples" / "demo.py").stdout
    assert output.count(": yes") == 5 and ": NO" not in output


def test_bayesian_optimisation_resumes_with_the_same_candidates(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for the process that is killed
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "bayesian_optimisation.py"), run_name="__main__")
    output = capfd.readouterr().out
    killed, resumed, undisturbed = (
        re.findall(r"round \d: .*", part) for part in re.split("Resumed in|never stopped", output)
    )
    assert killed[-1] == resumed[0] and killed[:-1] + resumed == undisturbed
    assert "The same candidates: yes" in output and re.search(r"kernel +RBF\(lengthscale=\[", output)
