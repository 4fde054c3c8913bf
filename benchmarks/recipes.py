"""Count the text recipes of vllm-project/recipes whose launch lines pass Ferrule's argument checks.

    git clone https://github.com/vllm-project/recipes
    python benchmarks/recipes.py recipes

A line is the recipe's `base_args` with the flags of its default features, such as tool calls and
reasoning. No model is loaded, so a line that passes may still name one that Ferrule cannot run.
"""

import argparse
import io
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path

import yaml

from ferrule.cli import make_parser
from ferrule.cli.serve import checked_args


def launch_lines(checkout: Path) -> Iterator[list[str]]:
    for path in sorted(checkout.glob("models/*/*.yaml")):
        recipe = yaml.safe_load(path.read_bytes())
        if "text" in recipe["meta"]["tasks"]:
            words = [recipe["model"]["model_id"], *(recipe["model"].get("base_args") or ())]
            for name, feature in (recipe.get("features") or {}).items():
                if name not in (recipe.get("opt_in_features") or ()):
                    mode = feature.get("modes", {}).get(feature.get("default_mode"), feature)
                    words += mode.get("args") or ()
            # Some recipes have a flag and its value in one item.
            yield [x for w in map(str, words) for x in (w.split(" ", 1) if w[:2] == "--" else [w])]


def refusal(parser: argparse.ArgumentParser, words: list[str]) -> str | None:
    try:
        with redirect_stderr(stderr := io.StringIO()), warnings.catch_warnings(action="ignore"):
            checked_args(parser.parse_args(["serve", *words]))
    except SystemExit:
        return stderr.getvalue().strip()
    except ValueError as error:
        return str(error)
    return None


def main() -> None:
    own = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    own.add_argument("checkout", type=Path)
    if not (lines := list(launch_lines(own.parse_args().checkout))):
        own.error("the folder has no text recipes in models/")
    parser = make_parser()
    refused = [(words[0], why) for words in lines if (why := refusal(parser, words))]
    for model, why in refused:
        print(f"{model}: {why:.160}")
    print(f"{len(lines) - len(refused)} of {len(lines)} recipes pass")


if __name__ == "__main__":
    main()
