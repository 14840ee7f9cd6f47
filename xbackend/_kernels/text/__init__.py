"""What a language model and hot words add to a search, whichever search it is."""
