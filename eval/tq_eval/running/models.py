"""Loading a model, and running it against a cache."""

import copy
import functools
import os
import re
from argparse import Namespace
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Cache
from transformers.utils import CONFIG_NAME, cached_file

from tq_hf.internals import CACHE_KEYWORD, reporting

from ..inputs.digests import folder_digest
from ..inputs.errors import UserError, first_line

OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"
_THINKING_TOKENS = 4096
_DATE = datetime(2024, 7, 26)  # some chat templates print today's, which would change the prompts from day to day
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


@dataclass
class Model:
    """Weights load on first use, so that every other input is checked before that wait."""

    name: str
    revision: str | None = None
    dtype_name: str = "auto"
    device_map: str | None = None
    trust_remote_code: bool = False
    thinks: bool | None = False  # None leaves it to the chat template
    _loaded: list[Any] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, given: Namespace, default: str = "") -> "Model":
        if given.device_map and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError(
                "--device-map spreads one model over all GPUs, and so cannot go with several processes. "
                "Use one of the two."
            )
        name, thinks = given.model or default, getattr(given, "thinking", False)
        return cls(name, given.revision, given.dtype, given.device_map, given.trust_remote_code, thinks)

    def with_thinking(self, thinks: bool | None) -> "Model":
        """The two share their weights, whichever of them loads those."""
        twin = copy.copy(self)
        twin.thinks = thinks
        return twin

    def load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )
        except (OSError, ValueError, ImportError) as error:
            if isinstance(error.__cause__, GatedRepoError):
                raise UserError(
                    f"{self.name} is gated: accept its licence on huggingface.co, then run `hf auth login`."
                ) from None
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"{self.name} needs code of its own. If you trust it, pass --trust-remote-code."
                ) from None
            raise UserError(f"Cannot load the model {self.name}: {first_line(error)}") from None

    @functools.cached_property
    def config(self) -> Any:
        return self.load(AutoConfig)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.load(AutoTokenizer)

    @property
    def network(self) -> Any:
        if not self._loaded:
            self._loaded.append(self._load_network())
        return self._loaded[0]

    def _load_network(self) -> Any:
        # An H100 would build a plan for every new length: at each token, and under PyramidKV in each layer.
        torch.backends.cuda.enable_cudnn_sdp(False)
        is_quantized = getattr(self.config, "quantization_config", None) is not None  # such weights cannot be moved
        device_map = self.device_map or (default_device() if is_quantized else None)
        network = self.load(AutoModelForCausalLM, dtype=self.dtype, device_map=device_map).eval()
        if device_map:
            return network
        with reporting(lambda: f"moving the weights to {default_device()}"):
            return network.to(default_device())

    @property
    def dtype(self) -> torch.dtype:
        return self.dtype_on(default_device().type)

    def dtype_on(self, device_type: str) -> torch.dtype:
        if self.dtype_name != "auto":
            return getattr(torch, self.dtype_name)
        # Most CPUs only emulate 16-bit arithmetic.
        return (self.config.dtype or torch.float32) if device_type == "cuda" else torch.float32

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", 1 << 30)

    @property
    def thinking_tokens(self) -> int:
        """The room for a thought, besides that for the answer."""
        return min(_THINKING_TOKENS, self.context // 4) if self.thinks else 0

    @property
    def identity(self) -> dict[str, Any]:
        identity = {"model": self.name, "revision": None, "dtype": str(self.dtype).removeprefix("torch.")}
        if Path(self.name).is_dir():
            return identity | {"model_files": folder_digest(Path(self.name))}
        # The Hub's cache keeps each commit's files in a folder of its name.
        return identity | {"revision": Path(cached_file(self.name, CONFIG_NAME, revision=self.revision)).parent.name}

    @property
    def tokenizer_ends(self) -> set[int]:
        return {self.tokenizer.eos_token_id} - {None}

    @property
    def end_tokens(self) -> set[int]:
        ends = self.network.generation_config.eos_token_id
        return {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}

    @property
    def newline(self) -> int:
        return self.encode("\n", special=False)[-1]

    def encode(self, text: str, special: bool = True) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special, verbose=False).input_ids

    def encode_chat(self, text: str) -> list[int]:
        """One user turn, for a model with a chat template; else plain text."""
        if not self.tokenizer.chat_template:
            return self.encode(text)
        return self.encode(self.chat([{"role": "user", "content": text}]), special=False)

    def chat(self, turns: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        # A template can be given data but no function, so its calls for the date are replaced in its text.
        template = _TODAY.sub(lambda call: repr(_DATE.strftime(call["format"])), self.tokenizer.get_chat_template())
        switches = {} if self.thinks is None else dict.fromkeys(("enable_thinking", "thinking"), self.thinks)
        text = self.tokenizer.apply_chat_template(
            turns,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            tokenize=False,
            **switches,
        )
        has_no_switch = self.thinks is False and add_generation_prompt and text.rstrip().endswith(OPEN_THOUGHT)
        return f"{text}\n{CLOSE_THOUGHT}\n\n" if has_no_switch else text

    def spelled(self, tokens: list[int]) -> str:
        """The tokens' text, with that of special tokens."""
        return self.tokenizer.decode(tokens)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


def next_logits(network: Any, tokens: Tensor, cache: Cache, **inputs: Tensor) -> Tensor:
    """The next token's logits, as float32 [batch, vocabulary]."""
    return last_logits(network, tokens, cache, 1, **inputs)[:, 0]


def last_logits(network: Any, tokens: Tensor, cache: Cache, count: int, **inputs: Tensor) -> Tensor:
    """The last tokens' logits, as float32 [batch, count, vocabulary]. A whole prompt's would not fit in memory."""
    with torch.inference_mode():
        inputs = {name: tensor.to(network.device) for name, tensor in {"input_ids": tokens, **inputs}.items()}
        logits = network(**inputs, use_cache=True, logits_to_keep=count, **{CACHE_KEYWORD: cache}).logits
        return logits[:, -count:].float()
