"""Drafters propose the trees that the engine verifies. `base.Drafter` is the interface."""

# The drafters that need no weights, by the name that users give. Each class is imported when it is first used, so that
# `--help` can list the names without importing PyTorch.
BUILT_IN_DRAFTERS = {
    "none": "base:Drafter",
    "ngram": "ngram:NgramDrafter",
    "suffix": "suffix:SuffixDrafter",
    "lookahead": "lookahead:LookaheadDrafter",
}
