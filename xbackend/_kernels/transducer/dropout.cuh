// The joiner's dropout. A mask is a hash of a seed, a cell and a unit, so any pass over any cells
// finds the same one, on the CPU and on a GPU. It includes nothing.

// The two halves key a cell's units. This is SplitMix64.
XB_INLINE unsigned long long key_of_cell(unsigned long long seed, unsigned long long cell) {
  unsigned long long x = seed + (cell + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// 31 random bits for each unit, by MurmurHash3's finaliser. `Unsigned` has 32 bits, or lanes of
// them.
template <class Unsigned>
XB_INLINE Unsigned bits_of_unit(unsigned long long key, Unsigned unit) {
  Unsigned x = unit * 0x9e3779b9u + unsigned(key);
  x = ((x ^ x >> 16) * 0x85ebca6bu) ^ unsigned(key >> 32);
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return (x ^ x >> 16) >> 1;
}
