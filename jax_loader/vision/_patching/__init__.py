"""`jl.vision.patches`: images of any size as sequences of square patches."""
