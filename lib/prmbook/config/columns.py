"""The accepted names of input columns. Of each tuple of aliases, the first that a row has is used."""

import re
from collections.abc import Iterable
from functools import lru_cache

from prmbook.config.read_options import ReadOptions

ID = ("id", "unique_id", "idx")
PROBLEM = ("problem", "question", "prompt")
BEFORE_PROBLEM, AFTER_PROBLEM = ("body", "context", "passage"), ("options", "option", "choices")
GOLD = ("gt", "gold", "ground_truth", "gold_answer", "gt_answer", "expected_answer", "target")
ANSWER = ("answer", *GOLD)
TEXTS = ("completions", "samples", "response", "steps")
# Problem sets also use these for a reference solution, so they count only if no policy generates the candidates.
AMBIGUOUS_TEXTS = ("responses", "completion", "outputs", "output", "generations", "generation")
STEP_SCORES, REWARD, FLAGS = ("scores", "step_scores"), ("pred_score",), ("correct", "score", "labels", "is_correct")
FINISH_REASON = ("finish_reason", "finish_reasons", "finishreason", "stop_reason", "stop_reasons", "done_reason")
IMAGES = (
    *("image", "images", "image_path", "image_paths", "image_url", "image_file", "img", "decoded_image"),
    *(f"image_{number}" for number in range(1, 8)),
)

# The keys that `data.columns` accepts: for a study, and for recorded results.
_SHARED_COLUMNS = ("id", "problem", "steps", "label", "subset", "error_type")
DATA_COLUMNS = (*_SHARED_COLUMNS, "answer", "completions", "scores", "pred_score", "correct", "finish_reason", "image")
RESULT_COLUMNS = (
    *_SHARED_COLUMNS,
    *("prediction", "step_scores", "arm", "n_steps", "contaminated", "flagged_by", "model", "precision", "contract"),
    *("references", "labels"),
)

_OTHER_COLUMNS = (
    *("inputs", "input", "instruction", "next_response", "rating", "doc", "resps"),
    *("modified_question", "modified_process", "uid", "gold_label", "predicted_label", "label", "prediction"),
)
_KNOWN_COLUMNS = {*ID, *PROBLEM, *ANSWER, *TEXTS, *AMBIGUOUS_TEXTS, *STEP_SCORES, *FLAGS, *_OTHER_COLUMNS}


@lru_cache(maxsize=4096)
def normalize_column(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def is_table_header(names: Iterable[object], read_options: ReadOptions) -> bool:
    """Return whether two of `names` are known columns. Every layout has two; a title or a settings file does not."""
    known_columns = set(_KNOWN_COLUMNS)
    for source in read_options.mapped_sources:
        known_columns |= {normalize_column(source), normalize_column(source.partition(".")[0])}
    return len(known_columns.intersection(normalize_column(str(name)) for name in names)) >= 2
