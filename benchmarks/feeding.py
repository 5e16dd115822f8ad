"""How many pictures a second one core reads, decodes and frames for a model, with no model behind it."""

import tempfile
import time
from pathlib import Path

import pyarrow as pa
import typer
from PIL import Image

from benchmarks.measure import rows_of
from revise_vqatd.data.images import decode
from revise_vqatd.data.locations import read_image
from revise_vqatd.pipelines.stage import decode_pictures
from revise_vqatd.records import Framing

FRAMINGS = {
    "SmolVLM": Framing(512, Image.Resampling.LANCZOS, (), ()),
    "BLIP-2": Framing(224, Image.Resampling.BICUBIC, (), ()),
    "VQA-TD": Framing(256, Image.Resampling.BILINEAR, (), ()),
}
SIZES = {"640×480": ((640, 480), 1000), "12 megapixels": ((4000, 3000), 48)}
BLOCK_ROWS = 16


def main(photos: Path):
    """The pictures of the input PHOTOS are saved as JPEGs of each size, and go through `annotate`'s decoding stage."""
    originals = [decode(read_image(image)) for image in dict.fromkeys(row["image"] for row in rows_of(photos))]
    for title, (size, count) in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            files = [f"{folder}/{number}.jpg" for number in range(BLOCK_ROWS)]
            for file, image in zip(files, originals, strict=False):
                image.resize(size).save(file, quality=92)
            print(f"{title}, {sum(Path(file).stat().st_size for file in files) / len(files) / 1000:.0f} kB each")
            for name, framing in FRAMINGS.items():
                began = time.perf_counter()
                blocks = (pa.table({"image": files}) for _ in range(count // BLOCK_ROWS))
                done = sum(
                    decode_pictures(block, lambda rows: rows, framing, None)["_error"].null_count for block in blocks
                )
                print(f"  {name}: {done / (time.perf_counter() - began):.0f} a second", flush=True)


if __name__ == "__main__":
    typer.run(main)
