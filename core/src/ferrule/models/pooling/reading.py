"""Reading a model's `Recipe` as sentence-transformers reads its files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from ferrule.weights.source import ModelSource

from ..config import ModelConfig
from .detect import CLASSIFIERS, architecture
from .recipe import Module, PoolingChoices, Recipe

# By the name in `pooling_mode`, the name of the older switch, and ours. This is their order too.
_MODES = (
    ("cls", "cls_token", "first"),
    ("max", "max_tokens", "max"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)
_VLLM_MODES = {"CLS": "first", "MEAN": "mean", "LAST": "last"}
_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_BY_PROBLEM = {"regression": "identity", "multi_label_classification": "sigmoid"}
_KINDS = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
_HANDED_ON = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
)
_LENGTHS = ("max_length", "model_max_length", "max_seq_length")  # each overrules the next
_HARMLESS = (
    *("trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "add_pooling_layer"),
    *("padding", "padding_side", "pad_to_multiple_of", "truncation", "use_cache", "use_fast"),
)


def read_recipe(config: ModelConfig, choices: PoolingChoices) -> Recipe:
    source, (convert, pooler) = config.choices.source, choices
    assert source
    tokenizer = _read(source, "tokenizer_config.json")
    max_len = tokenizer.get("model_max_length")
    recipe = Recipe(
        task="embed",
        max_len=max_len if type(max_len) is int and 0 < max_len < 2**31 else None,
        truncation_side=tokenizer.get("truncation_side", "right"),
    )
    general = ModelConfig(source.name, {})
    if modules := _listed_modules(source):
        general = _read(source, "config_sentence_transformers.json")
        recipe = _with_modules(source, modules, _with_text_settings(source, general, recipe))
    name = architecture(config.fields)
    own_task = next((task for end, task in CLASSIFIERS.items() if name.endswith(end)), None)

    if convert == "embed":
        recipe = replace(recipe, score_token_ids=())
    elif "classifier_from_token" in config.fields:
        recipe = replace(recipe, task="classify", score_token_ids=_score_token_ids(source, config))
    elif recipe.score_token_ids or (recipe.modes and general.get("model_type") == "CrossEncoder"):
        recipe = replace(recipe, task="classify")
    elif convert == "classify" or (own_task and not recipe.modes):
        task = own_task or "classify"
        recipe = replace(recipe, task=task, has_classifier=True, modes=(), modules=())

    if not recipe.embeds:
        labels = _labels(config) if recipe.has_classifier else ()
        recipe = replace(recipe, labels=labels, activation=_activation(config, general, labels))
    elif allowed := config.get("matryoshka_dimensions"):
        if not isinstance(allowed, list) or any(type(size) is not int for size in allowed):
            raise config.error(f"matryoshka_dimensions={allowed!r}, which must list integers")
        recipe = replace(recipe, allowed_dimensions=tuple(allowed))
    return _overruled(recipe, pooler)


def _read(source: ModelSource, filename: str) -> ModelConfig:
    return ModelConfig(f"{source.name}/{filename}", source.json(filename) or {})


def _with_text_settings(source: ModelSource, general: ModelConfig, recipe: Recipe) -> Recipe:
    files = (_read(source, f"sentence_{kind}_config.json") for kind in _KINDS)
    own = next((each for each in files if each.fields), ModelConfig(source.name, {}))
    own = _with_handed_on(own)
    length = next((key for key in _LENGTHS if key in own.fields), None)

    prompts, default = general.get("prompts", {}), general.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(x or "", str) for x in prompts.values()):
        raise general.error(f"prompts={prompts!r}, which must be an object of strings")
    prompts = {name: text or "" for name, text in prompts.items()}
    template_options = own.get("processing_kwargs", {}).get("chat_template", {})
    return replace(
        recipe,
        max_len=own.size(length) if length else recipe.max_len,
        lowercases=own.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=general.choice("default_prompt_name", prompts) if default else "",
        dimensions=general.size("truncate_dim") if "truncate_dim" in general.fields else None,
        template_options=template_options if "message" in own.get("modality_config", ()) else None,
    )


def _with_handed_on(own: ModelConfig) -> ModelConfig:
    """With the arguments that it has for transformers. Any that may change a result is refused."""
    processing = own.get("processing_kwargs", {})
    groups = [*map(own.get, _HANDED_ON), processing.get("common"), processing.get("text")]
    arguments = {key: value for group in groups for key, value in (group or {}).items()}
    lacking = arguments.keys() - {*_LENGTHS, *_HARMLESS}
    lacking |= own.fields.keys() & {"query_length", "document_length", "query_expansion"}
    if own.get("module_output_name") == "sentence_embedding":  # the model's own pooler
        lacking.add("module_output_name='sentence_embedding'")
    if lacking:
        raise own.error(f"{min(lacking)}, which Ferrule does not support")
    return own.replace(**arguments)


def _with_modules(source: ModelSource, modules: list[tuple[str, str]], recipe: Recipe) -> Recipe:
    for index, (kind, path) in enumerate(modules):
        if (kind, path, index) == ("Transformer", "", 0) or kind == "Dropout":
            continue
        is_bare = kind == "Normalize" and not source.lists(f"{path}/config.json")  # as most are
        config = ModelConfig(path, {}) if is_bare else _read(source, f"{path}/config.json")
        is_pooled = bool(recipe.modes) and recipe.activation == "identity"
        is_of_tokens = config.get("module_input_name") == "token_embeddings"
        if kind == "Pooling" and config.fields and not recipe.modes:
            includes_prompt = config.flag("include_prompt", True)
            recipe = replace(recipe, modes=_modes(config), includes_prompt=includes_prompt)
        elif kind in ("Dense", "LayerNorm") and is_pooled and not is_of_tokens:
            recipe = replace(recipe, modules=(*recipe.modules, Module(kind, path, config.fields)))
        elif kind == "Normalize" and recipe.modes and not is_of_tokens:
            recipe = replace(recipe, activation="normalize")
        elif kind == "LogitScore":
            keys = [key for key in ("true_token_id", "false_token_id") if key in config.fields]
            token_ids = tuple(int(config.number(key)) for key in keys or ["true_token_id"])
            recipe = replace(recipe, score_token_ids=token_ids)
        else:
            raise ValueError(
                f"modules.json of {source.name!r} has a {kind} in {path!r}, which Ferrule cannot "
                "run there, or whose config.json is missing; it runs a Transformer at the top of "
                "the folder, then LogitScore, or Pooling, any Dense and LayerNorm, and Normalize"
            )
    return recipe


def _listed_modules(source: ModelSource) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    if not (path := source.file("modules.json")):
        return []
    try:
        entries = json.loads(path.read_bytes())
        listed = [
            (class_name(x["type"], "sentence_transformers"), PurePosixPath(x["path"]))
            for x in entries
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} must be a JSON list of modules, each with a type and a path ({error!r}); "
            "mend or replace it"
        ) from error
    for _, folder in listed:
        if folder.is_absolute() or ".." in folder.parts:
            raise ValueError(f"{path} names {str(folder)!r}, outside the model's folder")
    return [(kind, "/".join(folder.parts)) for kind, folder in listed]


def _modes(config: ModelConfig) -> tuple[str, ...]:
    if (given := config.get("pooling_mode")) is None:
        chosen = (ours for _, old, ours in _MODES if config.flag(f"pooling_mode_{old}", False))
        return tuple(chosen) or ("mean",)
    known = {theirs: ours for theirs, _, ours in _MODES}
    names = given if isinstance(given, list) and given else [given]
    return tuple(config.replace(pooling_mode=name).choice("pooling_mode", known) for name in names)


def _score_token_ids(source: ModelSource, config: ModelConfig) -> tuple[int, ...]:
    """vLLM's `classifier_from_token` names the token for false, and then that for true."""
    from tokenizers import Tokenizer

    tokens, path = config.get("classifier_from_token"), source.file("tokenizer.json")
    if path and isinstance(tokens, list) and len(tokens) in (1, 2):
        tokenizer = Tokenizer.from_file(str(path))
        token_ids: list[Any] = [tokenizer.token_to_id(str(token)) for token in reversed(tokens)]
        if None not in token_ids:
            return tuple(token_ids)
    raise config.error(
        f"classifier_from_token={tokens!r}, which must be two tokens of its tokenizer.json, as in "
        "['no', 'yes']"
    )


def _labels(config: ModelConfig) -> tuple[str, ...]:
    names = config.get("id2label", {})
    if not isinstance(names, dict):
        raise config.error(f"id2label={names!r}, which must be an object")
    names = {str(index): str(name) for index, name in names.items()}
    count = config.size("num_labels", len(names) or 2)
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))


def _activation(config: ModelConfig, general: ModelConfig, labels: tuple[str, ...]) -> str:
    """A cross-encoder's own, or else what transformers' pipeline would apply."""
    nested = config.get("sentence_transformers", {})
    named = (
        general.get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    if named:
        return config.replace(activation_fn=class_name(named)).choice("activation_fn", _ACTIVATIONS)
    usual = "softmax" if len(labels) > 1 else "sigmoid"
    return _BY_PROBLEM.get(str(config.get("problem_type")), usual)


def class_name(path: object, package: str = "torch") -> str:
    """Of one of the package's own classes. Any other keeps its whole path, and so matches none."""
    return str(path).rpartition(".")[2] if str(path).startswith(f"{package}.") else str(path)


def _overruled(recipe: Recipe, pooler: Mapping[str, Any]) -> Recipe:
    kind = "embed" if recipe.embeds else "classify"
    mode = pooler.get("seq_pooling_type") or pooler.get("pooling_type")
    task = pooler.get("task") or (f"token_{kind}" if mode == "ALL" else recipe.task)
    if not task.endswith(kind):
        raise ValueError(
            f"pooler_config has task={task!r}, and this model's is {recipe.task!r}; "
            f"pass convert={task.removeprefix('token_')!r} too, or leave it out"
        )
    changes: dict[str, Any] = {"task": task}
    if mode in _VLLM_MODES:
        changes["modes"] = (_VLLM_MODES[mode],)
    changes["activation"] = recipe.activation_if(pooler.get("use_activation"))
    return replace(recipe, dimensions=pooler.get("dimensions") or recipe.dimensions, **changes)
