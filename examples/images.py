"""Ask a question about a picture.

python examples/images.py photo.jpg "What is in this picture?"
"""

import argparse

from PIL import Image

from ferrule import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("picture")
parser.add_argument("question")
parser.add_argument("--detail", action="store_true", help="look at up to 17 tiles, not one")
args = parser.parse_args()

content = [
    {"type": "image_pil", "image_pil": Image.open(args.picture)},
    {"type": "text", "text": args.question},
]
tiling = {"do_image_splitting": args.detail}
with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs=tiling) as llm:
    params = SamplingParams(temperature=0, max_tokens=64)
    (output,) = llm.chat([{"role": "user", "content": content}], params)
print(output.outputs[0].text.strip())
