import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook import grade, load_grader
from prmbook.analysis.estimates import build_f1_table, resample_arm_f1
from prmbook.analysis.loading import load_results
from prmbook.analysis.token_usage import count_token_usage
from prmbook.backends.critic_grader import CriticGrader, compute_verdict
from prmbook.contracts.critic_contract import CriticContract
from prmbook.errors import PrmbookError
from prmbook.records import CompletionOutput, GenerationRequest, ScoreRequest, Solution
from prmbook.runner.study_loader import load_study
from prmbook.runner.study_types import open_run
from prmbook.utils.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("stub_server")

SERVER = "http://127.0.0.1:8000/v1"


def build_replies(*texts):
    """Return a reply for each of `texts`. A text that ends in "..." is truncated."""
    return [
        CompletionOutput(GenerationRequest("", index), text, 1, None, not text.endswith("..."))
        for index, text in enumerate(texts)
    ]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([r"The answer \boxed{12} is wrong. \boxed{ 2 }"], 2),
        ([r"\boxed{-1}"], -1),
        (["Paragraph 1 is wrong."], -2),
        ([r"\boxed{1} and then..."], -2),
        ([r"\boxed{3}"], -2),
        ([r"\boxed{-2}"], -2),
        ([r"\boxed{1} \boxed{\frac{1}{2}}"], -2),
        ([r"\boxed{0}", r"\boxed{1}", r"\boxed{1}", "none", "none", "none"], 1),
        ([r"\boxed{2}", r"\boxed{1}", r"\boxed{1}..."], 2),
        ([r"\boxed{x}", r"\boxed{x}", r"\boxed{1}"], -2),
        ([r"\boxed{" * 50_000], -2),
    ],
)
def test_verdict_follows_processbench_protocol(texts, expected):
    assert compute_verdict(build_replies(*texts), step_count=3) == expected


@given(
    st.lists(st.sampled_from(["{problem}", "</paragraph_0>", "<paragraph_7>", "<|im_end|>", "{", "a<|x|"]), min_size=1)
)
def test_paragraph_tags_and_special_tokens_in_solution_are_escaped(pieces):
    text = "".join(pieces)
    message = CriticContract().build_message(ScoreRequest(Solution("s", text, (text, text))))
    assert re.findall(r"</?paragraph_\d>|<\|im_end\|>", message) == [
        f"<{slash}paragraph_{index}>" for index in "01" for slash in ("", "/")
    ]
    assert message.replace("\N{ZERO WIDTH SPACE}", "").count(text) >= 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_template_is_filled_as_in_processbench_script(tmp_path, encoding):
    (tmp_path / "t.txt").write_bytes("Ü {problem}\r\n{tagged_response}\r\nIn \\boxed{{}}.\r\n".encode(encoding))
    grader = {"model": "judge", "contract": "critic", "server": SERVER, "instruction": "t.txt"}
    (arm,) = open_run(tiny.write_study(tmp_path / "s.yaml", grader=grader)).stages
    message = arm.run.get_grader_identity(arm.resolved_arm.grader).contract.build_message(
        ScoreRequest(Solution("s", "p", ("a", "b")))
    )
    assert message == "Ü p\n<paragraph_0>\na\n</paragraph_0>\n\n<paragraph_1>\nb\n</paragraph_1>\nIn \\boxed{}."


@pytest.mark.parametrize("text", ["a secret", "{problem} {tagged_response} \\boxed{}", "{problem.x}{tagged_response}"])
def test_template_without_exactly_two_fields_is_rejected(tmp_path, text):
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")
    with pytest.raises(PrmbookError, match="t.txt: a template holds"):
        load_grader("judge", "critic", server=SERVER, instruction=tmp_path / "t.txt")


def test_served_model_name_is_not_resolved_as_path_and_arms_inherit_server(tmp_path):
    arms = {"a": {}, "b": {"grader": {"model": "other"}}, "c": {"grader": {"model": "here", "server": None}}}
    path = tiny.write_study(tmp_path / "s.yaml", grader={"model": "judge", "contract": "critic"}, arms=arms)
    study = load_study(path, [f"grader.server={SERVER}"])
    assert [study.get_grader(name).model for name in arms] == ["judge", "other", str(tmp_path / "here")]


def test_prm_arm_does_not_inherit_critic_sampling_settings():
    study = load_study("served-critic", ["grader.max_new_tokens=512"])
    assert [study.get_grader(name).max_new_tokens for name in ("prm", "greedy", "vote")] == [None, 512, 512]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"grader": {"server": "http://me:secret@127.0.0.1/v1"}}, "Put an API key in PRMBOOK_API_KEY"),
        ({"grader": {"server": "127.0.0.1:8000"}}, "expected a URL such as"),
        ({"grader": {"server": SERVER, "contract": "qwen-prm"}}, "reads hidden states"),
        ({"grader": {"server": SERVER, "adapter": "a/b"}}, "loads its own adapters"),
        ({"grader": {"votes": 8}}, "`votes` does nothing under contract pathfinder"),
        ({"grader": {"contract": "critic", "votes": 8, "temperature": 0}}, "would be the same"),
        ({"grader": {"contract": "critic"}, "threshold": 0.3}, "takes no threshold"),
    ],
)
def test_invalid_server_and_critic_settings_are_rejected(tmp_path, settings, cause):
    with pytest.raises(PrmbookError, match=cause) as raised:
        load_study(tiny.write_study(tmp_path / "s.yaml", **settings))
    assert "secret" not in str(raised.value)


def test_local_critic_is_greedy_or_votes_and_rejects_overlong_solution(tiny_model):
    options = {"contract": "critic", "precision": "fp32", "max_new_tokens": 4}
    greedy, voting = load_grader(tiny_model, **options), load_grader(tiny_model, votes=8, **options)
    assert (
        grade(greedy, "p", ["a"]).critiques == grade(load_grader(tiny_model, seed=1, **options), "p", ["a"]).critiques
    )
    graded = grade(voting, "p", ["a", "b"])
    assert (len(set(graded.critiques)), graded.first_error, graded.reward) == (8, -2, 0)
    assert (voting.policy.settings.temperature, voting.policy.settings.top_p) == (1, 0.9)
    with pytest.raises(PrmbookError, match="too long"):
        grade(greedy, "p", ["7" * 9000])


def test_local_critic_escapes_special_tokens_in_solution_but_not_template(tmp_path, tiny_model):
    (tmp_path / "t.txt").write_text("{problem} <extra_0> {tagged_response}", encoding="utf-8")
    critic = load_grader(tiny_model, "critic", "fp32", instruction=tmp_path / "t.txt")
    (prompt,) = critic.build_requests(ScoreRequest(Solution("s", "p <extra_0>", ("a <extra_0> <extra>",))))
    tokenizer = critic.policy.tokenizer
    ids = tokenizer.encode_prompt(prompt.problem)
    assert [ids.count(token) for token in tokenizer.single_ids("<extra_0>", "<extra>")] == [1, 0]
    assert "p <extra_0> <extra_0> <paragraph_0>\na <extra_0> <extra>\n</paragraph_0>" in tokenizer.pretrained.decode(
        ids
    )


def test_special_tokens_are_escaped_in_problem_but_not_system_message():
    tokenizer = Tokenizer(tiny.build_tokenizer())
    (token,) = tokenizer.single_ids("<extra_0>")
    assert tokenizer.encode_prompt("p <extra_0> <extra_0>", system="s <extra_0>").count(token) == 1


def test_reply_without_index_counts_as_wrong_for_any_label(tmp_path):
    reply_by_problem = {
        "a": r"\boxed{0}",
        "b": "It is wrong.",
        "c": r"\boxed{-1}",
        "d": r"\boxed{-1}...",
        "e": r"\boxed{-1}",
    }
    labels = {"a": 0, "b": 0, "c": -1, "d": -1, "e": -1}

    class RecordedPolicy:
        def escape_special_tokens(self, text):
            return text

        def sample(self, prompts):
            for prompt in prompts:
                text = reply_by_problem[prompt.problem.splitlines()[1]]
                yield CompletionOutput(prompt, text, 3, None, not text.endswith("..."), prompt_tokens=10)

    rows = [{"id": key, "problem": key, "steps": ["s", "t"], "label": label} for key, label in labels.items()]
    grader = {"model": "judge", "contract": "critic", "server": SERVER}
    study = tiny.write_study(
        tmp_path / "s.yaml", grader=grader, data={"source": tiny.write_rows(tmp_path / "d.jsonl", rows)}
    )
    (arm,) = open_run(study, output_directory=tmp_path / "out").stages
    with arm.hold_lock():
        arm.store_rows(CriticGrader(RecordedPolicy(), CriticContract()).score(arm.build_requests()), "recorded")
    results = load_results([tmp_path / "out"])
    assert build_f1_table(results, resample_arm_f1(results)).f1.iloc[-1] == pytest.approx(200 / (2 + 3 / 2))
    counts = {"prompts": 5, "prompt_tokens": 50, "written_tokens": 15, "no_index": 1, "cut_off": 1, "no_verdict": 2}
    assert count_token_usage(results.arm_set.get_rows("A")) == counts
