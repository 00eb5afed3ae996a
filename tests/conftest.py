import pytest
import torch

torch.set_num_threads(1)

# The environment of the lowest versions lacks these: their releases that the tests use need newer libraries.
_MAY_BE_ABSENT = {"accelerate", "botorch", "diffusers", "peft", "tokenizers", "transformers"}


def pytest_addoption(parser):
    parser.addoption("--other-python", help="the interpreter to exchange files with")
    parser.addoption(
        "--skip-absent", action="store_true", help="skip tests of optional packages not installed"
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skipped_if_absent((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_absent((yield), collector)


def _skipped_if_absent(report, node):
    """Turn a failure to import an optional package, here or in a new process, into a skip that names it."""
    if report.failed and node.config.getoption("--skip-absent"):
        for package in sorted(_MAY_BE_ABSENT):
            if f"ModuleNotFoundError: No module named '{package}'" in report.longreprtext:
                report.outcome = "skipped"
                report.longrepr = str(node.path), 1, f"{package} is not installed"
    return report
