"""The transducer loss: each cell's softmax, the lattice over the cells, and their gradients."""
