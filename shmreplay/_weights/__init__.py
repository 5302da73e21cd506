"""`SharedWeights`: a model's newest version, for any process to pull."""
