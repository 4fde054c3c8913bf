"""The comparison, in a screenful."""

from ..table import format_table
from .answers import Answers
from .comparison import Comparison, Finding

_SHOWN_CHARACTERS = 24


def format_report(name: str, ours: Answers, comparison: Comparison) -> str:
    sections = [
        f"{name}: Ferrule on {ours.device} in {ours.dtype}, against transformers "
        f"{comparison.version} in float32",
        format_table(
            ("", "Prompt", "Prompt ids", "Error", "Rounding", "Greedy tokens"),
            [_row(*each) for each in enumerate(comparison.findings, 1)],
        ),
        "Error is that of Ferrule's logprobs, and Rounding that of transformers' own in "
        f"{ours.dtype} (root mean square).",
    ]
    if comparison.defaults:
        rows = [(name, str(own), str(other)) for name, own, other in comparison.defaults]
        sections.append(format_table(("Default", "Ferrule", "transformers"), rows))
    return "\n\n".join([*sections, *comparison.notes, _verdict(ours, comparison)])


def _row(number: int, finding: Finding) -> list[str]:
    answer = finding.answer
    text = answer.prompt.text
    shown = repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)
    tokens = f"all {len(answer.output_ids)} agree"
    if found := finding.divergence:
        tokens = f"token {found.index + 1}: {found.ours!r} for {found.theirs!r}, "
        tokens += f"{'a near-tie' if found.is_near_tie else 'behind'} by {found.lead:.2g}"
    return [
        str(number),
        ("image " if answer.prompt.image else "chat " * answer.prompt.is_chat) + shown,
        f"{len(answer.prompt_ids)}, {'same' if finding.has_same_ids else 'DIFFERENT'}",
        f"{finding.error:.2g}",
        "-" if finding.rounding is None else f"{finding.rounding:.2g}",
        tokens,
    ]


def _verdict(ours: Answers, comparison: Comparison) -> str:
    if comparison.mismatches:
        return "\n  ".join(["MISMATCH:", *comparison.mismatches])
    if ours.is_quantised:
        return (
            "The prompt ids match. The error includes what quantisation costs, so it is not judged "
            "against rounding."
        )
    if any(finding.divergence for finding in comparison.findings):
        return (
            "They match, within rounding. From a near-tie on, two right answers go separate ways."
        )
    return "They match."
