"""The form of `POST /v1/explain`."""

from dataclasses import replace

from fastapi import Request, UploadFile
from pydantic import BaseModel, Field

from revise_vqatd.records import Question
from revise_vqatd.serving.parsing import build_field_error


class ExplainForm(BaseModel):
    question: str = ""
    image: UploadFile | None = None
    model: str | None = None
    choices: list[str] = Field(default=[], description="One field for each, or one field with a JSON list or `a|b`.")
    hint: str = ""
    stream: bool = Field(default=False, description="Send each `step` as an event, and then the `result`.")
    heat_maps: bool = Field(default=False, description="Add BLIP-2's Grad-CAM, and images to a stream.")

    def build_question(self) -> Question:
        """A single `choices` field is parsed as a table's cell is."""
        choices = self.choices[0] if len(self.choices) == 1 else self.choices
        question = Question.from_row({"question": self.question, "choices": choices, "hint": self.hint})
        return replace(question, heat_maps=self.heat_maps)


async def validate_form_fields(request: Request) -> None:
    """Refuses the fields that FastAPI would drop while it fills an `ExplainForm`."""
    form = await request.form()
    for name in form:
        if name not in ExplainForm.model_fields:
            raise build_field_error(name, f"unknown field; the fields are {', '.join(ExplainForm.model_fields)}")
        if name != "choices" and (count := len(form.getlist(name))) > 1:
            raise build_field_error(name, f"expected one field with this name, got {count}")
    if isinstance(form.get("image"), str):
        raise build_field_error("image", "expected an uploaded file, as in curl -F image=@cat.jpg, got a text field")
