"""Triton twins of the operations that dominate a scan on a GPU. `dispatch.can_use_triton` selects them."""
