"""The docs' examples run, their commands parse, and they name every setting and request field."""

import re
import shlex
import sys
from functools import partial
from itertools import takewhile
from pathlib import Path

import pytest

import moray
from moray.actors.cluster.connection import connect
from moray.api.anthropic.schema import MessagesBody
from moray.api.openai.responses.schema import ResponsesBody
from moray.api.openai.schema import ChatBody, CompletionBody
from moray.cli.flags import parse, read_config
from moray.cli.main import build_parser
from moray.config.autoscaling import AutoscalingConfig
from moray.config.engine import EngineConfig
from moray.config.eplb import EplbConfig
from moray.config.serve import ServeConfig
from moray.config.spelling import flag
from tests.isolated import GRANITE

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {page.name: page.read_text() for page in FILES}
URL = "http://127.0.0.1:8000"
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
        subcommand = list(takewhile(lambda word: word.isalnum() and word.islower(), words))
        parser = build_parser()
        while subcommand and parser._subparsers:
            parser = parser._subparsers._group_actions[0].choices[subcommand.pop(0)]
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= set(parser._option_string_actions)
        return
    arguments = parse(build_parser(), [word for word in words if word != "--help"])
    if "other_flags" in arguments and not arguments.config and "--help" not in words:
        read_config(arguments, ServeConfig)


@pytest.mark.parametrize(("info", "words"), list(commands("lm_eval")))
def test_an_lm_eval_command_parses(info, words, monkeypatch):
    from lm_eval._cli import HarnessCLI

    monkeypatch.setattr(sys, "argv", ["lm_eval", *words])
    assert HarnessCLI().parse_args().model.startswith("local-")


def examples(*, with_server):
    return [
        pytest.param(text, id=name)
        for name, info, text in BLOCKS
        if info == ["python"] and (URL in text) == with_server
    ]


def run_example(text):
    exec(compile(text, "<example>", "exec"), {"__name__": "__main__"})


@pytest.fixture(scope="module")
def one_ray():
    """`moray.LLM` uses a Ray that is already there, so the examples share this one."""
    with connect(EngineConfig(model="none")):
        yield


@pytest.mark.parametrize("text", examples(with_server=True))
def test_a_client_example_runs(text, server, capsys):
    run_example(text.replace(GRANITE, server.model).replace(URL, server.url))
    assert capsys.readouterr().out


@pytest.mark.parametrize("text", examples(with_server=False))
def test_an_offline_example_runs(text, tiny, one_ray, capsys, monkeypatch):
    assert "://" not in text, f"an example that talks to a server must use {URL}"
    monkeypatch.setattr(moray, "LLM", partial(moray.LLM, device="cpu", kv_cache_memory_bytes=1 << 24))
    run_example(text.replace(GRANITE, str(tiny())))
    assert capsys.readouterr().out


def test_the_config_file_parses(tmp_path):
    [text] = [text for name, info, text in BLOCKS if (name, info) == ("configuration.md", ["yaml"])]
    path = tmp_path / "moray.yaml"
    path.write_text(text)
    assert read_config(parse(build_parser(), ["serve", "--config", str(path)]), ServeConfig).model == GRANITE


def test_every_setting_is_documented():
    page = PAGES["configuration.md"]
    assert [name for name in ServeConfig.model_fields if name != "model" and f"{flag(name)[2:]}`" not in page] == []
    for group in (EplbConfig, AutoscalingConfig):
        assert [name for name in group.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize("body", [CompletionBody, ChatBody, ResponsesBody, MessagesBody])
def test_every_request_field_is_documented(body):
    pages = PAGES["api.md"] + PAGES["protocols.md"]
    assert [name for name in [*body.model_fields, *body.unsupported] if f"`{name}`" not in pages] == []


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", FILES, ids=PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in PAGES["README.md"]] == []


@pytest.mark.parametrize("page", FILES, ids=PAGES)
def test_the_files_that_a_page_names_exist(page):
    """A path is one that begins with a folder of the repository or of the package, or that names a source file."""
    bases = [ROOT, ROOT / "src/moray"]
    folders = {path.name for base in bases for path in base.iterdir() if path.is_dir()} - {".venv", ".cache"}
    bases += (ROOT / "src/moray").glob("*/")  # a section about one package may leave its name out
    written_by_the_reader = {"deploy/ray/secrets.env"}
    missing = []
    for found in re.findall(r"(?<![\w/.~-])[\w.-]+/[\w./*-]*", page.read_text()):
        path = found.rstrip(".")
        is_placeholder = re.search(r"\b(NAME|FILE)\b", path)
        if path.startswith("..") or path in written_by_the_reader or is_placeholder:
            continue
        is_ours = path.partition("/")[0] in folders or path.endswith((".py", ".cu", ".cuh"))
        if is_ours and not any(any(base.glob(path)) for base in bases):
            missing.append(path)
    assert missing == []
