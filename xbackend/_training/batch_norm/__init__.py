"""BatchNorm over the whole batch, in the layers of any replicas that reach them."""
