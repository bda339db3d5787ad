"""The fixed limits on a request, from HTTP and from `moray.LLM` alike. api/limits.py has those of HTTP alone."""

from moray.messages.sampling import MOST_BAD_WORDS, MOST_BIASES

JSON_DEPTH = 64
STOP_STRINGS = 64
STOP_LENGTH = 1024
STOP_IDS = 256
BIASED_TOKENS = MOST_BIASES
BAD_WORDS = MOST_BAD_WORDS // 2  # each has two spellings
BAD_WORD_LENGTH = 1024
MESSAGES = 16384
TOOLS = 512
CACHE_SALT_LENGTH = 1024
GRAMMAR_BYTES = 2**19
"""Of a schema, a regex, the choices, or the schemas of all the tools that the output is held to."""
SCHEMA_DEPTH = 1024
"""Levels of objects and arrays, where each `$ref` leads one level down, to its target."""
REGEX_OPERATORS = 4096
"""Groups and quantifiers, in a regex or in all the different patterns of a schema or of the tools."""
GRAMMAR_SECONDS = 4
"""Of CPU time, to compile a grammar and try it on a short reply."""
PROMPT_CHARACTERS = 20 * 2**20
"""Of what a chat template writes, which is some five million tokens. It grows with a larger --max-request-bytes."""
ARGUMENT_VALUES = 2**20
"""In the arguments of all the calls of a conversation, counted by their opening brackets and commas."""
RENDER_SECONDS = 10
"""Of CPU time in a chat template."""
UNBROKEN_CHARACTERS = 2**18
"""Of text within which no token ends where a character does, or that a normaliser takes as one character."""
TOKENIZED = 2**24
"""Tokens in a reply of /tokenize."""
ECHO_CHARACTERS = 2**26
"""Over all the sequences of a request."""
