"""CTC for every backend: arguments, loss, decoding and alignment."""

import sys

from xbackend._text import hypothesis, vocabulary

# Hypotheses that version 0.1.0 pickled name these modules.
sys.modules[f"{__name__}.hypothesis"], sys.modules[f"{__name__}.tokens"] = hypothesis, vocabulary
