"""How each family cuts an image into tiles, and spells it in a prompt."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from PIL import Image

from ferrule.models.config import ModelConfig
from ferrule.models.tiling import Layout, Size, Tiling
from ferrule.models.vision.config import (
    GEMMA4_TOKEN_COUNTS,
    MAX_TILES,
    MAX_TILES_A_SIDE,
    ImageConfig,
)

from . import checks
from .tokenizer import Tokenizer


class Tiled(NamedTuple):
    image: Image.Image
    tiling: Tiling
    """What makes of the image the pixels that the family's encoder takes."""
    token_ids: list[int]
    """What replaces the placeholder. It has `Tiler.token_id` for each of the encoder's rows."""
    grid: tuple[int, int] | None = None
    """`Image.grid`."""


class Encode(Protocol):
    def __call__(self, text: str, *, add_special_tokens: bool) -> list[int]: ...


class Tiler(ABC):
    PLACEHOLDER: ClassVar[re.Pattern[str]]
    placeholder_starts: ClassVar[tuple[str, ...]]
    """Any text that could be taken for an image begins with one of these."""
    token_id: int
    """In a prompt's ids, the placeholder of one image."""
    defaults: dict[str, Any]
    """Every key that `mm_processor_kwargs` may have, with the model's own value."""

    def __init__(self, config: ImageConfig, tokenizer: Tokenizer) -> None:
        self.config, self._tokenizer = config, tokenizer

    @abstractmethod
    def placeholder(self, number: int) -> str:
        """In a prompt's text. The first image has the number 1."""

    def placeholders(self, text: str) -> list[str]:
        return self.PLACEHOLDER.findall(text)

    @abstractmethod
    def check_option(self, name: str, key: str, value: Any) -> None: ...

    @abstractmethod
    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenise a prompt, with one `token_id` for each placeholder."""
        return self._encode(text, self._tokenizer.encode, add_special_tokens)

    def encode_chat(self, text: str, encode: Encode, *, add_special_tokens: bool) -> list[int]:
        return self._encode(text, encode, add_special_tokens)

    def _encode(self, text: str, encode: Encode, add_special_tokens: bool) -> list[int]:
        return encode(text, add_special_tokens=add_special_tokens)

    def _whole(self, across: int, down: int) -> Tiling:
        """For an encoder that takes an image in one piece, which is so many tiles wide and high."""
        size, resample = (
            self.config.tile_size,
            self.config.get("resample", Image.Resampling.BICUBIC),
        )
        return Tiling(
            ((across * size, down * size),), Image.Resampling(resample).value, size, "padded"
        )

    def _special_id(self, token: str) -> int:
        token_id = self._tokenizer.wrapped.get_added_vocab().get(token)
        if token_id is None:
            raise ValueError(
                f"the tokenizer of {self.config.name!r} lacks {token}, which its images need; "
                "use the tokenizer that was published with the model, or pass language_model_only"
            )
        return token_id


class Idefics3Tiler(Tiler):
    """The image is stretched to whole tiles, and one more tile shows all of it."""

    PLACEHOLDER = re.compile("<image>")
    placeholder_starts = ("<image>",)

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(images := ImageConfig.of_idefics3(config), tokenizer)
        self.token_id = self._special_id("<image>")
        self._filter = Image.Resampling(images.get("resample", Image.Resampling.LANCZOS))
        self.defaults = {
            "do_image_splitting": images.get("do_image_splitting", True),
            "size": images.get("size", {"longest_edge": 4 * images.tile_size}),
        }

    def placeholder(self, number: int) -> str:
        return "<image>"

    def check_option(self, name: str, key: str, value: Any) -> None:
        if key == "do_image_splitting":
            checks.flag(name, value)
        else:
            _check_size(name, value, ["longest_edge"], MAX_TILES_A_SIDE * self.config.tile_size)

    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled:
        size = self.config.tile_size
        longest = int(options["size"]["longest_edge"])
        sizes = [_scaled(image.size, longest, multiple=2)]
        if options["do_image_splitting"]:
            sizes.append(_scaled(sizes[0], _round_up(max(sizes[0]), size), multiple=size))
        else:
            sizes.append((size, size))

        mark, rows = "<fake_token_around_image>", "<image>" * self.config.rows_a_side**2
        text, (across, down) = "", (length // size for length in sizes[-1])
        if across * down > 1:
            for y in range(down):
                text += "".join(f"{mark}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across))
                text += "\n"
            text += "\n"
        text += f"{mark}<global-img>{rows}{mark}"
        tiling = Tiling(tuple(sizes), self._filter.value, size, "stacked")
        return Tiled(image, tiling, self.encode(text, add_special_tokens=False))


class Phi3VTiler(Tiler):
    """The image is scaled to the most tiles that `num_crops` allows, and filled out with white."""

    PLACEHOLDER = re.compile(r"<\|image_\d+\|>")
    placeholder_starts = ("<|image_", "<|image|>")

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(images := ImageConfig.of_phi3_v(config), tokenizer)
        self.token_id = self._special_id("<|image|>")
        self.defaults = {"num_crops": images.get("num_crops", 1)}

    def placeholder(self, number: int) -> str:
        return f"<|image_{number}|>"

    def check_option(self, name: str, key: str, value: Any) -> None:
        checks.integer(name, value, 1, MAX_TILES)

    def encode_chat(self, text: str, encode: Encode, *, add_special_tokens: bool) -> list[int]:
        """The published template leaves the first BOS to the processor too."""
        bos = self._tokenizer.wrapped.bos_token
        return self._encode(text, encode, add_special_tokens or not (bos and text.startswith(bos)))

    def _encode(self, text: str, encode: Encode, add_special_tokens: bool) -> list[int]:
        """As in the model's own processor, what follows an image starts anew, BOS included."""
        first, *others = self.PLACEHOLDER.split(text)
        token_ids = encode(first, add_special_tokens=add_special_tokens)
        for piece in others:
            token_ids += [self.token_id, *encode(piece, add_special_tokens=True)]
        return token_ids

    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled:
        size, most = self.config.tile_size, int(options["num_crops"])
        is_tall = image.width < image.height
        image = image.transpose(Image.Transpose.TRANSPOSE) if is_tall else image
        ratio = image.width / image.height
        across = max(n for n in range(1, most + 1) if n * math.ceil(n / ratio) <= most)
        scaled = _scaled(image.size, across * size, multiple=1)
        layout: Layout = "padded and transposed" if is_tall else "padded"
        tiling = Tiling((scaled,), Image.Resampling.BILINEAR.value, size, layout)
        down = _round_up(scaled[1], size) // size

        # Each line of rows ends in a marker, and another parts the tiles from the overview.
        side = self.config.rows_a_side
        num_lines, line_len = (n * side for n in ((across, down) if is_tall else (down, across)))
        num_rows = num_lines * (line_len + 1) + 1 + side * (side + 1)
        return Tiled(image, tiling, [self.token_id] * num_rows)


class Gemma3Tiler(Tiler):
    """The image is stretched to one tile, and stands in a paragraph of its own."""

    _START, _ROW = "<start_of_image>", "<image_soft_token>"
    PLACEHOLDER = re.compile(_START)
    placeholder_starts = (_START, _ROW)

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(ImageConfig.of_gemma3(config), tokenizer)
        self.token_id = self._special_id(self._ROW)
        self.defaults = {"do_pan_and_scan": False}

    def placeholder(self, number: int) -> str:
        return self._START

    def check_option(self, name: str, key: str, value: Any) -> None:
        if value is not False:
            raise checks.invalid(name, value, "False")

    def _encode(self, text: str, encode: Encode, add_special_tokens: bool) -> list[int]:
        """The blank lines join the text's own line ends into single tokens."""
        spelt = text.replace(self._START, f"\n\n{self._START}{self._ROW}<end_of_image>\n\n")
        return encode(spelt, add_special_tokens=add_special_tokens)

    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled:
        return Tiled(image, self._whole(1, 1), [self.token_id] * self.config.rows_a_side**2)


class Gemma4Tiler(Tiler):
    """The image is scaled, up or down, to the most whole tokens that `max_soft_tokens` allows."""

    _ROW = "<|image|>"
    PLACEHOLDER = re.compile(re.escape(_ROW))
    placeholder_starts = (_ROW,)

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(images := ImageConfig.of_gemma4(config), tokenizer)
        self.token_id, self._start, self._end = map(
            self._special_id, (self._ROW, "<|image>", "<image|>")
        )
        self.defaults = {"max_soft_tokens": images.get("max_soft_tokens")}

    def placeholder(self, number: int) -> str:
        return self._ROW

    def check_option(self, name: str, key: str, value: Any) -> None:
        if type(value) is not int or value not in GEMMA4_TOKEN_COUNTS:
            raise checks.invalid(name, value, f"one of {GEMMA4_TOKEN_COUNTS}")

    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled:
        most, size = options["max_soft_tokens"], self.config.tile_size
        growth = math.sqrt(most * size**2 / (image.width * image.height))
        across, down = (int(growth * length / size) for length in image.size)
        if not across * down:  # a strip
            across, down = (min(max(length // min(image.size), 1), most) for length in image.size)
        token_ids = [self._start, *[self.token_id] * (across * down), self._end]
        return Tiled(image, self._whole(across, down), token_ids)


class PixtralTiler(Tiler):
    """The image shrinks if it must, and is stretched to whole tokens. A marker ends each line."""

    PLACEHOLDER = re.compile(re.escape("[IMG]"))
    placeholder_starts = ("[IMG]",)

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(images := ImageConfig.of_pixtral(config), tokenizer)
        self.token_id, self._line_end, self._end = map(
            self._special_id, ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
        )
        self.defaults = {"size": images.get("size")}

    def placeholder(self, number: int) -> str:
        return "[IMG]"

    def check_option(self, name: str, key: str, value: Any) -> None:
        _check_size(name, value, ["longest_edge"], self.config.size("longest_edge"))

    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled:
        size, ratio = (
            self.config.tile_size,
            max(max(image.size) / options["size"]["longest_edge"], 1),
        )
        across, down = (max(-(-int(length / ratio) // size), 1) for length in image.size)
        token_ids = ([self.token_id] * across + [self._line_end]) * down
        return Tiled(image, self._whole(across, down), [*token_ids[:-1], self._end])


class QwenTiler(Tiler):
    """The image is stretched to whole tokens, and scaled only if its area is out of bounds."""

    _TEXT = "<|vision_start|><|image_pad|><|vision_end|>"
    _MAX_RATIO = 200
    PLACEHOLDER = re.compile(re.escape(_TEXT))
    placeholder_starts = ("<|vision_start|>", "<|image_pad|>")

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(images := ImageConfig.of_qwen(config), tokenizer)
        self.token_id = self._special_id("<|image_pad|>")
        self.defaults = {"size": images.get("size"), "min_pixels": None, "max_pixels": None}

    def placeholder(self, number: int) -> str:
        return self._TEXT

    def check_option(self, name: str, key: str, value: Any) -> None:
        most = self.config.size("longest_edge")
        if key == "size":
            _check_size(name, value, ["shortest_edge", "longest_edge"], most)
        elif value is not None:
            checks.integer(name, value, 1, most)

    def cut(self, image: Image.Image, options: Mapping[str, Any]) -> Tiled:
        if max(image.size) > self._MAX_RATIO * min(image.size):
            raise checks.InputError(
                f"an image has {image.width} x {image.height} pixels, and for this model one side "
                f"may be at most {self._MAX_RATIO} times the other; crop or pad it",
                "image",
            )
        least = options["min_pixels"] or options["size"]["shortest_edge"]
        most = options["max_pixels"] or options["size"]["longest_edge"]
        size, area = self.config.tile_size, image.width * image.height
        across, down = (round(length / size) for length in image.size)
        if across * down * size**2 > most:
            shrink = math.sqrt(area / most)
            across, down = (max(int(length / shrink / size), 1) for length in image.size)
        elif across * down * size**2 < least:
            growth = math.sqrt(least / area)
            across, down = (math.ceil(length * growth / size) for length in image.size)
        token_ids = [self.token_id] * (across * down)
        return Tiled(image, self._whole(across, down), token_ids, grid=(down, across))


TILERS: dict[str, Callable[[ModelConfig, Tokenizer], Tiler]] = {
    "gemma3": Gemma3Tiler,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4Tiler),
    "idefics3": Idefics3Tiler,
    "mistral3": PixtralTiler,
    "phi3_v": Phi3VTiler,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), QwenTiler),
}


def _check_size(name: str, value: Any, keys: list[str], most: int) -> None:
    if checks.mapping(name, value).keys() != set(keys):
        raise checks.invalid(name, value, "{" + ", ".join(f"{key!r}: pixels" for key in keys) + "}")
    for key in keys:
        checks.integer(f"{name}[{key!r}]", value[key], 1, most)


def _scaled(size: Size, longest: int, *, multiple: int) -> Size:
    """The width and height in the same proportion, with the shorter rounded up to a `multiple`."""
    ratio, is_wide = size[0] / size[1], size[0] >= size[1]
    shorter = max(_round_up(int(longest / ratio if is_wide else longest * ratio), multiple), 1)
    return (longest, shorter) if is_wide else (shorter, longest)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
