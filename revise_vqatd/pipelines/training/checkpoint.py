"""A run's last good state: one safetensors file, replaced whole, that any number of workers can resume from."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from revise_vqatd.data import hub, storage
from revise_vqatd.decoding.loading import check_tensor_shapes
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import Learner
from revise_vqatd.pipelines.training.plan import CHECKPOINT, PROGRESS, Plan


def save(plan: Plan, state: dict[str, Tensor], record: dict[str, Any]) -> None:
    """`record` has the step and the losses so far. Its copy beside the file shows if the file goes missing."""
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise diverged(record["step"])
    with tempfile.TemporaryDirectory() as folder:
        save_file(state, Path(folder, CHECKPOINT), {"record": json.dumps(record)})
        storage.copy_tree(folder, plan.state)
    storage.write_bytes(storage.join(plan.state, PROGRESS), json.dumps(record).encode())


def diverged(step: int) -> UserError:
    return UserError(
        f"training diverged: step {step:,} gave a NaN or an infinity. The last good checkpoint is untouched; "
        "try a lower learning_rate in another --output"
    )


@contextmanager
def latest(plan: Plan) -> Iterator[tuple[Any, dict[str, Any]] | None]:
    """The open file and its record, or None for a run that has saved nothing."""
    uri = storage.join(plan.state, CHECKPOINT)
    if not storage.exists(uri):
        yield None
        return
    with tempfile.NamedTemporaryFile() as copy:
        if storage.is_remote(uri):
            with storage.open_input(storage.stat(uri)) as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
        try:
            with safe_open(copy.name if storage.is_remote(uri) else uri, "pt") as file:
                yield file, json.loads(file.metadata()["record"])
        except SafetensorError as error:
            raise UserError(f"{uri} is damaged ({error}); restore it, or delete {plan.state} to start over") from None


def check_shapes(plan: Plan, file: Any, expected: Mapping[str, Sequence[int]]) -> None:
    names = file.keys()
    actual = {name: file.get_slice(name).get_shape() for name in names}
    check_tensor_shapes(storage.join(plan.state, CHECKPOINT), actual, expected)


def export(plan: Plan, file: Any, learner: Learner) -> None:
    """Writes a checkpoint's weights into the model folder, with those that the starting model had trained."""
    earlier = plan.model.fetch(plan.recipe.paper).trained
    tensors = load_file(earlier) if earlier else {}
    tensors |= {key.removeprefix("weight/"): file.get_tensor(key) for key in file.keys() if key.startswith("weight/")}  # noqa: SIM118
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, hub.TRAINED))
        learner.export(Path(folder))
        storage.copy_tree(folder, plan.output)
