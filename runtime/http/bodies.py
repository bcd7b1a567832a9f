"""What the routes take, under OpenAI's and vLLM's names. A null is as good as no field."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.chat.template import ChatTemplate
from hocket.runtime.frontend.input_processor import Prompt
from hocket.runtime.http import unsupported_fields
from hocket.runtime.http.unsupported_fields import Unsupported, refuse_unsupported
from hocket.runtime.sampling_params import MAX_LOGPROBS, SamplingParams
from hocket.runtime.structured_outputs import StructuredOutputsParams

MAX_TOOLS = 1024
# Decoding holds the GIL, for seconds if a body is all empty lists or all keys.
MAX_BRACKETS = 2**19
MAX_COLONS = 2**20
# So does a long list of ids. The first limit is for one prompt, and the second for all together.
MAX_COMMAS_PER_BRACKET = 2**20
MAX_COMMAS = 2**23 + 2**20


class Body(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[Unsupported] = {}

    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body, kw_only=True):
    """The fields that completions and chats share. SamplingParams checks their ranges."""

    UNSUPPORTED = unsupported_fields.IN_GENERATION

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def sampling(self) -> dict[str, Any]:
        """The arguments of SamplingParams that were given."""
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported, unless it equals n.")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs is not sent in a stream. Drop one of the two.")
        given = {name: getattr(self, name, None) for name in SamplingParams.__dataclass_fields__}
        given["structured_outputs"] = self._constraint()
        given["stop"] = self.stop or None
        arguments = {name: value for name, value in given.items() if value is not None}
        arguments["max_tokens"] = self.max_tokens  # Here None means no limit.
        return arguments

    def _constraint(self) -> StructuredOutputsParams | None:
        guided = {"json": self.guided_json, "regex": self.guided_regex, "choice": self.guided_choice}
        structured = self.structured_outputs or {}
        refuse_unsupported(structured, unsupported_fields.IN_STRUCTURED_OUTPUTS, "structured_outputs.")
        flags = ("json_object", *unsupported_fields.IN_STRUCTURED_OUTPUTS)
        forms = [guided, {name: value for name, value in structured.items() if value or name not in flags}]
        match self.response_format:
            case ResponseFormat("json_object"):
                forms.append({"json_object": True})
            case ResponseFormat("json_schema", JsonSchema(schema)):
                forms.append({"json": schema})
            case ResponseFormat("json_schema"):
                raise RequestError("response_format of type json_schema needs json_schema.schema.")
        given = [(name, value) for form in forms for name, value in form.items() if value is not None]
        if len(given) > 1:
            raise RequestError("Give one constraint, in structured_outputs, response_format or a guided_ field.")
        return StructuredOutputsParams.of(dict(given)) if given else None


class CompletionBody(Generation, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class NamedToolChoice(Struct, tag="function"):
    function: Function


class AllowedToolsChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class Conversation(Generation, kw_only=True):
    """What goes into a chat template."""

    messages: list[dict[str, Any]] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None  # as sent, for the template
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_special_tokens: bool | None = None

    def template_kwargs(self, template: ChatTemplate) -> dict[str, Any]:
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        given = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools or None,
            "documents": self.documents,
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.reasoning_effort != "none" if self.reasoning_effort else None,
        }
        settings = {name: value for name, value in given.items() if value is not None} | self.chat_template_kwargs
        # With gpt-oss, a call would take the place of the answer. A template without tools gets no invitation to call.
        if self.tool_choice == "none" and (template.harmony or "tools" not in template.source):
            settings.pop("tools", None)
        return settings


class ChatBody(Conversation, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False
    modalities: list[Literal["text"]] | None = None


class TokenizeBody(Conversation, kw_only=True):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Annotated[int, Meta(ge=0)]]


class PoolingBody(Body, kw_only=True):
    UNSUPPORTED = unsupported_fields.IN_POOLING

    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's earlier name for use_activation

    def check_activation(self, has_activation: bool) -> None:
        """The checkpoint decides whether vectors are normalized, and whether scores go through a sigmoid."""
        for name in ("use_activation", "normalize"):
            if getattr(self, name) not in (None, has_activation):
                raise RequestError(f"{name} can only be {str(has_activation).lower()} for this model. Leave it out.")


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Document(Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True


class ScoreBody(PoolingBody, kw_only=True):
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_1: str | list[str] | None = None  # vLLM's earlier name for queries
    text_2: str | list[str] | None = None  # and for documents


_ROUTED = CompletionBody, ChatBody, EmbeddingBody, RerankBody, ScoreBody
FIELDS = {name for body in _ROUTED for name in (*body.__struct_fields__, *body.UNSUPPORTED)}
T = TypeVar("T")
B = TypeVar("B", bound=Body)


def decode(data: bytes | bytearray, body_type: type[B]) -> B:
    num_brackets = data.count(b"[") + data.count(b"{")
    if num_brackets > MAX_BRACKETS:
        raise RequestError(f"The body may have up to {MAX_BRACKETS} opening brackets and braces.")
    if data.count(b":") > MAX_COLONS:
        raise RequestError(f"The body may have up to {MAX_COLONS} colons.")
    if data.count(b",") > min(MAX_COMMAS, MAX_COMMAS_PER_BRACKET * num_brackets):
        raise RequestError(
            f"The body may have up to {MAX_COMMAS} commas, and {MAX_COMMAS_PER_BRACKET} for each bracket."
        )
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except RecursionError:
        raise RequestError("The body nests too deeply.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The body is not a JSON object of valid Unicode and finite numbers: {error}.") from None
    refuse_unsupported(fields, body_type.UNSUPPORTED)
    # A null max_tokens lifts the default limit.
    given = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
    body = typed(given, body_type)
    for name in body_type.__struct_fields__:  # msgspec's lax mode would also take "6" for 6.
        if isinstance(fields.get(name), str) and not isinstance(getattr(body, name), str):
            raise RequestError(f"{name} is invalid: it cannot be a string.")
    return body


def listed_prompts(given: str | list[Any], limit: int) -> list[Prompt]:
    """OpenAI takes a text or a list of ids, or a list of either. One more than `limit` is enough to refuse them."""
    is_single_prompt = isinstance(given, str) or type(given[0]) is int
    batch = [given] if is_single_prompt else given[: limit + 1]
    return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in batch]


def typed(value: Any, kind: type[T], name: str = "") -> T:
    """JSON has one kind of number, so 6.0 is the integer 6. That takes msgspec's lax mode."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        # The message has the form "Expected `int`, got `str` - at `$.n`". At the top level it has no path.
        problem = str(error)
        path = ""
        if " - at " in problem:
            problem, _, path = problem.rpartition(" - at ")
        where = (name + path.partition("$")[2].rstrip("`")).lstrip(".")
        raise RequestError(f"{where or 'The body'} is invalid: {problem}.") from None
