"""The contracts of published third-party PRMs."""

from collections.abc import Sequence

from prmbook.contract import Contract, read_last
from prmbook.records import TokenizedPrompt
from prmbook.utils.tokenizer import Tokenizer


class QwenPrm(Contract):
    head = ("score.0", "score.2")
    instruction: str = "Please reason step by step, and put your final answer within \\boxed{}."
    tag = "<extra_0>"
    special_tokens = {tag: " ?"}

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        (self.tag_id,) = tokenizer.single_ids(self.tag)

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        messages = [
            {"role": "system", "content": self.instruction},
            {"role": "user", "content": problem},
            {"role": "assistant", "content": "".join(step + self.tag for step in steps)},
        ]
        return read_last(self.tokenizer.encode_array(self.tokenizer.apply_chat_template(messages)), self.tag_id)


class MathShepherd(Contract):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.verdict_ids = tokenizer.single_ids("+", "-")

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        tagged = "\n".join(f"Step {number}: {step} ки" for number, step in enumerate(steps, start=1))
        return read_last(self.tokenizer.bos + self.tokenizer.encode(f"{problem} {tagged}"))


class RlhflowPrm(Contract):
    separator = " "  # between the problem and the first step
    processbench_separator: str | None = "\n\n"

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.verdict_ids = tokenizer.single_ids("+", "-")

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        messages = []
        for turn in (f"{problem}{self.separator}{steps[0]}", *steps[1:]):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": "+"}]
        ids = self.tokenizer.encode_array(self.tokenizer.apply_chat_template(messages))
        return read_last(ids, self.verdict_ids[0], before=1)


class RlhflowOrm(RlhflowPrm):
    """A single exchange. A step's score is the outcome score of the solution up to that step."""

    processbench_separator = None

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        return super().reads(problem, ["\n\n".join(steps).replace(" ки", "")], references)


class Skywork(Contract):
    """The authors score every line, so a step of several lines gets the score of its last line."""

    head = ("v_head.summary",)
    head_output_count = 1

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        encode = self.tokenizer.encode
        ids = encode(f"{self.tokenizer.pretrained.bos_token or ''}{problem}\n")
        for line in "\n".join(steps).split("\n"):
            ids += encode(line) + encode("\n")[-1:]
        return read_last(ids)


class Trl(Contract):
    """Token classification as in TRL's PRMTrainer: the problem, each step and each separator are encoded apart."""

    head = ("score",)
    separator: str = "\n"  # after each step

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        encode = self.tokenizer.encode
        ids = self.tokenizer.bos + encode(problem)
        for step in steps:
            ids += encode(step) + encode(self.separator)
        return read_last(ids)


class TrlJoined(Trl):
    """The prompt of huggingface/ProcessBench's run_eval_prm_trl.py: the text is joined first, then encoded whole."""

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        text = "".join(piece + self.separator for piece in (problem, *steps))
        return read_last(self.tokenizer.bos + self.tokenizer.encode(text))
