"""`allowed_token_ids` and `bad_words`, as ranks take them."""

from array import array

from moray.errors import RequestError
from moray.frontend import limits
from moray.frontend.cancellation import check_cancelled
from moray.frontend.tokenizer import HubTokenizer, Tokenizer
from moray.messages.sampling import BAD_WORD_TOKENS

Words = tuple[tuple[int, ...], ...]


def distinct_ids(ids: tuple[int, ...]) -> "array[int]":
    return array("i", set(ids))


def bad_word_tokens(tokenizer: Tokenizer, words: tuple[str, ...], vocab_size: int) -> Words:
    """Each word's tokens at the start of a text, and after a space."""
    if not isinstance(tokenizer, HubTokenizer):
        raise RequestError("needs a tokenizer, and --skip-tokenizer-init is set", "bad_words")
    found: dict[tuple[int, ...], None] = {}
    for index, word in enumerate(words):
        check_cancelled()
        if not word or len(word) > limits.BAD_WORD_LENGTH:
            raise RequestError(f"must have 1 to {limits.BAD_WORD_LENGTH} characters", f"bad_words[{index}]")
        bare = word.lstrip()
        for text in (bare, " " + bare) if bare else (word,):
            try:
                tokens = tokenizer.encode(text, add_special_tokens=False)
            except RequestError as error:
                raise RequestError(str(error).removeprefix(f"{error.param}: "), f"bad_words[{index}]") from None
            if len(tokens) > BAD_WORD_TOKENS:
                problem = f"has {len(tokens)} tokens, and the limit is {BAD_WORD_TOKENS}"
                raise RequestError(problem, f"bad_words[{index}]")
            if tokens and max(tokens) < vocab_size:  # the model cannot write the others
                found[tuple(tokens)] = None
    return tuple(found)


def check_a_token_is_left(allowed: "array[int]", words: Words, held: frozenset[int]) -> None:
    """For the first draw. `held` are the stop tokens that `min_tokens` forbids there."""
    banned = held.union(word[0] for word in words if len(word) == 1)
    if banned.issuperset(allowed[: len(banned) + 1]):
        raise RequestError("holds no token that bad_words and min_tokens allow", "allowed_token_ids")
