import json
import subprocess
import sys
import threading
import time
from decimal import Decimal

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prmbook.data.answers import Checker, extract_answer, worker
from prmbook.data.answers.notation import parse_answer

POWER_TOWER = r"9^{9^{9^{9}}}"


@pytest.fixture(scope="module")
def checker():
    with Checker(timeout=2) as checker:
        yield checker


def box_answers(*answers):
    return [f"\\boxed{{{answer}}}" for answer in answers]


def is_correct(checker, gold, answer):
    (row,) = checker.judge(gold, box_answers(answer))
    assert row["status"] == "parsed"
    return row["correct"]


EXTRACTION_CASES = {
    "pocket endings": [
        ("The answer is 9.", "9"),
        ("4 + 5 = 9. So the answer is 9.", "9"),
        ("Therefore the answer is -9.", "-9"),
        ("The result is 15.", "15"),
        ("The result is 15. Then I gave up", None),
    ],
    "boxes": [
        (r"\boxed{1} or rather \boxed{\frac{1}{\{2}}.", r"\frac{1}{\{2}"),
        (r"\boxed{12", None),
        (r"So $\boxed{7}$ million live there.", "7 million"),
        (r"\(\boxed{7}\) cm\(^2\) in all.", "7 cm^2"),
        (r"\boxed{7} in all", "7"),
        ("\\boxed{7}\nTo verify the answer: 2 + 3 = 5.", "7"),
        (r"$\boxed 12$.", "12"),
        (r"\boxed{\boxed{7}}", "7"),
        (r"\boxed{7}, in a \boxed{ } or \boxed{\text{your answer}}", "7"),
        (r"\boxed{7}. Wait, that is wrong. The answer is 8.", "8"),
        (r"\boxed{7}. If the answer is 8, the sum is odd.", "7"),
        (r"\boxed{7}. So the answer is odd.", "7"),
        (r"\boxed{\sqrt2}, so the answer is about 1.41.", r"\sqrt2"),
        ("We need \\boxed{p > q}.\nFinal answer: B", "B"),
        ("Answer: 5\nBut on checking, \\boxed{6}", "6"),
    ],
    "several boxes": [
        (r"$x = \boxed{2}$ or $x = \boxed{-5}$", "2, -5"),
        (r"\boxed{1}, \boxed{2}, and \boxed{3}", "1, 2, 3"),
        ("- $x_1 = \\boxed{2}$\n- $x_2 = \\boxed{5}$", "2, 5"),
        (r"\[\boxed{2} \quad \text{and} \quad \boxed{5}\]", "2, 5"),
        (r"The small root is \boxed{2} and the large root is \boxed{5}.", "2, 5"),
        (r"One root is \boxed{2}. The other is \boxed{5}.", "2, 5"),
        (r"Each costs \boxed{2}, so five cost \boxed{10}.", "10"),
        ("It is \\boxed{2}.\n\n**Final Answer**\n\\boxed{2}", "2"),
    ],
    "tags": [
        ("<answer>x = 3</answer>", "x = 3"),
        ("<ANSWER> $\\frac{1}{2}$ </ANSWER>", r"\frac{1}{2}"),
        ("<answer>So it is \\boxed{8}.</answer>", "8"),
        ("<answer>Ann has 8 pens.</answer>", "8"),
        ("<answer>\n2\n3\n</answer>", "2, 3"),
        ("<think>so far so good<answer>8", "8"),
        ("<answer>8</answer> goes in <answer></answer>", "8"),
        ("\\boxed{7} <answer>8</answer>", "8"),
    ],
    "thinking": [
        ("<think>\\boxed{7}</think>I could not finish.", None),
        ("<think>The answer is 7. Hmm, or", None),
        ("so \\boxed{7}? No.</think>The answer is 8.", "8"),
        ("<think><answer>7</answer></think>Answer: 8", "8"),
        ("Answer: 8\n<think>Answer: 7</think>", "8"),
    ],
    "markers": [
        ("So the answer is **73**.", "73"),
        ("**Answer:** $18", "$18"),
        ("**Answer**: 18", "18"),
        ("**Final Answer: 18**", "18"),
        ("ANSWER: 18\r\n", "18"),
        ("Answer: Answer: 18", "18"),
        ("Answer: the answer is: 18", "18"),
        ("The answer to the question is 18.", "18"),
        ("working\n#### 1,200", "1,200"),
        ("so 3 * 6 = 18 #### 18", "18"),
        ("#### 18\nHope that helps.", "18"),
        ("3 * 6 = 18\nA: 18", "18"),
        ("A: 12\nB: 15\nNeither fits.", None),
        ("Answer: 18<|im_end|>", "18"),
        ("Answer: \\((3, \\frac{\\pi}{2})\\)", "(3, \\frac{\\pi}{2})"),
        ("The answer is 2.5 litres. Done", "2.5 litres"),
        ("The answer is ab + 1.", "ab + 1"),
        ("The answer is north.", "north"),
        ('{"answer": "18"}', "18"),
        ("Answer: 18 (C)", "(C) 18"),
        ("Answer: C. I hope it is correct.", "(C)"),
        (r"The answer is (0, 1) \cup (3, \infty).", r"(0, 1) \cup (3, \infty)"),
        ("The correct option is (B).", "(B)"),
    ],
    "headings": [
        ("#### 2. Adding up\nThat makes 30.", None),
        ("#### 2) Adding up", None),
        ("#### 2.1 Setup\nWe have 30.", None),
        ("#### **2. Result**\nThat makes 30.", None),
        ("#### 2\nThat makes 30.", None),
        ("#### Step 2\nWe add.", None),
        ("Answer: 30\n#### 4. Check\nFine.", "30"),
        ("## Answer\n1. Add 3 and 4.", None),
        ("## 4. Final answer\n30", "30"),
    ],
    "display maths": [
        ("Final Answer:\n$$\n\\frac{1}{2}\n$$", r"\frac{1}{2}"),
        ("The answer is:\n\n\\[ x + 1. \\]", "x + 1"),
        ("Answer:\n\\begin{equation*}\n42\n\\end{equation*}", "42"),
        ("Answer: The area is\n\\[\n4\\pi\n\\]", r"4\pi"),
        ("\\[\n\\text{Answer: } 6\n\\]", "6"),
        ("\\[ \\text{Answer: 6} \\]", "6"),
        ("Answer:\n- x = 1\n- x = 2", "x = 1, x = 2"),
    ],
    "sentences": [
        ("Answer: The largest $n$ is 41.", "41"),
        ("Answer: The 3rd term of $a_n$ is $-7$.", "-7"),
        ("Answer: After 3 days, Tom has 20 stamps.", "20"),
        ("Answer: Tom has 20 stamps after 3 days.", "20"),
        ("Answer: 3 pens cost $12.", "$12"),
        ("Answer: A total of 20 came.", "20"),
        ("Answer: She gets a 20% discount.", "20%"),
        ("Answer: Tom has 20, which is 3 more than Ann.", "20"),
        ("Answer: Tom gives 4 friends **20** stamps.", "20"),
        ("Answer: The town has **5** million people.", "5 million"),
        ("Answer: The roots are 2 and 3.", "2, 3"),
        ("Answer: Tom is 5 and Ann is 7.", "5, 7"),
        ("Answer: The function is even.", "even"),
        ("Answer: 20 (since 4 * 5 = 20)", "20"),
        ("The answer is 20, not 21.", "20"),
        ("The answer is 21. Actually no, it is 20.", "20"),
        ("Answer: 20\nA common wrong answer is 21.", "20"),
        ("Answer: Mr. Lee pays *20*.", "20"),
        ("Answer: The chance of 3 heads, given 4 tosses, is 1/4.", "1/4"),
        ("Answer: The sum when $T$ is 3 is 6.", "6"),
        ("Answer: The $x$ for which $x^2 = 1$ are $1$ and $-1$.", "1, -1"),
        ("Answer: No, there is no such $n$.", "No"),
        ("The answer is 5 or 6.", "5, 6"),
        ("The answer is **5** or **6**.", "5, 6"),
        ("The answer is 20.\nSo the answer is consistent with step 2.", "20"),
    ],
    "no answer": [
        ("I tried 3 things and gave up", None),
        ("13.", "13"),
        (" -2.5", "-2.5"),
        ("C.", "C"),
        ("1. Add", None),
        ("", None),
        ("Answer:", None),
        ("Answer: I don't know.", None),
        ("Answer: Cannot be determined from 2 facts.", None),
        ("The answer is unclear.", None),
        ("The answer is not 5.", None),
        ("The answer is 5. No, the answer is not 5.", None),
        ("The answer is a multiple of 5.", None),
        ("Answer: It is more than 5.", None),
        ("Answer: the square root of 5", None),
        ("The answer is 3 times 5.", None),
        ("The answer is 5?", None),
        ("The answer is 5 over 7.", None),
        ("Answer: 5 and a half", None),
        ("Answer: See step 3.", None),
        ("Answer:\nA) 3\nB) 4", None),
        ("Answer: Ann has 3 eggs. She buys 4, so 7 are hers.", None),
        ("A: Ann has 3 eggs. She buys 4.", None),
        ("Answer: Tom has 3 apples and 5 pears.", None),
        ("Answer: First, take the 3 apples.", None),
        ("To find the answer: add 3.", None),
        (r"Put it in \boxed{}.", None),
        ("Answer: " + "1" * 2000, None),
    ],
}


@pytest.mark.parametrize("category", EXTRACTION_CASES)
def test_extract_answer_returns_expected_answer(category):
    assert [(text, extract_answer(text)) for text, _ in EXTRACTION_CASES[category]] == EXTRACTION_CASES[category]


# (gold answer, correct answers, wrong answers)
COMPARISON_CASES = {
    "small numbers": [
        (r"\frac{1}{3^{60}}", ["3^{-60}"], [r"\frac{1}{3^{61}}", "0", "0.0"]),
        (r"\frac{\sqrt2}{10^{900}}", [r"\sqrt{2} \cdot 10^{-900}"], [r"\frac{\sqrt3}{10^{900}}", "0"]),
        ("(1e-9, 2)", ["(0.000000001, 2)"], ["(2e-9, 2)", "(0.000000002, 2)"]),
        ("x = 0.00000001", ["10^{-8}"], ["x = 0.00000002"]),
        ("10^{-30}x", [r"\frac{x}{10^{30}}"], ["10^{-31}x"]),
        (r"\begin{pmatrix}1e-9\\x\end{pmatrix}", [r"\begin{bmatrix}10^{-9}\\x\end{bmatrix}"], ["0", "1e-9"]),
        (r"\begin{pmatrix}0.00000001\\1\end{pmatrix}", [], [r"\begin{pmatrix}0.00000002\\1\end{pmatrix}"]),
    ],
    "rounding": [
        (r"\frac13", ["0.333333", r"0.\overline{3}", "0.3333333333333333"], ["0.33", "0.333334"]),
        (r"\pi", ["3.14159", "pi"], ["3.14", "22/7"]),
        (2 / 3, [r"\frac{2}{3}"], ["0.67"]),
        ("10^{20}+1", ["100000000000000000001"], ["1.0e20", "100000000000000000000.0"]),
        (r"\frac{1}{1024}", ["0.0009765625"], ["0.000976563"]),
    ],
    "spellings": [
        ("4.5e+16", [r"4.5\cdot10^{16}", "45E15", "4.5 x 10^16", "4.5×10¹⁶"], ["9e8", "4.5", "4.5e-16"]),
        (1e-07, ["10^-7", r"\frac{1}{10^7}", "1e-7"], ["1e-8", "0"]),
        (1200, ["1,200", "1{,}200", r"1,\!200", "1 200", r"\$1,200.00"], ["1.200", "(1,200)", "1, 200"]),
        (0, ["0.0", "-0", "zero"], ["1e-99"]),
        ("1.5", ["1 1/2", r"1\frac12", "1½", "3/2"], ["11/2"]),
        ("5", [r"\mathbf{5}", "five", "x = 5", "5."], ["2(3)", "2 3", "-5", "negative 5", "5!"]),
        (r"$\frac{1}{2}$", ["0.5"], ["2"]),
        (r"\boxed{7}", ["7"], ["8"]),
        ("2e - 1", ["-1 + 2e"], ["0.2"]),
    ],
    "unicode": [
        (r"2\sqrt{13}", ["2√13", "√52", "2√(13)", "2*sqrt(13)"], ["2√1", "2"]),
        (r"\sqrt[3]{x+1}", ["∛(x+1)"], ["√(x+1)"]),
        (r"-\frac{\pi}{4}", ["−π/4"], ["π/4"]),
        ("x^{12}-x^{-1}", ["x¹²−x⁻¹"], ["x¹−x²"]),
        (r"(-\infty,1]\cup[2,\infty)", ["(−∞, 1] ∪ [2, ∞)"], ["(−∞, 1) ∪ [2, ∞)"]),
        (r"x \le 3", ["x ≤ 3"], ["x ≥ 3", "x < 3"]),
        (r"40^{\circ}", ["40°", "40 degrees", "40"], ["40 radians"]),
    ],
    "units": [
        (r"8\text{ cm}", ["8", "8 centimetres", "8cm", r"8\,\mathrm{cm}"], ["8 m", "8 metres", "8mm", "8 cm^2"]),
        (r"8\mbox{ cm}^2", ["8 square centimeters", "8 cm²", r"8\text{ cm}^{2}"], ["8 m²", r"8\text{ cm}^3"]),
        ("8 km/h", ["8 kilometres per hour", "8"], ["8 mph", r"8\text{ m/s}"]),
        (r"\$8", ["8 dollars", "8"], ["8 cents", "€8", r"8\%"]),
        ("8 (pears)", ["8", "8 pears", r"8 \text{ pears}"], ["9 pears"]),
        (r"20^\circ C", ["20 degrees Celsius", "20"], [r"20^\circ\text{F}"]),
        ("8", ["8 kg", r"8\text{ eggs a day}", "8th"], ["8m", "8ab", "8 x", r"8\text{ or more}", "8 squared"]),
        ("8 (quarters)", ["8"], ["2"]),
        (r"8\,\mu\text{m}", ["8", "8 micrometres"], ["8 mm"]),
        ("2 m", ["m + m"], ["3m"]),
        (r"\frac{1}{2} m v^2", ["mv^2/2"], [r"\frac12"]),
        ("2 m g", ["g \\cdot 2m"], ["2"]),
        ("2m", ["2 m", r"m \cdot 2"], ["2", "2t"]),
        (r"3\pi", [r"3\pi \text{ cm}^2", "3π cm"], ["3"]),
        ("4:30 p.m.", [r"4:30\text{ PM}", "04:30"], ["4:30 a.m.", "2:15 PM"]),
    ],
    "scales": [
        ("7", [], ["7 thousand", r"7\text{ billion}", "7 dozen", "7k", "7 tenths", r"\$7 \text{ million dollars}"]),
        ("2.5 million", ["2,500,000", "2.5e6", "2500 thousand people"], ["2.5", "2.5 billion"]),
    ],
    "percentages": [
        (r"25\%", ["25", "0.25", r"\frac14", "25 percent"], [r"0.25\%", "2500"]),
        ("0.25", [r"25\%"], [r"0.25\%", r"0.25\text{ percent}"]),
        ("12.5", [r"12.5\%"], ["0.125"]),
    ],
    "bases": [
        ("101_2", ["101_{2}", "101₂", "(101)_2", "101 (base 2)", "101"], ["101_3", "101 base 3", "110_2", "5"]),
        ("1A_{16}", ["1A"], ["A1_{16}", "1A_{12}"]),
        ("101", ["101_{10}"], ["101_2"]),
        (r"\log_2 8", ["3"], ["2"]),
    ],
    "words": [
        ("listen", [r"\text{Listen}", "LISTEN."], ["silent", r"\text{enlist}"]),
        (r"\text{no}", ["No"], ["on", "0"]),
        ("north, east", ["east and north"], ["thorn, seat"]),
        ("x = north", ["x=north"], ["x = thorn"]),
        ("xy", ["yx", r"y \cdot x"], ["x"]),
    ],
    "choices": [
        ("B", ["(B)", "(b)", r"\text{(B) } 12", "B. 12", "B: 12", r"\mathrm{B}", "Option B"], ["(A) 12", "12"]),
        (r"\text{(B)}", ["B"], ["A, B", "(B) or (C)", "(B) 12, (C) 13", "B or C", "BC", "B + 1"]),
        ("12", ["(B) 12"], ["(B) 13", "B"]),
    ],
    "lists": [
        ("2,-5", ["-5, 2", r"x=2 \text{ or } x=-5", r"\{2,-5\}"], ["2", "2, -5, 1"]),
        ("1,1,2", ["2, 1, 1"], ["1, 2, 2", "1, 2"]),
        ("$1$, $2$", ["2, 1"], ["12"]),
        (r"1\pm\sqrt2", [r"1+\sqrt2, 1-\sqrt2"], [r"1+\sqrt2"]),
        ("(1,2)", ["(1, 2.0)", "x=1, y=2"], ["(2,1)", "[1,2]"]),
        (r"30^\circ, 60^\circ", ["60, 30"], ["30"]),
        ("0.5", [r"\frac12, 0.5"], ["0.5, 2"]),
    ],
    "formulae": [
        (r"\frac{\sqrt{a}}{\sqrt{b}}", [r"\sqrt{a/b}"], [r"\sqrt{b/a}"]),
        ("|x|", [r"\sqrt{x^2}"], ["x", "-x"]),
        ("2x", ["x+x"], ["2|x|", r"2\sqrt{x^2}"]),
        ("x", ["2x-x"], ["y"]),
        ("R-r", ["-r+R"], ["r-R", "0"]),
        ("(1,2)", ["1<x<2"], [r"1 \le x \le 2"]),
        ("0.5", [r"\sin 30^\circ"], [r"\sin 30"]),
        ("2i", ["(1+i)^2"], ["2", "-2i"]),
        ("x^2=-1", [], ["x^2=-4"]),
        ("x+y=1", ["2x+2y=2", "y=1-x"], ["x-y=1"]),
        (r"\infty", ["∞", "infinity"], [r"-\infty", "0"]),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("category", COMPARISON_CASES)
def test_judge_accepts_equivalent_answers_and_rejects_others(checker, category):
    misjudged = []
    for gold, correct, wrong in COMPARISON_CASES[category]:
        for answer, row in zip(correct + wrong, checker.judge(gold, box_answers(*correct, *wrong)), strict=True):
            if (row["status"], row["correct"]) != ("parsed", answer in correct):
                misjudged.append((gold, answer, row))
    assert not misjudged


def test_judge_matches_labels_of_shared_cases(checker, real_data):
    for line in (real_data / "cases" / "answers.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        assert checker.judge(case["gold"], [case["text"]])[0]["correct"] == case["right"], case


def list_spellings(digits, exponent):
    number = Decimal(f"{digits}e{exponent}")
    mantissa, power = f"{number:e}".split("e")
    return [
        f"{number:f}",
        f"{number:,f}",
        f"{number:e}",
        f"{digits}E{exponent}",
        rf"{mantissa} \times 10^{{{int(power)}}}",
        rf"\frac{{{digits}}}{{10^{{{-exponent}}}}}",
    ]


DIGITS = st.integers(-(10**18), 10**18).filter(bool)
EXPONENTS = st.integers(-8, 8) | st.integers(-300, 300)


@given(DIGITS, EXPONENTS, st.integers(0, 5))
def test_number_equals_each_of_its_spellings(checker, digits, exponent, spelling_index):
    texts = list_spellings(digits, exponent)
    rows = checker.judge(texts[spelling_index], box_answers(*texts) + [f"The answer is {text}." for text in texts])
    assert {(row["correct"], row["group"]) for row in rows} == {(True, 0)}


@given(DIGITS, EXPONENTS, st.integers(0, 5), st.integers(0, 12), st.sampled_from([-1, 1]))
def test_number_differs_from_nearby_numbers(checker, digits, exponent, spelling_index, extra_digits, offset):
    nearby = list_spellings(digits * 10**extra_digits + offset, exponent - extra_digits) + list_spellings(
        digits, exponent + offset
    )
    assert not any(is_correct(checker, list_spellings(digits, exponent)[spelling_index], answer) for answer in nearby)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_float_gold_answer_equals_its_repr(checker, gold):
    assert is_correct(checker, gold, f"{Decimal(repr(gold)):f}")


def get_group_indices(rows):
    return pd.factorize(pd.Series([row["group"] for row in rows]))[0].tolist()


def test_answers_are_grouped_by_equivalence(checker):
    answers = [r"2\sqrt{2}", r"\sqrt{8}", "2", r"\frac{4}{2}", "x+y=1", "x-y=1"]
    rows = checker.judge(r"\sqrt{8}", [*box_answers(*answers), "no idea"])
    assert [row["correct"] for row in rows] == [True, True, *[False] * 5]
    assert get_group_indices(rows) == [0, 0, 1, 1, 2, 3, 4]
    assert (rows[-1]["status"], rows[-1]["group"]) == ("unparsed", -1)


def test_ambiguous_answer_does_not_merge_distinct_groups(checker):
    assert get_group_indices(checker.judge(None, box_answers("52", "52_8", "52_9"))) == [0, 0, 1]
    assert get_group_indices(checker.judge(None, box_answers("(C) 48", "C", "48"))) == [0, 0, 1]
    assert get_group_indices(checker.judge(None, box_answers("5", "5 cm", "5 m"))) == [0, 0, 1]


@pytest.mark.parametrize("gold", [None, "", float("nan")])
def test_correct_is_none_without_gold_answer(checker, gold):
    assert [row["correct"] for row in checker.judge(gold, ["Answer: 1", "no idea"])] == [None, None]


@pytest.mark.slow
def test_slow_answer_times_out_once_and_others_are_judged(checker, monkeypatch):
    original, compared_values = worker.VerifierProcess.is_equivalent, []

    def record_pair(self, *pair):
        compared_values.extend(pair)
        return original(self, *pair)

    monkeypatch.setattr(worker.VerifierProcess, "is_equivalent", record_pair)
    tower, *others = checker.judge("0.5", box_answers(POWER_TOWER, r"\frac12", r"\sqrt{1/4}", "x"))
    assert (tower["status"], tower["correct"], tower["group"]) == ("timed out", False, -1)
    assert [(row["status"], row["correct"]) for row in others] == [("parsed", True)] * 2 + [("parsed", False)]
    assert checker.judge(POWER_TOWER, box_answers(POWER_TOWER))[0]["correct"]
    assert checker.judge("2", box_answers(POWER_TOWER))[0]["status"] == "timed out"
    assert compared_values.count(POWER_TOWER) == 1


def test_pair_timeouts_are_bounded_and_leave_answers_parsed(monkeypatch):
    slow_pairs = []

    def is_equivalent(self, gold, answer):
        if "a" in (gold, answer) and gold != "1":
            slow_pairs.append((gold, answer))
            raise TimeoutError
        return False

    monkeypatch.setattr(worker.VerifierProcess, "is_equivalent", is_equivalent)
    rows = Checker().judge(None, box_answers(*"abcdefgh"))
    assert {row["status"] for row in rows} == {"parsed"}
    assert len(slow_pairs) == 2


@pytest.mark.slow
def test_suspended_worker_does_not_time_out(checker):
    assert is_correct(checker, "2x", "x+x")
    process = psutil.Process(checker._worker._process.pid)
    process.suspend()
    threading.Timer(2.5, process.resume).start()
    assert checker.judge("3x", box_answers("x+2x"))[0]["correct"]


def test_killed_worker_is_restarted(checker):
    assert is_correct(checker, "2x", "x+x")
    checker._worker._process.kill()
    assert is_correct(checker, "4x", "x+3x")


REPEATED_PIECES = [
    " ",
    "\n",
    "*",
    "$",
    "1",
    "1,",
    "1 ",
    "(",
    "{",
    "a ",
    "#",
    "√(",
    "\\boxed{",
    "\\boxed{1}",
    "\\text{",
    "\\(",
]
REPEATED_PIECES += ["\\begin{a}", "answer is ", "Answer: ", "<think>", "<answer>", "** ", "$1 ", "1_", "1 m", "x,"]


def test_long_repetitive_texts_are_parsed_quickly():
    for piece in REPEATED_PIECES:
        start = time.process_time()
        for prefix in ("", "Answer: ", "<answer>", "####"):
            extract_answer(prefix + piece * (200_000 // len(piece)) + "?")
        parse_answer(piece * (1000 // len(piece)))
        assert time.process_time() - start < 2, piece


@given(
    st.lists(st.sampled_from([*REPEATED_PIECES, "}", ")", "%", ".", "e", "-", "/", "0", "²", "A", "\\"]), max_size=12)
)
def test_arbitrary_text_does_not_raise(pieces):
    parse_answer("".join(pieces))
    extract_answer("Answer: " + "".join(pieces))


def test_import_does_not_load_torch_or_sympy():
    script = "import sys, prmbook.data.answers; assert not {'torch', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
