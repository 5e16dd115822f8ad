import random
import subprocess
import sys
from urllib.parse import parse_qs

import pytest

from revise_vqatd.data import storage
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.lock import exclusive
from revise_vqatd.errors import RowError, TransientError, UserError

HOLD = """
import sys
from revise_vqatd.data.lock import exclusive
with exclusive(sys.argv[1], lease_seconds=2):
    print(flush=True)
    input()
"""


@pytest.fixture(params=["disk", "s3"])
def home(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path)


def test_a_failed_write_leaves_the_old_file(home):
    storage.write_bytes(f"{home}/file", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_output(f"{home}/file") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [storage.read_bytes(file.uri) for file in storage.list_files(home)] == [b"old"]


def test_a_second_writer_is_refused_but_a_killed_one_blocks_nobody(home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, home], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="another process"), exclusive(home, lease_seconds=2):
            pass
        holder.kill()
    with exclusive(home, lease_seconds=2) as lock:
        lock.check()


def test_an_outage_is_never_taken_for_a_missing_picture(s3_server, bucket, monkeypatch):
    with pytest.raises(RowError, match="missing image"):
        read_image(f"{bucket}/absent.jpg")
    monkeypatch.setattr(s3_server, "down", True)
    with pytest.raises(TransientError):
        read_image(f"{bucket}/absent.jpg")


def test_only_the_failed_part_of_an_upload_is_sent_again(s3_server, bucket, monkeypatch):
    part_numbers = []

    def fail_part_two_once(request):
        numbers = parse_qs(request["QUERY_STRING"]).get("partNumber", [])
        part_numbers.extend(numbers)
        return numbers == ["2"] and part_numbers.count("2") == 1

    monkeypatch.setattr(s3_server, "intercept", fail_part_two_once)
    content = random.Random(0).randbytes(17 << 20)
    storage.write_bytes(f"{bucket}/weights", content)
    assert sorted(part_numbers) == ["1", "2", "2", "3"]
    assert storage.read_bytes(f"{bucket}/weights") == content


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(UserError, match="no such bucket: absent"):
        storage.list_files("s3://absent/photos")
