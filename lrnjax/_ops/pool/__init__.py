"""The fused LRN-pool: bias, ReLU, LRN and max pooling as one operator."""
