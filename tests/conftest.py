import os
import shutil

import pytest
from hypothesis import settings

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "TRANSFORMERS_VERBOSITY": "error", "OMP_WAIT_POLICY": "passive"}
os.environ.pop("RAY_ADDRESS", None)
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-docs", action="store_true", help="Run the docs' slow commands too.")
    parser.addoption("--programs", metavar="BIN", help="Run the docs' commands from another environment's bin folder.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run in order in one process, and all files that need the trained VQA-TD share one."""
    trained = {item.path for item in items if "vqatd" in (*item.fixturenames, *item.name.strip("]").split("["))}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("vqatd" if item.path in trained else item.path.name))


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    from tests.support import tiny

    return tiny.smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def blip2(tmp_path_factory):
    from tests.support import tiny

    return tiny.blip2(tmp_path_factory.mktemp("blip2"))


@pytest.fixture(scope="session")
def s3_server():
    """Ray's workers inherit its settings, so it starts before any Ray does."""
    from tests.support.s3 import serve_s3

    with serve_s3() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    return s3_server.new_bucket()


@pytest.fixture(scope="session")
def ray(s3_server):
    """One embedded Ray, which the pipelines join in place of starting their own."""
    from revise_vqatd.pipelines.cluster import connect

    with connect(None):
        import ray

        yield ray


@pytest.fixture(scope="session")
def swatches(tmp_path_factory):
    """A VQA-TD training, not yet run, whose answers can be told from the picture alone."""
    from tests.support import swatches

    return swatches.training(tmp_path_factory.mktemp("swatches"))


@pytest.fixture(scope="session")
def vqatd(swatches, ray):
    from revise_vqatd.pipelines.training.job import train

    train(swatches)
    return swatches.output


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(chromium):
    """A tab that notes in `faults` every script error and dialog, and in `requests` every URL that it asks for."""
    with chromium.new_context(viewport={"width": 1200, "height": 800}) as context:
        page = context.new_page()
        page.faults, page.requests = [], []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("dialog", lambda dialog: (page.faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        assert page.faults == []
