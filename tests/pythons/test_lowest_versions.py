"""setup.cfg, the environment of the lowest versions and the docs name the same versions."""

import configparser
import re

from helpers import ROOT
from packaging.requirements import Requirement


def versions(lines):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {each.name: bound.version for each in requirements for bound in each.specifier}


def admitted():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [text for name, text in setup["options.extras_require"].items() if name != "test"]
    return versions("\n".join([setup["options"]["install_requires"], *extras]).splitlines())


def test_the_lowest_versions_are_tested():
    tested = versions((ROOT / "tests/pythons/oldest.txt").read_text().splitlines())
    assert {name: tested.get(name) for name in admitted()} == admitted()


def test_the_lowest_versions_are_documented():
    rows = re.findall(
        r"^\| `(\w+)` \| ([\d.]+) \|", (ROOT / "docs/reference/platforms.md").read_text(), re.MULTILINE
    )
    assert dict(rows) == admitted()
