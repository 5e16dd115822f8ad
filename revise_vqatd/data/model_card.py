"""The README of a trained model, in the form that the Hugging Face hub shows."""

from typing import Any

import yaml

from revise_vqatd.data import hub
from revise_vqatd.records import NAMES, Kind

TEMPLATE = """---
{header}---

# A {name} model

It answers questions about images and says why. This folder holds only the trained tensors. The rest come from
these, whose licences apply:

{bases}

Use it with:

    revise-vqatd ask photo.jpg "What is the weather like?" --model THIS_FOLDER

Its explanations are generated text: they can be wrong, and they do not prove how the answer came about.

## Training

```yaml
{training}```
"""


def model_card(kind: Kind, bases: dict[str, str], training: dict[str, Any]) -> str:
    header = {"pipeline_tag": "visual-question-answering", "tags": ["revise-vqatd"]}
    if public := [base for base in bases if not hub.is_folder(base)]:
        header["base_model"] = public if len(public) > 1 else public[0]
    return TEMPLATE.format(
        header=yaml.safe_dump(header),
        name=NAMES[kind],
        bases="\n".join(f"- `{base}` at revision `{revision}`" for base, revision in bases.items()),
        training=yaml.safe_dump(training, sort_keys=False),
    )
