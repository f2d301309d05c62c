"""Answer each JSON line of requests with a line of outputs. It runs in vLLM's environment, without prmbook."""

import json
import os
import sys
from typing import Any


def generate_completions(engine: Any, prompts: list[Any], options: list[Any]) -> list[Any]:
    from vllm import SamplingParams

    results = []
    for output in engine.generate(prompts, [SamplingParams(**params) for params in options], use_tqdm=False):
        (completion,) = output.outputs
        first_logprobs = completion.logprobs[0] if completion.logprobs else {}
        log_probabilities = {token: entry.logprob for token, entry in first_logprobs.items()}
        results.append({"ids": list(completion.token_ids), "first_logprobs": log_probabilities})
    return results


def main() -> None:
    output_stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # vLLM logs to the standard output
    from vllm import LLM
    from vllm.config import PoolerConfig

    options = json.loads(sys.argv[1])
    is_pooling = "step_tag_id" in options
    if is_pooling:
        options |= {"runner": "pooling", "pooler_config": PoolerConfig(step_tag_id=options.pop("step_tag_id"))}
    engine = LLM(**options)
    for line in sys.stdin:
        requests, results = json.loads(line), []
        prompts = [{"prompt_token_ids": ids} for ids, _ in requests]
        if requests and is_pooling:
            outputs = engine.encode(prompts, pooling_task="token_classify", use_tqdm=False)
            results = [{"scores": output.outputs.data[:, 1].tolist()} for output in outputs]
        elif requests:
            results = generate_completions(engine, prompts, [params for _, params in requests])
        print(json.dumps(results), file=output_stream, flush=True)


if __name__ == "__main__":
    main()
