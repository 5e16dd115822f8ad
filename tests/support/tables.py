"""Input files in each container format, as bytes."""

import io
import tarfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def create_parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def create_tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def create_workbook(**sheets):
    """A cell is a value, or a pair of a value and its number format."""
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row_number, row in enumerate(rows, 1):
            for column_number, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row_number, column_number, value).number_format = number_format
    workbook.save(file := io.BytesIO())
    return file.getvalue()
