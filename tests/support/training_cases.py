"""Small training studies that the training tests share."""

import tiny
from prmbook.runner.study_types import open_run
from prmbook.runner.training_stage import TrainingStage
from prmbook.training.trainable_model import TrainableModel
from prmbook.training.trainer import Trainer


def write_training_study(directory, model, other_sections=None, **training):
    defaults = {"model": model, "precision": "fp32", "data": {"source": "generated", "size": 64}, "held_out": 16}
    return tiny.write_study(directory / "train.yaml", training=defaults | training, **other_sections or {})


def create_training_stage(directory, model, other_sections=None, **training):
    path = write_training_study(directory, model, other_sections, **training)
    return TrainingStage(open_run(path, output_directory=directory / "out"))


def run_updates(stage, updates=3):
    """Return a trainer after `updates` updates, so that no weight has its initial value, and all batches."""
    batches = stage.build_batches(stage.tokenize_examples(stage.load_examples()[0]))
    trainer = Trainer(TrainableModel(stage.config, stage.tokenizer, stage.contract), updates + 1)
    for batch in batches[:updates]:
        trainer.compute_gradients(batch)
        trainer.step()
    return trainer, batches
