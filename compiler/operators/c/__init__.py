"""The special functions that C's own library lacks, in C99 on doubles. A program gets only the ones that it calls."""

import functools
import re
from importlib.resources import files

_COMMENT = r"/\*.*?\*/"
_WORD_OR_COMMENT = re.compile(rf"{_COMMENT}|[A-Za-z_]\w*", re.DOTALL)
_BETWEEN_DEFINITIONS = re.compile(r"\n\n(?=\S)")
# The name of a macro, a type, or a function or constant.
_NAME = re.compile(r"#define (\w+)|typedef.*} (\w+);|(\w+)(?:\(|\[| = )", re.DOTALL)


class Definitions:
    """The definitions in some C files of a package. In each file, an empty line parts one from the next."""

    def __init__(self, package: str, *file_names: str, beside: "Definitions | None" = None) -> None:
        self._package, self._file_names, self._beside = package, file_names, beside

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        sources = (files(self._package).joinpath(name).read_text(encoding="ascii") for name in self._file_names)
        texts = dict(self._beside._texts) if self._beside else {}
        for text in (text for source in sources for text in _BETWEEN_DEFINITIONS.split(source.strip())):
            if found := _NAME.search(re.sub(_COMMENT, "", text, flags=re.DOTALL)):
                texts[found[found.lastindex or 0]] = text
        return texts

    def __contains__(self, name: str) -> bool:
        return name in self._texts

    def needed_by(self, code: str) -> dict[str, str]:
        """The text of each definition that `code` needs, by its name. Each comes after those that it needs."""
        needed: dict[str, str] = {}
        seen: set[str] = set()

        def visit(text: str) -> None:
            for word in _WORD_OR_COMMENT.findall(text):
                if word in self and word not in seen:
                    seen.add(word)
                    visit(self._texts[word])
                    needed[word] = self._texts[word]

        visit(code)
        return needed

    def prefixed(self, code: str, prefix: str) -> str:
        """`code`, with a prefix on each name that is defined here."""
        return _WORD_OR_COMMENT.sub(lambda word: prefix * (word[0] in self) + word[0], code)


SPECIAL_FUNCTIONS = Definitions(
    __name__, "numbers.c", "coefficients.c", "bessel.c", "gamma.c", "integrals.c", "faddeeva.c"
)
