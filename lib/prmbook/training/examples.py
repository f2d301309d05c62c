"""Read training examples, remove the study's problems, and split off a held-out set."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from prmbook import serializers
from prmbook.backends.deployments import get_policy_identity
from prmbook.config.arm_settings import RetrievalSettings
from prmbook.config.constants import LESSONS_SOURCE, SAMPLES_SOURCE
from prmbook.config.read_options import ReadOptions
from prmbook.config.section_settings import TrainingSettings
from prmbook.data.answers import Checker
from prmbook.data.containment import ContainmentIndex
from prmbook.data.pools import MalformedRowCounter, read_labelled_steps
from prmbook.data.questions import read_questions
from prmbook.data.sources import DataFile, list_data_files
from prmbook.data.synthetic import replies
from prmbook.data.synthetic.catalog import SOURCES
from prmbook.errors import PrmbookError
from prmbook.records import Example, PoolStep, Row, compute_digest, normalize_text
from prmbook.retriever import Embedding, embed_pool
from prmbook.training import policy_samples
from prmbook.utils import hashes

HELD_OUT_FRACTION = 0.1  # of the problems
SOLUTION_LEVEL_LOSSES = ("outcomes", "text")  # they read whole solutions, in any layout of candidates


def _list_files(settings: TrainingSettings) -> list[DataFile]:
    options = ReadOptions(section="training.data", **settings.data.read_option_keys)
    return list_data_files(settings.data.source, settings.data.split, default_split="train", options=options)


def get_source_identity(settings: TrainingSettings) -> Row:
    """Return the content digests of `settings.data`. A generated source is identified by its first 200 examples."""
    data = settings.data
    if data.source == SAMPLES_SOURCE:
        digest = compute_digest(get_policy_identity(policy_samples.POLICY))
    elif data.source in (LESSONS_SOURCE, *SOURCES):
        digest = compute_digest(list(map(serializers.EXAMPLE.dump, islice(_generate_examples(settings, 0), 200))))
    else:
        digest = hashes.hash_files(file.path for file in _list_files(settings))
    return {"examples": digest, "size": data.size, "reading": compute_digest(data.read_option_keys)}


def _generate_examples(settings: TrainingSettings, seed: int) -> Iterator[Example]:
    name, loss = settings.data.source, settings.loss
    if name == SAMPLES_SOURCE and loss != "text":
        return policy_samples.generate_labelled_samples(settings.data.size, seed, by_outcome=loss == "outcomes")
    if name == LESSONS_SOURCE and loss == "text":
        return islice(replies.generate_replies(seed, replies.LESSON_WEIGHTS), settings.data.size)
    generate = None
    if name in SOURCES and loss != "outcomes":
        generate = SOURCES[name].generate_replies if loss == "text" else SOURCES[name].generate_step_labels
    if not generate:
        raise PrmbookError(f"training.data.source={name!r} has no examples for training.loss={loss!r}.")
    return islice(generate(seed), settings.data.size)


def _read_solution_examples(settings: TrainingSettings, notes: list[str]) -> Iterator[Example]:
    """Yield each candidate, labelled by its flag or the answer check. The loss `text` gets only correct ones."""
    data = settings.data
    source = read_questions(
        data.source,
        data.split,
        default_split="train",
        allow_images=False,
        section="training.data",
        **data.read_option_keys,
    )
    notes += source.notes
    with Checker() as checker:
        for question in source.items:
            flags = [candidate.correct for candidate in question.candidates]
            if None in flags:
                rows = checker.judge(question.answer, [candidate.text for candidate in question.candidates])
                flags = [row["correct"] if flag is None else flag for flag, row in zip(flags, rows, strict=True)]
            for candidate, flag in zip(question.candidates, flags, strict=True):
                if flag or settings.loss == "outcomes":
                    yield Example(question.problem, candidate.steps, float(bool(flag)), finished=candidate.finished)


def read_examples(settings: TrainingSettings, seed: int, notes: list[str]) -> Iterator[Example | None]:
    """Yield the examples of `settings.data`, with None for a step that is labelled neither correct nor incorrect."""
    if settings.data.source in (LESSONS_SOURCE, SAMPLES_SOURCE, *SOURCES):
        yield from _generate_examples(settings, seed)
    elif settings.loss in SOLUTION_LEVEL_LOSSES:
        yield from _read_solution_examples(settings, notes)
    else:
        options = ReadOptions(section="training.data", **settings.data.read_option_keys)
        malformed = MalformedRowCounter()
        yield from read_labelled_steps(
            _list_files(settings), options, malformed, allow_soft_labels=settings.loss != "steps"
        )
        notes += options.notes
        if malformed.count:
            notes.append(malformed.describe("training set"))


def group_by_problem(examples: Iterable[Example | None], counts: Counter[str]) -> dict[str, list[Example]]:
    """Return the distinct `examples` by problem, each with the mean of its labels, and update `counts`."""
    labels_by_example = defaultdict(list)
    for example in examples:
        counts["read"] += 1
        if example is None:
            counts["neutral, unrated or blank"] += 1
        else:
            labels_by_example[replace(example, label=1.0)].append(example.label)
    examples_by_problem = defaultdict(list)
    for example, labels in labels_by_example.items():
        counts["repeats"] += len(labels) - 1
        examples_by_problem[example.problem].append(replace(example, label=sum(labels) / len(labels)))
    return examples_by_problem


def find_overlapping_problems(
    problems: Sequence[str], test_problems: Collection[str], retrieval: RetrievalSettings
) -> set[str]:
    """Return the `problems` that the retrieval guard matches to `test_problems`, even after an instruction."""
    if not test_problems or not problems:
        return set()
    normalized_texts, encoder = {normalize_text(problem) for problem in test_problems}, retrieval.guard_encoder
    texts = list(dict.fromkeys([*problems, *test_problems]))
    arrays = embed_pool([PoolStep(text, text, True) for text in texts], encoder, retrieval.dimensions)
    vector_by_text = dict(zip(texts, Embedding(encoder, None, **arrays).question_vectors, strict=True))
    test_vectors = np.stack([vector_by_text[problem] for problem in test_problems])
    containment_index, overlapping = ContainmentIndex(test_problems), set()
    for problem in problems:
        is_copy = normalize_text(problem) in normalized_texts or containment_index.find_matches(problem)
        if is_copy or (test_vectors @ vector_by_text[problem]).max() >= retrieval.guard:
            overlapping.add(problem)
    return overlapping


def split_held_out(
    examples: dict[str, list[Example]], size: int, held_out_size: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """Return up to `size` training examples, and up to `held_out_size` of other problems, in a seeded order."""
    problems = sorted(examples, key=lambda problem: compute_digest(seed, normalize_text(problem)))
    held_out, training, split_index = list[Example](), list[Example](), 0
    while split_index < len(problems) * HELD_OUT_FRACTION and len(held_out) < held_out_size:
        held_out += examples[problems[split_index]]
        split_index += 1
    excluded = {normalize_text(problem) for problem in problems[:split_index]}
    containment = ContainmentIndex(problems[:split_index])
    for problem in problems[split_index:]:
        if len(training) < size and normalize_text(problem) not in excluded and not containment.find_matches(problem):
            training += examples[problem]
    return training[:size], held_out[:held_out_size]
