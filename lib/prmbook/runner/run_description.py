"""Write study.json and the input sample, so that a run directory can be analysed and resumed without its sources."""

from prmbook import serializers
from prmbook.records import Row
from prmbook.runner.inputs import get_sampling_identity
from prmbook.runner.run import Run
from prmbook.storage import run_directory
from prmbook.utils import file_io, hashes
from prmbook.utils.output_registry import register_output


def write_run_description(run: Run) -> None:
    inputs, directory = run.inputs, run.output_directory
    sample = {"digest": inputs.digest, "total": inputs.total, "files": inputs.files, "notes": inputs.notes}
    sample["policy"] = get_sampling_identity(run.study)
    description: Row = {"format": file_io.FORMAT, "study": run.study.model_dump(exclude_unset=True)}
    description |= {"sample": sample, "notes": list(inputs.notes), "index": {}}
    for stage in run.stages:
        stage.extend_description(description)
    with file_io.hold_lock(directory / ".describe.lock"):
        rows_by_file = {
            run_directory.SOLUTIONS: [serializers.SOLUTION.dump(solution) for solution in run.solutions],
            run_directory.QUESTIONS: [serializers.dump_question(question) for question in run.questions],
        }
        for name, rows in rows_by_file.items():
            if rows:
                file_io.write_rows(register_output(directory, name), rows)
                sample[name] = hashes.hash_files([directory / name])
        if inputs.images:
            file_io.write_files(register_output(directory, run_directory.IMAGES), inputs.images)
        file_io.write_json(register_output(directory, run_directory.DESCRIPTION), description)
