"""Command lines as `getopt_long` reads them, which argparse and Python's getopt do not."""

from collections.abc import Iterator, Sequence

from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.text import quoted

# By long name. A switch has the empty text.
Given = dict[str, str]


class UsageError(BadInputError):
    """An option is unknown, or its value cannot be read."""


class HelpWantedError(Exception):
    pass


class Options:
    """Made from words such as `J,job-name=`: any letter, a long name, and `=` if it takes a value.

    With `=?`, the value is optional and must be attached. In `user|uid=`, the first name stands for
    both. Those in `refused` are Slurm's too, and are not built. Values of those in `lists` add up.
    """

    def __init__(self, taken: str, refused: str = "", lists: Sequence[str] = ()) -> None:
        self._letters: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._kinds: dict[str, str] = {}
        self._lists = lists
        self._taken = list(map(self._declare, taken.split()))
        self._refused = list(map(self._declare, refused.split()))
        self._declare("help")

    def read(self, words: Sequence[str], mixed: bool = False) -> tuple[Given, list[str]]:
        """The options, and the operands. The first operand ends the options, unless `mixed`."""
        given: Given = {}
        rest, operands = iter(words), []
        for word in rest:
            if word == "--":
                break
            if word == "-" or not word.startswith("-"):
                operands.append(word)
                if mixed:
                    continue
                break
            for name, value in (self._long if word[1] == "-" else self._short)(word, rest):
                self._check(name)
                given = self.joined(given, {name: value})
        return given, [*operands, *rest]

    def joined(self, earlier: Given, later: Given) -> Given:
        both = earlier.keys() & later.keys() & set(self._lists)
        return earlier | later | {name: f"{earlier[name]},{later[name]}" for name in both}

    def _declare(self, word: str) -> str:
        letter, _, spelled = word.rpartition(",")
        spellings = spelled.rstrip("=?")
        name = spellings.partition("|")[0]
        self._names |= dict.fromkeys(spellings.split("|"), name)
        self._letters[letter], self._kinds[name] = name, spelled[len(spellings) :]
        return name

    def _check(self, name: str) -> None:
        if name == "help":
            import textwrap

            flags = " ".join(f"--{name}" for name in sorted(self._taken))
            raise HelpWantedError(textwrap.fill(flags, 100, break_on_hyphens=False))
        if name in self._refused:
            raise not_built(f"--{name}")

    def _long(self, word: str, rest: Iterator[str]) -> Iterator[tuple[str, str]]:
        typed, equals, value = word[2:].partition("=")
        near = [typed] if typed in self._names else [n for n in self._names if n.startswith(typed)]
        names = list(dict.fromkeys(self._names[each] for each in near))
        if len(names) > 1:
            raise UsageError(f"{quoted(word)} could be --{names[0]} or --{names[1]}.")
        if not names:
            hint = suggestion(f"--{typed}", (f"--{name}" for name in self._taken))
            raise UsageError(f"{quoted(f'--{typed}')} is not an option.{hint}")
        if equals and not self._kinds[names[0]]:
            raise UsageError(f"--{names[0]} takes no value.")
        yield names[0], value if equals else self._next_value(names[0], rest)

    def _short(self, word: str, rest: Iterator[str]) -> Iterator[tuple[str, str]]:
        for at, letter in enumerate(word[1:], start=2):
            if (name := self._letters.get(letter)) is None:
                raise UsageError(f"{quoted(f'-{letter}')} is not an option.")
            if self._kinds[name]:
                yield name, word[at:] or self._next_value(name, rest)
                return
            yield name, ""

    def _next_value(self, name: str, rest: Iterator[str]) -> str:
        if (value := next(rest, None) if self._kinds[name] == "=" else "") is None:
            raise UsageError(f"--{name} needs a value.")
        return value


def not_built(what: str, hint: str = "") -> BadInputError:
    return BadInputError(
        f"wattshed does not have Slurm's {what}. {hint or 'See docs/reference/slurm.md.'}"
    )


def no_operands(operands: Sequence[str]) -> None:
    if operands:
        raise UsageError(f"{quoted(operands[0])} is not an option.")
