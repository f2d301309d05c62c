"""Tests of the functions that `prmbook` exports."""

import numpy as np
import pandas as pd
import pytest

import tiny
from prmbook import grade, grade_many, reward_function
from prmbook.errors import PrmbookError

TABLE = pd.DataFrame(tiny.build_solution_rows(12)).sample(frac=1, random_state=0)
PROBLEM = "Mia has 7 apples. She buys 5 more. She gives away 3. How many apples does she have now?"
CORRECT_SOLUTION, WRONG_SOLUTION = (
    f"We add: 7 + 5 = 12.\n\nThat leaves 12 - 3 = {remaining} apples." for remaining in (9, 6)
)


@pytest.mark.parametrize(
    ("problems", "solutions"),
    [
        (TABLE.problem, TABLE.steps),
        (TABLE.problem.to_numpy(), TABLE.steps.map(np.array)),
        (TABLE.problem, TABLE.steps.map(str)),
        (list(TABLE.problem), np.array(list(TABLE.steps.str.join("\n\n")))),
    ],
)
def test_grade_many_equals_grade_in_input_order(tiny_grader, capsys, problems, solutions):
    graded = grade_many(tiny_grader, problems, solutions)
    assert "12/12" in capsys.readouterr().err
    for result, problem, steps in zip(graded, TABLE.problem, TABLE.steps, strict=True):
        assert result.steps == tiny.approx_steps(grade(tiny_grader, problem, steps).steps, 1e-5)


@pytest.mark.parametrize(
    ("problems", "solutions", "message"),
    [
        (["p"], ["a", "b"], "1 problems for 2 solutions"),
        (["p", None], ["a", "b"], "position 1: The problem is empty"),
        ("p", ["a", " "], "position 1: The solution is empty"),
        ("p", ["a", "['a', 'b'"], "position 1: 'steps' looks like a list"),
        ("p", ["a", "7" * 9000], "position 1: The solution is too long"),
    ],
)
def test_grade_many_reports_invalid_solution_before_scoring(tiny_grader, problems, solutions, message):
    token_count = tiny_grader.computed_tokens
    with pytest.raises(PrmbookError, match=message):
        grade_many(tiny_grader, problems, solutions)
    assert tiny_grader.computed_tokens == token_count


def test_list_repr_is_parsed_except_in_prose_and_completions(tiny_grader):
    assert grade(tiny_grader, "p", "['a', 'b']").solution.steps == ("a", "b")
    for text in ("[0, 1] is closed", "['a', 'b'] is sorted."):
        assert grade(tiny_grader, "p", text).solution.steps == (text,)
    reward, completions = reward_function(tiny_grader), ["['a', 'b']", "['a', 'b'"]
    expected = [grade(tiny_grader, "p", [text]).reward for text in completions]
    assert reward(["p", "p"], completions) == pytest.approx(expected, abs=1e-5)
    assert reward.counts["graded"] == 2


def test_reward_function_accepts_text_and_chat_and_never_raises_for_completion(pocket_grader):
    completions = [CORRECT_SOLUTION, WRONG_SOLUTION, " \n", "7" * 9000, "a\n\n" * 3000]
    reward = reward_function(pocket_grader)
    plain_rewards = reward([PROBLEM] * 5, completions, completion_ids=[], answer=[9] * 5)
    pocket_grader.reset_prefix_cache()  # a score computed from the KV cache can be rounded differently
    assert plain_rewards == [pytest.approx(grade(pocket_grader, PROBLEM, CORRECT_SOLUTION).reward), -1, -1, -1, -1]
    assert plain_rewards[0] > 0.5
    chat = [{"role": "system", "content": "Solve it."}, {"role": "user", "content": PROBLEM}]
    pocket_grader.reset_prefix_cache()
    assert reward([chat] * 5, [[{"role": "assistant", "content": text}] for text in completions]) == plain_rewards
    assert reward.counts == {"graded": 4, "empty": 2, "too long": 4}


def test_reward_function_trains_with_trl_grpo(tiny_model, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from prmbook import load_grader

    tokenizer = tiny.build_tokenizer()
    tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
    sizes = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 8}
    config = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], logging_steps=1, save_strategy="no", **sizes)
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in TABLE.problem]})
    reward = reward_function(load_grader(tiny_model, "rlhflow-prm", "fp32"))
    trainer = GRPOTrainer(tiny_model, reward, config, prompts, processing_class=tokenizer)
    trainer.train()
    assert reward.counts.total() == 8
    for log_entry in trainer.state.log_history[:2]:
        assert 0 < log_entry["rewards/prm/mean"] < 1
        assert log_entry["grad_norm"] > 0
        assert log_entry["prm/too_long"] == 0
