// Hashes of a label sequence, and of the text that it spells by any tokens and spaces.
#pragma once

#include "_kernels/ngram/containers.h"
#include "speller.h"

namespace xb {

// A prefix is known by a 64-bit hash of its labels, so that one that leaves the beam and comes
// back still finds its children. For a given label this is a bijection.
inline uint64_t hash_with(uint64_t prefix, uint32_t label) {
  uint64_t x = (prefix + label + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// The lowest bit says that the text is empty or ends in a space.
constexpr uint64_t kEmptyText = 1;

inline uint64_t text_with(uint64_t text, std::string_view spelling) {
  for (const char byte : spelling) {
    text = byte == kBoundary ? text | 1 : ngram::scramble(text + 2 * uint8_t(byte) + 2) << 1;
  }
  return text;
}

}  // namespace xb
