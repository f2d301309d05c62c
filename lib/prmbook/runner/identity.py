"""Identify a grader by content, so that the rows of two different graders are never mixed."""

from functools import cached_property
from pathlib import Path

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import GraderSettings
from prmbook.contract import Contract
from prmbook.records import Row
from prmbook.utils import hashes
lazy from prmbook.engine.pretrained import get_context_length, load_config
lazy from prmbook.model import load_contract

UNKNOWN_CONTEXT_LENGTH = 10**9  # for a critic, whose prompts are measured in words, not in its model's tokens


class GraderIdentity:
    """The identity of a grader whose contract and separator are resolved. It loads the tokenizer, but no weights."""

    def __init__(self, grader: GraderSettings, seed: int = 0) -> None:
        self.grader, self.seed = grader, seed
        self.deployment = get_deployment(grader)

    @cached_property
    def contract(self) -> Contract:
        return load_contract(self.grader)

    @cached_property
    def context_length(self) -> int:
        if self.grader.is_critic:
            return UNKNOWN_CONTEXT_LENGTH
        return get_context_length(load_config(self.deployment.files))

    @cached_property
    def settings(self) -> Row:
        grader, weights = self.grader, self.deployment.get_weights_identity()
        contract, instruction = grader.contract, grader.instruction
        prompt = self.contract.compute_fingerprint()
        if contract.endswith(".py"):
            contract = f"file {hashes.hash_files([Path(contract)])}"
        if grader.is_critic and instruction and instruction.endswith(".txt"):
            instruction = f"template {prompt}"
        settings = {
            "model": weights["model"],
            "adapter": weights.get("adapter"),
            "contract": contract,
            "instruction": instruction,
            "separator": None if grader.contract.endswith(".py") else grader.separator,
            "prompt": prompt,
            "precision": weights.get("precision"),
        }
        if grader.is_critic:
            settings |= {"votes": grader.votes or 1} | grader.policy_settings.sampling
            # Rows without this key are of prompts whose paragraph tags reached the server escaped.
            settings["paragraph_tags"] = "unescaped" if self.deployment.is_remote else None
            settings["sampling_seed"] = self.seed if grader.policy_settings.temperature else None
        return {name: value for name, value in settings.items() if value is not None}

    @cached_property
    def length_settings(self) -> Row:
        """Everything that determines the length of a prompt with references, and so which references fit."""
        is_critic, fingerprint = self.grader.is_critic, self.contract.compute_fingerprint("tokens")
        tokenizer = "words" if is_critic else hashes.hash_tokenizer(self.deployment.files.tokenizer_directory)
        return {"tokenizer": tokenizer, "prompt": fingerprint, "positions": self.context_length}
