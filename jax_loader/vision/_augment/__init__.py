"""The steps of `augment=`, and the kernels that apply them on the host."""
