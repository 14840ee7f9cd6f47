"""The transducer's search, which asks Python for what the networks say."""
