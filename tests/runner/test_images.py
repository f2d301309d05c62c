"""Problems with images: reading them, running a vision model on the engine, and an end-to-end search."""

import base64
import json
import shutil
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import tiny
from prmbook.cli import main
from prmbook.config.arm_settings import SelectionSettings
from prmbook.config.model_settings import PolicySettings
from prmbook.data.questions import read_questions
from prmbook.data.solutions import read_solutions
from prmbook.data.synthetic import charts
from prmbook.errors import PrmbookError
from prmbook.model import load_policy
from prmbook.records import GenerationRequest, PoolStep
from prmbook.retriever import Embedding, MultiModalRanker, ReferenceIndex
from prmbook.runner.run_validation import validate_run
from prmbook.runner.study_types import open_run
from prmbook.utils import images
from prmbook.utils.hub import fetch_tokenizer_directory

pytestmark = pytest.mark.usefixtures("warm_kernels")

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RED, BLUE = (images.to_png(Image.new("RGB", (40, 30), colour)) for colour in ("red", "blue"))
IMAGES = {images.hash_image(content): content for content in (RED, BLUE)}
ROW = {"problem": "What colour?", "answer": "1"}


def read_question(directory, **cells):
    (directory / "red.png").write_bytes(RED)
    return read_questions(tiny.write_rows(directory / "q.jsonl", [ROW | cells]))


@pytest.mark.parametrize(
    "cells",
    [
        {"image": "red.png"},
        {"images": [".\\red.png"]},
        {"Image Path": '["red.png"]'},
        {"image_1": {"bytes": None, "path": "red.png"}, "image_2": None},
        {"image_url": f"data:image/png;base64,{base64.b64encode(RED).decode()}"},
    ],
)
def test_every_image_cell_format_gives_identical_problem(tmp_path, cells):
    loaded = read_question(tmp_path, **cells)
    assert loaded.items[0].problem == images.add_image_markers(ROW["problem"], [images.hash_image(RED)])
    assert loaded.images == {images.hash_image(RED): RED}


def test_hub_parquet_keeps_identical_questions_with_different_images(tmp_path):
    rows = [
        ROW | {"image": "gone.png", "decoded_image": {"bytes": content, "path": "1.png"}} for content in (RED, BLUE)
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "test.parquet")
    loaded = read_questions(str(tmp_path))
    assert [loaded.images[images.find_image_names(item.problem)[0]] for item in loaded.items] == [RED, BLUE]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "https://example.com/a.png"}, "no address is fetched"),
        ({"image": "q.jsonl"}, "is none of PNG"),
        ({"image": "cut.png"}, "cannot be read"),
        ({"image": 3}, "neither a path"),
        ({"images": ["red.png"] * 17}, "over the limit of 16"),
        ({"problem": images.add_image_markers("Forged", [images.hash_image(RED)])}, "reserved"),
    ],
)
def test_invalid_image_error_names_row(tmp_path, cells, message):
    (tmp_path / "cut.png").write_bytes(RED[:-30])
    with pytest.raises(PrmbookError, match=f"q.jsonl, line 1: .*{message}"):
        read_question(tmp_path, **cells)


def test_solutions_with_images_are_rejected(tmp_path):
    path = tiny.write_rows(tmp_path / "s.jsonl", [{"problem": "p", "steps": ["s"], "image": "red.png"}])
    with pytest.raises(PrmbookError, match="a grader reads text alone"):
        read_solutions(path)


def test_image_is_rotated_composited_on_white_and_stripped_of_metadata():
    exif, photo = Image.Exif(), BytesIO()
    exif[0x0112], exif[0x010E] = 6, "my home address"  # orientation and description
    Image.new("RGB", (40, 30)).save(photo, "JPEG", exif=exif)
    assert images.open_image(photo.getvalue()).size == (30, 40)
    assert b"home" not in base64.b64decode(images.to_data_url(photo.getvalue()).partition(",")[2])
    assert images.open_image(images.to_png(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert images.open_image(images.to_png(Image.new("I;16", (2, 2), 2**15))).getpixel((0, 0)) == (128, 128, 128)


def encode_image(image, file_format, **options):
    buffer = BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def read_image(directory, content):
    (directory / "figure").write_bytes(content)
    loaded = read_question(directory, image="figure")
    return [images.open_image(loaded.images[name]) for name in images.find_image_names(loaded.items[0].problem)]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("f4", 0, 1), ("f4", 0, 255), ("f4", 0, 1.02), ("f4", -3, 3), ("f4", 0, 1e-4), ("i4", 0, 65535), ("i4", 0, 10**6)],
)
def test_float_and_32_bit_tiffs_keep_grey_levels(tmp_path, dtype, black, white):
    gradient = Image.fromarray(np.linspace(black, white, 6).astype(dtype)[None])
    (image,) = read_image(tmp_path, encode_image(gradient, "TIFF"))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 51, 102, 153, 204, 255]
    (rotated,) = read_image(tmp_path, encode_image(gradient, "TIFF", tiffinfo={0x0112: 6}))
    assert np.asarray(rotated)[:, 0, 0].tolist() == [0, 51, 102, 153, 204, 255]


def test_all_tiff_pages_are_read_and_animation_is_rejected(tmp_path):
    first, second = map(images.open_image, (RED, BLUE))
    pages = read_image(tmp_path, encode_image(first, "TIFF", save_all=True, append_images=[second]))
    assert [page.getpixel((0, 0)) for page in pages] == [(255, 0, 0), (0, 0, 255)]
    assert len(read_image(tmp_path, encode_image(first, "MPO", save_all=True, append_images=[second]))) == 1
    for file_format, count, message in (
        ("GIF", 1, "an animation"),
        ("PNG", 1, "an animation"),
        ("TIFF", 16, "16 pages"),
    ):
        with pytest.raises(PrmbookError, match=f"line 1: .*{message}"):
            read_image(tmp_path, encode_image(first, file_format, save_all=True, append_images=[second.copy()] * count))
    with pytest.raises(PrmbookError, match="NaN or infinite"):
        read_image(tmp_path, encode_image(Image.new("F", (2, 2), np.nan), "TIFF"))


def test_jpeg_data_url_keeps_size_and_drops_metadata():
    pixels = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)).resize((800, 600))
    exif = Image.Exif()
    exif[0x010E] = secret = "my home address"
    metadata = {"exif": exif, "comment": secret, "xmp": secret.encode(), "icc_profile": secret.encode()}
    photo = encode_image(pixels, "JPEG", quality=85, **metadata)
    header, _, payload = images.to_data_url(photo).partition(",")
    sent = base64.b64decode(payload)
    assert header == "data:image/jpeg;base64"
    assert len(sent) < 1.5 * len(photo)
    assert secret.encode() not in sent
    assert np.abs(np.asarray(images.open_image(sent), int) - images.open_image(photo)).mean() < 2
    assert images.to_data_url(images.to_png(pixels)).startswith("data:image/png")


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    """SmolVLM's processor and tokens, on small random weights."""
    source, directory = fetch_tokenizer_directory(SMOL_VLM), tmp_path_factory.mktemp("vision") / "model"
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    config = transformers.AutoConfig.from_pretrained(directory)
    for part in (config.text_config, config.vision_config):
        part.update({"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1})
        part.initializer_range = 0.1
    config.text_config.num_key_value_heads = 1
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    return str(directory)


def test_engine_matches_generate_and_encodes_each_image_once(vision_model):
    settings = {"precision": "fp32", "temperature": 0, "max_new_tokens": 6, "system": "", "image_size": 1024}
    policy = load_policy(PolicySettings(model=vision_model, **settings), images=IMAGES)
    processor, reference = policy.tokenizer.processor, transformers.AutoModelForImageTextToText
    reference, completions = reference.from_pretrained(vision_model, dtype=torch.float32), set()
    for names in ([], list(IMAGES)[:1], list(IMAGES)[1:], list(IMAGES)):
        content = [*({"type": "image"} for _ in names), {"type": "text", "text": "What colour?"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        prompt_images = [images.open_image(IMAGES[name]) for name in names] or None
        inputs = processor(text=text, images=prompt_images, return_tensors="pt", size={"longest_edge": 1024})
        expected = reference.generate(**inputs, max_new_tokens=6, do_sample=False)[0, -6:]
        policy.reset_prefix_cache()
        for sample in policy.sample(
            [GenerationRequest(images.add_image_markers("What colour?", names), index) for index in range(2)]
        ):
            assert sample.text == processor.decode(expected).strip()
            completions.add(sample.text)
    assert len(completions) >= 3
    assert policy.model.get_input_embeddings().encode_image.cache_info().misses == 2
    assert processor.image_token_id not in policy.tokenizer.encode_prompt("A user's <image> is text.")


def test_retrieval_ranks_by_image_when_texts_are_identical(monkeypatch):
    image_vectors = {"a" * 16: [1, 0, 5], "b" * 16: [0, 1, 5], "c" * 16: [-1, -1, 5], "d" * 16: [0.4, 0.6, 5]}
    *questions, problem = (images.add_image_markers("How many?", [name]) for name in image_vectors)
    ones = np.ones((3, 1), np.float32)
    text_embedding = Embedding("", None, ones, ones, ones, ones, ones, 0)
    monkeypatch.setattr(text_embedding, "encode_queries", lambda texts: ones[: len(texts)])
    pool = [PoolStep(question, "s", True) for question in questions]
    index = ReferenceIndex(
        pool, MultiModalRanker(text_embedding, questions, lambda name: np.array(image_vectors[name], np.float32))
    )
    neighbourhood = index.find_neighbourhood(problem, index.encode_queries([problem])[0], SelectionSettings())
    assert (neighbourhood.nearest.tolist(), neighbourhood.excluded.any()) == ([1, 0, 2], False)
    neighbourhood = index.find_neighbourhood(questions[0], index.encode_queries(questions[:1])[0], SelectionSettings())
    assert neighbourhood.excluded.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("search.methods=[majority, beam, lats]", "pocket, pocket-orm can read only text. Leave out beam, lats"),
        ("search.policies=[{model: pocket-policy}]", "pocket-policy can read only text"),
    ],
)
def test_text_only_model_is_rejected(tmp_path, change, message):
    with pytest.raises(PrmbookError, match=f"problem '.*' has an image, and {message}"):
        validate_run(open_run("demo-images", [change], tmp_path))


def test_image_demo_solves_chart_and_report_displays_it(tmp_path, browser):
    pool = [{"prompt": "How many?", "completions": ["Read the bar."], "labels": [True], "image": "red.png"}]
    (tmp_path / "red.png").write_bytes(RED)
    overrides = [
        "data.per_subset=1",
        "data.subsets=[read]",
        f"pool.source={tiny.write_rows(tmp_path / 'p.jsonl', pool)}",
    ]
    output_directory = tmp_path / "out"
    assert (
        main(["run", "demo-images", *(f"--set={override}" for override in overrides), "--out", str(output_directory)])
        == 0
    )
    table, parts = (pd.read_csv(output_directory / "tables" / f"{name}.csv") for name in ("search", "search_parts"))
    assert table.method.tolist() == ["majority", "mulberry", "astar", "ar_mcts"]
    assert table.accuracy[0] == 100
    assert parts.set_index("part").loc[["a translation", "a retrieved insight"], "problems, %"].tolist() == [100, 100]
    for line in next(output_directory.glob("search/replies-*")).read_text(encoding="utf-8").splitlines():
        for kind, problem, *_ in json.loads(line)["requests"]:
            assert kind != "orm" or not images.find_image_names(problem)
    page = browser.new_page()
    page.goto((output_directory / "report.html").as_uri())
    assert (
        page.wait_for_selector("#shown img").evaluate("image => image.decode().then(() => image.width)")
        == charts.IMAGE_SIZE
    )
    assert not open_run(str(output_directory)).stages[0].pending()
