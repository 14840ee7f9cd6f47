// A hash of the text that labels spell, whatever the tokens and however many spaces.
#pragma once

#include "_kernels/ngram/containers.h"
#include "speller.h"

namespace xb {

// The lowest bit says that the text is empty or ends in a space.
constexpr uint64_t kEmptyText = 1;

inline uint64_t text_with(uint64_t text, std::string_view spelling) {
  for (const char byte : spelling) {
    text = byte == kBoundary ? text | 1 : ngram::scramble(text + 2 * uint8_t(byte) + 2) << 1;
  }
  return text;
}

}  // namespace xb
