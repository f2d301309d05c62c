"""Generated questions about bar charts, which cannot be answered without their image."""

from functools import cache
from random import Random

from PIL import Image, ImageDraw, ImageFont

from prmbook.records import PoolStep, Question
from prmbook.utils import images

FRUIT = ("apples", "pears", "plums", "figs", "limes", "dates")
SUBSETS = ("read", "largest", "add")
QUESTIONS_PER_SUBSET = {"benchmark": 40, "train": 20, "pool": 4}
IMAGE_SIZE, BASELINE_Y, UNIT_HEIGHT = 384, 340, 15  # pixels


def _render_chart(counts: dict[str, int]) -> bytes:
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
    draw, font, width = ImageDraw.Draw(image), ImageFont.load_default(24), IMAGE_SIZE // len(counts)
    for index, (name, count) in enumerate(counts.items()):
        center, top = width * index + width // 2, BASELINE_Y - UNIT_HEIGHT * count
        draw.rectangle((center - 36, top, center + 36, BASELINE_Y), "steelblue")
        draw.text((center, top - 6), str(count), "black", font, "ms")
        draw.text((center, BASELINE_Y + 28), name, "black", font, "ms")
    return images.to_png(image)


def _draw_question(subset: str, counts: dict[str, int], rng: Random) -> tuple[str, int, str]:
    """Return a question about `counts`, its answer, and a step that derives the answer."""
    first, second = rng.sample(sorted(counts), 2)
    if subset == "read":
        return f"How many {first} are there?", counts[first], f"The bar of {first} shows {counts[first]}."
    if subset == "largest":
        return "What is the largest value?", max(counts.values()), f"The tallest bar shows {max(counts.values())}."
    total = counts[first] + counts[second]
    step = f"The bars of {first} and {second} show {counts[first]} + {counts[second]} = {total}."
    return f"How many {first} and {second} are there together?", total, step


@cache
def _generate_charts(partition: str) -> list[tuple[Question, str, bytes]]:
    charts = []
    for subset in SUBSETS:
        rng = Random(f"charts/{partition}/{subset}")
        for index in range(QUESTIONS_PER_SUBSET[partition]):
            counts = dict(zip(rng.sample(FRUIT, 3), rng.sample(range(2, 20), 3), strict=True))
            chart, (text, answer, step) = _render_chart(counts), _draw_question(subset, counts, rng)
            problem = images.add_image_markers(text, [images.hash_image(chart)])
            charts.append((Question(f"{subset}-{index}", problem, str(answer), subset), step, chart))
    return charts


def generate_questions(partition: str = "benchmark") -> list[Question]:
    return [question for question, _, _ in _generate_charts(partition)]


def generate_pool(partition: str = "benchmark") -> list[PoolStep]:
    return [PoolStep(question.problem, step, True) for question, step, _ in _generate_charts("pool")]


def render_all_images() -> dict[str, bytes]:
    charts = [chart for partition in QUESTIONS_PER_SUBSET for _, _, chart in _generate_charts(partition)]
    return {images.hash_image(chart): chart for chart in charts}
