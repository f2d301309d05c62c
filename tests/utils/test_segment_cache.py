import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

import tiny
from prmbook.config.model_settings import GraderSettings
from prmbook.contract import PathFinder
from prmbook.data.solutions import load_solutions
from prmbook.model import load_contract
from prmbook.records import PoolStep
from prmbook.utils import segment_cache
from prmbook.utils.segment_cache import supports_segment_cache
from prmbook.utils.tokenizer import Tokenizer

FRAGMENTS = [
    ". So",
    "\nThe",
    ": it",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r",
    "\t",
    "\xa0",
    "\u0301",
    "e",
    "A",
    "'s",
    "'",
    "12",
]
FRAGMENTS += [".", "/", "\\boxed{", "中", "ки", "<extra>", "<|im_end|>", "<|im_", "x" * 1024]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=30).map("".join)


@pytest.fixture(scope="module")
def qwen_tokenizer(real_data, tmp_path_factory):
    return Tokenizer(tiny.load_qwen_tokenizer(real_data, tmp_path_factory.mktemp("qwen")))


@pytest.fixture(scope="module", params=["tiny", "pocket", "qwen"])
def tokenizer(request):
    if request.param == "qwen":
        return request.getfixturevalue("qwen_tokenizer")
    return Tokenizer(tiny.build_tokenizer()) if request.param == "tiny" else load_contract(GraderSettings()).tokenizer


def record_encoded_texts(tokenizer, monkeypatch):
    encoded_texts, encode_whole = [], tokenizer._encode_whole
    cache = segment_cache.SegmentCache(lambda text: encoded_texts.append(text) or encode_whole(text))
    monkeypatch.setattr(tokenizer, "_segment_cache", cache)
    return encoded_texts


@settings(max_examples=300)
@given(trusted=texts, untrusted=texts)
def test_cached_ids_equal_those_of_the_whole_text(tokenizer, trusted, untrusted):
    assert tokenizer._segment_cache
    assert tokenizer.encode(trusted) == tokenizer.backend.encode(trusted, add_special_tokens=False).ids
    text = trusted + tokenizer.escape_special_tokens(untrusted) + trusted
    assert tokenizer.encode(text) == tokenizer._encode_whole(text)


@pytest.mark.slow
def test_cached_ids_equal_those_of_whole_prompts_on_all_of_processbench(real_data, qwen_tokenizer):
    solutions, prompts = load_solutions(str(real_data / "processbench")), []
    assert len(solutions) == 3400
    for solution in solutions:  # the last step's prompt holds all of a solution's text
        prompts.append(qwen_tokenizer.apply_chat_template(PathFinder.build_messages(solution.problem, solution.steps)))
    expected = qwen_tokenizer.backend.encode_batch_fast(prompts, add_special_tokens=False)
    for prompt, encoding in zip(prompts, expected, strict=True):
        assert qwen_tokenizer.encode(prompt) == encoding.ids


@pytest.mark.parametrize("with_references", [False, True])
def test_tokenized_text_grows_linearly_with_the_steps(monkeypatch, with_references):
    tokenizer = Tokenizer(tiny.build_tokenizer())
    contract, encoded_texts = PathFinder(tokenizer), record_encoded_texts(tokenizer, monkeypatch)
    steps = [
        f"Now we add {number} to the total, as the problem says. That gives {2 * number}." for number in range(200)
    ]
    for count in range(1, len(steps) + 1):
        contract.build_prompts("p", steps[:count], [PoolStep("q", str(count), True)] * with_references)
    assert sum(map(len, encoded_texts)) < 4 * sum(map(len, steps))


def test_cache_is_cleared_when_full(monkeypatch):
    monkeypatch.setattr(segment_cache, "MAX_CACHED_CHARACTERS", 100)
    tokenizer = Tokenizer(tiny.build_tokenizer())
    text = "".join(f"We add {number}. " for number in range(5))
    for number in range(50):
        assert tokenizer.encode(f"{text}{number}") == tokenizer._encode_whole(f"{text}{number}")
        assert sum(map(len, tokenizer._segment_cache._ids_by_text)) <= 100


@pytest.mark.parametrize(
    ("component", "value"),
    [
        ("pre_tokenizer", None),
        ("pre_tokenizer", pre_tokenizers.Metaspace()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        ("pre_tokenizer", pre_tokenizers.Split(" ", "merged_with_previous")),
        ("pre_tokenizer", pre_tokenizers.Split(Regex(r"(?<=e) | ?\S+"), "isolated")),
        ("pre_tokenizer", pre_tokenizers.Split(Regex(r"^ | ?\S+"), "isolated")),
        ("normalizer", normalizers.Prepend("▁")),
        ("added_token", AddedToken("so that")),
        ("added_token", AddedToken("good", rstrip=True)),
    ],
)
def test_tokenizer_that_may_merge_across_a_boundary_is_not_split(component, value):
    backend = tiny.build_tokenizer().backend_tokenizer
    assert supports_segment_cache(backend)
    if component == "added_token":
        backend.add_tokens([value])
    else:
        setattr(backend, component, value)
    assert not supports_segment_cache(backend)
