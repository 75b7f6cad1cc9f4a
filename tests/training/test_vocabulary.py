"""The reduced draft vocabulary."""

import torch

from drafthead.training.loss import count_tokens, most_frequent_tokens


def test_the_draft_vocabulary_is_the_most_frequent_tokens_in_ascending_order():
    replies = [torch.tensor([9, 9, 4, 7]), torch.tensor([7, 9, 5])]
    assert most_frequent_tokens(count_tokens(replies, 12), 3).tolist() == [4, 7, 9]
    assert most_frequent_tokens(count_tokens(replies, 12), 6).tolist() == [0, 1, 4, 5, 7, 9]
