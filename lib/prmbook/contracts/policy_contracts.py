"""Two contracts under which a policy scores steps itself."""

from collections.abc import Sequence

from prmbook.contract import Contract, read_last
from prmbook.contracts.search_prompts import format_judge_prompt
from prmbook.records import TokenizedPrompt, append_hint
from prmbook.utils.tokenizer import Tokenizer


class ValueHeadContract(Contract):
    """The text as the policy generated it, which is the input of a value head on the policy's base model."""

    instruction: str = ""

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        return read_last(self.tokenizer.encode_prompt(problem, self.instruction, "\n\n".join(steps)))


class JudgeContract(Contract):
    """A prompt that asks the policy whether a step is correct. The score is its probability of Yes against No."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.verdict_ids = [tokenizer.encode(tokenizer.before_reply + word)[0] for word in ("Yes", "No")]

    @staticmethod
    def format_question(problem: str, steps: Sequence[str]) -> str:
        return append_hint(problem, format_judge_prompt(steps))

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        return read_last(self.tokenizer.encode_prompt(self.format_question(problem, steps)))
