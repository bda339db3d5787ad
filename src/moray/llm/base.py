"""What `LLM` and `AsyncLLM` share: their settings, their tokenizer, and their life cycle."""

from itertools import count
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import tokenizers

from moray.config.engine import EngineConfig
from moray.config.serve import ServeConfig
from moray.errors import MorayError
from moray.frontend.chat_template.template import read_template
from moray.frontend.frontend import Frontend
from moray.hub import read_json
from moray.llm.driver import Driver
from moray.llm.progress import UseTqdm
from moray.messages.sampling import SamplingParams
from moray.model_files import TEXT_FILES, ModelFiles
from moray.tokenizer_files import SETTINGS, TIKTOKEN, read_tokenizer, tokenizer_path

FRONTEND_FLAGS = ("chat_template", "reasoning_parser", "generation_config", "max_logprobs", "recovery_timeout")


class BaseLLM:
    def __init__(self, model: str | PathLike[str], *, use_tqdm_on_load: UseTqdm = True, **flags: Any) -> None:
        """Starts the model on Ray ranks. `flags` are those of `moray serve`, less the ones about HTTP."""
        flags.pop("disable_log_stats", None)  # only a server logs any
        own = {name: flags.pop(name) for name in FRONTEND_FLAGS if name in flags}
        config = EngineConfig.parse({"model": fspath(model), **flags})
        # Only a server needs guarding against a large logprob count; the validator still holds it to the vocabulary.
        full = ServeConfig.parse(config.model_dump(exclude_unset=True), {"max_logprobs": 2**31}, own)
        self._frontend = Frontend(full)
        self._numbers = count()
        self._tokenizer: Any = None
        self._driver = Driver(self._frontend, use_tqdm_on_load)

    @property
    def max_model_len(self) -> int:
        """Prompt plus output tokens of one request."""
        return self._driver.model.max_model_len

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, which a call without any gets."""
        return SamplingParams(**self._frontend.defaults)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer, of the files that this model was started with."""
        config = self._frontend.config
        if config.skip_tokenizer_init:
            raise MorayError("there is no tokenizer, since skip_tokenizer_init is set")
        if self._tokenizer is None:
            from transformers import AutoTokenizer  # which imports torch

            with ModelFiles(config, self._frontend.pin).reading(TEXT_FILES) as folder:
                path = tokenizer_path(folder)
                if path.name == TIKTOKEN:  # its own class is the repository's code
                    self._tokenizer = _converted_tokenizer(path)
                else:
                    self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if config.chat_template is not None:
                self._tokenizer.chat_template = read_template(config.chat_template)
        return self._tokenizer

    def status(self) -> dict[str, Any]:
        """The groups and their ranks, as in /moray/status."""
        return self._driver.run(self._driver.controller.status())

    def close(self) -> None:
        """Stop the ranks, and the Ray that was started for them."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _converted_tokenizer(path: Path) -> Any:
    """`from_pretrained` would convert the file again, and split text in another way."""
    from transformers import PreTrainedTokenizerFast

    settings, template = read_json(path.with_name(SETTINGS)), path.with_name("chat_template.jinja")
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    options = {name: settings[name] for name in names if isinstance(settings.get(name), str)}
    if template.exists():
        options["chat_template"] = read_template(str(template))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(read_tokenizer(path)), **options)
