"""The prompts that searches append to a problem. The pocket policies are trained on these exact strings."""

from collections.abc import Sequence

# AStar's actions.
ACTIONS = {
    "analyse": "First work out what is given.",
    "one step": "",
    "divide": "Solve the next small part.",
    "reflect": "Check the steps so far.",
}
ACTIONS_ON_IMAGES = ACTIONS | {"look": "First say what the image shows."}
DESCRIBE = "Describe the image, with every number and label in it."
RETHINK = "That step is wrong. Let me think again."
IN_PYTHON = "Solve it in Python, a step at a time, with a blank line after each. The last step prints the answer."


def format_insight(step: str) -> str:
    return f"A step of a similar problem: {step}"


def format_judge_prompt(steps: Sequence[str]) -> str:
    return "\n\n".join([*steps, "Is the last step correct? Say Yes or No."])


def format_reflection_prompt(steps: Sequence[str]) -> str:
    return f"This attempt failed: {' '.join(steps)}\nSay in one sentence what to change."


def append_output(code: str, output: str) -> str:
    """Return a code step with its output, as the policy and the graders see it."""
    return f"{code}\n\nOutput: {output}" if output else code
