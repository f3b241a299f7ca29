"""The kinds of mixer and feed-forward that layers are made of, one in each file."""
