"""A run's pool and its embeddings. Each file name contains a digest of its inputs, so no file is ever stale."""

from functools import cached_property
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from prmbook import serializers
from prmbook.config.arm_settings import BM25, SelectionSettings
from prmbook.config.read_options import ReadOptions
from prmbook.config.study_config import StudyConfig
from prmbook.data.pools import MalformedRowCounter, draw_pool, read_pool
from prmbook.data.sources import list_data_files
from prmbook.data.synthetic.catalog import SOURCES, get_partition
from prmbook.errors import PrmbookError
from prmbook.records import PoolStep, Row, compute_digest
from prmbook.retriever import Bm25, Embedding, ReferenceIndex, embed_pool, list_pool_questions
from prmbook.storage import run_directory
from prmbook.utils import file_io, hashes, hub, images, output_registry


class StoredIndex:
    def __init__(self, study: StudyConfig, output_directory: Path, from_directory: bool = False) -> None:
        self.study, self.output_directory, self.from_directory = study, output_directory, from_directory
        self.directory = output_directory / "index"
        self._encoder_digests: dict[str, str] = {BM25: BM25}
        self._indexes: dict[str, ReferenceIndex] = {}

    def _find_stored_pool(self) -> Path | None:
        """Return the path of the pool that study.json names, if this study would draw the same pool."""
        if not self.from_directory or not file_io.is_run_description(self.output_directory / run_directory.DESCRIPTION):
            return None
        description = run_directory.read_description(self.output_directory)
        stored, name = StudyConfig(**description["study"]), description["index"].get("pool")
        is_same_pool = name and (stored.pool, stored.seed) == (self.study.pool, self.study.seed)
        return self.directory / name if is_same_pool else None

    @cached_property
    def pool_file(self) -> Path:
        """The path of the sampled pool. The source is parsed only if that file does not exist."""
        if (stored_path := self._find_stored_pool()) and stored_path.exists():
            return stored_path
        settings, malformed = self.study.pool, MalformedRowCounter()
        assert settings
        # Only a search uses a pool's images, for retrieval by image.
        options = ReadOptions(section="pool", images={} if self.study.search else None, **settings.read_option_keys)
        if settings.source in SOURCES:
            options.images = SOURCES[settings.source].render_images()
            if options.images and not self.study.search:
                raise PrmbookError(f"The pool {settings.source} has images, and a grader reads text alone.")
            files, generated = [], SOURCES[settings.source].generate_pool(get_partition(settings.split))
            steps, content = iter(generated), compute_digest([serializers.POOL_STEP.dump(step) for step in generated])
        else:
            files = list_data_files(settings.source, settings.split, default_split="train", options=options)
            steps = read_pool(files, options, malformed)  # type: ignore[assignment]
            content = hashes.hash_files(file.path for file in files)
        digest_parts = [content, settings.columns, settings.size, self.study.seed]
        if settings.read_option_keys.keys() - {"columns"}:
            digest_parts.append(settings.read_option_keys)  # only if set, so that stored pools keep their names
        path = self.directory / f"pool-{compute_digest(*digest_parts)}.jsonl"
        if not path.exists():
            pool, counts = draw_pool(steps, settings.size, self.study.seed)
            metadata = {"format": file_io.FORMAT, "files": [file.name for file in files]}
            metadata["counts"] = counts | {"malformed rows": malformed.count}
            if malformed.count:
                options.add_note(malformed.describe("pool"))
            metadata["notes"] = options.notes
            output_registry.register_output(self.output_directory, "index")
            pool_images = images.select_problem_images([step.question for step in pool], options.images or {})
            file_io.write_files(path.with_name(run_directory.IMAGES), pool_images)
            file_io.write_json(path.with_suffix(".json"), metadata)
            file_io.write_rows(path, map(serializers.POOL_STEP.dump, pool))
        return path

    @property
    def pool_metadata(self) -> Row:
        """The pool's metadata: its source files, and the counts of steps read, dropped and drawn."""
        return file_io.read_json(self.pool_file.with_suffix(".json"), {"files": list, "counts": dict})

    def extend_description(self, description: Row) -> None:
        """Add the pool's file name and notes to `description`, the content of study.json."""
        description["index"] = {"pool": self.pool_file.name}
        description["notes"] += self.pool_metadata.get("notes", [])

    @cached_property
    def pool(self) -> list[PoolStep]:
        return run_directory.read_pool(self.pool_file)

    @cached_property
    def images(self) -> dict[str, bytes]:
        return images.read_stored_images(list_pool_questions(self.pool), self.pool_file.with_name(run_directory.IMAGES))

    @cached_property
    def pool_by_id(self) -> dict[str, PoolStep]:
        return {step.id: step for step in self.pool}

    def _get_embedding_settings(self, encoder: str) -> Row:
        if encoder not in self._encoder_digests:
            self._encoder_digests[encoder] = hashes.hash_model(hub.fetch_model_directory(encoder))
        pool = hashes.hash_files([self.pool_file])
        return {"pool": pool, "encoder": self._encoder_digests[encoder], "dimensions": self.study.retrieval.dimensions}

    def get_identity(self, selection: SelectionSettings) -> Row:
        """Return everything that retrieval depends on. The pool and the encoders are identified by content."""
        settings = selection.model_dump() | self._get_embedding_settings(selection.encoder)
        guard_encoder = self._get_embedding_settings(self.study.retrieval.guard_encoder)["encoder"]
        if guard_encoder != settings["encoder"]:
            settings["guard_encoder"] = guard_encoder
        return settings

    def _load_embedding(self, encoder: str) -> Embedding:
        settings = self._get_embedding_settings(encoder)
        path = self.directory / f"index-{compute_digest(settings)}.npz"
        device = "cpu" if all(model.device == "cpu" for model in self.study.models) else None
        with file_io.hold_lock(self.directory / ".index.lock"):
            if not path.exists():
                arrays = embed_pool(self.pool, encoder, settings["dimensions"], device)
                metadata = {"format": file_io.FORMAT, "encoder_name": encoder} | settings
                file_io.write_json(path.with_suffix(".json"), metadata)
                with file_io.open_atomic(path) as file:
                    np.savez(file, **arrays)
        try:
            with np.load(path) as stored:
                return Embedding(encoder, device, **stored)
        except (BadZipFile, EOFError, ValueError) as error:
            raise PrmbookError(f"{path} is damaged ({error}). Delete it, and run the same command.") from None

    def load_index(self, encoder: str) -> ReferenceIndex:
        if encoder not in self._indexes:
            guard_encoder = self.study.retrieval.guard_encoder
            if encoder == guard_encoder:
                self._indexes[encoder] = ReferenceIndex(self.pool, self._load_embedding(encoder))
            else:
                ranker = Bm25(self.pool) if encoder == BM25 else self._load_embedding(encoder)
                self._indexes[encoder] = ReferenceIndex(self.pool, self.load_index(guard_encoder).embedding, ranker)
        return self._indexes[encoder]
