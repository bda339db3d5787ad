"""Jinja as transformers sets it up for chat templates, with limits on the size of the text and on the time it takes.

The template is the operator's, but how often it loops and how much it writes is up to the client.
"""

import io
import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_center, do_indent, make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from moray.errors import RequestError
from moray.frontend import limits, long_text
from moray.frontend.cancellation import check_cancelled

CHECK_SECONDS = 0.005
NOT_ASCII = re.compile(r"[^\x00-\x7e\ud800-\udfff]+")
"""Less the surrogates, which stand for control tokens."""


class RenderBudget:
    """What one rendering may still spend."""

    def __init__(self, characters: int, param: str, *, bulky: bool) -> None:
        """`param` is the field to blame. `bulky` says that there is too much data to turn into JSON in one call."""
        self.bulky = bulky
        self.written = 0
        """Characters in the output, and in the buffers of the macros that are running."""
        self._characters = characters
        self._param = param
        self._deadline = time.thread_time() + limits.RENDER_SECONDS
        self._next_check = 0.0

    def check_size(self, size: int) -> None:
        if size > self._characters:
            raise RequestError(f"would make a prompt of over {self._characters} characters, the limit", self._param)

    def check_time(self) -> None:
        if (now := time.monotonic()) < self._next_check:  # the thread's own clock is too slow to read each time
            return
        self._next_check = now + CHECK_SECONDS
        check_cancelled()
        if time.thread_time() > self._deadline:
            problem = f"would take the chat template over {limits.RENDER_SECONDS} seconds of CPU time, the limit"
            raise RequestError(problem, self._param)


_budget: ContextVar[RenderBudget] = ContextVar("budget")


def render(template: Template, variables: Mapping[str, Any], budget: RenderBudget) -> str:
    token = _budget.set(budget)
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


class TemplateSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def __init__(self) -> None:
        # Unoptimized, or filters would run while a template compiles, when there is no budget.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters |= {"tojson": _to_json, "join": _join, "replace": _replace, "indent": _indent, "center": _center}
        self.filters |= {"_step": _step, "_sized": _sized, "_write": _write}
        self.globals |= {"raise_exception": _raise, "strftime_now": _now, "namespace": _namespace, "dict": _dict}

    def compile_bounded(self, tree: nodes.Template) -> Template:
        return self.from_string(_AddChecks().visit(tree).set_environment(self))

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja would rewrite the traceback, which nobody sees, and leave the request's values in a cycle."""
        raise

    def concat(self, parts: Iterable[str]) -> str:
        """Jinja ends a macro, a block or the template with this. Its result counts again where it is written."""
        parts = list(parts)
        size, budget = sum(map(len, parts)), _budget.get()
        budget.check_size(size)
        budget.written -= size
        return long_text.join(parts)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        size = 0
        if operator == "+":
            if isinstance(left, str | list) and isinstance(right, str | list):
                size = len(left) + len(right)
        elif operator == "*":
            sequence, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(sequence, Sized) and isinstance(times, int):
                size = len(sequence) * times
        elif isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            size = (left.bit_length() * max(right, 0)) ** 2  # a power's time grows faster than its digits
        _budget.get().check_size(size)
        if size > long_text.SLICE and type(left) is type(right) is str:  # not Markup, whose + escapes
            return long_text.join([left, right])
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.check_time()
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and args:
            if function.__name__ == "join":
                args = (list(args[0]),)
            budget.check_size(_size_after(text, function.__name__, *args))
        return super().call(context, function, *args, **kwargs)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """`select` and its kin loop by themselves."""
        _budget.get().check_time()
        return super().call_test(*args, **kwargs)


class _GenerationTag(Extension):
    """{% generation %} marks an assistant's text for training. Here it only passes its body on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def filtered(value: nodes.Expr, name: str, *arguments: str) -> nodes.Filter:
    return nodes.Filter(value, name, [nodes.Const(text) for text in arguments], [], None, None, lineno=value.lineno)


class _AddChecks(NodeTransformer):
    """Jinja has no hook for a turn of a loop, for `~` or for output."""

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        test = node.test
        if isinstance(test, nodes.Expr):
            node.test = filtered(test, "_step")
        node.body.insert(
            0, nodes.ExprStmt(filtered(nodes.Const(None, lineno=node.lineno), "_step"), lineno=node.lineno)
        )
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        self.generic_visit(node)
        return filtered(node, "_sized")

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        self.generic_visit(node)
        node.nodes = [filtered(child, "_write") for child in node.nodes]
        return node


@pass_context  # which keeps Jinja from working it out once, while compiling
def _step(context: Context, value: Any) -> Any:
    _budget.get().check_time()
    return value


@pass_context
def _sized(context: Context, text: str) -> str:
    _budget.get().check_size(len(text))
    return text


@pass_context
def _write(context: Context, value: Any) -> str:
    text, budget = str(value), _budget.get()
    budget.written += len(text)
    budget.check_size(budget.written)
    return text


def _size_after(text: str, method: str, first: Any, second: Any = "", *_: Any) -> int:
    """For the methods of a string whose result can be far larger than what they are given. 0 for the others."""
    if method == "join":
        return len(text) * (len(first) - 1) + sum(map(len, first))
    if method == "replace":
        return len(text) + text.count(first) * (len(second) - len(first))
    if method == "expandtabs":
        return len(text) + text.count("\t") * int(first)
    return int(first) if method in ("center", "ljust", "rjust", "zfill") else 0


@pass_context
def _join(context: Context, value: Iterable[Any], d: Any = "", attribute: str | int | None = None) -> str:
    items = value if attribute is None else map(make_attrgetter(context.environment, attribute), value)
    texts = [str(item) for item in items]
    _budget.get().check_size(_size_after(str(d), "join", texts))
    return long_text.join(texts, str(d))


def _replace(text: Any, old: Any, new: Any, count: int = -1) -> str:
    _budget.get().check_size(_size_after(str(text), "replace", str(old), str(new)))
    return str(text).replace(str(old), str(new), count)


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    each_line = len(width) if isinstance(width, str) else width
    _budget.get().check_size(len(text) + (len(text.splitlines()) + 1) * each_line)
    return do_indent(text, width, first, blank)


def _center(text: str, width: int = 80) -> str:
    _budget.get().check_size(width)
    return do_center(text, width)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it escapes no HTML. Indenting multiplies the size by the depth, so that goes bit by bit."""
    budget = _budget.get()
    if isinstance(indent, int):
        budget.check_size(indent)
    # If the encoder is stopped, its check for cycles would leave the value to the garbage collector.
    encoder = json.JSONEncoder(
        ensure_ascii=False, check_circular=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    in_one_call = indent is None and separators is None and not budget.bulky
    done, text, size = [], io.StringIO(), 0
    for part in [encoder.encode(value)] if in_one_call else encoder.iterencode(value):
        size += text.write(NOT_ASCII.sub(_escaped, part) if ensure_ascii else part)
        budget.check_size(size)
        budget.check_time()
        if text.tell() > long_text.SLICE:
            done.append(text.getvalue())
            text = io.StringIO()
    return long_text.join([*done, text.getvalue()])


def _escaped(match: re.Match[str]) -> str:
    return json.dumps(match[0])[1:-1]


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _PublicNamespace(Namespace):
    """A name such as __html__ would let a template pass it off as an object of another kind."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}, which starts with an underscore")
        super().__setitem__(name, value)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


class _DictMaker:
    """What a template may do with `dict`. The class itself would lead out of the sandbox's rules."""

    fromkeys: Callable[..., dict[Any, Any]] = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


_dict = _DictMaker()
