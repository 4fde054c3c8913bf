"""What transformers makes of the same prompts and images."""

import json
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from safetensors.torch import load_file

from tests.vision.tiny import phi3v_parts, published_name


def idefics3_processor(folder):
    """With the image processor that needs no torchvision."""
    from transformers import AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    return Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
        json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
        json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )


class Idefics3:
    def __init__(self, folder):
        from transformers import Idefics3ForConditionalGeneration

        self.processor = idefics3_processor(folder)
        self.model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def run(self, text, images, output_ids, **options):
        """The prompt's ids, and the logprobs from which each of `output_ids` was drawn."""
        inputs = self.processor(text=text, images=images, return_tensors="pt", **options)
        prompt_ids = inputs["input_ids"][0].tolist()
        logits = self.model(
            input_ids=torch.tensor([prompt_ids + list(output_ids)[:-1]]),
            pixel_values=inputs["pixel_values"],
            logits_to_keep=len(output_ids),
        ).logits
        return prompt_ids, logits[0].log_softmax(-1)


class Native:
    """Qwen's and Mistral's models, with the image processors that need no torchvision."""

    def __init__(self, folder):
        import transformers
        from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        self.tokenizer = transformers.LlamaTokenizer.from_pretrained(folder)
        self.is_qwen = self.model.config.model_type != "mistral3"
        kind = qwen.Qwen2VLImageProcessorPil if self.is_qwen else pixtral.PixtralImageProcessorPil
        self.images = kind.from_pretrained(folder)

    def inputs(self, text, images, add_special_tokens=True, **options):
        """The whole processors need torchvision, so the placeholders are expanded here."""
        inputs, mark, spelt = {}, "<|image_pad|>" if self.is_qwen else "[IMG]", []
        if images and self.is_qwen:
            inputs = self.images(images, return_tensors="pt", **options)
            spelt = [mark * (count // 4) for count in inputs["image_grid_thw"].prod(1).tolist()]
        elif images:
            inputs = self.images(images, return_tensors="pt", patch_size=8, **options)
            spelt = [
                "[IMG_BREAK]".join([mark * (width // 8)] * (height // 8)) + "[IMG_END]"
                for height, width in inputs["image_sizes"].tolist()
            ]
        first, *others = text.split(mark)
        text = first + "".join(image + after for image, after in zip(spelt, others, strict=True))
        token_ids = self.tokenizer(text, add_special_tokens=add_special_tokens).input_ids
        return {**inputs, "input_ids": torch.tensor([token_ids])}

    @torch.no_grad()
    def run(self, text, images, output_ids, **options):
        """As `Idefics3.run`."""
        inputs = self.inputs(text, images, **options)
        prompt_ids = inputs["input_ids"][0].tolist()
        token_ids = torch.tensor([prompt_ids + list(output_ids)[:-1]])
        seen = {key: x for key, x in inputs.items() if key.startswith(("pixel", "image"))}
        if self.is_qwen:
            seen["mm_token_type_ids"] = (token_ids == self.model.config.image_token_id).int()
            self.model.model.rope_deltas = None  # or it goes on from the prompt before
        logits = self.model(token_ids, use_cache=False, **seen).logits[0, -len(output_ids) :]
        return prompt_ids, logits.log_softmax(-1)


class Gemma3:
    KINDS = "token_type_ids"

    def __init__(self, folder):
        import transformers
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        marks = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
        tokenizer = transformers.LlamaTokenizer.from_pretrained(
            folder, extra_special_tokens={f"{key}_token": mark for key, mark in marks.items()}
        )
        images = Gemma3ImageProcessorPil.from_pretrained(folder)
        self.processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder)

    def inputs(self, text, images, **options):
        images = [images] if images else None
        return dict(self.processor(images, [text], return_tensors="pt", **options))

    @torch.no_grad()
    def run(self, text, images, output_ids, **options):
        """As `Idefics3.run`."""
        inputs = self.inputs(text, images, **options)
        prompt_ids = inputs["input_ids"][0].tolist()
        token_ids = torch.tensor([prompt_ids + list(output_ids)[:-1]])
        seen = {key: x for key, x in inputs.items() if key.startswith(("pixel", "image"))}
        seen[self.KINDS] = (token_ids == self.model.config.image_token_id).int()
        logits = self.model(token_ids, use_cache=False, **seen).logits[0, -len(output_ids) :]
        return prompt_ids, logits.log_softmax(-1)


class Gemma4(Gemma3):
    KINDS = "mm_token_type_ids"

    def __init__(self, folder):
        import transformers
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        self.tokenizer = transformers.LlamaTokenizer.from_pretrained(folder)
        self.images = Gemma4ImageProcessorPil.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, experts_implementation="eager"
        )

    def inputs(self, text, images, add_special_tokens=True, **options):
        """The whole processor needs torchvision, so the placeholders are expanded here."""
        inputs = dict(self.images(images, return_tensors="pt", **options)) if images else {}
        text, *others = text.split("<|image|>")
        for count, after in zip(inputs.pop("num_soft_tokens_per_image", ()), others, strict=True):
            text += f"<|image>{'<|image|>' * int(count)}<image|>{after}"
        token_ids = self.tokenizer(text, add_special_tokens=add_special_tokens).input_ids
        return inputs | {"input_ids": torch.tensor([token_ids])}


class Gemma4Unified(Gemma4):
    """Its own processor needs torchvision. It joins the other's patches, three by three."""

    def __init__(self, folder):
        super().__init__(folder)
        self.images.patch_size, self.images.pooling_kernel_size = 3 * self.images.patch_size, 1
        self.model.register_forward_pre_hook(self._mask_as_generate_does, with_kwargs=True)

    def _mask_as_generate_does(self, model, args, options):
        rows = model.get_input_embeddings()(*args)
        masks = model.create_masks_for_generate(
            model.config, rows, None, None, None, options[self.KINDS]
        )
        return args, options | {"attention_mask": masks}


class Phi3V:
    """The published steps, one patch at a time, between transformers' CLIP and Phi-3."""

    def __init__(self, folder):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.parts = phi3v_parts(json.loads((folder / "config.json").read_text()))
        saved = load_file(folder / "model.safetensors")
        self.parts.load_state_dict({n: saved[published_name(n)] for n in self.parts.state_dict()})
        self.size = self.parts.tower.config.image_size

    @torch.no_grad()
    def run(self, text, images, output_ids, num_crops=4):
        """As `Idefics3.run`. Each draw has a pass of its own, as the angles follow the length."""
        prompt_ids, rows = [], []
        for number, image in enumerate(images, 1):
            before, text = text.split(f"<|image_{number}|>")
            rows.append(self._encode(self._fit(image, num_crops)))
            prompt_ids += self.tokenizer(before).input_ids + [-1] * len(rows[-1])
        prompt_ids += self.tokenizer(text).input_ids

        decoder, token_ids = self.parts.decoder, torch.tensor(prompt_ids + list(output_ids))
        inputs = decoder.get_input_embeddings()(token_ids.clamp(min=0))
        inputs[token_ids < 0] = torch.cat(rows)
        logits = [
            decoder(inputs_embeds=inputs[None, :end], use_cache=False).logits[0, -1]
            for end in range(len(prompt_ids), len(token_ids))
        ]
        image_id = self.tokenizer.convert_tokens_to_ids("<|image|>")
        return [image_id if i < 0 else i for i in prompt_ids], torch.stack(logits).log_softmax(-1)

    def _fit(self, image, num_crops):
        if image.width < image.height:
            turn = Image.Transpose.TRANSPOSE
            return self._fit(image.transpose(turn), num_crops).transpose(turn)
        ratio, across = image.width / image.height, num_crops
        while across * np.ceil(across / ratio) > num_crops:
            across -= 1
        width = across * self.size
        image = image.resize((width, int(width / ratio)), Image.Resampling.BILINEAR)
        spare = -image.height % self.size
        return ImageOps.expand(image, (0, spare // 2, 0, (spare + 1) // 2), "white")

    def _encode(self, image):
        from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

        pixels = (np.asarray(image) / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD
        pixels = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
        overview = F.interpolate(pixels, (self.size, self.size), mode="bicubic")
        rows = [*self._lines(pixels), self.parts.glb_GN.flatten(), *self._lines(overview)]
        return self.parts.img_projection(torch.stack(rows))

    def _lines(self, pixels):
        size, side = self.size, self.size // 14
        height, width = (length // size for length in pixels.shape[2:])
        patches = {}
        for top, left in product(range(height), range(width)):
            tile = pixels[..., top * size : (top + 1) * size, left * size : (left + 1) * size]
            states = self.parts.tower(tile, output_hidden_states=True).hidden_states[-2]
            for index, state in enumerate(states[0, 1:]):
                patches[top * side + index // side, left * side + index % side] = state
        for y in range(0, height * side, 2):
            for x in range(0, width * side, 2):
                yield torch.cat([patches[y + dy, x + dx] for dy in (0, 1) for dx in (0, 1)])
            yield self.parts.sub_GN.flatten()


def assert_matches(output, reference, text, images, **options):
    """The same prompt ids, the same greedy tokens, and all reported logprobs as in float32."""
    sample = output.outputs[0]
    prompt_ids, rows = reference.run(text, images, sample.token_ids, **options)
    assert output.prompt_token_ids == prompt_ids
    assert list(sample.token_ids) == rows.argmax(-1).tolist()
    for row, reported in zip(rows, sample.logprobs, strict=True):
        ours = torch.tensor([each.logprob for each in reported.values()])
        torch.testing.assert_close(ours, row[list(reported)], atol=5e-4, rtol=0)
