"""What operations on logits share: arguments, reductions, and targets that do not fit."""
