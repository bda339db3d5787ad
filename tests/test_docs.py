"""Every command in the docs parses, and the docs name every setting and request field."""

import ast
import re
import shlex
import sys
from itertools import takewhile
from pathlib import Path

import pytest

from moray.api.openai.schema import ChatBody, CompletionBody
from moray.cli.flags import parse, read_config
from moray.cli.main import build_parser
from moray.config.base import flag
from moray.config.serve import ServeConfig

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCKS = [
    (name, info.split(), text)
    for name, page in PAGES.items()
    for info, text in re.findall(r"(?ms)^ *```([^\n]*)\n(.*?)^ *```", page)
]


def commands(program):
    """From code blocks, and from code in a sentence if it has a flag."""
    lines = [(name, info, line) for name, info, text in BLOCKS for line in text.replace("\\\n", " ").splitlines()]
    for name, page in PAGES.items():
        spans = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", page))
        lines += [(name, ["inline"], " ".join(span.split())) for span in spans if " -" in span]
    for name, info, line in lines:
        if found := re.match(rf"\s*(?:\$ )?(?:\w+=\S+ +)*(?:\S*/)?{program} +([a-z-].*)", line):
            words = takewhile(lambda word: word[:1] not in ("|", "&", ">", ";"), shlex.split(found[1], comments=True))
            yield pytest.param(info, list(words), id=f"{name}: {found[1][:50]}")


@pytest.mark.parametrize(("info", "words"), list(commands("moray")))
def test_a_moray_command_parses(info, words):
    if "inline" in info:  # a sentence may leave out what the command needs, but its flags must exist
        subcommand = list(takewhile(lambda word: word.isalpha() and word.islower(), words))
        parser = build_parser()
        while subcommand and parser._subparsers:
            parser = parser._subparsers._group_actions[0].choices[subcommand.pop(0)]
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= set(parser._option_string_actions)
        return
    arguments = parse(build_parser(), [word for word in words if word != "--help"])
    if words[0] == "serve" and not arguments.config and "--help" not in words:
        read_config(arguments, ServeConfig)


@pytest.mark.parametrize(("info", "words"), list(commands("lm_eval")))
def test_an_lm_eval_command_parses(info, words, monkeypatch):
    from lm_eval._cli import HarnessCLI

    monkeypatch.setattr(sys, "argv", ["lm_eval", *words])
    assert HarnessCLI().parse_args().model.startswith("local-")


def test_the_python_examples_and_the_config_file_parse(tmp_path):
    for name, info, text in BLOCKS:
        if info == ["python"]:
            ast.parse(text)
        elif (name, info) == ("configuration.md", ["yaml"]):
            (path := tmp_path / "moray.yaml").write_text(text)
            read_config(parse(build_parser(), ["serve", "--config", str(path)]), ServeConfig)


def test_every_setting_is_documented():
    page = PAGES["configuration.md"]
    assert [name for name in ServeConfig.model_fields if name != "model" and f"{flag(name)[2:]}`" not in page] == []


def test_every_request_field_is_documented():
    assert [
        name for name in ChatBody.model_fields | CompletionBody.model_fields if f"`{name}`" not in PAGES["api.md"]
    ] == []
