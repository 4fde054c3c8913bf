"""Telling a real mismatch from rounding, by measuring what rounding does to transformers itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .answers import Answer, Answers
from .reference import Floats, Reference, Scores
from .settings import Difference, default_differences, rope_notes, template_notes, tokenizer_notes

MARGIN = 3
"""Two ways to round differ by chance, so an error may be this many times transformers' own."""
FLOOR = 1e-3
"""An error in a logprob that always passes: 0.1% of a probability."""


class Divergence(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    ours: str
    theirs: str
    lead: float
    is_near_tie: bool


@dataclass(frozen=True, kw_only=True)
class Finding:
    answer: Answer
    has_same_ids: bool
    error: float
    """The root mean square of the logprobs' errors, against float32."""
    rounding: float | None
    """The same for transformers itself, if it had to be measured."""
    divergence: Divergence | None
    """The first token that is no near-tie, or else the first that differs."""
    problems: list[str]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    version: str
    findings: list[Finding]
    defaults: list[Difference]
    notes: list[str]
    other_problems: list[str]
    """Of prompts that could not be scored."""

    @property
    def mismatches(self) -> list[str]:
        return [
            f"prompt {number}: {problem}"
            for number, finding in enumerate(self.findings, 1)
            for problem in finding.problems
        ] + self.other_problems


def compare(ours: Answers, reference: Reference) -> Comparison:
    if failed := [number for number, each in enumerate(ours.each, 1) if each.has_failed]:
        raise RuntimeError(
            f"Ferrule's logits for prompt {failed[0]} are not numbers in {ours.dtype}, so there "
            "is nothing to compare; try --dtype float32"
        )
    ours, problems_aside = _comparable(ours, reference)
    exact = reference.score(ours, "float32")
    errors = [
        np.array([value for row in answer.logprobs for value in row.values()]) - scores.logprobs
        for answer, scores in zip(ours.each, exact, strict=True)
    ]
    roundings = None
    if ours.dtype != "float32":
        roundings = _differences(reference.score(ours, ours.dtype), exact)
    elif (
        not ours.is_quantised and max(map(_rms, errors), default=0) > FLOOR
    ):  # it takes twice the memory
        roundings = _differences(reference.score(ours, "float64"), exact)

    pooled = np.concatenate(roundings) if roundings else np.zeros(1)
    findings = []
    for index, (answer, scores) in enumerate(zip(ours.each, exact, strict=True)):
        rounding = _rms(roundings[index]) if roundings else None
        limit = MARGIN * max(rounding or 0, _rms(pooled)) + FLOOR
        tie = 2 * (MARGIN * float(np.abs(pooled).max()) + FLOOR)  # each of two tokens may be off
        their_ids = reference.prompt_ids(answer.prompt, ours.chat_template)
        divergence = _divergence(answer, scores, tie, reference)
        error = _rms(errors[index])
        problems = _id_problems(answer, their_ids, reference)
        if ours.is_quantised:
            if not error <= scores.spread:
                problems.append(
                    f"logprobs are off by {error:.2g}, more than the logits' own spread of "
                    f"{scores.spread:.2g}: it is another model, or quantisation has ruined it"
                )
        else:
            if not error <= limit:
                problems.append(
                    f"logprobs are off by {error:.2g}, and rounding explains {limit:.2g}"
                )
            if divergence and not divergence.is_near_tie:
                problems.append(f"token {divergence.index + 1} differs, and is no near-tie")
        findings.append(
            Finding(
                answer=answer,
                has_same_ids=answer.prompt_ids == their_ids,
                error=error,
                rounding=rounding,
                divergence=divergence,
                problems=problems,
            )
        )
    return Comparison(
        version=reference.version,
        findings=findings,
        defaults=default_differences(ours, reference.generation_config),
        notes=[
            *ours.notes,
            *tokenizer_notes(ours, reference),
            *template_notes(ours, reference),
            *rope_notes(reference),
        ],
        other_problems=problems_aside,
    )


def _comparable(ours: Answers, reference: Reference) -> tuple[Answers, list[str]]:
    """transformers cannot run an image's tokens unless they are as many as it would have made."""
    kept, notes, problems = [], list(ours.notes), []
    for answer in ours.each:
        if answer.prompt.image:
            try:
                their_ids = reference.prompt_ids(answer.prompt, ours.chat_template)
            except RuntimeError as error:
                if not ours.optional_image:
                    raise
                notes.append(f"No image was compared: {error}.")
                continue
            if found := _id_problems(answer, their_ids, reference):
                width, height = answer.prompt.image.size
                problems.append(f"the prompt with an image of {width} x {height}: {found[0]}")
                continue
        kept.append(answer)
    return replace(ours, each=kept, notes=tuple(notes)), problems


def _differences(some: Sequence[Scores], others: Sequence[Scores]) -> list[Floats]:
    """Where transformers overflows, it says nothing of rounding."""
    pairs = zip(some, others, strict=True)
    return [np.nan_to_num(a.logprobs - b.logprobs, posinf=0, neginf=0) for a, b in pairs]


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _divergence(
    answer: Answer, scores: Scores, tie: float, reference: Reference
) -> Divergence | None:
    differing = np.flatnonzero(np.not_equal(answer.output_ids, scores.best_ids))
    if not len(differing):
        return None
    index = int(next((i for i in differing if scores.leads[i] > tie), differing[0]))
    ours, theirs = (
        reference.tokenizer.decode([ids[index]]) for ids in (answer.output_ids, scores.best_ids)
    )
    lead = float(scores.leads[index])
    return Divergence(index, ours, theirs, lead, lead <= tie)


def _id_problems(answer: Answer, theirs: list[int], reference: Reference) -> list[str]:
    ours, prompt = answer.prompt_ids, answer.prompt
    if ours == theirs:
        return []
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    problem = (
        f"from index {at} its ids are {ours[at : at + 6]} in Ferrule, "
        f"and {theirs[at : at + 6]} in transformers"
    )
    specials = (each for each in reference.tokenizer.added_tokens_decoder.values() if each.special)
    if prompt.is_chat and any(each.content in prompt.text for each in specials):
        problem += "; a special token in a message stays text, unless --trust-special-tokens is on"
    return [problem]
