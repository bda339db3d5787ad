"""What a chat format consists of: its markers, its parser, its grammar, and its rules for the history."""

import json
from collections.abc import Container, Iterator, Mapping
from typing import Any, ClassVar

from moray.frontend.formats import think
from moray.frontend.formats.calls.form import JSON_HEAD, CallForm, ParameterForm
from moray.frontend.formats.calls.json_call import FENCE, read_call_of, read_json_call
from moray.frontend.formats.calls.python_call import read_python_call
from moray.frontend.formats.calls.values import escaped
from moray.frontend.formats.calls.xml_call import END_FUNCTION, END_TOOL, FUNCTION, QWEN_TAGS, TOOL, read_xml_call
from moray.frontend.formats.markers import ANY_MARKER, SPELLING
from moray.frontend.formats.scanner import Enforced, Event, Opening, ReplyText, Scanner, Steps
from moray.frontend.formats.typescript.kimi import Join

Json = dict[str, Any]
SPELLED_TOOL = "<tool_call>"


def json_list(*marked_openings: str) -> CallForm:
    bare = ("[", SPELLED_TOOL + "[")
    return CallForm((*marked_openings, *bare), (JSON_HEAD,), "}", (", ",), ("]",), bare_openings=bare)


class ChatFormat:
    """By itself, the format of a model without markers for calls, which writes them as a bare JSON list.

    A model's format overrides what differs. One instance serves all requests, so a reply's state is in its Scanner.
    """

    tool_parsers: ClassVar[tuple[str, ...]] = ()
    """The values of --tool-call-parser that choose it."""
    reasoning_parsers: ClassVar[tuple[str, ...]] = ()
    """The values of --reasoning-parser that choose it, if it marks reasoning in a way of its own."""
    markers: ClassVar[str] = ""
    """Those that the tokenizer must have. `auto` goes by them."""
    call_markers: ClassVar[str] = ""
    """Those that announce a call."""
    before_call_marker: ClassVar[str] = ""
    """A character that belongs to the call if one of those follows it."""
    stop_markers: ClassVar[str] = ""
    """Those that end a reply, whether or not the checkpoint lists them among its end tokens."""
    call_closers: ClassVar[tuple[str, ...]] = (END_FUNCTION, END_TOOL, "</tool_call>")
    """What may follow calls, in any order, without being content."""
    call_beginnings: ClassVar[tuple[str, ...]] = (SPELLED_TOOL, "[{", "[ {", "[\n")
    """How a reply that is meant as a call without a marker begins. A grammar allows only a valid call there."""
    unmarked_openings: ClassVar[tuple[str, ...]] = (*call_beginnings, "{")
    """How its models are known to begin a call without a marker. Nothing else is read as one."""
    proof_after_prose: ClassVar[str] = ""
    """A marker that such a call must hold, if prose has come before it."""
    forms: ClassVar[tuple[CallForm, ...]] = (json_list(),)
    """The ways in which its models are asked to write calls."""
    before_think: ClassVar[str] = ""
    """What its models may write before <think>."""
    template: ClassVar[str] = ""
    """The chat template, if its models' checkpoints come without one."""

    def __init__(self, marker_ids: dict[str, int], tool_parser: str = "none", reasoning_parser: str = "none") -> None:
        self.marker_ids = marker_ids
        """The token id of each marker, of any format, that the tokenizer has."""
        self.tokens = {marker: f"<[{token}]>" for marker, token in marker_ids.items()}
        """The same, as a grammar names them."""
        self.tool_parser = tool_parser
        self.reasoning_parser = reasoning_parser
        self.thinks = reasoning_parser in think.REASONING_PARSERS
        self.form = next((form for form in self.forms if tool_parser in form.tool_parsers), self.forms[0])
        """This model's."""
        self._call_starts = (*self.call_markers, *(self.before_call_marker + marker for marker in self.call_markers))

    def follow_template(self, prompt: str, name: str, variables: Container[str]) -> None:
        """Takes the form in which the chat template, which reads `variables`, has put a call of `name` in `prompt`."""
        shown = (form for form in self.forms if any(head.strip() in prompt for head in form.heads_of(name)))
        self.form = next(shown, self.form)

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(self.marker_ids[marker] for marker in self.stop_markers if marker in self.marker_ids)

    @property
    def inner_markers(self) -> str:
        """Those that stand within an assistant's turn, around its reasoning and calls. None opens or ends a turn."""
        return think.THINK + think.END_THINK + TOOL + END_TOOL + self.markers

    # The parser.

    @property
    def always_parsed(self) -> bool:
        """Whether a reply needs the parser even when no tool is on offer."""
        return self.thinks

    def read_reply(self, scanner: Scanner, opening: Opening) -> Steps[None]:
        """Reasoning, then content and calls."""
        draft = None
        if self.reasoning_parser == think.IN_CONTENT:
            if opening == "reasoning":
                yield from scanner.accept(think.THINK)
                scanner.emit("content", SPELLING[think.THINK])
        elif self.thinks:
            call_starts = self._call_starts if scanner.tools else ()
            draft = yield from think.read_reasoning(scanner, opening, call_starts, self._read_calls)
        if not scanner.tools:  # white space may be a stop string that should not wait
            yield from scanner.copy("content", "", trim=False)
            return
        answered = yield from self._read_answer(scanner)
        if draft:
            think.settle(scanner, draft, answered=answered)

    def _read_answer(self, scanner: Scanner) -> Steps[bool]:
        """Whether it has any prose. White space before and after calls is dropped."""
        has_prose = False
        while scanner.may_call:
            start = scanner.position
            char = yield from scanner.skip_space()
            if not char:
                scanner.emit("content", scanner.since(start))
                break
            at = scanner.position
            is_announced = char in self.call_markers
            if char == self.before_call_marker:
                is_announced = yield from scanner.follows(*self._call_starts)
            if is_announced or (yield from self._opens_call(scanner, char, after_prose=has_prose)):
                if has_prose and not is_announced and char not in ANY_MARKER:
                    found = yield from self._read_last_calls(scanner, self.proof_after_prose)
                elif char == "{" and char not in self.call_beginnings:  # as likely an answer in JSON
                    found = yield from self._read_last_calls(scanner)
                else:
                    found = yield from self._read_calls(scanner)
                if found:
                    continue
                if scanner.ran_out and (is_announced or scanner.enforced != "nothing"):
                    break  # the start of a call that was cut short is not content
            scanner.position = max(scanner.position, at + 1)
            scanner.emit("content", scanner.since(start))
            has_prose = True
        return has_prose

    def _opens_call(self, scanner: Scanner, char: str, *, after_prose: bool) -> Steps[bool]:
        """Whether a call may begin here, at `char`, though no marker announces it. Takes nothing."""
        if scanner.enforced == "nothing":
            openings = [opening for opening in self.unmarked_openings if opening[0] == char]
            return bool(openings) and (yield from scanner.follows(*openings))
        # Any other spelling has slipped past the grammar as prose, and its arguments have not been checked.
        if char not in self.form.first_characters or (after_prose and scanner.enforced == "calls and answer"):
            return False
        for opening in self.form.openings + self.form.bare_openings:
            for before, after in self.form.heads:
                start = scanner.position
                found = (
                    (yield from scanner.take(opening + before))
                    and (yield from scanner.word()) in scanner.tools
                    and (yield from scanner.take(after))
                )
                scanner.position = start
                if found:
                    return True
        return False

    def _read_last_calls(self, scanner: Scanner, proof: str = "") -> Steps[bool]:
        """Calls that may only be quoted. A model that means them stops to wait for results; one that quotes goes on.

        So they are held back, and count only if they hold `proof`, and the reply's end or a marked call follows.
        """
        start, fork = scanner.position, scanner.fork(up_to=self.call_markers)
        while found := (yield from self._read_calls(fork, spare_brackets="")):
            char = yield from fork.skip_space()
            if not (yield from self._opens_call(fork, char, after_prose=True)):
                break
        scanner.position = fork.position
        if not found or (yield from fork.peek()) or fork.ran_out or proof not in scanner.since(start):
            return False
        events = fork.take_whole_calls()
        scanner.emit_whole_calls(events)
        return bool(events)

    def _read_calls(self, scanner: Scanner, spare_brackets: str = "}]") -> Steps[bool]:
        """One call or several. If there is none, the text that has been taken was content after all.

        The model may write too many of `spare_brackets` after a call.
        """
        marked = yield from self.read_opening(scanner)
        fenced = marked and bool((yield from scanner.accept(FENCE + "json", FENCE + "python", FENCE + "xml", FENCE)))
        listed = bool((yield from scanner.accept("[")))
        if not (yield from self.read_call(scanner, marked=marked, listed=listed)):
            return False
        while scanner.may_call:
            end = scanner.position
            while spare_brackets and (yield from scanner.accept("}")):
                pass
            yield from scanner.accept(",", ";")
            if not (yield from self.read_call(scanner, marked=marked, listed=listed)):
                scanner.position = end
                if scanner.ran_out:
                    scanner.take_available("")
                if listed:
                    yield from scanner.accept("]")
                while (yield from scanner.accept(*self.call_closers, *spare_brackets, *[FENCE] * fenced)):
                    pass
                yield from scanner.skip_space()
                break
        return True

    def read_opening(self, scanner: Scanner) -> Steps[bool]:
        """Whether it shows that a call is meant. The model may repeat its marker, or spell <tool_call> out."""
        marked = False
        while (yield from scanner.accept(*self.call_markers, SPELLED_TOOL)):
            marked = True
        return marked

    def read_call(self, scanner: Scanner, *, marked: bool, listed: bool) -> Steps[bool]:
        """In any syntax, since models mix them up. False if no call stands here. `listed` says that a [ has come."""
        if (yield from scanner.accept(FUNCTION, "<function name=")):
            return (yield from read_xml_call(scanner, QWEN_TAGS, marked=marked))
        if (yield from scanner.skip_space()) == "{":
            return (yield from read_json_call(scanner, marked=marked, listed=listed))
        name = yield from _read_tool_name(scanner)
        if name and (yield from scanner.peek()) == "(":
            return (yield from read_python_call(scanner, name, listed=listed))
        if name and marked and (yield from scanner.follows("{")):
            yield from read_call_of(scanner, name)
            return True
        return False

    # The grammar. Each method gives the body of a rule in llguidance's Lark syntax; frontend/grammar joins them.

    def reasoning_rule(self, opening: Opening) -> str:
        """What may come before the answer or the calls. The rule TEXT matches any text."""
        return think.reasoning_rule(self.tokens, opening, self.before_think) if self.thinks else ""

    def answer_rule(self, opening: Opening) -> str:
        """What surrounds the rule `answer`."""
        return "answer"

    def prose_and_calls_rule(self, opening: Opening, usual: str) -> str:
        """Free text and then the rule `calls`, which is what `usual` matches."""
        return usual

    # The history, on its way into the chat template.

    def history(self, messages: list[Json]) -> list[Json]:
        return messages

    def tool_variables(self, tools: list[Json], join: Join) -> Json:
        """What the template gets for the tools on offer."""
        return {"tools": tools}

    def call_id(self, given: str) -> str:
        return given

    def calls_as_text(self, calls: list[Json]) -> str:
        """Earlier calls as the model wrote them, for a template that would drop `tool_calls`."""
        form = self.forms[0] if self.form.syntax == "python" else self.form
        texts = [
            form.heads_of(escaped(call["name"]), number)[0] + _arguments_as_text(call["arguments"], form) + form.tail
            for number, call in enumerate(calls)
        ]
        return form.openings[0] + "".join(form.separators[:1]).join(texts) + form.closings[0]

    def replaces_template(self, source: str | None) -> bool:
        """Whether `write_prompt` takes the place of the checkpoint's chat template."""
        return False

    def write_prompt(self, variables: Json) -> Iterator[str]:
        """The prompt in pieces, from what a template would get. Arguments are the client's own text."""
        raise NotImplementedError


class SectionFormat(ChatFormat):
    """A marked section of marked calls, each of which has a head before its arguments."""

    begin_call: ClassVar[str]
    call_beginnings = unmarked_openings = ()

    def read_call(self, scanner: Scanner, *, marked: bool, listed: bool) -> Steps[bool]:
        marked = bool((yield from scanner.accept(self.begin_call))) or marked
        if not marked or (yield from scanner.skip_space()) == "{":
            return (yield from super().read_call(scanner, marked=marked, listed=listed))
        return (yield from self.read_from_head(scanner))

    def read_from_head(self, scanner: Scanner) -> Steps[bool]:
        raise NotImplementedError


def _arguments_as_text(arguments: Json | str, form: CallForm) -> str:
    """They are text already if the model has garbled them."""
    tags = form.syntax
    if not isinstance(tags, ParameterForm):
        return json.dumps(arguments, ensure_ascii=False)
    if isinstance(arguments, str):
        return arguments
    string, other = tags.type_tags or ("", "")
    texts = (
        string + value if isinstance(value, str) else other + json.dumps(value, ensure_ascii=False)
        for value in arguments.values()
    )
    members = zip(arguments, texts, strict=True)
    return "".join(f"{tags.before_key}{key}{tags.after_key}{text}{tags.after_value}" for key, text in members)


def _read_tool_name(scanner: Scanner) -> Steps[str]:
    """Takes only as much as could be the name of a tool on offer, so prose is not held back."""
    start, names = scanner.position, list(scanner.tools)
    while char := (yield from scanner.peek()):
        index = scanner.position - start
        if not (names := [name for name in names if name[index : index + 1] == char]):
            break
        scanner.position += 1
    name = scanner.since(start)
    return name if name in scanner.tools else ""


class Parser:
    """Separates one reply into reasoning, content and tool calls, as its text comes."""

    def __init__(
        self,
        chat_format: ChatFormat,
        opening: Opening = "turn",
        tools: Mapping[str, Any] = {},
        parallel: bool = True,
        enforced: Enforced = "nothing",
    ) -> None:
        """`tools` holds the parameters' schema of each one on offer; with none, nothing is read as a call."""
        self.marker_ids = chat_format.marker_ids
        self.inner_markers = chat_format.inner_markers
        self.done = False
        """Whether the reply is over, as it is after one call when parallel calls are off."""
        self._text = ReplyText()
        self._scanner = Scanner(self._text, tools, parallel, enforced)
        self._steps = chat_format.read_reply(self._scanner, opening)

    @property
    def broken_calls(self) -> set[int]:
        """Those, counted from 0, whose arguments are not a whole JSON object, or not yet."""
        return self._scanner.broken_calls

    @property
    def has_whole_calls(self) -> bool:
        """There are calls, and each has all its arguments."""
        return self._scanner.calls > 0 and not self.broken_calls

    def feed(self, text: str) -> list[Event]:
        self._text.chars += text
        try:
            next(self._steps)
        except StopIteration:
            self.done = True
        return self._scanner.take_events()

    def close(self, *, cut: bool) -> list[Event]:
        """The events that were held back. `cut` says that the model had more to write."""
        self._text.closed = True
        self._text.cut = cut
        return self.feed("")
