#ifdef __x86_64__
#define XB_INSTRUCTION_SET kAvx2
#define XB_VECTOR_BYTES 32
#define XB_TARGET "avx2,fma"
#define XB_X86(name) _mm256_##name
#define XB_X86_BLEND
#define XB_X86_FMA
#define XB_X86_MOVEMASK
#include "instruction_set.h"
#endif
