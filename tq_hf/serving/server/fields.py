"""What a request may hold. A field that would be ignored is refused by name."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

_MOST_STOPS, _LONGEST_STOP = 64, 1024
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
_LONGEST_SALT = 1024
# Each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
}
_HONOURED_UNBATCHED = ("logit_bias", "frequency_penalty")  # by `generate`, which serves requests in turn
_DESCRIPTIVE = {"bos_token_id", "pad_token_id", "use_cache", "transformers_version", "_from_model_config"}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Sampling(_Strict):
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None


class _GenerationConfig(_Sampling):
    """What continuous batching takes from transformers' own field."""

    do_sample: bool | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    max_new_tokens: _Count | None = None
    eos_token_id: int | list[int] | None = None


class _Request(_Sampling):
    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MOST_STOPS)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: Annotated[str, Field(max_length=_LONGEST_SALT)] | None = None
    generation_config: Json[_GenerationConfig] | None = None


class _Message(_Strict):
    role: str
    content: str | list[dict[str, Any]] | None = None


class ChatRequest(_Request):
    messages: Annotated[list[_Message], Field(min_length=1)]


class CompletionRequest(_Request):
    prompt: str
    suffix: str | None = None


class ResponseRequest(_Request):
    input: str | Annotated[list[dict[str, Any]], Field(min_length=1)]
    instructions: str | None = None


class FieldError(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"`{field}`: {problem}")
        self.field = field


def require_valid(body: dict[str, Any], kind: type[_Request], *, is_batched: bool) -> None:
    for field, neutral in _UNSUPPORTED.items():
        value, is_honoured = body.get(field), field in _HONOURED_UNBATCHED and not is_batched
        if value is not None and value is not False and value not in neutral and not is_honoured:
            raise FieldError(field, "this server does not support it. Leave it out.")
    try:
        kind.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        name, *inside = first["loc"]
        place = "".join(f", at {part}" for part in inside if str(part).isalnum() or "_" in str(part))
        raise FieldError(str(name), f"{first['msg']}{place}.") from None
    for name, value in json.loads(body.get("generation_config") or "{}").items() if is_batched else ():
        if value is not None and name not in _GenerationConfig.model_fields.keys() | _DESCRIPTIVE:
            raise FieldError("generation_config", f"this server does not support its {name}. Leave it out.")
