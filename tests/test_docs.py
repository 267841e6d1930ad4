"""The manual's examples print what it says they do."""

import doctest
import re
import shlex

import pytest

import factorgraphs as fg
from factorgraphs.cli import main
from tests.shared import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if f"```{language}" in p.read_text("utf-8")], ids=lambda p: p.name
    )


@pages_with("pycon")
def test_python_examples(page):
    results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert results.attempted
    assert not results.failed


@pages_with("console")
def test_command_examples(page, capsys):
    for block in re.findall(r"```console\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for example in block.split("$ factorgraphs ")[1:]:
            command, _, printed = example.partition("\n")
            assert main(shlex.split(command)) == 0
            assert capsys.readouterr().out == printed


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w/.]+\.md)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_the_version_is_stated_alike():
    assert f'version = "{fg.__version__}"' in (ROOT / "pyproject.toml").read_text()
