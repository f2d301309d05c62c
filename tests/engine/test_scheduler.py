from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.backends.unbatched_grader import UnbatchedGrader
from prmbook.data.solutions import draw_sample, load_solutions
from prmbook.data.synthetic.problems import generate_benchmark
from prmbook.engine import attention
from prmbook.engine.model_runner import ModelRunner
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.errors import PrmbookError
from prmbook.grading import grade
from prmbook.model import load_grader
from prmbook.records import ScoreRequest, Solution, TokenizedPrompt
from scoring_cases import SOLUTIONS, assert_rows_close, select_references

sequences = st.lists(st.integers(0, 2), min_size=1, max_size=9)


@given(st.lists(sequences, min_size=1, max_size=8))
def test_prefix_tree_stores_each_distinct_prefix_once(batch):
    tree = PrefixTree()
    tree.add([TokenizedPrompt(ids, {"last": len(ids) - 1}) for ids in batch])
    assert len(tree.tokens) == len({tuple(ids[:n]) for ids in batch for n in range(1, len(ids) + 1)})
    assert [[tree.tokens[node] for node in path] for path in tree.output_paths] == batch


@pytest.mark.slow
@given(batches=st.lists(st.lists(sequences, min_size=1, max_size=4), min_size=2, max_size=3))
def test_prefill_equals_plain_forward_passes_under_eviction(tiny_grader, batches):
    runner = ModelRunner(tiny_grader.base_model, slot_count=12)
    for batch, upcoming in zip(batches, [*batches[1:], []], strict=True):
        tree = runner.create_tree()
        tree.add([TokenizedPrompt(ids, {"middle": len(ids) // 2, "last": len(ids) - 1}) for ids in batch])
        expected = [
            tiny_grader.base_model(torch.tensor([ids])).last_hidden_state[0, [len(ids) // 2, -1]] for ids in batch
        ]
        assert torch.allclose(runner.prefill(tree, upcoming)[0], torch.cat(expected), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("batch_tokens", [64, 2048])
@pytest.mark.parametrize("all_steps", [False, True])
@pytest.mark.parametrize("with_references", [False, True])
def test_scheduler_scores_equal_unbatched_scores(tiny_grader, with_references, all_steps, batch_tokens):
    solutions = [*SOLUTIONS, Solution("twin", SOLUTIONS[0].problem, SOLUTIONS[0].steps)]
    references = select_references(solutions) if with_references else None
    requests = [
        *tiny.build_requests(solutions, references, all_steps),
        ScoreRequest(replace(SOLUTIONS[-1], id="late"), start=2),
    ]
    assert_rows_close(
        replace(tiny_grader, batch_tokens=batch_tokens).score(requests), UnbatchedGrader(tiny_grader).score(requests)
    )


def test_tiny_tokenizer_merges_across_step_boundary(tiny_grader):
    encode = tiny_grader.contract.tokenizer.encode
    assert encode("It is 7.\n\nWe")[: len(encode("It is 7."))] != encode("It is 7.")


def test_unbatched_scores_equal_pathfinder_reference_code(tiny_model, tiny_grader):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    tokenizer, solution = transformers.AutoTokenizer.from_pretrained(tiny_model), SOLUTIONS[0]
    messages = tiny_grader.contract.build_messages(solution.problem, solution.steps)
    ids = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")["input_ids"]
    before_masks = (ids == tokenizer.convert_tokens_to_ids("<extra>")).roll(-1)
    expected = model(ids).logits[before_masks][:, tokenizer.convert_tokens_to_ids(["<+>", "<->"])].softmax(1)[:, 0]
    last_step = next(UnbatchedGrader(tiny_grader).score([ScoreRequest(solution)]))["steps"][-1]
    assert [last_step["math"], last_step["consistency"]] == pytest.approx(expected.tolist(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pocket", "tiny"])
def test_scheduler_scores_equal_unbatched_scores_on_processbench(real_data, tiny_grader, model):
    grader = tiny_grader if model == "tiny" else load_grader("pocket", precision="fp32")
    solutions = draw_sample(load_solutions(str(real_data / "processbench")), 5 if model == "tiny" else 1)
    if model == "pocket":  # in fp32 the unbatched grader takes a second per prompt
        solutions = [Solution(s.id, s.problem, s.steps[:2]) for s in solutions[:1]]
    for references in (None, select_references(solutions)):
        requests = tiny.build_requests(solutions, references)
        assert_rows_close(grader.score(requests), UnbatchedGrader(grader).score(requests))


def test_each_prefix_is_computed_once_across_batches(tiny_grader):
    grader, tree = replace(tiny_grader, batch_tokens=128, computed_tokens=0), PrefixTree()
    list(grader.score(tiny.build_requests(SOLUTIONS)))
    for solution in SOLUTIONS:
        for count in range(len(solution.steps)):
            tree.add(tiny_grader.contract.build_prompts(solution.problem, solution.steps[: count + 1]))
    # A token that is shared by chance with a prompt two steps on is not cached for it.
    assert len(tree.tokens) <= grader.computed_tokens <= len(tree.tokens) + 2


def test_later_call_reuses_kv_cache_of_bounded_size(tiny_grader):
    grader, solution = replace(tiny_grader, batch_tokens=256, computed_tokens=0), SOLUTIONS[-1]
    list(grader.score(tiny.build_requests([*SOLUTIONS[:-1], *generate_benchmark()[1::40]])))
    assert grader.computed_tokens > 2 * grader.runner.kv_cache.size == 2 * 5 * 256
    list(grader.score([ScoreRequest(replace(solution, steps=solution.steps[:-1]))]))
    tokens_before, requests = grader.computed_tokens, [ScoreRequest(solution, start=len(solution.steps) - 1)]
    rows = list(grader.score(requests))
    assert grader.computed_tokens - tokens_before < rows[0]["steps"][0]["prompt_tokens"] / 2
    assert_rows_close(rows, UnbatchedGrader(grader).score(requests))


@pytest.mark.parametrize("batch_tokens", [128, 2048])
def test_early_stop_discards_no_scheduled_step(tiny_grader, monkeypatch, batch_tokens):
    requests = tiny.build_requests(SOLUTIONS)
    median_score = np.median([step["math"] for row in tiny_grader.score(requests) for step in row["steps"]])
    monkeypatch.setattr(tiny_grader.contract, "scoring", replace(tiny_grader.contract.scoring, gates=["math"]))
    trees, grader = [], replace(tiny_grader, batch_tokens=batch_tokens, computed_tokens=0)
    create_tree = grader.runner.create_tree
    monkeypatch.setattr(grader.runner, "create_tree", lambda: trees.append(create_tree()) or trees[-1])
    rows = list(grader.score([replace(request, stop_below=median_score) for request in requests]))
    assert any(len(row["steps"]) < row["n_steps"] for row in rows)
    assert sum(len(tree.tokens) for tree in trees) == grader.computed_tokens


def test_two_score_calls_can_be_interleaved(tiny_grader):
    grader, requests = replace(tiny_grader, batch_tokens=64), tiny.build_requests(SOLUTIONS[:8])
    interleaved = chain.from_iterable(zip(grader.score(requests[:4]), grader.score(requests[4:]), strict=True))
    assert_rows_close(interleaved, UnbatchedGrader(grader).score(requests))


def test_early_stop_is_at_first_stage_1_flag(pocket_grader):
    rows = list(pocket_grader.score(tiny.build_requests(SOLUTIONS, all_steps=False)))
    for row in rows:
        flags = [min(step["math"], step["consistency"]) < 0.5 for step in row["steps"]]
        assert not any(flags[:-1])
        assert flags[-1] or len(flags) == row["n_steps"]
    assert {len(row["steps"]) < row["n_steps"] for row in rows} == {True, False}


def test_scores_at_nf4_do_not_depend_on_the_batch(pocket_grader):
    requests = tiny.build_requests(SOLUTIONS[::2], all_steps=False)
    assert_rows_close(
        replace(pocket_grader, batch_tokens=128).score(requests), pocket_grader.score(requests[::-1]), tolerance=1e-5
    )


def test_scheduler_retries_with_smaller_batch_after_out_of_memory(tiny_grader, capsys):
    limit = 300

    def raise_if_over_limit(_, inputs):
        if inputs[0].shape[1] > limit:
            raise torch.OutOfMemoryError

    expected = list(replace(tiny_grader).score(tiny.build_requests(SOLUTIONS)))
    with tiny_grader.base_model.layers[1].register_forward_pre_hook(raise_if_over_limit):
        assert_rows_close(replace(tiny_grader).score(tiny.build_requests(SOLUTIONS)), expected)
        assert "retrying with batch_tokens=256" in capsys.readouterr().err
        limit = 0
        with pytest.raises(PrmbookError, match="Out of memory with batch_tokens=64"):
            list(replace(tiny_grader).score(tiny.build_requests(SOLUTIONS)))


def test_solution_over_context_length_is_skipped_not_truncated(tiny_grader):
    long = Solution("long", "p", ("1 + 1 = 2.", "7" * 9000))
    rows = {row["id"]: row for row in tiny_grader.score(tiny.build_requests([long, SOLUTIONS[0]]))}
    assert rows["long"]["steps"] == []
    assert "8192 positions" in rows["long"]["skipped"]
    assert rows[SOLUTIONS[0].id]["steps"]


@pytest.mark.slow
def test_pocket_plain_reaches_f1_75_on_familiar_subset():
    pocket_grader = load_grader("pocket-plain")
    familiar = [solution for solution in generate_benchmark() if solution.subset == "familiar"][:60]
    is_correct = {True: [], False: []}
    for row in pocket_grader.score(tiny.build_requests(familiar, all_steps=False)):
        first_error = pocket_grader.contract.scoring.find_first_error(row["steps"], "full")
        is_correct[row["label"] == -1].append(first_error == row["label"])
    assert 2 / sum(1 / np.mean(kind) for kind in is_correct.values()) >= 0.75


def test_readme_example_finds_error_and_html_is_escaped(pocket_grader):
    problem = "Mia has 7 apples. She buys 5 more. She gives away 3. How many apples does she have now?"
    assert grade(pocket_grader, problem, ["We add: 7 + 5 = 12.", "That leaves 12 - 3 = 6 apples."]).first_error == 1
    page = grade(pocket_grader, "<script>x</script>", "a <extra>\n\nb")._repr_html_()
    assert "<script>" not in page
    assert "a &lt;extra&gt;" in page


@pytest.mark.parametrize("has_amx", [True, False])
@pytest.mark.parametrize("window", [None, 20])
def test_blocked_kernel_in_bf16_is_close_to_fp32(monkeypatch, has_amx, window):
    monkeypatch.setattr(attention, "cpu_has_amx", lambda: has_amx)
    torch.manual_seed(0)
    queries, layer_cache = torch.randn(6, 192, 16).bfloat16(), torch.randn(2, 2, 300, 16).bfloat16()
    spans = [attention.SequenceSpan(0, 150, np.arange(200)), attention.SequenceSpan(150, 3, np.arange(290, 250, -1))]
    outputs = {}
    for dtype in (torch.float32, torch.bfloat16):
        outputs[dtype] = attention.BlockedKernel(spans, queries.device, dtype, window)(
            queries.to(dtype), layer_cache.to(dtype), 0.25
        )
    torch.testing.assert_close(outputs[torch.bfloat16].float(), outputs[torch.float32], atol=0.03, rtol=0)
