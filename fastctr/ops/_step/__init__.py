"""The CPU kernels for the rest of a training step: the lookup, the MLP's activation and the table's rows.

They are private, and serve only eager calls on plain tensors. Anywhere else, the models run plain PyTorch.
"""
