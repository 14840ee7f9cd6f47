// Vectors of XB_VECTOR_BYTES bytes, through the vector extensions of GCC and Clang.

#define XB_UNROLL _Pragma("GCC unroll 16")

template <class R>
struct Lanes : Format<R> {
  using Integer = typename Format<R>::Int;
  typedef R Real __attribute__((vector_size(XB_VECTOR_BYTES)));
  typedef Integer Int __attribute__((vector_size(XB_VECTOR_BYTES)));
  typedef std::make_unsigned_t<Integer> Unsigned __attribute__((vector_size(XB_VECTOR_BYTES)));
  static constexpr int kWidth = XB_VECTOR_BYTES / sizeof(R);
  static constexpr bool kSingle = sizeof(R) == 4;

  static XB_INLINE Int bits(Real x) { return (Int)x; }
  static XB_INLINE Real from_bits(Int x) { return (Real)x; }
  static XB_INLINE Int splat(Integer x) { return x - Int{}; }
  static XB_INLINE Real all(R x) { return x - Real{}; }
  static XB_INLINE Int max(Int a, Int b) { return a > b ? a : b; }
  static XB_INLINE Int to_exponent_field(Int x) {
    return (Int)((Unsigned)x << Format<R>::kMantissaBits);
  }

  // These two return `b` when either is NaN.
  static XB_INLINE Real max(Real a, Real b) {
#ifdef XB_X86
    if constexpr (kSingle) return XB_X86(max_ps)(a, b);
    else return XB_X86(max_pd)(a, b);
#else
    return a > b ? a : b;
#endif
  }
  static XB_INLINE Real min(Real a, Real b) {
#ifdef XB_X86
    if constexpr (kSingle) return XB_X86(min_ps)(a, b);
    else return XB_X86(min_pd)(a, b);
#else
    return a < b ? a : b;
#endif
  }

  static XB_INLINE Real multiply_add(Real a, Real b, Real c) {
#ifdef XB_X86_FMA
    if constexpr (kSingle) return XB_X86(fmadd_ps)(a, b, c);
    else return XB_X86(fmadd_pd)(a, b, c);
#else
    return a * b + c;
#endif
  }

  static XB_INLINE Real where(Int mask, Real x) { return from_bits(bits(x) & mask); }
  static XB_INLINE Real select(Int mask, Real a, Real b) {
#ifdef XB_X86_BLEND  // GCC would compare the mask with 0 again before each blend
    if constexpr (kSingle) return XB_X86(blendv_ps)(b, a, from_bits(mask));
    else return XB_X86(blendv_pd)(b, a, from_bits(mask));
#elif defined(XB_X86_MASKS)  // only this form becomes one masked move
    return mask < 0 ? a : b;
#else
    return from_bits((bits(a) & mask) | (bits(b) & ~mask));
#endif
  }

  static XB_INLINE Real load(const R* from) {
    Real x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
  }
  static XB_INLINE void store(R* to, Real x) { __builtin_memcpy(to, &x, sizeof x); }

  // Lane i is rows[i][column].
  template <class T, int... kLane>
  static XB_INLINE Real across(T* const* rows, ptrdiff_t column,
                               std::integer_sequence<int, kLane...>) {
    return Real{rows[kLane][column]...};
  }
  template <class T>
  static XB_INLINE Real across(T* const* rows, ptrdiff_t column) {
    return across(rows, column, std::make_integer_sequence<int, kWidth>());
  }

  static XB_INLINE Real indices() {
    static constexpr R kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(kIndices);
  }

  // Lane i of the result is lane Pick::of(i) of `a` followed by `b`.
  template <class Pick, class V, int... kLane>
  static XB_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::of(kLane)...);
#else
    return __builtin_shuffle(a, b, Int{Pick::of(kLane)...});
#endif
  }
  template <class Pick, class V>
  static XB_INLINE V shuffle(V a, V b) {
    return shuffle<Pick>(a, b, std::make_integer_sequence<int, kWidth>());
  }

  template <int kStart>
  struct Window {
    static constexpr int of(int i) { return kStart + i; }
  };
  // Each lane's left or right neighbour in an array of vectors.
  template <class V>
  static XB_INLINE V left_neighbours(V before, V x) {
    return shuffle<Window<kWidth - 1>>(before, x);
  }
  static XB_INLINE Real right_neighbours(Real x, Real after) {
    return shuffle<Window<1>>(x, after);
  }

  template <int kSpan>
  struct Partner {
    static constexpr int of(int i) { return i ^ kSpan; }
  };
  template <int kSpan = kWidth / 2>
  static XB_INLINE R sum(Real x) {
    if constexpr (kSpan == 0) return x[0];
    else return sum<kSpan / 2>(x + shuffle<Partner<kSpan>>(x, x));
  }
  template <int kSpan = kWidth / 2>
  static XB_INLINE R largest(Real x) {
    if constexpr (kSpan == 0) return x[0];
    else return largest<kSpan / 2>(max(x, shuffle<Partner<kSpan>>(x, x)));
  }
  template <int kSpan = kWidth / 2>
  static XB_INLINE bool any(Int mask) {
#ifdef XB_X86_MOVEMASK
    return XB_X86(movemask_ps)((typename Lanes<float>::Real)mask);
#else
    if constexpr (kSpan == 0) return mask[0];
    else return any<kSpan / 2>(mask | shuffle<Partner<kSpan>>(mask, mask));
#endif
  }

  template <int kSpan, int kOdd>
  struct Blocks {  // the even or the odd blocks of kSpan lanes, from `a` and `b` in turn
    static constexpr int of(int i) {
      return (i & ~kSpan) + kOdd * kSpan + (i & kSpan ? kWidth : 0);
    }
  };
  template <int kHigh>
  struct Zip {  // interleaves within each group of four lanes
    static constexpr int of(int i) {
      return (i & ~3) + 2 * kHigh + (i >> 1 & 1) + (i & 1) * kWidth;
    }
  };
  template <int kSpan = kWidth / 2, bool kZip = kSingle>
  static XB_INLINE void transpose(Real (&rows)[kWidth]) {
    if constexpr (kSpan > 0) {
      XB_UNROLL for (int i = 0; i < kWidth; ++i) {
        if (i & kSpan) continue;
        const Real a = rows[i], b = rows[i | kSpan];
        if constexpr (kZip && kSpan <= 2) {
          rows[i] = shuffle<Zip<0>>(a, b);
          rows[i | kSpan] = shuffle<Zip<1>>(a, b);
        } else {
          rows[i] = shuffle<Blocks<kSpan, 0>>(a, b);
          rows[i | kSpan] = shuffle<Blocks<kSpan, 1>>(a, b);
        }
      }
      transpose<kSpan / 2, kZip>(rows);
    }
  }
  // Transposes each quarter of the square where it is, which spares the slowest shuffles.
  static XB_INLINE void transpose_halves(Real (&rows)[kWidth]) {
    transpose<kWidth / 4, kSingle && kWidth >= 8>(rows);
  }

  // Lane i is the sum of rows[i], which are overwritten.
  static XB_INLINE Real sums(Real (&rows)[kWidth]) {
    transpose(rows);
    XB_UNROLL for (int i = 1; i < kWidth; ++i)
      rows[0] += rows[i];
    return rows[0];
  }
};

// The address need not be valid.
template <bool kToWrite>
XB_INLINE void prefetch(const void* base, ptrdiff_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes),
                     kToWrite);
}

template <class T>
XB_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
XB_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

XB_INLINE int divide_up(int a, int b) { return a / b + (a % b != 0); }

struct Range {  // of an array's vectors
  int first, end;
  XB_INLINE int size() const { return end - first; }
  XB_INLINE Range within(Range other) const {
    return {larger(first, other.first), smaller(end, other.end)};
  }
  // Without the vectors at either end that are negligible, but never empty.
  template <class Negligible>
  XB_INLINE Range trimmed(Negligible negligible) const {
    Range range = *this;
    while (range.size() > 1 && negligible(range.first)) ++range.first;
    while (range.size() > 1 && negligible(range.end - 1)) --range.end;
    return range;
  }
};

template <class T>
XB_INLINE void copy(const T* from, T* to, Range range) {
  for (int k = range.first; k < range.end; ++k) to[k] = from[k];
}
