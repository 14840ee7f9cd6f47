"""Opens an ARPA file and feeds its text to the C++ reader."""

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._native import extension
from xbackend.errors import (
    LanguageModelError,
    LanguageModelMissingError,
    TooLargeError,
    UnsupportedTypeError,
)

_CHUNK_CHARACTERS = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_KENLM_MAGIC = "mmap lm "
_SPHINX_MAGIC = re.compile("Trie Language Model|.{4}Darpa Trigram LM", re.DOTALL)


@dataclass(frozen=True)
class NgramModel:
    """An n-gram model. It never changes, so threads and decoders may share it."""

    path: Path
    handle: object  # for `xb::ngram::model_of`, in bindings.h

    @property
    def order(self) -> int:
        return extension.native.ngram_order(self.handle)

    def unigrams(self) -> tuple[list[str], HostArray]:
        """The words in the file's order, with "" for <s>, </s> and <unk>, and their scores."""
        lines, scores = extension.native.ngram_unigrams(self.handle)
        return lines.split("\n")[:-1], np.frombuffer(scores, np.float32)

    def score(self, words: Iterable[str]) -> list[float]:
        """The natural log-probability of each word of a sentence, and last that of its end."""
        return extension.native.ngram_score(self.handle, (*words, "</s>"))


def read_arpa(path: str | os.PathLike[str]) -> NgramModel:
    """Reads an ARPA file in UTF-8, plain or gzipped. It reads forward only, so a pipe will do."""
    if not isinstance(path, str | os.PathLike):
        raise UnsupportedTypeError(
            f"A language model needs the path of an ARPA file, but it got a {type(path).__name__}."
        )
    extension.native_build("A language model")
    path = Path(os.path.expanduser(path))
    with _explaining_errors(path), contextlib.closing(_chunks(path)) as chunks:
        result = extension.native.read_arpa(lambda: next(chunks, b""))
    if isinstance(result, tuple):
        raise _fault(path, *result)
    return NgramModel(path, result)


def _fault(path: Path, line: int, message: str) -> LanguageModelError:
    return LanguageModelError(f"{path}, line {line}: {message}.")


def _chunks(path: Path) -> Generator[bytes, None, None]:
    """The file's text as valid UTF-8, with no byte order mark and with plain line ends."""
    with open(path, "rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
        with io.TextIOWrapper(data, "utf-8-sig", errors="surrogateescape") as text:
            line = 1
            while chunk := text.read(_CHUNK_CHARACTERS):
                if line == 1 and chunk.startswith(_KENLM_MAGIC):
                    raise LanguageModelError(
                        f"{path} is a KenLM binary, which only KenLM reads. Pass the ARPA file "
                        "that build_binary made it from."
                    )
                if line == 1 and _SPHINX_MAGIC.match(chunk):
                    raise LanguageModelError(
                        f"{path} is one of Sphinx's binary models. Convert it with "
                        "`sphinx_lm_convert -i MODEL -o model.arpa -ofmt arpa`."
                    )
                try:
                    encoded = chunk.encode()
                except UnicodeEncodeError as error:
                    raise _fault(
                        path,
                        line + chunk.count("\n", 0, error.start),
                        "this is not UTF-8 text. Convert another encoding with iconv, and unpack "
                        "any archive other than gzip",
                    ) from None
                yield encoded
                line += encoded.count(b"\n")


@contextlib.contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except LanguageModelError:
        raise
    except FileNotFoundError:
        raise LanguageModelMissingError(
            f"There is no language model at {path.absolute()}."
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise LanguageModelError(
            f"{path} is a gzip file that is cut short or corrupt ({error}). Copy it again."
        ) from None
    except OSError as error:
        raise LanguageModelError(
            f"Cannot read the language model {path}: {error.strerror}."
        ) from error
    except MemoryError:
        raise TooLargeError(
            f"There is too little memory for the language model {path}, which needs about 27 "
            "bytes for each n-gram. Prune it, or use one of a lower order."
        ) from None
