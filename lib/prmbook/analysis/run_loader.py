"""Read the arms that a run has stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from prmbook import serializers
from prmbook.analysis.leakage import audit_choices
from prmbook.analysis.options import ArmOptions
from prmbook.config.arm_settings import DecisionSettings
from prmbook.config.base import validate_section
from prmbook.config.study_config import StudyConfig
from prmbook.errors import IncompleteRunError, PrmbookError
from prmbook.records import PoolStep, Row, Solution
from prmbook.scoring import ONE_SCORE, Scoring
from prmbook.storage import run_directory
from prmbook.utils import file_io
from prmbook.utils.hashes import hash_files

RECORDED_RULE = "recorded"  # the rule of an imported prediction, or of imported step verdicts
RECORDED_VERDICTS = Scoring(rules={RECORDED_RULE: ["verdict"]}, gates=["verdict"], reward_score="verdict")


@dataclass
class ArmRows:
    """An arm's rows by id, as in `scores.jsonl`. An imported row may have a `prediction` instead of `steps`."""

    name: str
    origin: Path
    rows: dict[str, Row] = field(default_factory=dict)
    manifest: Row = field(default_factory=lambda: {"settings": {}})
    scoring: Scoring = ONE_SCORE
    arm_options: ArmOptions = ArmOptions()
    study_options: DecisionSettings = DecisionSettings()

    @property
    def settings(self) -> Row:
        return self.manifest["settings"]

    @property
    def is_imported(self) -> bool:
        return "format" not in self.manifest


@dataclass
class LoadedResults:
    """The raw data of a study of arms, accumulated over its sources."""

    arms: dict[str, ArmRows] = field(default_factory=dict)
    solutions: dict[str, Solution] = field(default_factory=dict)
    pool: dict[str, PoolStep] = field(default_factory=dict)
    guard: dict[str, Row] = field(default_factory=dict)  # by solution id
    notes: list[str] = field(default_factory=list)


def read_stored_study(run: Path) -> StudyConfig:
    return validate_section(StudyConfig, run_directory.read_description(run)["study"], run / run_directory.DESCRIPTION)


def check_study_kind(run: Path, expected_kind: str) -> None:
    if (kind := run_directory.get_study_kind(run)) != expected_kind:
        raise PrmbookError(
            f"{run} is a run of kind '{kind}', but kind '{expected_kind}' is expected here. "
            f"Analyse it separately, with `prmbook analyse {run}`."
        )


def _read_choices(path: Path, required_ids: list[str]) -> dict[str, Row]:
    choices = {row["id"]: row for row in file_io.read_rows(path, run_directory.REFERENCES_SHAPE)}
    if missing_ids := [key for key in required_ids if key not in choices]:
        raise PrmbookError(
            f"{path} is truncated: no row has id '{missing_ids[0]}'. Restore it with `prmbook run {path.parents[1]}`."
        )
    return choices


def read_arm(directory: Path, name: str, ids: list[str] | None, stop_below: float | None = None) -> ArmRows:
    """Return the arm's rows for `ids`, or for all of its solutions if None. Raise if the arm is unfinished."""
    scores_file = directory / run_directory.SCORES
    if not scores_file.exists() or not scores_file.stat().st_size:
        raise IncompleteRunError(f"Arm {name} has scored no solution, so it is not analysed.")
    manifest = run_directory.read_manifest(directory)
    scoring = serializers.SCORING.load(manifest["scoring"])
    stored_rows = run_directory.read_scores([scores_file], scoring)
    total = manifest["n_solutions"] if ids is None else len(ids)
    rows = {}
    for key in stored_rows if ids is None else ids:
        if key in stored_rows and (stop_below is None or scoring.is_settled(stored_rows[key], stop_below)):
            rows[key] = stored_rows[key]
    if len(rows) < total:
        raise IncompleteRunError(f"Arm {name} has scored {len(rows)} of {total} solutions, so it is not analysed.")
    return ArmRows(name, directory, rows, manifest, scoring)


def _add_similarities(run: Path, arm: ArmRows, pool_file: Path) -> None:
    choices = _read_choices(run / "index" / arm.manifest["references_file"], list(arm.rows))
    for key, row in arm.rows.items():
        for step, choice in zip(row["steps"], choices[key]["steps"], strict=False):
            step["dropped"] = choice["dropped"]
            if references := choice[arm.settings["references"]]:
                step["similarity"] = mean(reference["similarity"] for reference in references)
                step["question_similarity"] = mean(reference["question_similarity"] for reference in references)
    if not pool_file.exists() or hash_files([pool_file]) != arm.settings["pool"]:
        raise PrmbookError(f"{pool_file} is not the pool that arm {arm.name} was run with. Delete it, and run again.")


def add_run(loaded: LoadedResults, run: Path, aliases: dict[str, str] | None = None) -> None:
    """Add the solutions, references and arms of `run` to `loaded`.

    `aliases` maps each required arm to its name in `loaded`. By default, add all arms, and note unfinished ones.
    """
    description, study = run_directory.read_description(run), read_stored_study(run)
    solutions = {solution.id: solution for solution in run_directory.read_solutions(run)}
    for key, solution in solutions.items():
        existing = loaded.solutions.setdefault(key, solution)
        if (existing.problem, existing.steps) != (solution.problem, solution.steps):
            raise PrmbookError(f"{run} cannot be compared with the other sources: solution '{key}' differs in text.")
    loaded.notes += [note for note in description["notes"] if note not in loaded.notes]
    index_files, has_references = description["index"], False
    for name, alias in (aliases or {name: name for name in study.arm_names}).items():
        arm_settings = study.configured_arms.get(name)
        try:
            stop_below = study.get_stop_threshold(name) if arm_settings else None
            arm = read_arm(run / "arms" / name, alias, list(solutions), stop_below)
        except IncompleteRunError as error:
            if aliases:
                raise
            loaded.notes.append(str(error))
            continue
        arm.study_options = study
        if arm_settings:
            arm.arm_options = ArmOptions(**arm_settings.model_dump(include={"threshold", "rule", "group"}))
        if arm.manifest["references_file"] and index_files:
            _add_similarities(run, arm, run / "index" / index_files["pool"])
            has_references = True
        loaded.arms[alias] = arm
    if not loaded.arms:
        raise PrmbookError(f"{run} has no finished arm. {' '.join(loaded.notes)}")
    if index_files:
        pool = {step.id: step for step in run_directory.read_pool(run / "index" / index_files["pool"])}
        loaded.pool |= pool
        guard_file = run / "index" / index_files["guard"]
        if has_references or guard_file.exists():
            choices = _read_choices(guard_file, list(solutions) if has_references else [])
            for key, choice in audit_choices(choices, solutions.values(), pool).items():
                # With several pools, a solution is contaminated if any of them contains its problem.
                if choice["verbatim"] or choice["near_copies"] or key not in loaded.guard:
                    loaded.guard[key] = choice


def list_arm_directories(path: Path) -> list[Path]:
    """Return the arms of `path`, which is a run, an arm or an arm's scores file; otherwise an empty list."""
    path = path.resolve().parent if path.name == run_directory.SCORES else path.resolve()
    if run_directory.contains_run(path):
        check_study_kind(path, "arms")
        return [path / "arms" / name for name in read_stored_study(path).arm_names]
    return [path] if (path / run_directory.MANIFEST).exists() and (path / run_directory.SCORES).exists() else []


def _qualify_group_names(loaded: LoadedResults) -> None:
    """Prefix a group that occurs in several runs with each run's name, so that different recipes are not averaged."""
    runs_by_group: dict[str | None, set[Path]] = {}
    for arm in loaded.arms.values():
        runs_by_group.setdefault(arm.arm_options.group, set()).add(arm.origin.parents[1])
    for arm in loaded.arms.values():
        group = arm.arm_options.group
        if group and len(runs_by_group[group]) > 1:
            arm.arm_options = arm.arm_options.model_copy(update={"group": f"{arm.origin.parents[1].name} {group}"})


def add_arm_directories(loaded: LoadedResults, directories: Sequence[Path]) -> None:
    """Add the arms in `directories` to `loaded`. A name that is not unique is prefixed with its run's name."""
    name_counts, aliases = Counter(path.name for path in directories), dict[Path, str]()
    for path in directories:
        alias = path.name if name_counts[path.name] == 1 else f"{path.parents[1].name} {path.name}"
        if alias in aliases.values():
            raise PrmbookError(f"Two arms are named '{alias}'. Rename the directory of one of their runs.")
        aliases[path] = alias
    for run in dict.fromkeys(path.parents[1] for path in directories):
        run_arms = [path for path in directories if path.parents[1] == run]
        if run_directory.contains_run(run):
            add_run(loaded, run, {path.name: aliases[path] for path in run_arms})
        else:  # arms that were copied out of their run
            loaded.arms |= {aliases[path]: read_arm(path, aliases[path], None) for path in run_arms}
    _qualify_group_names(loaded)
