"""Where a parser puts what it finds, and holds the text that it is not sure of yet."""

from itertools import groupby

from .pieces import Arguments, Piece, Reasoning, Text


class Output:
    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self.add = self._pieces.append
        self.held: list[str] = []
        """Part of the answer, unless it turns out to belong to a marker or a call."""
        self.hold = self.held.append

    def think(self, text: str) -> None:
        self.add(Reasoning(text))

    def say(self, text: str) -> None:
        """Add to the answer. Spaces at the end are held, as those before a call are only layout."""
        if words := text.rstrip():
            self.add(Text("".join(self.held) + words))
            self.held.clear()
        self.hold(text[len(words) :])

    def say_held(self) -> None:
        """What was held has turned out to be no call."""
        text = "".join(self.held)
        self.held.clear()
        self.say(text)

    def write_arguments(self, text: str) -> None:
        self.add(Arguments(text))

    def take(self) -> list[Piece]:
        """Return the new pieces, with neighbours of one kind joined."""
        taken: list[Piece] = []
        for kind, group in groupby(self._pieces, type):
            pieces = list(group)
            texts = [each.text for each in pieces if isinstance(each, Reasoning | Text | Arguments)]
            if text := "".join(texts):
                taken.append(kind(text))
            elif not texts:
                taken += pieces
        self._pieces.clear()
        return taken
