import json

import pytest

from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.source import Source


@pytest.fixture
def read_files(tmp_path):
    """Writes `files` below tmp_path, and returns the rows of the input at `path`. A list is written as JSON Lines."""

    def write_and_read(files, path="", **options):
        for name, content in files.items():
            if isinstance(content, list):
                content = "".join(json.dumps(row) + "\n" for row in content)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        options |= {name: str(tmp_path / options[name]) for name in ("images", "questions_file") if name in options}
        return read_input(Source(str(tmp_path / path), **options)).to_pylist()

    return write_and_read
