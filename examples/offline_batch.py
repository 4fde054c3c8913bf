"""Answer many questions at once, in this process.

python examples/offline_batch.py "What is the capital of France?" "What is two plus two?"
"""

import argparse

from ferrule import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-tokens", type=int, default=64)
args = parser.parse_args()

chats = [[{"role": "user", "content": question}] for question in args.questions]
with LLM(args.model) as llm:
    outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=args.max_tokens))

for question, output in zip(args.questions, outputs, strict=True):
    print(f"Q: {question}\nA: {output.outputs[0].text}\n")
