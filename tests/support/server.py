"""`revise-vqatd serve` as a process, and the requests that tests make of it."""

import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests

from tests.support.cluster import free_port
from tests.support.command import start, wait_until


class Server:
    def __init__(self, url, process=None, key=None):
        self.url, self.process, self.headers = url, process, {"Authorization": f"Bearer {key}"} if key else {}

    def explain(self, image, question, headers=None, timeout=120, **fields):
        return requests.post(
            f"{self.url}/v1/explain",
            {"question": question, **fields},
            files={"image": image} if image is not None else None,
            headers=self.headers if headers is None else headers,
            stream=bool(fields.get("stream")),
            timeout=timeout,
        )

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        text = requests.get(f"{self.url}/metrics", headers=self.headers, timeout=60).text
        series = re.findall(rf"^revise_vqatd_{name}\{{(.*)\}} (.*)$", text, re.MULTILINE)
        return sum(float(value) for own, value in series if all(f'{k}="{v}"' in own for k, v in labels.items()))

    def is_ready(self):
        try:
            return requests.get(f"{self.url}/healthz", timeout=10).ok
        except requests.RequestException:
            return False


@contextmanager
def serving(*words, key=None):
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.NamedTemporaryFile() as log:
        environment |= {"REVISE_VQATD_API_KEY": key or ""}
        process = start("serve", "--port", port, *words, env=environment, stdout=log, stderr=log)
        server = Server(f"http://127.0.0.1:{port}", process, key)
        server.log = Path(log.name).read_text
        try:
            wait_until(lambda: process.poll() is not None or "Serving" in server.log())
            assert process.poll() is None, server.log()
            yield server
        finally:
            if process.poll() is None:
                process.terminate()
                psutil.wait_procs([process], 60)
