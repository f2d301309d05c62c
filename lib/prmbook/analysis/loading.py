"""The loader for every kind of result."""

from collections.abc import Sequence
from pathlib import Path
from typing import overload

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.candidate_results import CandidateResults
from prmbook.analysis.results import Results
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.training_results import TrainingResults
from prmbook.errors import PrmbookError
from prmbook.storage import run_directory

type Sources = str | Path | Sequence[str | Path]

SINGLE_RUN_CLASSES = (CandidateResults, SearchResults, TrainingResults)


@overload
def load_results(sources: Sources, overrides: Sequence[str] = ()) -> Results: ...
@overload
def load_results[R: Results](sources: Sources, overrides: Sequence[str] = (), *, expected: type[R]) -> R: ...
def load_results(sources: Sources, overrides: Sequence[str] = (), *, expected: type[Results] | None = None) -> Results:
    """Return the results of one run, in the class for its kind, or the `ArmResults` of any mix of sources.

    A source is a run, one arm of a run, a table, or a directory of tables. Raise unless the class is `expected`.
    """
    paths = [Path(sources)] if isinstance(sources, str | Path) else [Path(source) for source in sources]
    for path in paths:
        if not path.exists():
            raise PrmbookError(f"{path}: no such file or directory.")
    run = paths[0] if len(paths) == 1 and run_directory.contains_run(paths[0]) else None
    if expected and expected is not ArmResults and not run:
        names = ", ".join(map(str, paths))
        raise PrmbookError(f"Expected one run of kind '{expected.kind}', but got {names}. Pass that run's directory.")
    if run:
        kind = expected.kind if expected else run_directory.get_study_kind(run)
        for results_class in SINGLE_RUN_CLASSES:
            if results_class.kind == kind:
                return results_class(run, overrides)
    return ArmResults(run, overrides, paths)
