"""File selection in directories and hub repositories."""

import hashlib
import json
import socket
import time

import httpcore2
import huggingface_hub
import pandas as pd
import pytest

import hub_cache
import tiny
from prmbook.data.pools import MalformedRowCounter, draw_pool, read_pool
from prmbook.data.questions import load_questions
from prmbook.data.solutions import read_solutions
from prmbook.data.sources import list_data_files
from prmbook.data.synthetic import problems
from prmbook.errors import PrmbookError
from prmbook.utils import hashes, hub

TRAIN, TEST = problems.generate_pool()[:180], problems.generate_pool()[180:192]
PATHFINDER = hub_cache.build_pathfinder_600k_files(
    hub_cache.build_pathfinder_rows(TRAIN), hub_cache.build_pathfinder_rows(TEST)
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def write_files(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(root / name, [{"problem": name, "answer": 1}])
    return str(root)


def test_pathfinder_600k_pool_downloads_only_arrow_train_split(cache, monkeypatch):
    hub_cache.add_repository(cache, "dataset", "declare-lab/PathFinder-600K", PATHFINDER)
    requested, download = [], huggingface_hub.snapshot_download

    def record_download(*arguments, allow_patterns, **options):
        requested.extend(allow_patterns)
        return download(*arguments, allow_patterns=allow_patterns, **options)

    monkeypatch.setattr("prmbook.utils.hub.snapshot_download", record_download)
    pool, counts = draw_pool(read_pool(list_data_files("declare-lab/PathFinder-600K", default_split="train")), 1000, 0)
    assert (set(pool), counts["duplicates"]) == (set(TRAIN), 180)
    assert requested == ["train/data-00000-of-00002.arrow", "train/data-00001-of-00002.arrow"]


def test_pathfinder_600k_test_split_adds_not_held_out_note(tmp_path):
    rows = tiny.build_pathfinder_rows("q", ["x", "y"], "b", "<->", "<+>") + tiny.build_pathfinder_rows(
        "r", [], "b", "<+>", "<+>"
    )
    loaded = read_solutions(tiny.write_rows(tmp_path / "test.jsonl", rows))
    expected = [(("x\n\ny", "b"), (None, "math")), (("b",), ("none",))]
    assert [(solution.steps, solution.gold) for solution in loaded.items] == expected
    assert "not held out" in loaded.notes[0]


@pytest.mark.parametrize(
    ("missing", "message"),
    [("train/data-0000", "has no 'train' split"), ("train/data-00001", "only 1 of the 2 files")],
)
def test_incomplete_download_is_rejected(cache, missing, message):
    files = {name: content for name, content in PATHFINDER.items() if not name.startswith(missing)}
    hub_cache.add_repository(cache, "dataset", "a/b", files)
    with pytest.raises(PrmbookError, match=message):
        list_data_files("a/b", default_split="train")


@pytest.mark.parametrize(
    ("names", "split", "default_split", "expected"),
    [
        ("math.jsonl omni-math.jsonl omni_math.jsonl", "math", None, "math.jsonl"),
        ("math_test.jsonl omni_math_test.jsonl", "math", None, "math_test.jsonl"),
        ("phase1_train.critic.jsonl phase2_train.jsonl", "phase1", None, "phase1_train.critic.jsonl"),
        ("train_data/test.jsonl train_data/train.jsonl", None, "train", "train_data/train.jsonl"),
        ("train/data.jsonl pretrain.jsonl test/data.jsonl", None, "train", "train/data.jsonl"),
        ("main/test.jsonl main/train.jsonl socratic/test.jsonl", None, "test", "main/test.jsonl"),
        ("main/test.jsonl socratic/test.jsonl socratic/train.jsonl", "socratic", "test", "socratic/test.jsonl"),
        ("main/test.jsonl main/train.jsonl socratic/train.jsonl", "main/train", "test", "main/train.jsonl"),
        ("a.jsonl b.jsonl", None, "train", "a.jsonl b.jsonl"),
    ],
)
def test_list_data_files_selects_files_of_split(tmp_path, names, split, default_split, expected):
    files = list_data_files(write_files(tmp_path, names), split, default_split)
    assert " ".join(file.name for file in files) == expected


@pytest.mark.parametrize(
    ("name", "source", "split", "default_split"),
    [
        ("test.jsonl", "", None, "train"),
        ("omni-math.jsonl", "", "math", None),
        ("train.jsonl", "train.jsonl", "test", None),
    ],
)
def test_missing_split_is_not_replaced_by_another(tmp_path, name, source, split, default_split):
    write_files(tmp_path, name)
    with pytest.raises(PrmbookError, match="has no .*split"):
        list_data_files(str(tmp_path / source), split, default_split)


def test_directories_with_equal_file_names_become_subsets(tmp_path):
    questions = load_questions(write_files(tmp_path, "gsm8k/test.jsonl gsm8k/train.jsonl math/test.jsonl"))
    assert [question.subset for question in questions] == ["gsm8k", "math"]


def test_configs_with_equal_problems_are_not_merged(cache):
    table = pd.DataFrame({"question": ["a", "b"], "answer": ["so #### 1", "so #### 2"]}).to_parquet()
    for name, configs in {"openai/gsm8k": ("main", "socratic"), "other/set": ("plain", "socratic")}.items():
        hub_cache.add_repository(
            cache, "dataset", name, {f"{config}/test-00000-of-00001.parquet": table for config in configs}
        )
    assert [question.answer for question in load_questions("openai/gsm8k")] == ["1", "2"]
    with pytest.raises(PrmbookError, match="'plain' and 'socratic' hold the same problems"):
        load_questions("other/set")


def test_malformed_pool_rows_are_counted_and_rejected_above_limit(tmp_path):
    valid = [json.dumps(row) for row in hub_cache.build_pathfinder_rows(TRAIN)]
    invalid = ['{"inputs": [], "labels": [{"role": "user"}]}', '{"inputs": [', "7", '{"inputs": 1, "labels": null}']
    path = tmp_path / "pool.jsonl"
    path.write_text("\n".join([*invalid[:3], *valid]), encoding="utf-8")
    assert len(list(read_pool(list_data_files(str(path)), malformed=(malformed := MalformedRowCounter())))) == 360
    assert malformed.count == 3
    path.write_text("\n".join([*invalid, *valid]), encoding="utf-8")
    with pytest.raises(PrmbookError, match=r"4 of 364 rows are malformed.*pool.jsonl, line 1"):
        list(read_pool(list_data_files(str(path))))


def test_file_hash_is_cached_until_file_changes(cache, monkeypatch):
    reads, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: reads.append(file) or file_digest(file, name))
    expected = hashlib.sha256(b"weights").hexdigest()
    assert hashes.hash_file(hub_cache.add_repository(cache, "model", "a/b", {"w": b"weights"}) / "w") == expected
    assert not reads

    (cache / "local").write_bytes(b"weights")
    time.sleep(0.1)
    assert [hashes.hash_file(cache / "local") for _ in range(3)] == [expected] * 3
    assert len(reads) == 1
    (cache / "local").write_bytes(b"Weights")
    assert hashes.hash_file(cache / "local") != expected


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_very_large_hub_timeout_does_not_break_connection(monkeypatch, tmp_path, setting):
    def download(*_, **__):
        with socket.create_server(("127.0.0.1", 0)) as server:
            timeout = getattr(huggingface_hub.constants, setting)
            httpcore2.SyncBackend().connect_tcp(*server.getsockname(), timeout).close()
        return tmp_path

    monkeypatch.setattr(huggingface_hub.constants, setting, 1_500_000_000)
    monkeypatch.setattr(hub, "snapshot_download", download)
    assert hub.fetch_repository("some/model", "model", ["*"]) == tmp_path
