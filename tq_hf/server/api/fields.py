"""What a request may hold. Any other field is refused by name, unless it changes no answer or asks for nothing."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError, model_validator

from .errors import Refusal, unsupported

MOST_MESSAGES, MOST_TOOLS, MOST_CHOICES = 10_000, 512, 256
_Count = Annotated[int, Field(ge=1)]
_Token = Annotated[int, Field(ge=0)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Bias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]
_CHANGE_NO_ANSWER = {
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "max_tool_calls"),
}
_ASKING_FOR_NOTHING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("echo", "background", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("top_logprobs", "priority"), (0,)),
    **dict.fromkeys(("functions", "bad_words"), ([],)),
    "include": ([], ["reasoning.encrypted_content"]),  # reasoning is sent in the clear
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}


def _listed(given: Any) -> Any:
    """One text stands for a list of it. A union would hide which limit a list is over."""
    return [given] if isinstance(given, str) else given


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {name: field_value for name, field_value in given.items() if field_value is not None}
            if isinstance(given, dict)
            else given
        )


class Sampling(_Strict):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class GenerationConfig(Sampling):
    """transformers' own field. Its last five change no answer."""

    do_sample: bool | None = None
    max_new_tokens: _Count | None = None
    eos_token_id: _Token | list[_Token] | None = None
    bos_token_id: Any = None
    pad_token_id: Any = None
    use_cache: Any = None
    transformers_version: Any = None
    from_model_config: Any = Field(default=None, alias="_from_model_config")


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # a hint, against watchers of the network


class Request(Sampling):
    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: Annotated[_Bias, Field(max_length=1024)] = {}
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[_Stop], Field(max_length=64), BeforeValidator(_listed)] = []
    stop_token_ids: Annotated[list[_Token], Field(max_length=64)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    generation_config: Json[GenerationConfig] = GenerationConfig()

    @property
    def wanted_logprobs(self) -> int | None:
        """How many of the likeliest tokens are wanted beside each chosen one. None for no log-probabilities."""
        return None


class Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class _Named(BaseModel):
    name: str


class NamedChoice(_Strict):
    type: Literal["function"]
    function: _Named


class _Schema(_Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs a schema, and no other type takes one")
        return self


class _Invocation(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class _Call(BaseModel):
    id: str | None = None
    function: _Invocation


class Message(_Strict):
    model_config = ConfigDict(extra="ignore")  # clients send back whole replies

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    @property
    def wanted_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs", "it needs `logprobs` to be true.")
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(Request):
    prompt: str | list[_Token] | list[str] | list[list[_Token]]
    response_format: ResponseFormat = ResponseFormat()
    logprobs: Annotated[_TopCount | None, BeforeValidator(lambda given: None if given is False else given)] = None

    @property
    def wanted_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, or a list of tokens."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MOST_CHOICES:
            problem = (
                f"{len(prompts):,} prompts with {self.n} answers each are over the limit of {MOST_CHOICES} in all."
            )
            raise Refusal("prompt", problem)
        return prompts


Kind = TypeVar("Kind", bound=Request)


def parsed(body: dict[str, Any], kind: type[Kind]) -> Kind:
    given = {name: value for name, value in body.items() if value is not None and name not in _CHANGE_NO_ANSWER}
    for name in sorted(given.keys() - kind.model_fields.keys()):
        value = given.pop(name)
        if not any(
            value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
            for neutral in _ASKING_FOR_NOTHING.get(name, ())
        ):
            raise unsupported(name[:100], "this value" if name in _ASKING_FOR_NOTHING else "it")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        deepest = max(error.errors(include_input=False), key=lambda found: len(found["loc"]))  # of a union's
        field, *inside = map(str, deepest["loc"])
        place = "".join(f", at {part}" for part in inside if part.replace("_", "").isalnum())
        raise Refusal(field, f"{deepest['msg']}{place}.") from None
