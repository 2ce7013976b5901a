"""The loader layer: joins the others, and adds prefetch, error policies and statistics."""
