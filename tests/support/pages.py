"""Runs the examples of a Markdown page as a reader would: top to bottom, as one script, in one folder.

CONTRIBUTING.md says what happens to each kind of block.
"""

import contextlib
import doctest
import io
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

# Any other language is refused, so that no example escapes the test as `py` or `pycon`.
NOT_RUN = {"", "text", "sh", "toml", "yaml", "json", "csv", "{eval-rst}"}


class Block(NamedTuple):
    language: str
    text: str
    line: int  # that of the opening fence
    output: str | None  # the `text` block that follows at once


def blocks(markdown):
    """List the fenced blocks of a page."""
    tokens = MarkdownIt().parse(markdown)
    found = []
    for token, following in zip(tokens, [*tokens[1:], None]):
        if token.type == "fence":
            has_output = following is not None and following.info == "text"
            output = following.content if has_output else None
            found.append(Block(token.info, token.content, token.map[0] + 1, output))
    return found


def run(markdown, folder, environment, log):
    """Run a page's blocks. This takes over the process, and sends all that it writes to the file `log`."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.addaudithook(refuse_other_hosts)

    found = blocks(markdown)
    main = _new_main_module(found, log.with_name("page.py"))
    for block in found:
        if _is_for_torchrun(block):
            _run_on_ranks(block)
        elif block.language == "python":
            _run_python(block, main)
        elif block.language == "console":
            _run_commands(block)
        else:
            assert block.language in NOT_RUN, f"line {block.line}: unknown language {block.language!r}"


def refuse_other_hosts(event, args):
    """Stop a look-up of, or a connection to, anything but this machine. It is an audit hook."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        raise RuntimeError(f"An example may not use the network, but this one asks for {host!r}.")


def _is_for_torchrun(block):
    return block.language == "python" and block.text.startswith("# torchrun ")


def _new_main_module(found, script):
    """Write the Python blocks to a script, each at its line of the page, and give that an empty `__main__`.

    graphser reads a lambda's source from the file, and a traceback's line numbers are then the page's.
    """
    source = ""
    for block in found:
        if block.language == "python" and not _is_for_torchrun(block):
            source += "\n" * (block.line - source.count("\n")) + block.text
    script.write_text(source, encoding="utf-8")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(script)
    sys.argv = [main.__file__]
    return main


def _run_python(block, main):
    code = compile("\n" * block.line + block.text, main.__file__, "exec")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, vars(main))
    if block.output is not None and "print(" in block.text:
        _compare(block, block.output, printed.getvalue())


def _run_on_ranks(block):
    *options, name = shlex.split(block.text.splitlines()[0].removeprefix("# torchrun "))
    Path(name).write_text(block.text, encoding="utf-8")
    on_a_free_local_port = ["--standalone", "--local-addr", "127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *on_a_free_local_port]
    subprocess.run([*torchrun, *options, name], check=True)


def _run_commands(block):
    from graphser import cli

    before, *sessions = re.split(r"^\$ ", block.text.replace("\\\n", ""), flags=re.MULTILINE)
    assert not before, f"line {block.line}: a console block starts with `$ `"
    for session in sessions:
        command, _, shown = session.partition("\n")
        program, *arguments = shlex.split(command, comments=True)
        assert program == "graphser", f"line {block.line}: {program} belongs in an `sh` block"
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), _without_script():
            status = cli.main(arguments)
        _compare(block, shown, printed.getvalue())
        has_succeeded = status == 0 or (arguments[0], status) == ("diff", 1)
        shows_output = shown.replace("...", "").strip()
        assert has_succeeded or shows_output, f"line {block.line}: `{command}` failed:\n{printed.getvalue()}"


@contextlib.contextmanager
def _without_script():
    """Hide the classes of the page's script, which a command in a process of its own would not have."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    yield
    sys.modules["__main__"] = main


def _compare(block, shown, printed):
    """Fail unless the output starts as the page shows it."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    matches = doctest.OutputChecker().check_output
    wanted = _masked(shown)
    got = _masked(printed)
    agree = matches(wanted, got, flags) or matches(f"{wanted} ...", got, flags)
    assert agree, f"line {block.line}: the page shows\n{shown}\nbut the output is\n{printed}"


def _masked(output):
    """Hide the fractions, which vary with random weights and with the versions of libraries."""
    return re.sub(r"-?\d+\.\d+(e[+-]\d+)?", "#", output)
