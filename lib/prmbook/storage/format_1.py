"""Read run directories of format 1, without modifying them."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

lazy import tokenizers
lazy import transformers

from prmbook import serializers
from prmbook.config.columns import AFTER_PROBLEM, BEFORE_PROBLEM, IMAGES
from prmbook.contract import Contract, PathFinder
from prmbook.contracts.registry import CONTRACTS, find_contract
from prmbook.data.questions import load_questions
from prmbook.data.solutions import draw_sample
from prmbook.errors import PrmbookError
from prmbook.records import Candidate, Question, Row, compute_digest
from prmbook.scoring import ONE_SCORE
from prmbook.utils import file_io
from prmbook.utils.tokenizer import Tokenizer

SEPARATORS = {"rlhflow-prm": " ", "rlhflow-orm": " ", "trl": "\n"}
# Format 1 identified a contract by name only. These are its contracts' fingerprints under `_build_byte_tokenizer`.
FINGERPRINTS = {
    "pathfinder": "4128c3e02be279de",
    "pathfinder-card": "54c216de28333223",
    "qwen-prm": "8cc13c2570cecefa",
    "math-shepherd": "3c48beed6cf303c4",
    "rlhflow-prm": "bbd52485b757a501",
    "rlhflow-orm": "a2518eb2d6ff65c5",
    "skywork": "d67f5421cb458d2b",
    "trl": "7eb8de87c4bd7aba",
}
FINGERPRINTS_WITH_REFERENCES = {"pathfinder": "1e966522720044d8", "pathfinder-card": "bd3fc3b445f8acea"}


def _build_byte_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token per byte, so that a fingerprint depends on no model's vocabulary."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {character: index for index, character in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = byte_level
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    pretrained = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)
    pretrained.add_tokens(["<+>", "<->", "<extra>", "<extra_0>"])
    return Tokenizer(pretrained)


def _is_unchanged(name: str, contract: Contract, with_references: bool) -> bool:
    if with_references and name in FINGERPRINTS_WITH_REFERENCES:
        fingerprints = [contract.compute_fingerprint(labels) for labels in ("tokens", "words", "none", "flipped")]
        return compute_digest(fingerprints) == FINGERPRINTS_WITH_REFERENCES[name]
    return contract.compute_fingerprint() == FINGERPRINTS[name]


def has_same_prompts(contract: str, with_references: bool) -> bool:
    """Return whether `contract`, or each built-in contract that it extends, still gives the prompts of format 1."""
    tokenizer, contract_class = _build_byte_tokenizer(), find_contract(contract)
    base_names = [name for name in FINGERPRINTS if issubclass(contract_class, CONTRACTS[name])]
    return all(_is_unchanged(name, CONTRACTS[name](tokenizer), with_references) for name in base_names)


def upgrade_manifest(manifest: Row, scores_path: Path) -> Row:
    """Return `manifest` in format 2, without the prompt fingerprints."""
    settings = {key: value for key, value in manifest["settings"].items() if key != "all_steps"}
    if settings.get("contract") in SEPARATORS:
        settings["separator"] = SEPARATORS[settings["contract"]]
    has_two_stages = scores_path.exists() and b'"consistency": ' in scores_path.read_bytes()
    scoring = PathFinder.scoring if has_two_stages else ONE_SCORE
    return manifest | {"settings": settings, "scoring": serializers.SCORING.dump(scoring)}


def get_references_name(settings: Row, grader: Row, data: str) -> str:
    return f"references-{compute_digest(settings, grader['model'], grader['contract'], data)}.jsonl"


def _build_truncation_error(directory: Path) -> PrmbookError:
    return PrmbookError(f"{directory / 'solutions.jsonl'} is truncated. `prmbook run {directory}` rewrites it.")


def read_solution_rows(directory: Path, study: Row) -> list[Row]:
    """Read solutions.jsonl, which has no digest. Raise if a subset has fewer rows than an arm has scored."""
    rows = file_io.read_rows(directory / "solutions.jsonl", {"id": str, "problem": str, "steps": list, "subset": str})
    if study.get("best_of_n") is not None:
        return rows  # `read_questions` checks these
    data, stored_counts = study.get("data", {}), Counter(row["subset"] for row in rows)
    for scores_path in directory.glob("arms/*/scores.jsonl"):
        scored_counts = Counter(row["subset"] for row in file_io.read_rows(scores_path, {"subset": str}))
        for subset in data.get("subsets") or scored_counts:
            expected_count = min(scored_counts[subset], data.get("per_subset") or scored_counts[subset])
            if stored_counts[subset] < expected_count:
                raise _build_truncation_error(directory)
    return rows


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def read_questions(directory: Path, study: Row) -> list[Question]:
    """Return a best-of-N study's questions. Format 1 stored no gold answers, so they are reread from the source."""
    data = study.get("data", {})
    # Format 1 showed its graders the question alone, and its stored scores are of that text.
    columns = dict.fromkeys((*BEFORE_PROBLEM, *AFTER_PROBLEM, *IMAGES)) | data.get("columns", {})
    source = load_questions(data.get("source", "generated"), data.get("split"), columns, has_policy=True)
    selected = [question for question in source if question.subset in (data.get("subsets") or [question.subset])]
    rows_by_question = defaultdict(list)
    for row in read_solution_rows(directory, study):
        rows_by_question[row["id"].rsplit("/", 2)[0]].append(row)
    unfinished = set()
    for path in directory.glob("candidates/samples-*.jsonl"):
        for row in file_io.read_rows(path, {"problem": str, "text": str, "finished": bool}):
            if not row["finished"]:
                unfinished.add((row["problem"], _remove_whitespace(row["text"])))

    questions = []
    for question in draw_sample(selected, data.get("per_subset"), study.get("seed", 0)):
        rows = rows_by_question[question.id]
        recorded = question.candidates or [None] * study["best_of_n"]["n"]
        if len(rows) < len(recorded):
            raise _build_truncation_error(directory)
        candidates = []
        for row, candidate in zip(rows, recorded, strict=False):
            text = _remove_whitespace("".join(row["steps"]))
            if row["problem"] != question.problem or (candidate and _remove_whitespace(candidate.text) != text):
                raise PrmbookError(f"{data['source']}: '{question.id}' has changed since {directory} was created.")
            candidate = candidate or Candidate((), finished=(question.problem, text) not in unfinished)
            candidates.append(replace(candidate, steps=tuple(row["steps"])))
        questions.append(replace(question, candidates=tuple(candidates)))
    return questions


def contains_search(directory: Path) -> bool:
    """Return whether `directory` has a search of format 1, which wrote no `study.json`."""
    return any(directory.glob("search/results-*.json"))


def list_search_results(directory: Path) -> list[Path]:
    """Return the result files, oldest first. There is one for each set of settings that was run."""
    return sorted(directory.glob("search/results-*.jsonl"), key=lambda path: path.stat().st_mtime)
