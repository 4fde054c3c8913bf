"""Turn a sentence into JSON that fits a pydantic model.

python examples/json_output.py "Ada is 36 years old and lives in London."
"""

import argparse

from pydantic import BaseModel, Field

from ferrule import LLM, SamplingParams
from ferrule.sampling_params import StructuredOutputsParams


class Person(BaseModel, extra="forbid"):
    """With a limit on every field, the output cannot run into `max_tokens`."""

    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=150)
    city: str = Field(max_length=30)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("sentence")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

request = f"{args.sentence}\n\nGive the person's name, age and city in JSON."
wanted = StructuredOutputsParams(json=Person)
with LLM(args.model) as llm:
    params = SamplingParams(temperature=0, max_tokens=512, structured_outputs=wanted)
    (output,) = llm.chat([{"role": "user", "content": request}], params)
print(repr(Person.model_validate_json(output.outputs[0].text)))
