"""What a model that takes images adds to the text side."""

from functools import partial
from typing import TYPE_CHECKING

from ferrule.api.engine_args import EngineArgs, model_source, tokenizer_source
from ferrule.models.config import ModelConfig
from ferrule.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ferrule.text.images import ImageReader


def load_image_reader(args: EngineArgs, tokenizer: Tokenizer, max_model_len: int) -> "ImageReader":
    from ferrule.text.fetch import Fetcher  # these bring Pillow, which other models do without
    from ferrule.text.images import ImageReader
    from ferrule.text.tilers import TILERS

    config = ModelConfig.load(model_source(args), args.hf_overrides or {})
    new_fetcher = partial(
        Fetcher,
        folder=args.allowed_local_media_path,
        hosts=args.allowed_media_domains,
        timeout=args.image_fetch_timeout,
        max_bytes=args.max_image_bytes,
    )
    return ImageReader(
        config.choice("model_type", TILERS)(config, tokenizer),
        new_fetcher,
        options=args.mm_processor_kwargs,
        max_images=(args.limit_mm_per_prompt or {}).get("image"),
        max_pixels=args.max_image_pixels,
        max_model_len=max_model_len,
    )


def processors_chat_template(args: EngineArgs) -> str | None:
    """Older processors kept theirs apart from the tokenizer's, which may know nothing of images."""
    source = tokenizer_source(args)
    for filename in ("chat_template.json", "processor_config.json"):
        if isinstance(template := (source.json(filename) or {}).get("chat_template"), str):
            return template
    return None
