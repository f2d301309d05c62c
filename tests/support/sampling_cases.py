"""Requests that the sampling tests share."""

from prmbook.records import GenerationRequest

PROBLEMS = ("Add 1 and 2.", "A much longer problem about 7 apples.")
REQUESTS = [GenerationRequest(problem, index) for problem in PROBLEMS for index in range(5)]


def get_texts(outputs):
    return {output.prompt: output.text for output in outputs}
