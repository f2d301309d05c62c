"""The frozen prompt contract: how a solution step becomes token ids, and at which positions it is scored.

A *grader* is a model that scores each step of a solution. Its *contract* is the prompt format that it was trained on,
with the positions to score and the *head*: the output layers that turn a hidden state into a probability. A
*reference* is a labelled step from a solution to another problem, shown in the prompt as an example.

Tests pin every string here, because changing one changes what a study measures. Other contracts are in `contracts`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from prmbook.records import Labels, PoolStep, TokenizedPrompt, compute_digest
from prmbook.scoring import ONE_SCORE, Scoring
from prmbook.utils.tokenizer import Tokenizer

GOOD, BAD, MASK = "<+>", "<->", "<extra>"
QUESTION_PREFIX = "\n\n Question: "
CURRENT_STEP_PREFIX = "Current Step: "
STAGE_1 = f" Math reasoning: {MASK}, Consistency: {MASK}"
STAGE_2 = f" Math reasoning: {GOOD}, Consistency: {GOOD}, Correctness: {MASK}"

# Accurate for random and unlabelled references too: it calls them neither similar nor graded.
INTRODUCTION = "Here are steps from solutions to other questions, for reference."
REFERENCE_CHARACTERS = 600
ERROR_NAMES = {
    (True, True): "no error",
    (False, True): "math error",
    (True, False): "consistency error",
    (False, False): "math and consistency error",
}

# The inputs of `Contract.compute_fingerprint`. Changing them invalidates every stored arm.
PROBE_PROBLEM = "What is 2 + 3 * 4?"
PROBE_STEPS = ("First, 3 * 4 = 12.", "Then:\n2 + 12 = 14. <extra> ки", "The answer is \\boxed{14}.")
PROBE_REFERENCES = (
    PoolStep("q" * 700, "s" * 700, correct=True),
    PoolStep("q", "s", correct=False),
    PoolStep("q", "s", correct=True, math=True, consistency=True),
    PoolStep("q", "s", correct=False, math=True, consistency=False),
    PoolStep("q", "s", correct=False, math=False, consistency=True),
    PoolStep("q", "s", correct=False, math=False, consistency=False),
)


class Contract(ABC):
    """A grader's prompt format and head. A subclass implements `reads`, and sets `head` or `verdict_ids`."""

    scoring = ONE_SCORE
    # A score comes from two rows of `lm_head`, or else from the linear layers named in `head`, with ReLU between
    # them. The last layer has one output (a sigmoid) or two (a softmax whose class 1 is good).
    verdict_ids: Sequence[int] = ()  # the good token, then the bad
    head: tuple[str, ...] = ()
    # For training a plain language model: a new head's output count, and the tokens to add to the vocabulary.
    head_output_count = 2
    special_tokens: Mapping[str, str] = {}  # each token, and the word whose embedding initializes it
    takes_references = False  # whether `reads` inserts its `references` argument into the prompt

    # Settings that a study can override. None if the contract has no such setting.
    instruction: str | None = None
    separator: str | None = None
    processbench_separator: str | None = None  # set if ProcessBench's script differs from the model's authors
    references_at: str | None = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @classmethod
    def derive(cls, **changes: str | None) -> type[Self]:
        """Return a subclass with the attributes in `changes` that are not None. `cls` itself is not modified."""
        overrides = {name: value for name, value in changes.items() if value is not None}
        return type(cls.__name__, (cls,), overrides) if overrides else cls

    @abstractmethod
    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        """Return the prompts that score the last of `steps`. Special tokens in the arguments are already escaped."""

    def build_prompts(
        self, problem: str, steps: Sequence[str], references: Sequence[PoolStep] = (), labels: Labels = "tokens"
    ) -> list[TokenizedPrompt]:
        """Call `reads` on untrusted text: escape its special tokens, and insert `references` at `references_at`."""
        escape = self.tokenizer.escape_special_tokens
        reference_text = format_references(references, labels, escape)
        problem, steps = escape(problem), [escape(step) for step in steps]
        if reference_text and self.references_at == "before_step":
            return self.reads(problem, [*steps[:-1], reference_text, steps[-1]], "")
        if reference_text and self.references_at == "after_question":
            return self.reads(f"{problem}\n\n{reference_text}", steps, "")
        if reference_text and not self.takes_references:
            return self.reads(f"{reference_text}\n\n{problem}", steps, "")
        return self.reads(problem, steps, reference_text)

    def compute_fingerprint(self, labels: Labels | None = None) -> str:
        """Return a digest of the probe prompts and of the head. With `labels`, the prompts include references."""
        references = PROBE_REFERENCES if labels else ()
        probe_prompts = []
        for step_count in range(1, len(PROBE_STEPS) + 1):
            for prompt in self.build_prompts(PROBE_PROBLEM, PROBE_STEPS[:step_count], references, labels or "tokens"):
                probe_prompts.append((prompt.ids, prompt.positions))
        return compute_digest(probe_prompts, list(self.verdict_ids), self.head)


class PathFinder(Contract):
    """The two-stage prompt of the authors' training and ProcessBench code (declare-lab/PathFinder-PRM)."""

    scoring = Scoring(
        rules={
            "full": ["math", "consistency", "correctness"],  # either stage: the retrieval study's rule
            "typing": ["math", "consistency"],  # stage 1 alone: the authors' ProcessBench script
        },
        gates=["math", "consistency"],
        reward_score="correctness",  # the authors' search: -1 on a stage-1 flag, and else this
        vetoes=["math", "consistency"],
    )
    special_tokens = {GOOD: " correct", BAD: " wrong", MASK: " ?"}
    takes_references = True
    instruction: str = (
        "You are a Math Teacher. Given a question and a student's solution, evaluate the mathematical "
        "correctness, logic consistency of the current step and whether it will lead to the correct final "
        "solution"
    )
    before_first_step = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        *self.verdict_ids, self.mask_id = tokenizer.single_ids(GOOD, BAD, MASK)

    @classmethod
    def build_messages(
        cls, problem: str, steps: Sequence[str], references: str = "", stage: str = STAGE_1
    ) -> list[dict[str, str]]:
        user_text = cls.instruction + (f"\n\n{references}" if references else "") + QUESTION_PREFIX + problem
        previous_steps = "\n\n".join([*steps[:-1], ""]) or cls.before_first_step
        return [
            {"role": "user", "content": user_text},
            {"role": "assistant", "content": previous_steps + CURRENT_STEP_PREFIX + steps[-1] + stage},
        ]

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        prompts = []
        for stage, score_names in ((STAGE_1, ["math", "consistency"]), (STAGE_2, ["correctness"])):
            messages = self.build_messages(problem, steps, references, stage)
            ids = self.tokenizer.encode_array(self.tokenizer.apply_chat_template(messages))
            before_masks = (np.flatnonzero(np.equal(ids, self.mask_id)) - 1).tolist()
            prompts.append(TokenizedPrompt(ids, dict(zip(score_names, before_masks[-len(score_names) :], strict=True))))
        return prompts


class PathFinderCard(PathFinder):
    """The prompt in the model card, which the published retrieval study used."""

    instruction = PathFinder.instruction.replace("mathematical", "mathemetical")
    before_first_step = "\n\n"


def read_last(ids: Sequence[int], token: int | None = None, before: int = 0) -> list[TokenizedPrompt]:
    """Return one prompt, scored `before` positions before the last `token` in `ids`, or before the last position."""
    offset_from_end = 0 if token is None else ids[::-1].index(token)
    return [TokenizedPrompt(ids, {"score": len(ids) - 1 - offset_from_end - before})]


def format_references(references: Sequence[PoolStep], labels: Labels, escape: Callable[[str], str] = str) -> str:
    """Return INTRODUCTION and a numbered block for each of `references`, or an empty string if there are none."""
    blocks = [
        f"Reference {number}:\n{format_reference_body(reference, escape)}{format_judgement(reference, labels)}"
        for number, reference in enumerate(references, start=1)
    ]
    return "\n\n".join([INTRODUCTION, *blocks]) if blocks else ""


def format_reference_body(reference: PoolStep, escape: Callable[[str], str] = str) -> str:
    question, step = reference.question[:REFERENCE_CHARACTERS], reference.step[:REFERENCE_CHARACTERS]
    return f"Question: {escape(question)}\nStep: {escape(step)}"


def format_judgement(reference: PoolStep, labels: Labels) -> str:
    if labels == "none":
        return ""
    marks = ("incorrect", "correct") if labels == "words" else (BAD, GOOD)
    is_flipped = labels == "flipped"
    if reference.math is None or reference.consistency is None:
        correct = reference.correct != is_flipped
        verdict = f"Correctness: {marks[correct]} ({'no error' if correct else 'error'})"
    else:
        math, consistency = reference.math != is_flipped, reference.consistency != is_flipped
        if is_flipped and not reference.correct:
            math = consistency = True  # an error of one type must not flip into an error of the other
        error_name = ERROR_NAMES[math, consistency]
        verdict = f"Math reasoning: {marks[math]}, Consistency: {marks[consistency]} ({error_name})"
    return f"\nTeacher's judgement: {verdict}"
