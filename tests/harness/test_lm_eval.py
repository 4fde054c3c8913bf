"""lm-evaluation-harness, through the server and through transformers: `nox -s lm_eval`.

There is one small task for each kind of request that the harness makes.
"""

import os

import pytest

from tests.support.hub import SMOL, model_folder
from tests.support.server import serve

pytestmark = pytest.mark.slow

LOGPROB_TOLERANCE = 1e-3  # for the sum over a passage, in float32

# The right ending comes first.
FACTS = [
    ("The capital of France is", "Paris", "Madrid", "a kind of cheese"),
    ("Water freezes at zero degrees", "Celsius", "Fahrenheit", "north"),
    ("A spider has eight", "legs", "wings", "wheels"),
    ("The opposite of hot is", "cold", "warm", "loud"),
    ("One, two, three, four,", "five", "seven", "eleven"),
    ("The largest planet of the solar system is", "Jupiter", "Mars", "the Moon"),
    ("Seventeen times twenty-three is", "391", "381", "401"),
    ("The chemical symbol of tungsten is", "W", "Tu", "Tg"),
    ("The capital of Australia is", "Canberra", "Sydney", "Melbourne"),
    ("In Chinese, the word for cat is written", "猫", "狗", "鱼"),
    ("Monday, Tuesday, Wednesday,", "Thursday", "Sunday", "January"),
    ("def add(a, b):\n    return a +", "b", "c", "None"),
]
PASSAGES = [
    "The ferry left at dawn. By noon the island was a grey line, and by dusk it was gone.",
    "Crème brûlée needs cream, eggs and sugar.\n\n烤箱要先预热。Then wait 🙂",
    " ".join(f"Shelf {n} holds {n * n} jars of plum jam." for n in range(1, 30)),
]


def task(name, output_type, rows, metrics, **fields):
    import datasets

    return {
        "task": name,
        "output_type": output_type,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "text",
        "metric_list": [{"metric": metric} for metric in metrics],
        **fields,
    }


def tasks():
    facts = [{"text": text, "answer": ends[0], "ends": ends} for text, *ends in FACTS]
    passages = [{"text": text} for text in PASSAGES]
    greedy = {"until": ["\n", ".", ","], "do_sample": False, "max_gen_toks": 12}
    return [
        task(
            "choose",
            "multiple_choice",
            facts,
            ["acc", "acc_norm"],
            doc_to_choice="ends",
            doc_to_target=0,
        ),
        task("predict", "loglikelihood", facts, ["acc", "perplexity"], doc_to_target=" {{answer}}"),
        task("read", "loglikelihood_rolling", passages, ["bits_per_byte"], doc_to_target="text"),
        task(
            "write",
            "generate_until",
            facts,
            ["exact_match"],
            doc_to_target=" {{answer}}",
            generation_kwargs=greedy,
        ),
    ]


def evaluate(client, **model_args):
    import lm_eval

    return lm_eval.simple_evaluate(client, model_args, tasks(), device="cpu", bootstrap_iters=0)


@pytest.fixture(scope="module")
def folder():
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    pytest.importorskip("lm_eval", reason="the harness is installed by `nox -s lm_eval`")
    return str(model_folder(SMOL))


@pytest.fixture(scope="module")
def expected(folder):
    """PyTorch's float32 log-softmax alone is off by 1.4e-3 over the longest passage."""
    return evaluate("hf", pretrained=folder, dtype="float32", softmax_dtype="float64")


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--dtype", "float32", "--max-model-len", "2048") as server:
        yield server


@pytest.mark.parametrize(
    "client_args",
    [{}, {"batch_size": 4, "num_concurrent": 4}],
    ids=["one at a time", "batched and concurrent"],
)
def test_the_server_scores_as_transformers_does(
    folder, server, expected, client_args, record_property
):
    url = f"{server.url}/v1/completions"
    found = evaluate(
        "local-completions", model=server.model, base_url=url, tokenizer=folder, **client_args
    )

    errors = []
    for name, samples in expected["samples"].items():
        for ours, theirs in zip(found["samples"][name], samples, strict=True):
            for (answer,), (reference,) in zip(ours["resps"], theirs["resps"], strict=True):
                if name == "write":
                    assert answer == reference
                elif name == "read":
                    errors.append(abs(answer - reference))
                else:
                    errors.append(abs(answer[0] - reference[0]))
                    assert answer[1] == reference[1], "whether the ending is the greedy one"
    assert len(errors) == 4 * len(FACTS) + len(PASSAGES)
    assert max(errors) < LOGPROB_TOLERANCE

    scores, references = scores_of(found), scores_of(expected)
    assert scores == pytest.approx(references, rel=1e-4)
    assert len(scores) == 6
    assert all(0 < scores[name] < 1 for name in ("choose/acc", "predict/acc", "write/exact_match"))
    shown = ", ".join(f"{name} {scores[name]:.4f} ({references[name]:.4f})" for name in scores)
    record_property("measured", f"{shown}; largest error in a logprob {max(errors):.1e}")


def scores_of(evaluation):
    return {
        f"{name}/{key.removesuffix(',none')}": value
        for name, result in evaluation["results"].items()
        for key, value in result.items()
        if key.endswith(",none") and "stderr" not in key
    }
