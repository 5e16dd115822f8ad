"""The body of `POST /v1/chat/completions`. Each field is used, refused by name, or listed in the reply's `ignored`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from revise_vqatd.errors import RowError
from revise_vqatd.records import Question
from revise_vqatd.serving.parsing import build_field_error

SAMPLING_OPTIONS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity"}
)
CLIENT_OPTIONS = frozenset(
    {"stream_options", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention", "prediction"}
)
"""Ordinary clients send these and `SAMPLING_OPTIONS` unasked, so both are accepted and reported as ignored."""
UNSUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "response_format": ({"type": "text"},),
    "stop": ([], ""),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
"""Options that the reply would have to follow, each with the values that request nothing and are accepted."""


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, fields: Any) -> Any:
        """Clients serialize unset fields as null."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class ImageUrl(_StrictModel):
    url: str
    detail: str | None = None


class FileData(_StrictModel):
    file_data: str = Field(description="An image, as a data URL or as base64.")
    filename: str | None = None


class TextPart(_StrictModel):
    type: Literal["text"]
    text: str
    cache_control: Any = None


class ImagePart(_StrictModel):
    type: Literal["image_url"]
    image_url: ImageUrl
    cache_control: Any = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _wrap_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class FilePart(_StrictModel):
    type: Literal["file"]
    file: FileData


class Message(_StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]] = []
    images: list[str] = Field(default=[], description="As in Ollama: base64, or data URLs.")
    # Clients send these back with the conversation's history.
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None
    annotations: Any = None
    reasoning: Any = None
    reasoning_content: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _wrap_text(cls, value: Any) -> Any:
        """A tool that can return only text returns an image as a data URL."""
        if not isinstance(value, str):
            return value
        if value.startswith("data:image/"):
            return [{"type": "image_url", "image_url": value}]
        return [{"type": "text", "text": value}]

    def get_text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    def iter_image_urls(self) -> Iterator[str]:
        yield from map(_to_image_url, self.images)
        for part in self.content:
            if isinstance(part, ImagePart):
                yield part.image_url.url
            elif isinstance(part, FilePart):
                yield _to_image_url(part.file.file_data)


def _to_image_url(value: str) -> str:
    """Base64 has no colon, and a URL has one after its scheme."""
    return value if ":" in value[:10] else f"data:;base64,{value}"


class ChatRequest(_StrictModel):
    """The question is the last user message, about the latest image in any message."""

    model_config = ConfigDict(extra="allow")

    messages: list[Message]
    model: str | None = None
    stream: bool = False
    choices: list[Any] | str = Field(default=[], description="Not OpenAI's: the answer will be one of these.")
    hint: str = Field(default="", description="Not OpenAI's: context for the question.")

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        options = self.model_extra or {}
        for name, value in options.items():
            if name in SAMPLING_OPTIONS or name in CLIENT_OPTIONS:
                continue
            if name not in UNSUPPORTED_OPTIONS:
                raise build_field_error(name, "unknown field; besides OpenAI's, the fields are choices and hint")
            is_disabled_tool = name == "tools" and options.get("tool_choice") == "none"
            if value not in UNSUPPORTED_OPTIONS[name] and not is_disabled_tool:
                advice = "; to constrain the answer, send `choices`" if name == "response_format" else ""
                raise build_field_error(name, f"not supported: the reply is one message of plain text{advice}")
        return self

    def build_question(self) -> Question:
        text = self.messages[self._find_question_index()].get_text()
        return Question.from_row({"question": text, "choices": self.choices, "hint": self.hint})

    def get_image_url(self) -> str | None:
        if (index := self._find_image_index()) is None:
            return None
        urls = list(self.messages[index].iter_image_urls())
        if len(urls) > 1:
            raise RowError(f"too many images: a question takes one, and messages.{index} has {len(urls)}")
        return urls[0]

    def list_ignored_fields(self) -> list[str]:
        """The accepted options that have no effect, and the messages that the model does not get."""
        ignored = [name for name in self.model_extra or () if name not in UNSUPPORTED_OPTIONS]
        question_index, image_index = self._find_question_index(), self._find_image_index()
        for index, message in enumerate(self.messages):
            if index != question_index and (index != image_index or message.get_text().strip()):
                ignored.append(f"messages.{index}.text" if index == image_index else f"messages.{index}")
        return ignored

    def _find_question_index(self) -> int:
        indices = [index for index, message in enumerate(self.messages) if message.role == "user"]
        if not indices:
            raise RowError("empty question: there is no user message")
        return indices[-1]

    def _find_image_index(self) -> int | None:
        indices = (index for index, message in enumerate(self.messages) if list(message.iter_image_urls()))
        return max(indices, default=None)
