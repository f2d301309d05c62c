"""The contract of a critic, which generates a critique of a solution and boxes the index of the first wrong paragraph.

The protocol is ProcessBench's (QwenLM/ProcessBench, code/run_eval.py). The wording is ours.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from string import Formatter

from prmbook.contract import Contract, format_references, read_last
from prmbook.errors import PrmbookError
from prmbook.records import ScoreRequest, TokenizedPrompt
from prmbook.utils.tokenizer import EscapedText, WordTokenizer

LAYOUT = "Problem:\n{problem}\n\nSolution:\n{tagged_response}\n\n"
FIELDS = {"problem", "tagged_response"}  # as ProcessBench's own template names them
MAX_TEMPLATE_BYTES = 2**16
BRACE_HINT = "Double any other brace, as in \\boxed{{}}."


def read_template(path: Path) -> str:
    """Read a prompt template. It must have both FIELDS, so that a study cannot send an arbitrary file to a server."""
    if not path.is_file() or path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise PrmbookError(f"{path}: no such template, or it is over {MAX_TEMPLATE_BYTES:,} bytes.")
    try:
        template = path.read_text(encoding="utf-8-sig").strip()
        fields = {parts[1:] for parts in Formatter().parse(template) if parts[1] is not None}
    except UnicodeError:
        raise PrmbookError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except ValueError:
        fields = set()
    if fields != {(name, "", None) for name in FIELDS}:
        raise PrmbookError(f"{path}: a template holds {{problem}} and {{tagged_response}}. {BRACE_HINT}")
    return template


class CriticContract(Contract):
    """A critic's prompt. `reads` uses `WordTokenizer`, and serves only to size references and for fingerprints."""

    takes_references = True
    instruction: str = (
        "Check this solution one paragraph at a time; they are numbered from 0. Stop at the first paragraph that has "
        "a mistake. End your reply with that paragraph's number in \\boxed{}, or with \\boxed{-1} if none has one."
    )

    def __init__(self, tokenizer: object = None) -> None:
        super().__init__(WordTokenizer())
        if self.instruction.endswith(".txt"):
            self.template = read_template(Path(self.instruction))
        else:
            self.template = LAYOUT + self.instruction.replace("{", "{{").replace("}", "}}")

    def _fill_template(self, problem: str, steps: Sequence[str], references: str) -> str:
        paragraphs = [f"<paragraph_{index}>\n{step}\n</paragraph_{index}>" for index, step in enumerate(steps)]
        message = self.template.format(problem=problem, tagged_response="\n\n".join(paragraphs))
        return f"{references}\n\n{message}" if references else message

    def reads(self, problem: str, steps: Sequence[str], references: str) -> list[TokenizedPrompt]:
        return read_last(self.tokenizer.encode(self._fill_template(problem, steps, references)))

    def build_message(self, request: ScoreRequest, escape: Callable[[str], str] = str) -> EscapedText:
        """Return the template filled with the escaped text of `request`. `escape` handles a local model's tokens."""

        def escape_text(text: str) -> str:
            return escape(self.tokenizer.escape_special_tokens(text))

        blocks = [
            f"For paragraph {index}: {format_references(step_references, request.labels, escape_text)}"
            for index, step_references in enumerate(request.references or ())
            if step_references
        ]
        steps = [escape_text(step) for step in request.solution.steps]
        return EscapedText(self._fill_template(escape_text(request.solution.problem), steps, "\n\n".join(blocks)))
