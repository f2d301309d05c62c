"""A study's inputs: its sample of solutions or questions."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from prmbook import serializers
from prmbook.backends.deployments import get_policy_identity
from prmbook.config.read_options import ReadOptions
from prmbook.config.study_config import StudyConfig
from prmbook.data.questions import read_questions
from prmbook.data.row_reader import read_records
from prmbook.data.sampling import draw_study_sample
from prmbook.data.solutions import read_solutions
from prmbook.data.sources import list_data_files
from prmbook.data.synthetic.catalog import SOURCES
from prmbook.data.synthetic.injected_effect import update_sample_note
from prmbook.errors import PrmbookError
from prmbook.records import Question, Row, Solution, compute_digest
from prmbook.storage import run_directory
from prmbook.utils import images


@dataclass
class Inputs:
    digest: str  # of the whole source, so that a larger sample can reuse a smaller one's rows
    total: int  # the number of items in the source
    files: list[str]
    notes: list[str]
    solutions: list[Solution] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    images: dict[str, bytes] = field(default_factory=dict)  # of the questions, by name


def read_solution_inputs(study: StudyConfig) -> Inputs:
    data = study.data
    source = read_solutions(data.source, data.split, **data.read_option_keys)
    if source.items[0].step_labels and not study.all_steps:
        raise PrmbookError(f"{data.source} judges every step, so the study needs `all_steps: true`.")
    digest = compute_digest(sorted(compute_digest(serializers.SOLUTION.dump(solution)) for solution in source.items))
    sample = draw_study_sample(study, source.items)
    return Inputs(digest, len(source.items), source.files, update_sample_note(source.notes, sample), solutions=sample)


def get_sampling_identity(study: StudyConfig) -> Row:
    """Return everything that a best-of-N study's candidates depend on; nothing if they come from a file."""
    if study.best_of_n and study.best_of_n.policy:
        return get_policy_identity(study.best_of_n.policy) | {"seed": study.seed}
    return {}


def _check_question(study: StudyConfig, question: Question) -> None:
    prefix, config = f"{study.data.source}: problem '{question.id}'", study.best_of_n
    if not config:
        if question.answer is None:
            raise PrmbookError(f"{prefix} has no gold answer to judge a search by.")
    elif question.candidates and config.policy:
        raise PrmbookError(f"{prefix} has candidates, so it needs no best_of_n.policy.")
    elif not question.candidates and not config.policy:
        raise PrmbookError(
            f"{prefix} has no candidates, so it needs a best_of_n.policy. If a column holds them, name it with "
            "`data.columns: {completions: NAME}`."
        )
    elif question.candidates and len(question.candidates) < (config.n or 0):
        raise PrmbookError(f"{prefix} has fewer than {config.n} candidates.")


def questions_of(study: StudyConfig) -> Inputs:
    data = study.data
    has_policy = not study.best_of_n or study.best_of_n.policy is not None
    source = read_questions(data.source, data.split, has_policy=has_policy, **data.read_option_keys)
    for question in source.items:
        _check_question(study, question)
    if study.best_of_n and study.best_of_n.recheck and all(question.answer is None for question in source.items):
        raise PrmbookError(f"best_of_n.recheck cannot apply: {data.source} has no gold answers.")
    texts = []
    for question in source.items:
        texts.append((question.id, question.problem, [candidate.steps for candidate in question.candidates]))
    digest = compute_digest(sorted(texts), get_sampling_identity(study))
    sample = draw_study_sample(study, source.items)
    sample_images = images.select_problem_images([question.problem for question in sample], source.images)
    return Inputs(digest, len(source.items), source.files, source.notes, questions=sample, images=sample_images)


def read_excluded_problems(study: StudyConfig) -> Inputs:
    """Return the inputs of a training study: all solutions or questions of `data`, which it must not train on."""
    data = study.data
    if "data" not in study.model_fields_set:
        return Inputs(compute_digest(), 0, [], ["The study names no `data`, so no problem was kept out of training."])
    if data.source in SOURCES:
        has_solutions = SOURCES[data.source].generate_solutions is not None
    else:
        options = ReadOptions(**data.read_option_keys)
        file = list_data_files(data.source, data.split, options=options)[0]
        first = next(iter(read_records(file.path, options, file.part)))
        has_solutions = first.has("problem", "steps") or first.has("modified_process") or first.has("inputs", "labels")
    if has_solutions:
        solutions = read_solutions(data.source, data.split, **data.read_option_keys)
        draw_study_sample(study, solutions.items)  # raises for an unknown subset now, instead of in the analysis
        inputs = Inputs("", len(solutions.items), solutions.files, [], solutions=solutions.items)
    else:
        questions = read_questions(data.source, data.split, has_policy=True, **data.read_option_keys)
        inputs = Inputs("", len(questions.items), questions.files, [], questions=questions.items)
    if data.source in SOURCES and (generate_questions := SOURCES[data.source].generate_questions):
        inputs.questions = generate_questions("benchmark")
    problems = {item.problem for item in inputs.solutions} | {item.problem for item in inputs.questions}
    return replace(inputs, digest=compute_digest(sorted(problems)))


def read_stored_inputs(study: StudyConfig, directory: Path) -> Inputs | None:
    """Return the sample stored in `directory`, or None unless it is intact and `study` would draw the same one."""
    try:
        description = run_directory.read_description(directory)
        stored, sample = StudyConfig(**description["study"]), description["sample"]
        is_same_sample = (stored.data, stored.seed, stored.best_of_n) == (study.data, study.seed, study.best_of_n)
        if not sample or not is_same_sample or study.training or sample["policy"] != get_sampling_identity(study):
            return None
        inputs = Inputs(sample["digest"], sample["total"], sample["files"], sample["notes"])
        if study.kind == "arms":
            solutions = run_directory.read_solutions(directory)
            return replace(inputs, notes=update_sample_note(inputs.notes, solutions), solutions=solutions)
        questions = run_directory.read_questions(directory)
        problems = [question.problem for question in questions]
        inputs.images = images.read_stored_images(problems, directory / run_directory.IMAGES)
    except PrmbookError:
        return None  # the caller reads the source instead, which is checked against the stored rows as usual
    if sample["policy"]:
        questions = [replace(question, candidates=()) for question in questions]
    return replace(inputs, questions=questions)
