"""`chat` and `preferences`: conversations to tokens, by a model's own template."""
