"""moto's S3 server on loopback, with a switch for outages."""

import itertools
import logging
import os
import threading
from contextlib import contextmanager

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server


class Server:
    def __init__(self):
        self.down = False
        """While set, every request gets a 503."""
        self.intercept = None
        """While set, it is called with each request's WSGI environment. A true result gives that request a 503."""
        self._moto, self._numbers = create_backend_app("s3"), itertools.count()

    def __call__(self, request, respond):
        if not self.down and not (self.intercept and self.intercept(request)):
            return self._moto(request, respond)
        respond("503 Service Unavailable", [("Content-Type", "application/xml")])
        return [b"<Error><Code>ServiceUnavailable</Code><Message>outage</Message></Error>"]

    def new_bucket(self):
        boto3.Session().client("s3").create_bucket(Bucket=(name := f"bucket-{next(self._numbers)}"))
        return f"s3://{name}"


@contextmanager
def serve_s3():
    """Points this process, and those that it starts, at the server."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, server := Server(), threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{http.server_port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        try:
            yield server
        finally:
            http.shutdown()
