"""Tokens and text, for any search: vocabularies, language models, hot words and hypotheses."""
