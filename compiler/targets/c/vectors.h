/* What every kernel starts with. It is given T (float or double), I (an integer as wide) and BYTES (of a vector). */
typedef T V __attribute__((vector_size(BYTES)));
typedef T Unaligned __attribute__((vector_size(BYTES), aligned(1)));
/* A condition: all bits set where it holds. */
typedef I M __attribute__((vector_size(BYTES)));
typedef unsigned I Bits __attribute__((vector_size(BYTES)));

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define RARE static __attribute__((noinline, cold))
#define UNLIKELY(condition) __builtin_expect(condition, 0)
#define UNROLLED _Pragma("GCC unroll 32")
#define EACH_LANE for (int lane = 0; lane < (int)(BYTES / sizeof(T)); lane++)
#define ALL(x) ((T)(x) - (V){0})
#define SIGN_BIT ((M)ALL(-0.0))
#define BLEND(condition, a, b) ((V)(((M)(condition) & (M)(a)) | (~(M)(condition) & (M)(b))))
#define v_fabs(x) ((V)((M)(x) & ~SIGN_BIT))
#define v_copysign(x, sign) BLEND(SIGN_BIT, sign, x)

/* Whether Ctrl-C has ended the call. A loop asks now and then; the driver answers, once `Kernel.build` has set this. */
int (*symnet_interrupted)(void);
#define INTERRUPTED() (symnet_interrupted && symnet_interrupted())
/* The driver's function of this name, set likewise. */
void *(*symnet_workspace)(__SIZE_TYPE__ bytes);

#if defined __AVX2__ && BYTES >= 32
#define ONE_INSTRUCTION(name, instruction, options) \
    INLINE V v_##name(V x) { \
        V result; \
        if (sizeof(T) == 8) __asm__(instruction "pd " options "%1, %0" : "=v"(result) : "v"(x)); \
        else __asm__(instruction "ps " options "%1, %0" : "=v"(result) : "v"(x)); \
        return result; \
    }
#else
#define ONE_INSTRUCTION(name, instruction, options) \
    INLINE V v_##name(V x) { \
        EACH_LANE x[lane] = (T)__builtin_##name(x[lane]); \
        return x; \
    }
#endif
#if BYTES == 64
#define ROUND "vrndscale"
#else
#define ROUND "vround"
#endif
ONE_INSTRUCTION(sqrt, "vsqrt", "")
ONE_INSTRUCTION(floor, ROUND, "$9, ")
ONE_INSTRUCTION(ceil, ROUND, "$10, ")

/* Whether a condition holds in any lane, and in all. */
#if defined __AVX2__ && BYTES == 32
INLINE int sign_bits(M m) { return __builtin_ia32_movmskps256((float __attribute__((vector_size(32))))m); }
INLINE int any(M m) { return sign_bits(m) != 0; }
INLINE int all(M m) { return sign_bits(m) == 255; }
#else
INLINE int any(M m) {
    I bits = 0;
    UNROLLED EACH_LANE bits |= m[lane];
    return bits != 0;
}
INLINE int all(M m) { return !any(~m); }
#endif
