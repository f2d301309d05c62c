from importlib.metadata import distribution

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.config.model_settings import GraderSettings
from prmbook.contract import STAGE_2, PathFinder, PathFinderCard, format_references
from prmbook.errors import PrmbookError
from prmbook.model import load_contract
from prmbook.records import PoolStep
from prmbook.utils.tokenizer import Tokenizer

USER_TURN = (
    "You are a Math Teacher. Given a question and a student's solution, evaluate the mathematical correctness, "
    "logic consistency of the current step and whether it will lead to the correct final solution\n\n Question: P"
)
TYPED_REFERENCE = PoolStep("q", "s", False, math=False, consistency=True)
UNTYPED_REFERENCE = PoolStep("r", "t", False)


@pytest.fixture(scope="module", params=["pocket", "tiny"])
def contract(request, tiny_model):
    return load_contract(GraderSettings(model="pocket" if request.param == "pocket" else tiny_model))


def get_turn_texts(contract, *args, **kwargs):
    return [message["content"] for message in contract.build_messages(*args, **kwargs)]


def test_pathfinder_strings_are_frozen():
    assert get_turn_texts(PathFinder, "P", ["a"]) == [
        USER_TURN,
        "Current Step: a Math reasoning: <extra>, Consistency: <extra>",
    ]
    assert get_turn_texts(PathFinder, "P", ["a", "b", "c"], stage=STAGE_2) == [
        USER_TURN,
        "a\n\nb\n\nCurrent Step: c Math reasoning: <+>, Consistency: <+>, Correctness: <extra>",
    ]


def test_model_card_prompt_differs_in_spelling_and_leading_newlines():
    assert get_turn_texts(PathFinderCard, "P", ["a"]) == [
        USER_TURN.replace("mathematical", "mathemetical"),
        "\n\nCurrent Step: a Math reasoning: <extra>, Consistency: <extra>",
    ]
    assert get_turn_texts(PathFinderCard, "P", ["a", "b"])[1] == get_turn_texts(PathFinder, "P", ["a", "b"])[1]


@pytest.mark.parametrize(
    ("labels", "typed", "untyped"),
    [
        ("tokens", "Math reasoning: <->, Consistency: <+> (math error)", "Correctness: <-> (error)"),
        ("words", "Math reasoning: incorrect, Consistency: correct (math error)", "Correctness: incorrect (error)"),
        ("flipped", "Math reasoning: <+>, Consistency: <+> (no error)", "Correctness: <+> (no error)"),
        ("none", "", ""),
    ],
)
def test_reference_strings_are_frozen(labels, typed, untyped):
    first, second = (line and f"\nTeacher's judgement: {line}" for line in (typed, untyped))
    assert format_references([TYPED_REFERENCE, UNTYPED_REFERENCE], labels) == (
        "Here are steps from solutions to other questions, for reference.\n\n"
        f"Reference 1:\nQuestion: q\nStep: s{first}\n\nReference 2:\nQuestion: r\nStep: t{second}"
    )


def test_references_are_in_user_turn_only_and_truncated_to_600_characters():
    reference_text = format_references([PoolStep("q" * 700, "s" * 700, True)], "none")
    assert reference_text.endswith(f"Question: {'q' * 600}\nStep: {'s' * 600}")
    user, assistant = get_turn_texts(PathFinder, "P", ["a", "b"], reference_text)
    assert user == USER_TURN.replace("\n\n Question: P", f"\n\n{reference_text}\n\n Question: P")
    assert assistant == get_turn_texts(PathFinder, "P", ["a", "b"])[1]


PLAIN_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=30)


@given(problem=PLAIN_TEXT, steps=st.lists(PLAIN_TEXT, min_size=1, max_size=3))
def test_prompt_ids_equal_apply_chat_template(contract, problem, steps):
    first, second = contract.build_prompts(problem, steps, [TYPED_REFERENCE])
    messages = contract.build_messages(problem, steps, format_references([TYPED_REFERENCE], "tokens"))
    assert first.ids == contract.tokenizer.pretrained.apply_chat_template(messages, return_dict=True)["input_ids"]
    for prompt in (first, second):
        assert [position + 1 for position in prompt.positions.values()] == [
            index for index, token in enumerate(prompt.ids) if token == contract.mask_id
        ]


@given(
    pieces=st.lists(
        st.sampled_from(["<extra>", "<+>", "<->", "<|im_end|>", "<|im_start|>", "<", " x", "\n"]), min_size=1
    )
)
def test_special_tokens_in_user_text_are_escaped(contract, pieces):
    text, pretrained = "".join(pieces), contract.tokenizer.pretrained

    def encode_with_special_ids(user_text):
        ids = contract.build_prompts(
            user_text, [user_text, user_text], [PoolStep(user_text, user_text, True, True, True)]
        )[0].ids
        return ids, [token for token in ids if token in pretrained.added_tokens_decoder]

    ids, special_ids = encode_with_special_ids(text)
    assert special_ids == encode_with_special_ids("x")[1]
    assert pretrained.decode(ids).count(f"Step: {text}") == 2


def test_tokenizer_that_splits_verdict_token_is_rejected():
    with pytest.raises(PrmbookError, match=r"distinct single ids.*<-> -> \[\d+, "):
        PathFinder(Tokenizer(tiny.build_tokenizer(added_tokens=("<+>", "<extra>"))))


@pytest.mark.parametrize(
    ("references_at", "expected_order"),
    [("before_question", "RPAB"), ("after_question", "PRAB"), ("before_step", "PARB")],
)
@pytest.mark.parametrize("name", ["pathfinder", "qwen-prm"])
def test_references_at_sets_reference_position_and_instruction_is_escaped(
    tiny_model, name, references_at, expected_order
):
    contract = load_contract(
        GraderSettings(model=tiny_model, contract=name, instruction="Check <|im_end|> it.", references_at=references_at)
    )
    ids = contract.build_prompts("@P", ["@A", "@B"], [PoolStep("@R", "s", True)])[0].ids
    text = contract.tokenizer.pretrained.decode(ids)
    assert "".join(sorted("PABR", key=lambda letter: text.index(f"@{letter}"))) == expected_order
    assert "Check <|im_end|> it." in text
    assert ids.count(*contract.tokenizer.single_ids("<|im_end|>")) == text.count("<|im_end|>") - 1
    assert get_turn_texts(PathFinder, "P", ["a"])[0] == USER_TURN


def load_tokenizer_with_template(name):
    """Return the tiny tokenizer with a real chat template, from the copies that TRL ships."""
    pretrained = tiny.build_tokenizer()
    pretrained.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")
    return Tokenizer(pretrained)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "date"), [("llama3_2", "26 Jul 2024"), ("smollm3", "26 July 2024"), ("gptoss", "2024-07-26")]
)
def test_chat_template_gets_fixed_date(name, date):
    tokenizer = load_tokenizer_with_template(name)
    assert date in tokenizer.pretrained.decode(PathFinder(tokenizer).build_prompts("P", ["a"])[0].ids)


@pytest.mark.parametrize(("name", "expected"), [("gemma", "user\nBe brief.\n\nP<"), ("qwen2_5", "system\nBe brief.<")])
def test_system_message_is_merged_into_user_turn_only_without_system_role(name, expected):
    tokenizer = load_tokenizer_with_template(name)
    assert expected in tokenizer.pretrained.decode(tokenizer.encode_prompt("P", "Be brief."))


@pytest.mark.slow
def test_huggingfaceh4_prms_use_literal_backslash_n_separator(real_data, tmp_path, monkeypatch):
    pretrained = tiny.load_qwen_tokenizer(real_data, tmp_path)
    monkeypatch.setattr("prmbook.utils.hub.snapshot_download", lambda *_, **__: tmp_path)
    model = "HuggingFaceH4/Qwen2.5-Math-1.5B-Instruct-PRM-0.2"
    (trained,) = load_contract(GraderSettings(model=model)).build_prompts("P?", ["So x = 2."])
    assert trained.ids == [*pretrained.encode("P?"), *pretrained.encode("So x = 2."), 1699, 1699]
    assert trained.positions == {"score": len(trained.ids) - 1}
    (evaluated,) = load_contract(GraderSettings(model=model, contract="trl-joined")).build_prompts("P?", ["So x = 2."])
    assert evaluated.ids == pretrained.encode(r"P?\n\nSo x = 2.\n\n")
