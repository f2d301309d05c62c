"""Solutions sampled from the pocket policy, with ground-truth labels. The PRM and the ORM train on the same ones."""

import json
from collections.abc import Iterator
from itertools import chain, islice

from tqdm import tqdm

from prmbook.backends.deployments import get_policy_identity
from prmbook.config.model_settings import PolicySettings
from prmbook.data.answers import extract_answer
from prmbook.data.candidates import split_candidate_steps
from prmbook.data.synthetic import problems
from prmbook.records import Example, GenerationRequest, compute_digest
from prmbook.utils import disk_cache
lazy from prmbook.model import load_policy

POLICY = PolicySettings(model="pocket-policy", temperature=0.8, max_new_tokens=160, batch_size=128)
SAMPLES_PER_PROBLEM = 4


def _sample_texts(prompts: list[GenerationRequest], seed: int) -> list[str]:
    """Return a completion for each prompt. They are cached on disk, since rounding could change a second sampling."""
    key = compute_digest(get_policy_identity(POLICY), prompts, seed)
    if cached := disk_cache.read_cache("pocket-samples", key):
        return json.loads(cached)
    samples = tqdm(load_policy(POLICY, seed).sample(prompts), "sampling", len(prompts), mininterval=10)
    text_by_prompt = {sample.prompt: sample.text for sample in samples}
    texts = [text_by_prompt[prompt] for prompt in prompts]
    disk_cache.write_cache("pocket-samples", key, json.dumps(texts))
    return texts


def _label_steps(problem: problems.Problem, steps: tuple[str, ...], has_correct_answer: bool) -> Iterator[Example]:
    """Yield an example for each prefix of `steps`, up to and including the first error."""
    for count in range(1, len(steps) + 1):
        is_correct = problems.has_expected_equations(problem, steps[:count]) and (
            count < len(steps) or has_correct_answer
        )
        yield Example(problem.text, steps[:count], float(is_correct))
        if not is_correct:
            return


def generate_labelled_samples(solution_count: int, seed: int, by_outcome: bool) -> Iterator[Example]:
    streams = [problems.generate_problems("train", subset, seed + 1000) for subset in problems.LEVELS]
    interleaved = chain.from_iterable(zip(*streams, strict=True))
    problem_count = -(-solution_count // SAMPLES_PER_PROBLEM)
    problem_by_text = {problem.text: problem for problem in islice(interleaved, problem_count)}
    prompts = [GenerationRequest(text, index) for text in problem_by_text for index in range(SAMPLES_PER_PROBLEM)]
    for prompt, text in zip(prompts, _sample_texts(prompts, seed), strict=True):
        problem, steps = problem_by_text[prompt.problem], split_candidate_steps(text)
        has_correct_answer = extract_answer(text) == str(problem.answer)
        if by_outcome:
            yield Example(problem.text, steps, float(has_correct_answer))
        else:
            yield from _label_steps(problem, steps, has_correct_answer)
