"""Flags and the config file, both generated from the settings classes."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic.fields import FieldInfo

from moray.config.base import SHORT, flag, kinds, refusal
from moray.config.engine import EngineConfig
from moray.config.vllm import LACKING
from moray.errors import MorayError

Config = TypeVar("Config", bound=EngineConfig)
PREFIX = "setting:"  # keeps the settings apart from a command's own options in the namespace


def add_flags(parser: argparse.ArgumentParser, cls: type[EngineConfig]) -> None:
    """Give `parser` the MODEL argument, --config, and a flag for each field of `cls`."""
    parser.allow_abbrev = False  # an abbreviation would stop working when a flag is added
    parser.add_argument("model", nargs="?", metavar="MODEL", help=cls.model_fields["model"].description)
    parser.add_argument("--model", dest=PREFIX + "model", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags override it.")
    for name, field in cls.model_fields.items():
        if name != "model":
            _add_flag(parser, name, field)
        if group := cls.groups().get(name):
            for key, inner in group.model_fields.items():
                _add_flag(parser, f"{name}.{key}", inner)


def _add_flag(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    options = [kind for kind in kinds(field.annotation) if kind is not type(None)]
    text = field.description or ""
    keywords: dict[str, Any]
    if all(kind is bool or isinstance(kind, bool) for kind in options):
        keywords = {"action": argparse.BooleanOptionalAction}
        if "." in name:  # vLLM gives dotted keys a value
            keywords = {"nargs": "?", "metavar": "BOOL", "const": True}
        text += " On by default." if field.default else ""
    else:
        keywords = {"metavar": _placeholder(options), "nargs": "+" if list in options else None}
        if isinstance(field.default, str | int | float) and "Default" not in text:
            text += f" Default: {field.default}."
    names = [flag(name), *(f"-{short}" for short, long in SHORT.items() if long == name)]
    parser.add_argument(*names, dest=PREFIX + name, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **keywords)


def _placeholder(options: list[Any]) -> str:
    if not any(isinstance(kind, type) for kind in options):
        return "{" + ",".join(map(str, options)) + "}"
    if options[0] is dict or hasattr(options[0], "model_fields"):
        return "JSON"
    return {int: "N", float: "X"}.get(options[0], "TEXT")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse a command line. An unknown flag ends the program with one line that says what to write instead."""
    args = [_dashed(arg) for arg in (sys.argv[1:] if argv is None else argv)]
    namespace, extra = parser.parse_known_args(args)
    if extra:
        known = list(_flags(parser, args))
        unknown = [arg.partition("=")[0] for arg in extra if arg.startswith("-")]
        problems = [refusal(_vllm_long(name), known) for name in unknown]
        message = "; ".join(problems) or f"unexpected argument {extra[0]}"
        parser.exit(2, f"{parser.prog}: error: {message}\n")
    return namespace


def _vllm_long(name: str) -> str:
    """vLLM's short flags by their long names, and a dotted key by its group if we lack the whole group."""
    short = {"-pp": "--pipeline-parallel-size", "-cc": "--compilation-config", "-dpl": "--data-parallel-size-local"}
    group = name.partition(".")[0]
    group = short.get(group, group)
    return group if group.removeprefix("--") in LACKING else name


def _dashed(arg: str) -> str:
    """`--max_model_len=a_b` becomes `--max-model-len=a_b`, since vLLM takes both spellings."""
    name, equals, value = arg.partition("=")
    return name.replace("_", "-") + equals + value if arg.startswith("--") else arg


def _flags(parser: argparse.ArgumentParser, args: list[str]) -> Iterator[str]:
    """Those of the parser, and of the subcommand that `args` name."""
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            commands = [arg for arg in args if arg in action.choices]
            if commands:
                yield from _flags(action.choices[commands[0]], args)


def read_config(namespace: argparse.Namespace, cls: type[Config]) -> Config:
    """The settings from the config file, overridden by the flags."""
    given = {key.removeprefix(PREFIX): value for key, value in vars(namespace).items() if key.startswith(PREFIX)}
    if namespace.model is not None and given.setdefault("model", namespace.model) != namespace.model:
        raise MorayError(f"the model is given twice: {namespace.model} and {given['model']}")
    for name, value in given.items():  # vLLM takes some lists as JSON
        if isinstance(value, list) and len(value) == 1 and value[0].startswith("["):
            with suppress(ValueError):
                given[name] = json.loads(value[0])
    saved = _read_file(Path(namespace.config).expanduser(), cls) if namespace.config is not None else {}
    if "model" not in given and "model" not in saved:
        raise MorayError("name a model: a Hub id or a folder, as an argument or as `model` in the config file")
    dotted = {name: value for name, value in given.items() if "." in name}
    return cls.parse(saved, {name: value for name, value in given.items() if name not in dotted}, dotted)


def _read_file(path: Path, cls: type[EngineConfig]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # as bytes, so that YAML finds the encoding by the byte-order mark
            root = yaml.compose(file, yaml.SafeLoader)
        values = {} if root is None else _plain(root)
        if not isinstance(values, dict | None):
            raise MorayError("expected lines of the form `key: value`")
        return {name: value for name, value in cls.flatten(values or {}).items() if value is not None}
    except OSError as error:
        raise MorayError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise MorayError(
            f"{path} is not valid YAML: {error.reason} at position {error.position}; save it as plain text in UTF-8"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise MorayError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except MorayError as error:
        raise MorayError(f"{path}: {error}") from None


def _plain(node: yaml.Node, typed: bool = False) -> Any:
    """Scalars stay text, for each field to read by its own type: to YAML, the revision 0123456 is an octal number."""
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, typed) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        guess = typed or node.tag.endswith(":null")
        return yaml.constructor.SafeConstructor().construct_object(node) if guess else node.value
    values = {}
    for key, value in node.value:
        name = str(key.value)
        if name in values:
            raise MorayError(f"line {key.start_mark.line + 1} gives {name} a second time")
        values[name] = _plain(value, typed or name.endswith("kwargs"))  # free-form values have no field to read them
    return values
