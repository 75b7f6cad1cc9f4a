"""Draft heads, one file per family.

Shapes use these letters: B sequences, N tokens of each, T tokens of a packed training batch, R positions in it that
drafts start from, K draft positions, H hidden size, V target vocabulary, D draft vocabulary, A query heads,
G key/value heads and d the size of an attention head.
"""
