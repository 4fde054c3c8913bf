"""Chat with a server through the `openai` client, a line of standard input at a time.

ferrule serve HuggingFaceTB/SmolLM2-135M-Instruct &
pip install openai
python examples/chat_client.py
"""

import argparse
import os
import sys

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
parser.add_argument("--temperature", type=float, default=0.7)
args = parser.parse_args()

with OpenAI(base_url=args.url, api_key=os.environ.get("FERRULE_API_KEY", "none")) as client:
    model = client.models.list().data[0].id
    print(f"Say something to {model}. Ctrl-D ends the chat.", file=sys.stderr)
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        stream = client.chat.completions.create(
            model=model,
            messages=messages,
            temperature=args.temperature,
            max_completion_tokens=256,
            stream=True,
        )
        reply = ""
        for chunk in stream:
            piece = chunk.choices[0].delta.content or ""
            print(piece, end="", flush=True)
            reply += piece
        print()
        messages.append({"role": "assistant", "content": reply})
