import gc
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from playwright.sync_api import sync_playwright

import tiny
from prmbook.backends.deployments import ServerDeployment
from prmbook.backends.openai_client import OpenAIClient
from prmbook.model import load_grader
from prmbook.runner import kernels

gc.set_threshold(100_000)  # at the default threshold, hundreds of collections run during the imports
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


SLOW_FIXTURES = {"fork_server", "browser", "loaded_pocket_grader"}


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def freeze_imported_objects():
    """Loading a model collects garbage, which would scan every imported object for half a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def fork_server():
    """One fork server for all commands, each of which would otherwise spend about ten seconds on imports."""
    if sys.platform != "linux":
        yield
        return
    model_modules = [] if torch.cuda.is_available() else [*kernels.MODEL_MODULES, "peft", "sentence_transformers"]
    with kernels.run_fork_server(kernels.ANALYSIS_MODULES + model_modules):
        yield


@pytest.fixture(scope="module")
def warm_kernels(fork_server):
    with kernels.share_imports():
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PRMBOOK_DATA"):
        pytest.skip("PRMBOOK_DATA does not name the directory of real data")
    return Path(os.environ["PRMBOOK_DATA"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="session")
def tiny_grader(tiny_model):
    return load_grader(tiny_model, precision="fp32")


@pytest.fixture(scope="session")
def loaded_pocket_grader():
    return load_grader("pocket")


@pytest.fixture
def pocket_grader(loaded_pocket_grader):
    """The pocket grader with an empty prefix cache: prefixes from another test could change a score's rounding."""
    loaded_pocket_grader.reset_prefix_cache()
    return loaded_pocket_grader


@pytest.fixture
def stub_server(monkeypatch):
    """For tests that name a server which does not exist: report its context length, and fail before any request."""
    monkeypatch.setattr(ServerDeployment, "read_context_length", lambda self: 4096)
    monkeypatch.setattr(OpenAIClient, "_call_with_retries", lambda *_: pytest.fail("a request was sent"))


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def small_study(tmp_path, tiny_model):
    """The path and output directory of a one-arm study on the tiny model, slow enough to be interrupted."""
    tiny.write_rows(tmp_path / "data.jsonl", tiny.build_solution_rows(400))
    config = {"grader": {"model": tiny_model, "precision": "fp32"}, "data": {"source": "data.jsonl"}}
    (tmp_path / "small.yaml").write_text(json.dumps(config | {"all_steps": True, "batch_tokens": 64}), "utf-8")
    return str(tmp_path / "small.yaml"), tmp_path / "out"
