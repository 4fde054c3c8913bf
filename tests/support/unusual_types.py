"""Models outside the zoo, which reach a backend through transformers' own code."""

from tests.hf.test_decoders import INSIDE, OUTSIDE, TOKENS
from tests.support.odd_model import on_the_references
from tests.support.ranks import assert_same, job, run_alone
from tests.support.tiny_models import save_random_model

# Latent attention with routing in groups, and two with `Opaque` ops.
TYPES = ["deepseek_v3", "cohere", "apertus"]


def assert_runs_the_type(folder, model_type, **settings):
    save_random_model(folder, model_type, **TOKENS, **(OUTSIDE | INSIDE)[model_type])
    outcome = run_alone(job(folder, model_impl="transformers", **settings))
    assert_same([outcome], on_the_references(folder))
