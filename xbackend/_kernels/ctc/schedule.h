// Spreads a batch of CTC problems over threads, and gives each its workspace.
#pragma once

#include "_kernels/extension/batch.h"

namespace xb {

// This and compute_alignments throw NeedsMemory, and their outputs are then unspecified.
void compute_losses(Batch& batch, double* losses);

// Gives the softmax to each utterance whose scores are log-probabilities already. The result has
// what that adds to each one's loss.
std::vector<double> normalize_where_normalized(Batch& batch);

// Sets the gradient of the utterance's real frames to 0.
void clear_gradient(Utterance utterance, size_t number_bytes);

// `states` and `log_probabilities` have a row of padded_frames for each utterance.
void compute_alignments(Batch& batch, double* losses, int32_t* states, double* log_probabilities);

// Multiplies the gradient of each utterance's real frames by its weight.
void scale_gradients(const Batch& batch);

}  // namespace xb
