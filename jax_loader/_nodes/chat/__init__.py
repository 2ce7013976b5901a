"""`chat`: conversations to tokens and a loss mask, by a model's own template."""
