// What the prefix scorer and its kernels for each instruction set know of each other.
//
// Let y(t, c) be the probability of class c in frame t. For a prefix g, any(g, t) is the
// probability that the first t frames spell g. It is in_label(g, t) + in_blank(g, t), by the last
// of those frames. For the prefix gc that is one label longer:
//
//   entering(t)         = in_blank(g, t) if g ends in c, else any(g, t)
//   in_label(gc, t + 1) = (in_label(gc, t) + entering(t)) * y(t, c)
//   in_blank(gc, t + 1) = any(gc, t) * y(t, blank)
//   P(the transcript starts with gc) = sum over t of entering(t) * y(t, c)
//
// The sum needs nothing of gc. So candidates cost only the sum, and only survivors the recursion.
//
// Each forward variable is a double mantissa with an exponent of its own, so none underflows. A sum
// starts at the frame where the prefix is most probable, and spreads both ways until a bound shows
// that the remaining frames could not change its last bit. So it usually reads a few dozen frames,
// and still finds a label at any distance.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

namespace xb {

// mantissa * 2^exponent, with a mantissa in [1, 2). The exponent is a whole number held in a
// double, so no length and no mask is out of its range. It is -inf for 0.
struct Probability {
  double mantissa, exponent;
};

constexpr Probability kImpossible = {1, -HUGE_VAL}, kCertain = {1, 0};

// Arrays along time are padded to a multiple of this, which every build's vectors divide.
constexpr int kFramePadding = 16;

// An utterance's frames: log y(t, c) is offsets[t] plus an entry of a tile, which is at most 0.
// A tile is (classes, tile_frames), so one vector holds a class's neighbouring frames.
struct TiledFrames {
  const char* const* tiles;
  const double* offsets;  // padded with -inf
  const Probability* blanks;
  int count, classes;
};

// The frames from `first` to `end` of one tile, to be filled from as many rows of logits.
struct TileInput {
  const char* logits;
  ptrdiff_t logits_stride;
  int classes, first, end;
  bool normalize;
  char* tile;
  double* offsets;  // one for each row
};

// A prefix's forward variables after some frame. The recursion can go on from them.
struct Frontier {
  int label;  // the prefix's last; -1 for the empty prefix
  Probability in_label = kImpossible, in_blank = kImpossible, any = kImpossible;
  Probability started = kImpossible;  // the prefix's own sum, where `recur` was asked for sums
};

// One prefix's recursion. Its arrays start at `first`, rounded down to a multiple of kFramePadding.
struct Recursion {
  const Probability* entering;
  Frontier* frontier;  // moves from `first` to `end`
  Probability *any, *in_blank;
};

// The sums for one prefix's candidates. Each score is log(sum) - baseline, kept within bounds.
struct Sums {
  const Probability* entering;
  const int32_t* candidates;
  int count;
  double baseline, floor, ceiling;
  char* scores;  // of the logits' type
};

struct PrefixKernel {
  int tile_frames, recursion_lanes;
  // False if a frame has NaN or +inf, or is all -inf. The tile stays safe to read.
  bool (*fill_tile)(const TileInput&);
  void (*recur)(const TiledFrames&, int first, int end, const Recursion*, int count,
                bool with_sums);
  size_t (*workspace_bytes)(int frames);
  void (*sum)(const TiledFrames&, const Sums&, char* workspace);
};

}  // namespace xb
