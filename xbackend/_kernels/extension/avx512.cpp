// With XB_EMULATE the compiler lowers these vectors to the baseline's, so that any processor can
// test the logic of 16 lanes.
#ifdef __x86_64__
#define XB_INSTRUCTION_SET kAvx512
#define XB_VECTOR_BYTES 64
#ifndef XB_EMULATE
#define XB_TARGET "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma"
#define XB_X86(name) _mm512_##name
#define XB_X86_FMA
#define XB_X86_MASKS
#endif
#include "instruction_set.h"
#endif
