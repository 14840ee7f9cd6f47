#include "arpa.h"

#include <charconv>
#include <numeric>

namespace xb::ngram {
namespace {

using std::string_view;
using std::to_string;

constexpr string_view kDataMark = "\\data\\", kEndMark = "\\end\\";
constexpr double kLogOfZero = -99;  // as ARPA files write it
constexpr double kLargestWeight = 1e30;  // so that no sum of weights overflows a float

bool is_space(char c) { return c == ' ' || c == '\t' || c == '\r'; }
bool is_digit(char c) { return c >= '0' && c <= '9'; }

string_view trim(string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

bool take_prefix(string_view& text, string_view prefix) {
  if (text.substr(0, prefix.size()) != prefix) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Takes the first field of a trimmed text, and the spaces after it.
string_view take_field(string_view& text) {
  size_t end = 0;
  while (end < text.size() && !is_space(text[end])) ++end;
  const string_view field = text.substr(0, end);
  while (end < text.size() && is_space(text[end])) ++end;
  text.remove_prefix(end);
  return field;
}

std::string quote(string_view text) {
  constexpr size_t kShown = 60;
  std::string shown(text.substr(0, kShown));
  std::replace(shown.begin(), shown.end(), '\t', ' ');
  std::replace_if(shown.begin(), shown.end(), [](unsigned char c) { return c < ' '; }, '?');
  return '"' + shown + (text.size() > kShown ? "...\"" : "\"");
}

// A number too large for the type gives its maximum.
std::optional<size_t> parse_count(string_view text) {
  if (text.empty() || !std::all_of(text.begin(), text.end(), is_digit)) return std::nullopt;
  size_t count = SIZE_MAX;
  std::from_chars(text.data(), text.data() + text.size(), count);
  return count;
}

double take_sign(string_view& text) {
  if (take_prefix(text, "-")) return -1;
  take_prefix(text, "+");
  return 1;
}

// strtod follows the locale, and not every C++17 library has from_chars for a double.
std::optional<double> parse_decimal(string_view text) {
  const double sign = take_sign(text);
  double value = 0, divisor = 1;
  size_t at = 0, digits = 0;
  for (; at < text.size() && is_digit(text[at]); ++at, ++digits) {
    value = 10 * value + (text[at] - '0');
  }
  if (at < text.size() && text[at] == '.') {
    for (++at; at < text.size() && is_digit(text[at]); ++at, ++digits) {
      if (divisor > 1e100) continue;
      value = 10 * value + (text[at] - '0');
      divisor *= 10;
    }
  }
  if (!digits) {
    if (text == "inf" || text == "Inf" || text == "Infinity") return sign * HUGE_VAL;
    return std::nullopt;
  }
  value = sign * value / divisor;
  text.remove_prefix(at);
  if (text.empty()) return value;
  if (!take_prefix(text, "e") && !take_prefix(text, "E")) return std::nullopt;
  const double exponent_sign = take_sign(text);
  const std::optional<size_t> exponent = parse_count(text);
  if (!exponent || *exponent > 300) return std::nullopt;
  return value * std::pow(10.0, exponent_sign * double(*exponent));
}

// From a finite or infinite log10 to a finite natural logarithm.
float natural_log(double log10) {
  return float((log10 < -kLargestWeight ? kLogOfZero : log10) * kLogOf10);
}

float parse_log_probability(string_view field) {
  const std::optional<double> value = parse_decimal(field);
  if (!value) throw BadModel{"expected a log-probability such as -1.5, but found " + quote(field)};
  if (*value > 0) {
    throw BadModel{"the log-probability " + quote(field) +
                   " is positive. If that comes from rounding, change it to 0"};
  }
  return natural_log(*value);
}

float parse_backoff(string_view field, int length) {
  const std::optional<double> value = parse_decimal(field);
  if (value && *value <= kLargestWeight) return natural_log(*value);
  throw BadModel{"expected a back-off such as -0.5 or nothing after the " + to_string(length) +
                 "-gram, but found " + quote(field)};
}

void check_length(size_t line_bytes) {
  if (line_bytes <= kLongestLine) return;
  throw BadModel{"the line is longer than " + to_string(kLongestLine) +
                 " bytes. An ARPA file has one n-gram on each line"};
}

}  // namespace

void ArpaReader::feed(string_view text) {
  for (size_t end; (end = text.find('\n')) != text.npos; text.remove_prefix(end + 1), ++line_) {
    check_length(unfinished_line_.size() + end);
    if (unfinished_line_.empty()) {
      read_line(text.substr(0, end));
    } else {
      read_line(unfinished_line_.append(text.substr(0, end)));
      unfinished_line_.clear();
    }
  }
  check_length(unfinished_line_.size() + text.size());
  unfinished_line_.append(text);
}

Model ArpaReader::finish() {
  // Any other last line without its end is half a line, whose own error would hide the cause.
  const string_view last = trim(unfinished_line_);
  if (last == kEndMark || last == kDataMark) read_line(last);
  if (part_ == Part::kPreamble) {
    throw BadModel{"the file ends without a line \\data\\, so it is not an ARPA file"};
  }
  if (part_ != Part::kEnded) {
    throw BadModel{"the file ends without a line \\end\\, so it was cut short. Copy it again"};
  }
  return builder_->finish();
}

void ArpaReader::read_line(string_view line) {
  if (part_ == Part::kPreamble) return read_preamble(line);
  line = trim(line);
  if (line.empty()) return;
  if (part_ == Part::kEnded) {
    if (line == kDataMark) throw BadModel{"a second model starts here. Keep one in each file"};
  } else if (line.front() == '\\') {
    read_heading(line);
  } else if (part_ == Part::kCounts) {
    read_count(line);
  } else {
    read_ngram(line);
  }
}

void ArpaReader::read_preamble(string_view line) {
  preamble_bytes_ += line.size() + 1;
  if (preamble_bytes_ > kLongestPreamble) {
    throw BadModel{"the first " + to_string(kLongestPreamble) +
                   " bytes have no line \\data\\, so this is not an ARPA file"};
  }
  line = trim(line);
  if (line == kDataMark) part_ = Part::kCounts;
  // These look like ARPA files, but their numbers mean something else.
  if (string_view mark = take_field(line); line_ == 1 && (mark == "iARPA" || mark == "qARPA")) {
    throw BadModel{"this is one of IRSTLM's own formats. Convert it with `compile-lm --text=yes`"};
  }
}

void ArpaReader::read_count(string_view line) {
  const size_t length = counts_.size() + 1;
  string_view rest = line;
  const size_t equals = take_prefix(rest, "ngram") ? rest.find('=') : rest.npos;
  const bool is_next = equals != rest.npos && parse_count(trim(rest.substr(0, equals))) == length;
  const auto count = is_next ? parse_count(trim(rest.substr(equals + 1))) : std::nullopt;
  if (!count) {
    throw BadModel{"expected \"ngram " + to_string(length) + "=\" and a count" +
                   (length > 1 ? ", or \\1-grams:" : "") + ", but found " + quote(line)};
  }
  const auto check_limit = [&](size_t value, size_t limit, size_t used, const char* what) {
    if (value <= limit - used) return;
    throw BadModel{quote(line) + " goes past the limit of " + to_string(limit) + " " + what +
                   ". Use a smaller model"};
  };
  check_limit(length, kHighestOrder, 0, "words in an n-gram");
  if (length == 1) check_limit(*count, kMostWords, 0, "words");
  check_limit(*count, kMostNgrams, std::accumulate(counts_.begin(), counts_.end(), size_t(0)),
              "n-grams");
  counts_.push_back(*count);
}

void ArpaReader::read_heading(string_view line) {
  if (counts_.empty()) return read_count(line);
  add_pending();
  const int order = int(counts_.size());
  if (length_ && read_in_section_ < counts_[length_ - 1]) {
    throw BadModel{"the " + to_string(length_) + "-grams end after " + to_string(read_in_section_) +
                   ", but the header declares " + to_string(counts_[length_ - 1]) +
                   ". Restore the missing lines, or correct the header"};
  }
  if (length_ == 0) {
    builder_.emplace(order, counts_[0],
                     std::accumulate(counts_.begin() + 1, counts_.end(), size_t(0)));
  }
  if (length_ == 1) builder_->close_vocabulary();

  // A section with no n-grams may be left out.
  const auto heading = [&] {
    return length_ > order ? std::string(kEndMark) : "\\" + to_string(length_) + "-grams:";
  };
  ++length_;
  while (line != heading() && length_ > 1 && length_ <= order && !counts_[length_ - 1]) ++length_;
  if (line != heading()) {
    throw BadModel{"the header calls for " + heading() + " here, but found " + quote(line)};
  }
  part_ = length_ > order ? Part::kEnded : Part::kNgrams;
  read_in_section_ = 0;
}

void ArpaReader::read_ngram(string_view line) {
  const auto name = [&] { return to_string(length_) + "-gram"; };
  if (read_in_section_++ == counts_[length_ - 1]) {
    throw BadModel{"the header declares " + to_string(counts_[length_ - 1]) + " " + name() +
                   "s, but " + quote(line) + " follows them. Remove it, or correct the header"};
  }
  string_view rest = line, spellings[kHighestOrder];
  Weights weights = {parse_log_probability(take_field(rest)), 0};
  for (int i = 0; i < length_; ++i) {
    if (rest.empty()) throw BadModel{quote(line) + " has too few words for a " + name()};
    spellings[i] = take_field(rest);
  }
  if (!rest.empty()) weights.backoff = parse_backoff(rest, length_);
  if (length_ == 1) return builder_->add_word(spellings[0], weights);

  pending_.push_back({weights, line_});
  for (int i = 0; i < length_; ++i) {
    pending_word_ends_.push_back(pending_text_.append(spellings[i]).size());
  }
  if (pending_.size() == ModelBuilder::kBatch) add_pending();
}

void ArpaReader::add_pending() {
  if (pending_.empty()) return;
  std::vector<string_view> spellings(pending_word_ends_.size());
  for (size_t i = 0, start = 0; i < spellings.size(); start = pending_word_ends_[i++]) {
    spellings[i] = {pending_text_.data() + start, pending_word_ends_[i] - start};
  }
  const std::vector<WordId> words = builder_->vocabulary().find_all(spellings);
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] != kAbsent) continue;
    throw BadModel{"the word " + quote(spellings[i]) + " is not among the 1-grams. Add it there",
                   pending_[i / length_].line};
  }
  builder_->add_ngrams(pending_, words, length_);
  pending_.clear();
  pending_text_.clear();
  pending_word_ends_.clear();
}

}  // namespace xb::ngram
