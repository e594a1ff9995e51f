/* philox.c on vectors. The logarithm, sine and cosine are written out: calls would take half of the time. */
typedef unsigned long long Words __attribute__((vector_size(BYTES)));
typedef double Doubles __attribute__((vector_size(BYTES)));
#define DOUBLES (BYTES / 8)

/* The full product of the low 32 bits of each. */
INLINE Words full_product(Words a, unsigned factor) {
    Words b = factor + (Words){0};
#if defined __AVX2__ && BYTES >= 32
    __asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return (a & 0xffffffffu) * b;
#endif
}

/* The low 32 bits as a number: they become the last digits of 2^52. */
INLINE Doubles word_value(Words w) { return (Doubles)((w & 0xffffffffu) | 0x4330000000000000u) - 0x1p52; }

/* -2 log((w + 1/2)/2^32). With the argument as m 2^e, and m between sqrt(1/2) and sqrt(2), log m is 2 atanh(s). */
INLINE Doubles squared_radius(Words w) {
    const unsigned long long one = 0x3ff0000000000000u, root_half = 0x3fe6a09e00000000u;
    Words bits = (Words)(word_value(w) + 0.5) + (one - root_half);
    Doubles e = word_value(bits >> 52) - (1023 + 32), m = (Doubles)((bits & 0xfffffffffffffu) + root_half);
    Doubles s = (m - 1) / (m + 1), q = s * s, q2 = q * q, q4 = q2 * q2;
    Doubles low = (1 + q * (1.0 / 3)) + q2 * (1.0 / 5 + q * (1.0 / 7));
    Doubles middle = (1.0 / 9 + q * (1.0 / 11)) + q2 * (1.0 / 13 + q * (1.0 / 15));
    return e * (-2 * 0x1.62e42fefa39efp-1) - 4 * s * (low + q4 * (middle + q4 * (1.0 / 17 + q * (1.0 / 19))));
}

/* The angle 2 pi w/2^32 is pi + 4a, with a between -pi/4 and pi/4, where Taylor's series are short. */
INLINE void cosine_and_sine(Words w, Doubles *cosine, Doubles *sine) {
    Doubles a = (word_value(w) - 0x1p31) * 0x1.921fb54442d18p-32, q = a * a, q2 = q * q, q4 = q2 * q2;
    Doubles s = a * ((1 - q * (1.0 / 6)) + q2 * (1.0 / 120 - q * (1.0 / 5040))
        + q4 * ((1.0 / 362880 - q * (1.0 / 39916800)) + q2 * (1.0 / 6227020800 - q * (1.0 / 1307674368000))));
    Doubles c = (1 - q * 0.5) + q2 * (1.0 / 24 - q * (1.0 / 720))
        + q4 * ((1.0 / 40320 - q * (1.0 / 3628800)) + q2 * (1.0 / 479001600 - q * (1.0 / 87178291200)));
    Doubles s2 = 2 * s * c, c2 = (c - s) * (c + s);
    *cosine = (s2 - c2) * (s2 + c2);
    *sine = -2 * s2 * c2;
}

/* A vector of floats has twice as many lanes, and is done in two parts. */
typedef T Part __attribute__((vector_size(DOUBLES * sizeof(T))));
typedef union { V whole; Part parts[8 / sizeof(T)]; } Parted;
#define PART(x) __builtin_convertvector((Parted){x}.parts[part], Doubles)
#define WORD(x) ((Words)(PART(x) + 0x1p52))
#define ROUND_OF_PHILOX \
    p0 = full_product(c0, 0xd2511f53u), p1 = full_product(c2, 0xcd9e8d57u); \
    c0 = (p1 >> 32) ^ (c1 ^ k0), c1 = p1, c2 = (p0 >> 32) ^ (c3 ^ k1), c3 = p0; \
    k0 += step0, k1 += step1;
#define TWICE(x) x x
/* As plain constants, their multiples would each be built anew in every call. */
static volatile const unsigned long long KEY_STEPS[] = {0x9e3779b9u, 0xbb67ae85u};

INLINE void philox(V *draws, V a0, V a1, V a2, V a3, V key, V high) {
    Parted squares[2], factors[4];
    V carry = v_floor(key * (T)0x1p-32);
    for (int part = 0; part < (int)(8 / sizeof(T)); part++) {
        /* Only the low 32 bits of any of these count. */
        Words c0 = WORD(a0), c1 = WORD(a1), c2 = WORD(a2), c3 = WORD(a3), p0, p1;
        Words k0 = (Words)(PART(key) - PART(carry) * 0x1p32 + 0x1p52);
        Words k1 = (Words)(PART(carry) + PART(high) + 0x1.8p52);
        Words step0 = KEY_STEPS[0] + (Words){0}, step1 = KEY_STEPS[1] + (Words){0};
        TWICE(ROUND_OF_PHILOX TWICE(TWICE(ROUND_OF_PHILOX)))
        Doubles f0, f1, f2, f3;
        cosine_and_sine(c1, &f0, &f1);
        cosine_and_sine(c3, &f2, &f3);
#define KEEP(place, x) place.parts[part] = __builtin_convertvector(x, Part);
        KEEP(squares[0], squared_radius(c0)) KEEP(squares[1], squared_radius(c2))
        KEEP(factors[0], f0) KEEP(factors[1], f1) KEEP(factors[2], f2) KEEP(factors[3], f3)
    }
    V first = v_sqrt(squares[0].whole), second = v_sqrt(squares[1].whole);
    draws[0] = first * factors[0].whole, draws[1] = first * factors[1].whole;
    draws[2] = second * factors[2].whole, draws[3] = second * factors[3].whole;
}
