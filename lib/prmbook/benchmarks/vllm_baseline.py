"""vLLM as a scoring and a sampling back end, given the same token ids as our engine."""

import json
import math
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from prmbook.backends.protocols import SamplingBackend
from prmbook.config.model_settings import PolicySettings
from prmbook.contract import Contract
from prmbook.engine.scheduler import build_step_prompts
from prmbook.errors import PrmbookError
from prmbook.records import CompletionOutput, GenerationRequest, Row, ScoreRequest, compute_digest
from prmbook.utils.tokenizer import Tokenizer

ENGINE_OPTIONS = {
    "block_size": 32,
    "enable_prefix_caching": True,
    "max_model_len": 8192,
    "logprobs_mode": "processed_logprobs",  # after `allowed_token_ids`, so that both verdicts are among them
}


class VllmProcess:
    """A vLLM engine in a subprocess. vLLM needs its own environment, whose interpreter is `python`."""

    def __init__(self, python: str, model: str, dtype: str, log_path: Path, **extra_options: object) -> None:
        self.log_path = log_path
        options = json.dumps(ENGINE_OPTIONS | {"model": model, "dtype": dtype} | extra_options)
        command = [python, "-P", str(Path(__file__).with_name("vllm_worker.py")), options]
        with log_path.open("ab") as log_file:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file)
        self.generate([])  # blocks until the model is loaded and compiled

    def generate(self, requests: Sequence[tuple[list[int], Row]]) -> list[Row]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(requests).encode() + b"\n")
        self.process.stdin.flush()
        if not (line := self.process.stdout.readline()):
            raise PrmbookError(f"vLLM exited. See {self.log_path}.")
        return json.loads(line)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


class VllmGrader:
    """A grader that generates one token per score: vLLM's pooling modes and `prompt_logprobs` skip its prefix cache."""

    def __init__(self, engine: VllmProcess, contract: Contract) -> None:
        self.engine, self.contract = engine, contract

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]:
        verdicts = list(self.contract.verdict_ids)
        options = {"max_tokens": 1, "logprobs": 2, "allowed_token_ids": verdicts, "detokenize": False}
        rows, engine_requests, destinations = [], [], []
        for request in requests:
            steps = list(build_step_prompts(self.contract, request))
            rows.append(request.row([record for record, _ in steps]))
            for record, prompts in steps:
                for prompt in prompts:
                    engine_requests += [(prompt.ids[: position + 1], options) for position in prompt.positions.values()]
                    destinations += [(record, name) for name in prompt.positions]
        for (record, name), output in zip(destinations, self.engine.generate(engine_requests), strict=True):
            record[name] = math.exp(output["first_logprobs"][str(verdicts[0])])
        return iter(rows)


class VllmPoolingGrader:
    """A head PRM in vLLM's pooling mode: one request for a whole solution, which returns a score at each step's tag."""

    def __init__(self, engine: VllmProcess, contract: Contract) -> None:
        self.engine, self.contract = engine, contract

    def score(self, requests: Sequence[ScoreRequest]) -> Iterator[Row]:
        prompts = [self.contract.build_prompts(item.solution.problem, item.solution.steps)[0] for item in requests]
        outputs = self.engine.generate([(prompt.needed_ids, {}) for prompt in prompts])
        for request, output in zip(requests, outputs, strict=True):
            yield request.row([{"score": score} for score in output["scores"]])


class VllmPolicy(SamplingBackend):
    def __init__(self, engine: VllmProcess, tokenizer: Tokenizer, settings: PolicySettings) -> None:
        self.engine, self.tokenizer, self.settings = engine, tokenizer, settings

    def sample(self, requests: Sequence[GenerationRequest], one_step: bool = False) -> Iterator[CompletionOutput]:
        options: Row = {"temperature": self.settings.temperature, "max_tokens": self.settings.max_new_tokens}
        options |= {"stop": ["\n\n"]} if one_step else {"detokenize": False}
        engine_requests = []
        for request in requests:
            ids = self.tokenizer.encode_prompt(request.problem, self.settings.system_text, request.reply_prefix)
            engine_requests.append((ids, options | {"seed": int(compute_digest(*request)[:8], 16)}))
        for request, output in zip(requests, self.engine.generate(engine_requests), strict=True):
            text = self.tokenizer.pretrained.decode(output["ids"], skip_special_tokens=True).strip()
            finished = output["ids"][-1] == self.tokenizer.pretrained.eos_token_id
            yield CompletionOutput(request, text, len(output["ids"]), 0.0, finished)
