// A libFuzzer target for the ARPA reader. From the repository's root, with some small ARPA files
// in the folder `corpus`:
//
//   clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined,float-cast-overflow
//       -fno-sanitize-recover=all -Ixbackend tests/kernels/fuzz_arpa.cpp
//       xbackend/_kernels/ngram/arpa.cpp -o fuzz_arpa
//   ./fuzz_arpa corpus -max_total_time=60 -malloc_limit_mb=16
//
// The limit on malloc checks that no header makes the reader reserve what the file does not hold.
#include <cstdlib>

#include "_kernels/ngram/arpa.h"

namespace {

using namespace xb::ngram;

// The error with its line, or the bytes of the scores along a walk through the model.
std::string outcome(std::string_view text, size_t chunk) {
  ArpaReader reader;
  try {
    for (size_t at = 0; at < text.size(); at += chunk) reader.feed(text.substr(at, chunk));
    const Model model = reader.finish();
    const Vocabulary& vocabulary = model.vocabulary();
    std::string scores;
    Scored scored = {0, model.start()};
    for (const unsigned char byte : text) {
      const WordId word = byte % vocabulary.size();
      scored = model.score(scored.next, word);
      if (!std::isfinite(scored.log_probability)) std::abort();
      if (vocabulary.find(vocabulary[word]) != word) std::abort();
      scores.append(reinterpret_cast<const char*>(&scored), sizeof scored);
    }
    return scores;
  } catch (const BadModel& fault) {
    return std::to_string(reader.line()) + fault.message;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (outcome({data, size}, size) != outcome({data, size}, 1 + size % 13)) std::abort();
  return 0;
}
