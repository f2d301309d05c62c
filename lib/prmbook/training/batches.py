"""Tokenize examples, and group them into batches that share prefixes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import ceil
from random import Random

from prmbook.contract import Contract
from prmbook.engine.prefix_tree import PrefixTree, get_common_prefix_length, pack_ids
from prmbook.records import Example, Labels, PoolStep, TokenizedPrompt, append_hint
from prmbook.utils.tokenizer import Tokenizer

PAIR_TOP_K = 2  # under one prefix, this many best steps are paired with this many worst (rStar-Math)


@dataclass
class TokenizedExample:
    """One labelled step, pair of steps or reply. It is never split across micro-batches."""

    problem: str
    prompts: list[TokenizedPrompt]
    targets: list[float]  # a label for each scored position, a pair's reference gap, or each next token id
    names: list[str]  # of each target, for the held-out curve

    @property
    def length(self) -> int:
        return max(prompt.needed_length for prompt in self.prompts)


def tokenize_labelled_step(
    contract: Contract, example: Example, references: Sequence[PoolStep] = (), labels: Labels = "tokens"
) -> TokenizedExample:
    """Tokenize `example`. Each score's target is the label of its error type if there is one, else the step's."""
    prompts = contract.build_prompts(example.problem, example.steps, references, labels)
    typed_labels = {"math": example.math, "consistency": example.consistency}
    names = [name for prompt in prompts for name in prompt.positions]
    targets = [example.label if label is None else float(label) for label in map(typed_labels.get, names)]
    return TokenizedExample(example.problem, prompts, targets, names)


def find_sibling_pairs(examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
    """Yield the indices in `examples` of a better and a worse step that follow the same earlier steps."""
    indices_by_prefix = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_prefix[example.problem, example.steps[:-1]].append(index)
    for indices in indices_by_prefix.values():
        ranked = sorted(indices, key=lambda index: -examples[index].label)
        for better, worse in product(ranked[:PAIR_TOP_K], ranked[-PAIR_TOP_K:]):
            if examples[better].label > examples[worse].label:
                yield better, worse


def build_pair(contract: Contract, better: TokenizedExample, worse: TokenizedExample) -> TokenizedExample:
    """Combine two labelled steps into one example, which keeps only the position of the contract's reward score."""
    name, prompts = contract.scoring.reward_score, []
    for prompt in (*better.prompts, *worse.prompts):
        if name in prompt.positions:
            prompts.append(TokenizedPrompt(prompt.ids, {name: prompt.positions[name]}))
    return TokenizedExample(better.problem, prompts, [0.0], ["pair"])


def tokenize_reply(tokenizer: Tokenizer, system: str, example: Example) -> TokenizedExample:
    """Tokenize `example` with the prompt that sampling uses. Every token after the prompt is a target."""
    problem = append_hint(example.problem, example.hint)
    context = "".join(f"{step}\n\n" for step in example.steps[: example.start])
    eos_ids = [tokenizer.pretrained.eos_token_id] if example.finished else []
    reply = "\n\n".join(example.steps) + ("" if example.finished else "\n\n")
    ids = tokenizer.encode_prompt(problem, system, reply) + eos_ids
    prompt_length = get_common_prefix_length(pack_ids(ids), pack_ids(tokenizer.encode_prompt(problem, system, context)))
    prompt = TokenizedPrompt(ids, {str(index): index - 1 for index in range(prompt_length, len(ids))})
    return TokenizedExample(example.problem, [prompt], list(ids[prompt_length:]), ["token"] * len(prompt.positions))


def build_batches(
    examples: Sequence[TokenizedExample], batch_size: int, epochs: int, seed: int, batch_count: int | None = None
) -> list[list[TokenizedExample]]:
    """Return shuffled batches of about `batch_size` examples or, if `batch_count` is set, that many batches.

    Adjacent examples of a problem stay together in chunks of up to half a batch, so that they share prefixes.
    """
    total = epochs * len(examples)
    batch_count = min(batch_count or ceil(total / batch_size), total)
    examples_by_problem = defaultdict(list)
    for example in examples:
        examples_by_problem[example.problem].append(example)
    chunks, chunk_size = [], ceil(total / batch_count / 2)
    for group in examples_by_problem.values():
        group.sort(key=lambda example: example.prompts[0].ids)
        chunks += [group[start : start + chunk_size] for start in range(0, len(group), chunk_size)]
    rng, shuffled = Random(seed), []
    for _ in range(epochs):
        for chunk in rng.sample(chunks, len(chunks)):
            shuffled += chunk
    boundaries = [total * index // batch_count for index in range(batch_count + 1)]
    return [shuffled[start:end] for start, end in pairwise(boundaries)]


def split_micro_batches(
    batch: Iterable[TokenizedExample], max_tokens: int
) -> Iterator[tuple[PrefixTree, list[TokenizedExample]]]:
    """Yield `batch` as prefix trees of about `max_tokens`. A tree grows further for an example that it mostly holds."""
    tree, examples = PrefixTree(), list[TokenizedExample]()
    for example in batch:
        cached_length = len(tree.find_cached_prefix(example.prompts[0]))
        limit = 2 * max(max_tokens, example.length) if cached_length > example.length / 2 else max_tokens
        if examples and len(tree.tokens) + example.length - cached_length > limit:
            yield tree, examples
            tree, examples = PrefixTree(), []
        tree.add(example.prompts)
        examples.append(example)
    if examples:
        yield tree, examples
