"""Answer a question from a folder of text files: embed, retrieve, rerank and generate.

python examples/ask_a_folder.py docs/ "How do I serve a LoRA adapter?"
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np

from ferrule import LLM, PoolingParams, SamplingParams

CUT = {"truncate_prompt_tokens": -1}


def read_passages(folder: Path) -> list[tuple[Path, str]]:
    """Each paragraph of each Markdown or text file, in pieces that an embedder reads whole."""
    return [
        (path, piece)
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".md", ".txt") and path.is_file()
        for paragraph in path.read_text("utf-8-sig", "replace").split("\n\n")
        for piece in textwrap.wrap(paragraph, 800)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--generator", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    if not (passages := read_passages(args.folder)):
        parser.error(f"{args.folder} has no .md or .txt file with any text")

    with LLM(args.embedder) as embedder:

        def embed(texts: list[str], kind: str) -> np.ndarray:
            params = PoolingParams(prompt_name=kind, use_activation=True)
            outputs = embedder.embed(texts, pooling_params=params, tokenization_kwargs=CUT)
            return np.stack([output.outputs.array for output in outputs])

        index = embed([text for _, text in passages], "document")
        cosines = index @ embed([args.question], "query")[0]
    nearest = [passages[place] for place in np.argsort(-cosines)[:20]]

    with LLM(args.reranker) as reranker:
        texts = [text for _, text in nearest]
        outputs = reranker.score(args.question, texts, tokenization_kwargs=CUT)
    best = [nearest[place] for place in np.argsort([-each.outputs.score for each in outputs])[:3]]

    with LLM(args.generator, max_model_len=4096) as generator:
        context = "\n\n".join(text for _, text in best)
        message = f"{context}\n\nAnswer from the text above. {args.question}"
        params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
        (reply,) = generator.chat([{"role": "user", "content": message}], params, use_tqdm=False)
    print(reply.outputs[0].text)
    print("Sources:", ", ".join(dict.fromkeys(str(path) for path, _ in best)))


if __name__ == "__main__":
    main()
