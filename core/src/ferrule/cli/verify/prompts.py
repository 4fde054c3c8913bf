"""What both sides are asked."""

from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from ferrule.text.chat import Message
from ferrule.text.pictures import read_picture

_QUESTION = "What is in this image?"


class Prompt(NamedTuple):
    text: str
    is_chat: bool = False
    image: Image.Image | None = None
    """It comes before the text, in the same message."""

    @property
    def parts(self) -> list[dict[str, Any]]:
        images = [{"type": "image", "image": self.image}] if self.image else []
        return [*images, {"type": "text", "text": self.text}]

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.parts if self.image else self.text}]


BUILT_IN = (
    Prompt("The capital of France is"),
    Prompt('def fibonacci(n):\n    """The nth number."""\n'),
    Prompt("  Grüße aus Köln, 你好!\n\n1, 2, 3,"),
    Prompt(
        "The keeper climbed the stairs at dusk, wound the clockwork and trimmed the wick. For "
        "thirty years no ship had struck the reef. But that night the fog came early, and"
    ),
    Prompt("Why is the sky blue?", is_chat=True),
)


def built_in_image() -> Prompt:
    """No two parts of it are alike, so a tile in the wrong place shows."""
    ramp = Image.linear_gradient("L")
    channels = [ramp, ramp.rotate(90), Image.radial_gradient("L")]
    image = Image.merge("RGB", channels).resize((480, 200))
    draw = ImageDraw.Draw(image)
    draw.ellipse((30, 30, 150, 150), "red")
    draw.rectangle((300, 80, 440, 180), "white")
    return Prompt(_QUESTION, is_chat=True, image=image)


def about_image(path: str, max_pixels: int) -> Prompt:
    """Both sides get the same pixels: upright, and on white."""
    image = read_picture(f"the image {path}", Path(path).expanduser().read_bytes(), max_pixels)
    return Prompt(_QUESTION, is_chat=True, image=image)
