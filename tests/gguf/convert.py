"""Runs llama.cpp's converter with its own `gguf` package, and leaves the tokenizer out.

python tests/gguf/convert.py SOURCES FOLDER...
"""

import json
import sys
from pathlib import Path


def main(sources, *folders):
    sys.path[:0] = [sources, f"{sources}/gguf-py"]
    import gguf
    from conversion import get_model_class

    for folder in map(Path, folders):
        text = (folder / "config.json").read_text()
        kind = get_model_class(*json.loads(text)["architectures"])
        kind.set_vocab, kind.no_mtp = lambda _: None, "drafter" not in folder.name
        fuses = "fused" in folder.name  # it would lose Nemotron's experts, which have no gate
        fusions = {"fuse_qkv": fuses, "fuse_gate_up_exps": fuses and "nemotron" not in folder.name}
        for name in ("ALL_F32", "MOSTLY_Q8_0"):
            # transformers' defaults would make it take a dense Nemotron for a mixture.
            config = json.loads(text) if folder.name == "nemotron_h" else None
            path = folder / f"{name}.gguf"
            kind(folder, gguf.LlamaFileType[name], path, hparams=config, **fusions).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
