"""Texts that tell tokenizers apart."""

import random

_PIECES = [
    *("Hello", "world", "the", "licence", "CamelCaseWord", "HTTPServer", "don't", "I'LL", "we'Ve"),
    *("你好，世界", "日本語のテキスト", "한국어", "Привет", "مرحبا", "हिन्दी", "naïve", "e\u0301"),  # noqa: RUF001
    *("🦙", "👩‍👩‍👧", "🇫🇷", "½", "٣٤٥", "7", "42", "1234567", "3.14", "1,000"),
    *(" ", " ", " ", "  ", "   ", " " * 9, " " * 37, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0"),
    *(".", ",", "...", "?!", "a/b/", "();\n", "'", '"', "<", "|>", "x += 1", "_"),
]


def varied_texts(special_tokens=(), count=300):
    choices = random.Random(0).choices
    pieces = [*_PIECES, *special_tokens]
    return [*pieces, "", *("".join(choices(pieces, k=2 + i % 12)) for i in range(count))]
