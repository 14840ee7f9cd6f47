"""Word n-gram language models, read from ARPA files."""
