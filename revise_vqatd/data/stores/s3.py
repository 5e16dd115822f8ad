"""Objects in S3, or in a store that speaks its protocol."""

import errno
import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import boto3
from botocore import exceptions
from botocore.config import Config
from pyarrow import fs
from urllib3.exceptions import HTTPError

from revise_vqatd.data.stores import RETRY_SECONDS, File, FileError, TooLarge, retried
from revise_vqatd.errors import TransientError, UserError

MULTIPART_BYTES = 8 << 20
"""The size from which boto3 uploads a file in parts."""
PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "ConditionalRequestConflict"}
CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    exceptions.CredentialRetrievalError,
    boto3.exceptions.RetriesExceededError,
    HTTPError,
)


class Conflict(Exception):
    """A conditional write found another version than it expected."""


@contextmanager
def faults(uri: str) -> Iterator[None]:
    """Turn boto3's errors into ours."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(uri, error.response) from error
    except CONNECTION_ERRORS as error:
        raise TransientError(f"cannot reach S3 for {uri}: {error}") from error
    except exceptions.NoCredentialsError as error:
        raise UserError(
            f"no AWS credentials for {uri}: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from error
    except exceptions.BotoCoreError as error:
        raise UserError(f"cannot use {uri}: {' '.join(str(error).split())}") from error


def _refusal(uri: str, response: dict[str, Any]) -> Exception:
    code, message = (response.get("Error", {}).get(field, "") for field in ("Code", "Message"))
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if status >= 500 or status in (408, 429) or code in PASSING_CODES:
        return TransientError(f"S3 failed for {uri}: {code} {message}")
    if code == "NoSuchBucket":
        return UserError(f"no such bucket: {_address(uri)['Bucket']}, in {uri.rstrip('/')}")
    if status == 404 or code == "KeyTooLongError":
        return FileNotFoundError(errno.ENOENT, "No such file", uri)
    if status == 412:
        return Conflict(uri)
    if code in ("InvalidObjectState", "InvalidRange"):
        return FileError(f"{uri}: {message}")
    if code in CREDENTIAL_CODES:
        return UserError(f"bad AWS credentials for {uri}: {code}")
    if status in (401, 403):
        return UserError(f"access denied to {uri}: check the AWS credentials and the bucket's policy")
    return UserError(f"S3 refused {uri}: {code} {message}")


def _client(max_attempts: int = 1) -> Any:
    """By default botocore does not retry: `retried` does, and also covers reading a response's body."""
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    return _connect(os.getpid(), settings, max_attempts)


@lru_cache(maxsize=8)
def _connect(process: int, settings: tuple[tuple[str, str], ...], max_attempts: int) -> Any:
    """One client for each process and set of AWS variables."""
    retries = {"total_max_attempts": max_attempts, "mode": "standard"}
    config = Config(retries=retries, connect_timeout=5, read_timeout=30, max_pool_connections=64)
    return boto3.Session(region_name=dict(settings).get("AWS_REGION")).client("s3", config=config)


def _address(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


@retried(faults)
def filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    return _filesystem(_client(), _address(uri)["Bucket"]), uri.removeprefix("s3://")


@lru_cache(maxsize=16)
def _filesystem(client: Any, bucket: str) -> fs.FileSystem:
    endpoint = urlsplit(client.meta.endpoint_url)
    retry = fs.AwsStandardS3RetryStrategy(max_attempts=6)
    if endpoint.netloc in ("s3.amazonaws.com", f"s3.{client.meta.region_name}.amazonaws.com"):
        headers = client.list_objects_v2(Bucket=bucket, MaxKeys=0)["ResponseMetadata"]["HTTPHeaders"]
        return fs.S3FileSystem(region=headers["x-amz-bucket-region"], retry_strategy=retry)
    return fs.S3FileSystem(
        region=client.meta.region_name,
        scheme=endpoint.scheme,
        endpoint_override=endpoint.netloc + endpoint.path.rstrip("/"),
        retry_strategy=retry,
    )


@retried(faults)
def _page(prefix: str, **options: Any) -> dict[str, Any]:
    address = _address(prefix)
    return _client().list_objects_v2(Bucket=address["Bucket"], Prefix=address["Key"], **options)


def _files(page: dict[str, Any]) -> list[File]:
    return [
        File(f"s3://{page['Name']}/{item['Key']}", item["Size"], item["ETag"].strip('"'))
        for item in page.get("Contents", ())
    ]


def _listing(prefix: str, **options: Any) -> Iterator[File]:
    while True:
        page = _page(prefix, **options)
        yield from _files(page)
        if not page["IsTruncated"]:
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def stat(uri: str) -> File:
    """By listing: the reply to a HEAD has no body, so it cannot tell a missing key from a missing bucket."""
    for file in _files(_page(uri, MaxKeys=1)):
        if file.uri == uri:
            return file
    raise FileNotFoundError(errno.ENOENT, "No such file", uri)


def exists(uri: str) -> bool:
    if _files(_page(f"{uri}/", MaxKeys=1)) or not _address(uri)["Key"]:
        return True
    return uri in stat_files([uri])


def stat_files(uris: Sequence[str]) -> dict[str, File]:
    """Each page starts just before the next wanted key, so a few keys in a huge folder cost a few requests."""
    buckets: dict[str, deque[str]] = defaultdict(deque)
    for uri in sorted(uris):
        buckets[_address(uri)["Bucket"]].append(uri)
    found = {}
    for wanted in buckets.values():
        prefix, reached = os.path.commonprefix([wanted[0], wanted[-1]]), ""  # noqa: RUF071 (keys, not paths)
        while wanted:
            start = max(_address(wanted[0])["Key"][:-1], reached)
            page = _page(prefix, StartAfter=start)
            listed = {file.uri: file for file in _files(page)}
            last = max(listed, default="")
            while wanted and (wanted[0] <= last or not page["IsTruncated"]):
                if (uri := wanted.popleft()) in listed:
                    found[uri] = listed[uri]
            reached = _address(last)["Key"]
    return found


@retried(faults)
def read_versioned(uri: str, limit: int | None = None) -> tuple[bytes, str]:
    """An object's bytes and ETag."""
    response = _client().get_object(**_address(uri))
    body = response["Body"]
    if limit is not None and response["ContentLength"] > limit:
        body.close()
        raise TooLarge(uri, response["ContentLength"])
    return body.read(), response["ETag"]


def read_bytes(uri: str, limit: int | None) -> bytes:
    return read_versioned(uri, limit)[0]


@retried(faults)
def read_range(uri: str, offset: int, size: int) -> bytes:
    if not size:
        return b""
    return _client().get_object(**_address(uri), Range=f"bytes={offset}-{offset + size - 1}")["Body"].read()


@retried(faults)
def write_if(uri: str, data: bytes, etag: str | None) -> str:
    """Write only over `etag`, or where there is no object if it is None. Returns the new ETag."""
    condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}
    return _client().put_object(**_address(uri), Body=data, **condition)["ETag"]


@retried(faults)
def _put_file(uri: str, path: Path) -> None:
    with path.open("rb") as stream:
        _client().put_object(Body=stream, **_address(uri))


def _upload(uri: str, path: Path) -> None:
    """botocore retries each request of a multipart upload, so that a failed part does not resend the others."""
    if path.stat().st_size < MULTIPART_BYTES:
        _put_file(uri, path)
        return
    with faults(uri), path.open("rb") as stream:
        _client(max_attempts=len(RETRY_SECONDS) + 1).upload_fileobj(stream, **_address(uri))


@contextmanager
def open_output(uri: str) -> Iterator[BinaryIO]:
    """Spooled on disk, so that a failed upload can be made again."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as stream:
            yield stream
        _upload(uri, draft)


def list_files(uri: str, recursive: bool, hidden: bool) -> list[File]:
    files = _listing(f"{uri}/") if recursive else _listing(f"{uri}/", Delimiter="/")
    return [file for file in files if not file.uri.endswith("/") and (hidden or "/." not in file.uri[len(uri) :])]


@retried(faults)
def _delete_keys(uri: str, keys: list[str]) -> None:
    request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
    for error in _client().delete_objects(Bucket=_address(uri)["Bucket"], Delete=request).get("Errors", ()):
        status = 403 if error["Code"] == "AccessDenied" else 500
        raise _refusal(uri, {"Error": error, "ResponseMetadata": {"HTTPStatusCode": status}})


def delete(uri: str) -> None:
    keys = [key for name in (uri, *(file.uri for file in _listing(f"{uri}/"))) if (key := _address(name)["Key"])]
    for start in range(0, len(keys), 1000):
        _delete_keys(uri, keys[start : start + 1000])
