"""A run as one HTML file that needs nothing else."""

import base64
import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from statistics import fmean
from typing import Any

import jinja2

from revise_vqatd.data import storage
from revise_vqatd.data.run_images import ChangedImageError, read_verified_image
from revise_vqatd.data.run_status import count_remaining_rows, warn_about_orphans
from revise_vqatd.data.runs import Run
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.report import pictures
from revise_vqatd.report.survey import BINS, survey

logger = logging.getLogger(__name__)

CHANGED = "has changed since it was annotated"
THUMBNAIL = 320
DECODERS = 4


def write_report(folder: str, output: str | None = None, rows: int = 120, seed: int = 0) -> str:
    """Returns where the page is."""
    run = Run(folder)
    if not (record := run.record()) or not run.files():
        raise UserError(f"{run.folder} is not a run with results; give the --output of annotate")
    output = storage.resolve(output or storage.join(run.folder, "report.html"))
    if storage.suffix(output) not in (".html", ".htm"):
        raise UserError(f"--output must end in .html, not {output}")
    found = survey(run, rows, seed)
    rows_with_image = [row for row in found.gallery if row["image"]]
    with ThreadPoolExecutor(DECODERS) as pool:
        list(pool.map(_attach_thumbnail, rows_with_image))
    if changed_count := sum(row.get("image_problem") == CHANGED for row in rows_with_image):
        logger.warning("The images of %d rows have changed since they were annotated, and are not shown", changed_count)
    warn_about_orphans(run)
    if remaining_count := count_remaining_rows(run):
        logger.warning("%s is unfinished: %s rows remain", run.folder, f"{remaining_count:,}")
    page = render(
        "revise_vqatd.report",
        "report",
        name=run.folder.rpartition("/")[2],
        record=record,
        found=found,
        total=found.rows if found.whole else max(found.rows, record.get("counts", {}).get("rows", 0)),
        errors=found.errors if found.whole else record.get("errors") or found.errors,
        accuracy=found.accuracy,
        bins=[
            (n / BINS, found.confidence[n], fmean(found.credits[n]) if found.credits[n] else None) for n in range(BINS)
        ],
        remaining_count=remaining_count,
        overlay=lambda attention: pictures.data_url(pictures.heat_map(attention)),
    )
    storage.write_bytes(output, page.encode(errors="replace"))
    return output


def render(package: str, page: str, /, **values: Any) -> str:
    """`page`.html of a package, with its script and our style inside it. Its policy lets no other script run."""
    script = resources.files(package).joinpath(f"{page}.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(own, "") for own in (package, "revise_vqatd.report")])
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["count"] = "{:,}".format
    return templates.get_template(f"{page}.html").render(script=script, digest=digest, **values)


def _attach_thumbnail(row: dict[str, Any]) -> None:
    """Sets the row's `thumbnail`, or its `image_problem` if the image is not the one that was annotated."""
    row["thumbnail"] = None
    try:
        image = pictures.thumbnail(read_verified_image(row["stored"]), THUMBNAIL)
    except RowError as error:
        row["image_problem"] = CHANGED if isinstance(error, ChangedImageError) else "does not open"
    else:
        row["thumbnail"] = {"url": pictures.data_url(image), "shape": image.width / image.height}
