"""Retrieve references: labelled steps from a *pool* of solutions, shown in a grader's prompt as examples.

Retrieval finds the pool questions nearest to the problem, then those of their steps nearest to the step being graded.
The *guard* excludes pool questions that duplicate the problem, since their labels would leak the answer. The *control*
replaces each reference with a random one of the same label and length, so that only relevance differs.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from random import Random
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
lazy import torch
lazy from bm25s import BM25
lazy from sentence_transformers import SentenceTransformer
lazy from sklearn.decomposition import PCA

from prmbook.config.arm_settings import SelectionSettings
from prmbook.data.containment import ContainmentIndex
from prmbook.records import PoolStep, normalize_text
from prmbook.utils import images
from prmbook.utils.hub import fetch_model_directory
lazy from prmbook.engine.devices import cpu_has_bf16

Vectors = NDArray[np.float32]
Indices = NDArray[np.intp]


class ReferenceIndex:
    """A searchable pool. The guard always uses `embedding`, so it excludes the same questions under any `ranker`."""

    def __init__(
        self, pool: Sequence[PoolStep], embedding: Embedding | MultiModalRanker, ranker: Ranker | None = None
    ) -> None:
        self.pool, self.embedding, self.ranker = pool, embedding, ranker or embedding
        self.questions = list_pool_questions(pool)
        index_by_question = {text: index for index, text in enumerate(self.questions)}
        self.question_indices = np.array([index_by_question[step.question] for step in pool])
        self._steps_by_question = np.split(
            np.argsort(self.question_indices), np.bincount(self.question_indices).cumsum()
        )
        correct = np.array([step.correct for step in pool])
        self.eligible = {"any": np.ones_like(correct), "correct": correct, "incorrect": ~correct}

    @cached_property
    def _questions_by_text(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, text in enumerate(self.questions):
            indices[normalize_text(text)].append(index)
        return indices

    @cached_property
    def _containment_index(self) -> ContainmentIndex:
        return ContainmentIndex(self.questions)

    def encode_queries(self, texts: Sequence[str]) -> list[EncodedQuery]:
        vectors = self.embedding.encode_queries(texts)
        ranker_inputs = vectors if self.ranker is self.embedding else self.ranker.encode_queries(texts)
        return [EncodedQuery(*pair) for pair in zip(vectors, ranker_inputs, strict=True)]

    def find_neighbourhood(self, problem: str, query: EncodedQuery, selection: SelectionSettings) -> Neighbourhood:
        """Apply the guard to `problem`, and rank the remaining questions.

        The guard excludes a question if either text contains the other, or if their cosine reaches `selection.guard`.
        """
        similarity = self.embedding.score_questions(query.vector)
        verbatim = np.zeros(len(similarity), bool)
        verbatim[self._questions_by_text.get(normalize_text(problem), [])] = True
        barred = verbatim | (similarity >= selection.guard)
        matches = self._containment_index.find_matches(problem)
        barred[matches] = True
        has_eligible_step = np.zeros_like(barred)
        has_eligible_step[self.question_indices[self.eligible[selection.only]]] = True
        allowed = np.flatnonzero(has_eligible_step & ~barred)
        nearest = _select_top_k(allowed, self.ranker.score_questions(query.ranker_input)[allowed], selection.questions)
        return Neighbourhood(similarity, verbatim, matches, barred, nearest)

    def _list_candidate_steps(self, neighbourhood: Neighbourhood, selection: SelectionSettings) -> Indices:
        step_groups = [self._steps_by_question[question] for question in neighbourhood.nearest]
        steps = np.concatenate([np.empty(0, np.intp), *step_groups])
        return np.sort(steps[self.eligible[selection.only][steps]])

    def find_nearest_steps(
        self, neighbourhood: Neighbourhood, query: EncodedQuery, selection: SelectionSettings
    ) -> Indices:
        steps = self._list_candidate_steps(neighbourhood, selection)
        return _select_top_k(steps, self.ranker.score_steps(query.ranker_input, steps), selection.count)

    def retrieve(
        self, neighbourhood: Neighbourhood, query: EncodedQuery, selection: SelectionSettings, rng: Random
    ) -> Indices:
        """Return one step's references as pool indices. At level `question`, draw one from each nearest question."""
        if selection.level == "step":
            return self.find_nearest_steps(neighbourhood, query, selection)
        steps = self._list_candidate_steps(neighbourhood, selection)
        step_groups: list[list[int]] = [
            steps[self.question_indices[steps] == question].tolist()
            for question in neighbourhood.nearest[: selection.count]
        ]
        return np.array([rng.choice(group) for group in step_groups], np.intp)


@dataclass
class EncodedQuery:
    vector: Vectors  # for the guard
    ranker_input: Any  # for the ranker


@dataclass
class Neighbourhood:
    """The relation of one problem to the pool's questions."""

    similarity: Vectors  # each question's cosine with the problem
    verbatim: NDArray[np.bool_]  # whether each question equals the problem, after `normalize_text`
    containment_matches: list[int]  # the questions that contain the problem, or that it contains
    excluded: NDArray[np.bool_]  # whether the guard excludes each question
    nearest: Indices  # the questions that references come from


class RandomControl:
    """The control: a sampler of random references that match retrieved ones in judgement and token length."""

    def __init__(self, index: ReferenceIndex, lengths: Sequence[int]) -> None:
        self.index, self.lengths = index, np.array(lengths)
        step_groups = defaultdict(list)
        for step in np.argsort(self.lengths, kind="stable"):
            step_groups[index.pool[step].judgement].append(step)
        self.steps_by_judgement = {judgement: np.array(steps) for judgement, steps in step_groups.items()}

    def sample_matches(
        self, neighbourhood: Neighbourhood, retrieved: Sequence[Indices], rng: Random
    ) -> Iterator[list[int]]:
        """Yield the pool indices of the random references for each step's `retrieved` references."""
        question_of = self.index.question_indices
        is_unrelated = ~neighbourhood.excluded
        is_unrelated[neighbourhood.nearest] = False
        candidates_by_judgement = {}
        for judgement, steps in self.steps_by_judgement.items():
            # A tiny pool may have no unrelated step with this judgement. The report shows the resulting similarity.
            candidates = steps[is_unrelated[question_of[steps]]]
            candidates = candidates if len(candidates) else steps[~neighbourhood.excluded[question_of[steps]]]
            candidates_by_judgement[judgement] = candidates, self.lengths[candidates]
        for references in retrieved:
            drawn: list[int] = []
            for reference in references:
                candidates, lengths = candidates_by_judgement[self.index.pool[reference].judgement]
                target_length = self.lengths[reference]
                low, high = np.searchsorted(lengths, [target_length, target_length + 1])
                window = slice(max(low - len(references), 0), high + len(references))
                length_gaps = np.abs(lengths[window] - target_length) + 10**6 * np.isin(candidates[window], drawn)
                drawn.append(int(rng.choice(list(candidates[window][length_gaps == length_gaps.min()]))))
            yield drawn


class Ranker(Protocol):
    """A scorer of a query's similarity to the pool's questions and steps. Higher is more similar."""

    def encode_queries(self, texts: Sequence[str]) -> Any:
        """Return each of `texts` as a `query` for the other two methods."""

    def score_questions(self, query: Any) -> Vectors: ...

    def score_steps(self, query: Any, step_indices: Indices) -> Vectors: ...


@dataclass
class Embedding:
    """A `Ranker` by cosine similarity of sentence embeddings. The array fields are stored under their names."""

    encoder: str
    device: str | None
    mean: Vectors
    components: Vectors
    explained: Vectors
    question_vectors: Vectors
    step_vectors: Vectors
    n_cut: int  # the number of texts that were truncated to the encoder's max_seq_length

    def encode_queries(self, texts: Sequence[str]) -> Vectors:
        return _normalize_rows((encode_texts(self.encoder, texts, self.device) - self.mean) @ self.components.T)

    def score_questions(self, query: Vectors) -> Vectors:
        return self.question_vectors @ query

    def score_steps(self, query: Vectors, step_indices: Indices) -> Vectors:
        return self.step_vectors[step_indices] @ query


class MultiModalRanker:
    """A `Ranker` by the mean of text and image cosines. `embed_image` maps an image's name to its vector."""

    def __init__(self, text_ranker: Embedding, questions: Sequence[str], embed_image: Callable[[str], Vectors]) -> None:
        self.text_ranker, self.embed_image = text_ranker, cache(embed_image)
        self.step_vectors = text_ranker.step_vectors
        # Without centring, any two diagrams have nearly the same vector.
        self.image_mean = np.mean(list(map(self.embed_image, images.find_image_names("".join(questions)))), axis=0)
        self.question_vectors = self._append_image_vectors(text_ranker.question_vectors, questions)

    def _append_image_vectors(self, text_vectors: Vectors, texts: Sequence[str]) -> Vectors:
        image_vectors = np.zeros((len(texts), len(self.image_mean)), np.float32)
        for row, text in enumerate(texts):
            for name in images.find_image_names(text):
                image_vectors[row] += self.embed_image(name) - self.image_mean
        return _normalize_rows(np.hstack([text_vectors, _normalize_rows(image_vectors)]))

    def encode_queries(self, texts: Sequence[str]) -> Vectors:
        return self._append_image_vectors(self.text_ranker.encode_queries(texts), texts)

    def score_questions(self, query: Vectors) -> Vectors:
        return self.question_vectors @ query

    def score_steps(self, query: Vectors, step_indices: Indices) -> Vectors:
        return self.step_vectors[step_indices] @ query[: self.step_vectors.shape[1]]


class Bm25:
    """A `Ranker` by shared words, numbers and operators."""

    def __init__(self, pool: Sequence[PoolStep]) -> None:
        logging.getLogger("bm25s").setLevel(logging.WARNING)
        self._questions, self._steps = BM25(), BM25()
        self._questions.index(self.encode_queries(list_pool_questions(pool)), show_progress=False)
        self._steps.index(self.encode_queries([step.step for step in pool]), show_progress=False)

    def encode_queries(self, texts: Sequence[str]) -> list[list[str]]:
        # The tokenizer of bm25s drops single characters, which in maths are digits and variables.
        return [re.findall(r"\w+|[-+*/^=<>]", images.strip_image_markers(text).casefold()) or ["?"] for text in texts]

    def score_questions(self, query: list[str]) -> Vectors:
        return self._questions.get_scores(query)

    def score_steps(self, query: list[str], step_indices: Indices) -> Vectors:
        return self._steps.get_scores(query)[step_indices]


def embed_pool(pool: Sequence[PoolStep], encoder: str, dimensions: int, device: str | None = None) -> dict[str, Any]:
    """Return the arrays of an `Embedding`. One centred PCA is fitted on the questions and the steps together."""
    questions = list_pool_questions(pool)
    texts = questions + [step.step for step in pool]
    # bf16 is faster on a CPU that supports it. Only the pool uses it, since the pool is embedded once and stored.
    with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bf16()):
        vectors = encode_texts(encoder, texts, device)
    pca = PCA(min(dimensions, *vectors.shape), svd_solver="covariance_eigh").fit(vectors)
    reduced = _normalize_rows(pca.transform(vectors))
    model = _load_encoder(encoder, device)
    long_texts = [text for text in texts if len(text) > model.max_seq_length - 2]
    token_ids = model.tokenizer(long_texts, verbose=False)["input_ids"] if long_texts else []
    return {
        "mean": pca.mean_,
        "components": pca.components_,
        "explained": pca.explained_variance_ratio_,
        "question_vectors": reduced[: len(questions)],
        "step_vectors": reduced[len(questions) :],
        "n_cut": np.array(sum(len(ids) > model.max_seq_length for ids in token_ids)),
    }


def encode_texts(encoder: str, texts: Sequence[str], device: str | None = None) -> Vectors:
    """Return a unit vector for each of `texts`. Raise if `encoder` fails to load: there is no fallback."""
    texts = [images.strip_image_markers(text) for text in texts]
    row_by_text = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    model = _load_encoder(encoder, device)
    vectors = model.encode(list(row_by_text), normalize_embeddings=True, show_progress_bar=len(row_by_text) > 2000)
    return vectors[[row_by_text[text] for text in texts]]


def list_pool_questions(pool: Sequence[PoolStep]) -> list[str]:
    return list(dict.fromkeys(step.question for step in pool))


@cache
def _load_encoder(name: str, device: str | None) -> Any:
    return SentenceTransformer(str(fetch_model_directory(name)), device=device, trust_remote_code=False)


def _normalize_rows(vectors: Vectors) -> Vectors:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _select_top_k(indices: Indices, scores: Vectors, count: int) -> Indices:
    """Return the `count` of `indices` with the highest `scores`, best first. Ties keep the pool's seeded order."""
    if len(indices) > count:
        is_top = scores >= np.partition(scores, -count)[-count]
        indices, scores = indices[is_top], scores[is_top]
    return indices[np.argsort(-scores, kind="stable")[:count]]
