"""The user's arguments to Bazel, split into startup options, the command, and what follows `--`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from accelshard.base.errors import Error

_VERBS = ("test", "coverage")
_STARTUP_PATHS = ("--bazelrc", "--output_base", "--output_user_root")  # which may be named `test`


@dataclass(frozen=True)
class CommandLine:
    startup: list[str]
    command: list[str]  # the verb, its options, and any patterns among them
    tail: list[str]  # `--`, and more patterns

    @staticmethod
    def of(arguments: list[str]) -> CommandLine:
        pairs = enumerate(zip(arguments, ["", *arguments], strict=False))
        verbs = (
            n for n, (word, before) in pairs if word in _VERBS and before not in _STARTUP_PATHS
        )
        if (verb := next(verbs, None)) is None:
            raise Error("Bazel was given nothing to test", "write `accelshard bazel test //...`")
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return CommandLine(arguments[:verb], arguments[verb:end], arguments[end:])

    def without_patterns(
        self, patterns: list[str], typed_options: set[str]
    ) -> tuple[list[str], list[str]]:
        """Give the command less its patterns, and the patterns that came from elsewhere.

        Only Bazel knows whether the word after an option is its value. It has said so in
        `typed_options`, which has such a pair as one text, with a space.
        """
        unseen = Counter(patterns) - Counter(self.tail)
        kept, option = self.command[:1], ""
        for word in self.command[1:]:
            is_value = f"{option} {word}" in typed_options
            if unseen[word] and not is_value:
                unseen[word] -= 1
            else:
                kept.append(word)
            option = "" if is_value else word
        return kept, list(unseen.elements())
