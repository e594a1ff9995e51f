/* exp, expm1, tanh, log, hypot, sin and cos on vectors of floats or doubles, for any processor. It follows vectors.h.

   All but hypot reduce the argument to a short interval and evaluate a polynomial there. A rare argument, such as one
   whose result overflows, takes a second path, which sets the processor's flags as the C library does. A lane's result
   never depends on the other lanes. */

#if defined __aarch64__ || (defined __FMA__ && BYTES >= 32)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

#define FOR_TYPE(in_doubles, in_floats) (sizeof(T) == 8 ? (in_doubles) : (in_floats))

#define MANTISSA_BITS FOR_TYPE(52, 23)

/* Adding this rounds a number to a whole one, and leaves that in the lowest bits. */
#define ROUNDER ALL(FOR_TYPE(0x1.8p52, 0x1.8p23))

/* a b + c, rounded once where the processor can. A formula's own arithmetic never uses it. */
INLINE V v_fma(V a, V b, V c) {
#if HAS_FMA && defined __clang__
#pragma STDC FP_CONTRACT ON
#elif HAS_FMA && defined __aarch64__
    if (sizeof(T) == 8) __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    else __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#elif HAS_FMA && BYTES == 64 && WIDTH == 8
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#elif HAS_FMA && BYTES == 64
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif HAS_FMA && WIDTH == 8
    return __builtin_ia32_vfmaddpd256(a, b, c);
#elif HAS_FMA
    return __builtin_ia32_vfmaddps256(a, b, c);
#endif
    return a * b + c;
}

/* The coefficients start from the highest power. */
INLINE V v_horner(const T *coefficients, int count, V x) {
    V sum = ALL(coefficients[0]);
    UNROLLED for (int k = 1; k < count; k++) sum = v_fma(sum, x, ALL(coefficients[k]));
    return sum;
}

/* The same from the even and the odd powers apart, which halves the wait for the result. */
INLINE V v_polynomial(const T *coefficients, int count, V x) {
    V square = x * x, sums[2] = {ALL(coefficients[0]), ALL(coefficients[1])};
    UNROLLED for (int k = 2; k < count; k++) sums[k % 2] = v_fma(sums[k % 2], square, ALL(coefficients[k]));
    return v_fma(sums[count % 2], x, sums[1 - count % 2]);
}

#define TABLE(coefficients) coefficients, (int)(sizeof coefficients / sizeof(T))

/* exp(x) / 2^k - 1, where `rounded` holds k = round(x / log(2)) in its lowest bits. */
INLINE V reduced_expm1(V x, V *rounded) {
    *rounded = v_fma(x, ALL(0x1.71547652b82fep0), ROUNDER);
    V k = *rounded - ROUNDER, r = v_fma(k, ALL(-log2_parts[1]), v_fma(k, ALL(-log2_parts[0]), x));
    return v_fma(r * r, v_polynomial(TABLE(exp_coefficients), r), r);
}

#define EXP_REACH ALL(FOR_TYPE(708, 87))

/* The power of two is applied in two halves, so that the product overflows or underflows as the result does. */
RARE V far_exp(V x) {
    V limit = ALL(FOR_TYPE(750, 105)), rounded;
    M is_finite = v_fabs(x) < ALL(__builtin_inf());
    V y = ALL(1) + reduced_expm1(BLEND(is_finite, BLEND(v_fabs(x) < limit, x, v_copysign(limit, x)), ALL(0)), &rounded);
    Bits half = (Bits)((rounded - ROUNDER) * ALL(0.5) + ROUNDER) << MANTISSA_BITS;
    y = (V)((Bits)y + half) * (V)((Bits)ALL(1) + ((Bits)rounded << MANTISSA_BITS) - half);
    return BLEND(is_finite, y, BLEND(x < ALL(0), ALL(0), x));
}

INLINE M is_near_exp(V x) { return v_fabs(x) < EXP_REACH; }

INLINE V near_exp(V x) {
    V rounded, y = ALL(1) + reduced_expm1(x, &rounded);
    return (V)((Bits)y + ((Bits)rounded << MANTISSA_BITS));
}

ELEMENTARY V v_exp(V x) { return UNLIKELY(!all(is_near_exp(x))) ? far_exp(x) : near_exp(x); }

INLINE V near_expm1(V x) {
    V rounded, y = reduced_expm1(x, &rounded), power = (V)((Bits)ALL(1) + ((Bits)rounded << MANTISSA_BITS));
    return (V)((M)v_fma(power, y, power - ALL(1)) | ((M)x & SIGN_BIT));
}

/* From here on, exp(-x) is lost beside 1. */
#define SATURATION ALL(FOR_TYPE(40, 20))

RARE V far_expm1(V x) {
    M is_large = ~(x < EXP_REACH);
    V y = near_expm1(BLEND(is_large | (x < -SATURATION), -SATURATION, x));
    return BLEND(is_large, far_exp((V)((M)x & is_large)), y);
}

INLINE M is_near_expm1(V x) { return is_near_exp(x); }

ELEMENTARY V v_expm1(V x) { return UNLIKELY(!all(is_near_expm1(x))) ? far_expm1(x) : near_expm1(x); }

ELEMENTARY V v_tanh(V x) {
    V twice = BLEND(v_fabs(x) > SATURATION, SATURATION, v_fabs(x)) * ALL(2), rise = near_expm1(twice);
    return v_copysign(rise / (rise + ALL(2)), x);
}

/* log(x / 2^shift), for a normal x above 0. With x = 2^k (1 + f) and s = f/(2 + f), log(1 + f) is 2 atanh(s),
   and 2s is f - sf. */
INLINE V shifted_log(V x, V shift) {
    Bits lowest = (Bits)ALL(0x1.6a09e667f3bcdp-1), one = (Bits)ALL(1);
    Bits exponent = ((Bits)x + (one - lowest)) >> MANTISSA_BITS;
    V f = (V)((Bits)x + one - (exponent << MANTISSA_BITS)) - ALL(1), s = f / (f + ALL(2)), z = s * s;
    V k = (V)(exponent + (Bits)ROUNDER) - (ROUNDER + ALL(FOR_TYPE(1023, 127)) + shift);
    V rest = v_fma(s, v_fma(z, v_polynomial(TABLE(log_coefficients), z), -f), k * ALL(log2_parts[1]));
    return v_fma(k, ALL(log2_parts[0]), f + rest);
}

INLINE M is_near_log(V x) { return (x >= ALL(FOR_TYPE(0x1p-1022, 0x1p-126))) & (x < ALL(__builtin_inf())); }

INLINE V near_log(V x) { return shifted_log(x, ALL(0)); }

RARE V far_log(V x) {
    M is_inside = (x > ALL(0)) & (x < ALL(__builtin_inf())), is_subnormal = is_inside & ~is_near_log(x);
    V normal = BLEND(is_inside, x, ALL(1)) * BLEND(is_subnormal, ALL(0x1p60), ALL(1));
    /* The root is NaN or infinite where the logarithm is, and sets the same flag. */
    V outside = BLEND(x == ALL(0), ALL(-__builtin_inf()), v_sqrt(x));
    return BLEND(is_inside, shifted_log(normal, BLEND(is_subnormal, ALL(60), ALL(0))), outside);
}

ELEMENTARY V v_log(V x) { return UNLIKELY(!all(is_near_log(x))) ? far_log(x) : near_log(x); }

/* Whether squares can be added with no overflow, and no underflow that counts. `total` adds up the magnitudes. */
#define IS_MODERATE(total) (((total) > ALL(FOR_TYPE(0x1p-480, 0x1p-48))) & ((total) < ALL(FOR_TYPE(0x1p500, 0x1p60))))

INLINE V near_hypot(V x, V y, V z, int has_third) {
    return v_sqrt(v_fma(x, x, has_third ? v_fma(y, y, z * z) : y * y));
}

RARE V far_hypot(V x, V y, V z) {
    M is_near = IS_MODERATE(v_fabs(x) + v_fabs(y) + v_fabs(z));
    V result = near_hypot((V)((M)x & is_near), (V)((M)y & is_near), (V)((M)z & is_near), 1);
    M is_left = ~is_near & ((x != ALL(0)) | (y != ALL(0)) | (z != ALL(0)));
    EACH_LANE if (is_left[lane]) result[lane] = (T)__builtin_hypot(__builtin_hypot(x[lane], y[lane]), z[lane]);
    return result;
}

ELEMENTARY V v_hypot(V x, V y) {
    return UNLIKELY(!all(IS_MODERATE(v_fabs(x) + v_fabs(y)))) ? far_hypot(x, y, ALL(0)) : near_hypot(x, y, y, 0);
}

ELEMENTARY V v_hypot3(V x, V y, V z) {
    return UNLIKELY(!all(IS_MODERATE(v_fabs(x) + v_fabs(y) + v_fabs(z)))) ? far_hypot(x, y, z) : near_hypot(x, y, z, 1);
}

/* Up to here, the parts of pi/2 reduce an angle with no loss of digits. */
#define ANGLE_REACH ALL(HAS_FMA ? FOR_TYPE(1e11, 1e5) : FOR_TYPE(1e6, 6e3))

/* x - quarters pi/2, by the method of Cody and Waite. Without a fused multiply-add, the parts of pi/2 are so short that
   their products are exact. */
INLINE V less_quarter_turns(V x, V quarters) {
    UNROLLED for (int k = 0; k < (int)(sizeof quarter_turn_parts / sizeof(T)); k++)
        x = v_fma(quarters, ALL(-quarter_turn_parts[k]), x);
    return x;
}

/* sin(x) or cos(x), as the sine of an angle within pi/2 of 0. */
INLINE V near_wave(V x, int is_cosine) {
    V size = v_fabs(x), inverse_pi = ALL(0x1.45f306dc9c883p-2);
    V rounded = is_cosine ? v_fma(size, inverse_pi, ALL(0.5)) + ROUNDER : v_fma(size, inverse_pi, ROUNDER);
    V half_turns = rounded - ROUNDER;
    V r = less_quarter_turns(size, is_cosine ? v_fma(half_turns, ALL(2), ALL(-1)) : half_turns + half_turns), z = r * r;
    Bits sign = (Bits)rounded << (8 * sizeof(T) - 1);
    V y = v_fma(r * z, v_horner(TABLE(wave_coefficients), z), r);
    return (V)((Bits)y ^ sign ^ (is_cosine ? (Bits){0} : (Bits)x ^ (Bits)size));
}

RARE V far_wave(V x, int is_cosine) {
    M is_near = v_fabs(x) < ANGLE_REACH;
    V y = near_wave(BLEND(is_near, x, ALL(0)), is_cosine);
    EACH_LANE if (!is_near[lane]) y[lane] = (T)(is_cosine ? __builtin_cos(x[lane]) : __builtin_sin(x[lane]));
    return y;
}

INLINE M is_near_sin(V x) { return v_fabs(x) < ANGLE_REACH; }

INLINE M is_near_cos(V x) { return is_near_sin(x); }

INLINE V near_sin(V x) { return near_wave(x, 0); }

INLINE V near_cos(V x) { return near_wave(x, 1); }

ELEMENTARY V v_sin(V x) { return UNLIKELY(!all(is_near_sin(x))) ? far_wave(x, 0) : near_sin(x); }

ELEMENTARY V v_cos(V x) { return UNLIKELY(!all(is_near_cos(x))) ? far_wave(x, 1) : near_cos(x); }

#define EACH_ANGLE UNROLLED for (int k = 0; k < count; k++)

/* The sines and cosines of up to four vectors, from one reduction of each to within pi/4 of 0. One vector alone mostly
   waits for its own results, so each step is taken for all of them in turn. */
INLINE void sines_and_cosines(int count, const V *restrict x, V *restrict sine, V *restrict cosine) {
    V r[4], z[4], p[4], q[4], rounded[4];
    M all_near = (M){0} - 1;
    EACH_ANGLE all_near &= v_fabs(x[k]) < ANGLE_REACH;
    EACH_ANGLE r[k] = (V)((M)v_fabs(x[k]) & (v_fabs(x[k]) < ANGLE_REACH));
    EACH_ANGLE rounded[k] = v_fma(r[k], ALL(0x1.45f306dc9c883p-1), ROUNDER);
    EACH_ANGLE r[k] = less_quarter_turns(r[k], rounded[k] - ROUNDER), z[k] = r[k] * r[k];
    EACH_ANGLE p[k] = ALL(sine_and_cosine_coefficients[0][0]), q[k] = ALL(sine_and_cosine_coefficients[1][0]);
    UNROLLED for (int n = 1; n < (int)(sizeof *sine_and_cosine_coefficients / sizeof(T)); n++) EACH_ANGLE {
        p[k] = v_fma(p[k], z[k], ALL(sine_and_cosine_coefficients[0][n]));
        q[k] = v_fma(q[k], z[k], ALL(sine_and_cosine_coefficients[1][n]));
    }
    EACH_ANGLE p[k] = v_fma(r[k] * z[k], p[k], r[k]), q[k] = v_fma(z[k], q[k], ALL(1));
    EACH_ANGLE {
        Bits s = (Bits)p[k], quarter = (Bits)rounded[k];
        Bits swap = (s ^ (Bits)q[k]) & -(quarter & 1);
        sine[k] = (V)(s ^ swap ^ (Bits)((M)x[k] & SIGN_BIT) ^ ((quarter & 2) << (8 * sizeof(T) - 2)));
        cosine[k] = (V)((Bits)q[k] ^ swap ^ (((quarter + 1) & 2) << (8 * sizeof(T) - 2)));
    }
    if (UNLIKELY(!all(all_near))) for (int k = 0; k < count; k++) {
        M is_near = v_fabs(x[k]) < ANGLE_REACH;
        sine[k] = BLEND(is_near, sine[k], far_wave(x[k], 0));
        cosine[k] = BLEND(is_near, cosine[k], far_wave(x[k], 1));
    }
}

/* Without the option, gcc puts each vector's steps back in a row. */
#ifdef __clang__
#define IN_THIS_ORDER
#else
#define IN_THIS_ORDER __attribute__((optimize("no-tree-ter", "fp-contract=off")))
#endif

#define SINES_AND_COSINES(count) \
    APART IN_THIS_ORDER void sines_and_cosines##count(const V *x, V *sine, V *cosine) { \
        sines_and_cosines(count, x, sine, cosine); \
    }
