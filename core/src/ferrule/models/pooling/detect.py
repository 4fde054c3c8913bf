"""Telling a pooling model from a text generator. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

from ferrule.weights.source import ModelSource

from ..zoo import FAMILIES

ENCODERS = {
    "bert": "bert:Bert",
    "camembert": "bert:Roberta",
    "distilbert": "distilbert:DistilBert",
    "modernbert": "modernbert:ModernBert",
    "mpnet": "mpnet:MPNet",
    "roberta": "bert:Roberta",
    "xlm-roberta": "bert:Roberta",
}
CLASSIFIERS = {"ForSequenceClassification": "classify", "ForTokenClassification": "token_classify"}


def is_pooling_model(source: ModelSource, overrides: Mapping[str, Any]) -> bool:
    """An embedder's config may say that it generates, so `modules.json` decides first."""
    if source.lists("modules.json"):
        return True
    saved = source.json("config.json") if source.lists("config.json") else None
    config = {**(saved or {}), **overrides}
    model_type, name = str(config.get("model_type")), architecture(config)
    if name.endswith(tuple(CLASSIFIERS)) or config.get("use_bidirectional_attention") is True:
        return True
    if model_type in ENCODERS:
        return not config.get("is_decoder")
    # A model's own code may give a generator any name.
    is_headless = name.endswith("Model") and not name.endswith(("LMHeadModel", "HeadsModel"))
    return is_headless and model_type in FAMILIES


def architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
