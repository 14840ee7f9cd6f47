"""CTC prefix beam search, with a language model and hot words."""
