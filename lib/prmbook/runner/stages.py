"""The base class of stages: row storage, locking, and detection of files that change during a run."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from prmbook.backends.protocols import Backend
from prmbook.errors import PrmbookError
from prmbook.records import Row
from prmbook.runner import serving, snapshots
from prmbook.runner.run import Run
from prmbook.runner.run_description import write_run_description
from prmbook.runner.run_validation import validate_run
from prmbook.runner.stage_interface import StageInterface
from prmbook.storage import run_directory
from prmbook.utils import file_io, output_registry


class Stage(StageInterface):
    """A notebook, the file of rows that it writes, and its pending work. `stage_runner.complete` executes it."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._verified_statuses = run.file_statuses

    @property
    def folder(self) -> Path:
        return self.run.output_directory / self.folder_name

    def register_model(self, model: Backend, cache_replies: bool = True) -> None:
        """If `model` is served, record its identity, and with `cache_replies` store its replies in the stage."""
        identity = model.fetch_server_identity()
        if identity:
            serving.record_server_identity(self.folder, identity)
        if identity and cache_replies:
            path = self.folder / run_directory.SERVER_REPLIES
            replies = {row["key"]: row["reply"] for row in self.read(path, {"key": str, "reply": dict})}
            model.use_reply_cache(replies, lambda row: self.append(path, [row]))

    def get_identity(self) -> Row:
        return {"data": self.run.inputs.digest} | getattr(self, "settings", {})

    def _require_identity(self, expected: Row, actual: Row) -> None:
        if changes := snapshots.compare_identities(expected, actual):
            raise PrmbookError(
                f"A file that {self.folder} depends on changed during the run ({'; '.join(changes)}). "
                "No row was stored from the changed file. Restore it, or use another output directory."
            )

    def check_identity(self) -> None:
        """Raise if a file of the stage has changed since the run began. A model may be loaded at any time."""
        run = self.run
        if run.snapshot_path:
            expected = snapshots.read_snapshot(run.snapshot_path).identities[self.folder_name]
            self._require_identity(expected, self.get_identity())
        statuses = snapshots.stat_referenced_files(run.study)
        if statuses != self._verified_statuses:
            reopened = Run(run.study, run.kind, run.output_directory)
            reopened.inputs, reopened.index = run.inputs, run.index
            (stage,) = (stage for stage in reopened.stages if stage.folder_name == self.folder_name)
            self._require_identity(self.get_identity(), stage.get_identity())
            self._verified_statuses = statuses

    def list_row_files(self, path: Path) -> list[Path]:
        """Return `path` and, in a shard, its part file. Rows are appended to the last."""
        shard = self.run.shard
        return [path, path.with_name(f"{path.name}.{shard.name}.part")] if shard else [path]

    def read(self, path: Path, schema: file_io.Shape) -> list[Row]:
        return [row for file in self.list_row_files(path) for row in file_io.read_rows(file, schema)]

    def append(self, path: Path, rows: Iterable[Row]) -> None:
        def check_rows() -> Iterator[Row]:
            for row in rows:
                self.check_identity()
                yield row

        file_io.append_rows(self.list_row_files(path)[-1], check_rows())

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the stage for the process that loads the model. The timeout lets the kernel of a killed run exit."""
        run = self.run
        self.check_identity()
        if not run.shard:
            validate_run(run)
            output_registry.register_output(run.output_directory, self.folder_name)
        lock_name = f".shard-{run.shard.name}.lock" if run.shard else ".kernel.lock"
        with file_io.hold_lock(self.folder / lock_name, self.lock_error_message, timeout=3), ExitStack() as stack:
            if not run.snapshot_path and not run.shard:  # an interactive run: no command has written study.json
                stack.enter_context(hold_run_snapshot(run))
                write_run_description(run)
            yield


def hold_run_snapshot(run: Run) -> AbstractContextManager[Path]:
    identities = {stage.folder_name: stage.get_identity() for stage in run.stages}
    return snapshots.hold_snapshot(run.output_directory, run.study, identities)
