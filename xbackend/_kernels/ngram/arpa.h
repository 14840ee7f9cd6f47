// Reads an ARPA file's text, which may come in pieces that are cut anywhere:
//
//   any preamble
//   \data\                        then "ngram N=count" for N = 1, 2, ...
//   \N-grams:                     for each N, then `count` lines of
//   log10-probability  N words  [log10-back-off]
//   \end\                         then anything but another model
#pragma once

#include <optional>

#include "builder.h"

namespace xb::ngram {

constexpr size_t kLongestLine = 1 << 16, kLongestPreamble = 1 << 20;  // in bytes

// `feed` and `finish` throw BadModel, or std::bad_alloc. After that only `line` may be called.
class ArpaReader {
 public:
  void feed(std::string_view text);
  Model finish();

  // The number of the line that is being read, from 1.
  size_t line() const { return line_; }

 private:
  enum class Part { kPreamble, kCounts, kNgrams, kEnded };

  void read_line(std::string_view line);
  void read_preamble(std::string_view line);
  void read_count(std::string_view line);
  void read_heading(std::string_view line);
  void read_ngram(std::string_view line);
  void add_pending();

  Part part_ = Part::kPreamble;
  size_t line_ = 1, preamble_bytes_ = 0;
  std::string unfinished_line_;
  std::vector<size_t> counts_;  // as the header declares them
  int length_ = 0;              // of the n-grams in this section
  size_t read_in_section_ = 0;
  std::optional<ModelBuilder> builder_;

  // The n-grams that wait for a full batch, and their words end to end.
  std::vector<Entry> pending_;
  std::string pending_text_;
  std::vector<size_t> pending_word_ends_;
};

}  // namespace xb::ngram
