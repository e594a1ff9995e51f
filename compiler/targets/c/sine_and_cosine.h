/* The sines and cosines of up to four vectors of doubles, from one reduction of each argument. One vector alone mostly
   waits for its own results, so each step is taken for all of them in turn.
   It follows vectors.h, and `far_sin` and `far_cos` for the lanes that it cannot reduce. */
#define EACH_ANGLE _Pragma("GCC unroll 4") for (int k = 0; k < count; k++)

INLINE void sines_and_cosines(int count, const V *restrict x, V *restrict sine, V *restrict cosine) {
    /* Chebyshev fits in z = r^2 for |r| <= pi/4, of (sin(r)/r - 1)/z and of (cos(r) - 1 + z/2)/z^2. */
    static const T odd[] = {
        -0x1.ab161757f0c63p-41, 0x1.61217c1864fa1p-33, -0x1.ae64540f0ba18p-26, 0x1.71de3a545e700p-19,
        -0x1.a01a01a019926p-13, 0x1.1111111111110p-7, -0x1.5555555555555p-3};
    static const T even[] = {
        -0x1.907c0e63adbb6p-37, 0x1.1eeb66b683028p-29, -0x1.27e4fa15bd814p-22, 0x1.a01a019f4d0edp-16,
        -0x1.6c16c16c16960p-10, 0x1.5555555555555p-5};
    V r[4], z[4], p[4], q[4], shifted[4], turns[4];
    M all_near = (M){0} - 1;
    EACH_ANGLE all_near &= v_fabs(x[k]) < ALL(1e5);
    /* Adding 1.5 * 2^52 rounds to a whole number of quarter turns, and leaves that in the lowest bits. */
    EACH_ANGLE r[k] = (V)((M)x[k] & (v_fabs(x[k]) < ALL(1e5))), shifted[k] = r[k] * 0x1.45f306dc9c883p-1 + 0x1.8p52;
    EACH_ANGLE turns[k] = shifted[k] - 0x1.8p52;
    /* Cody and Waite: pi/2 in three parts, the first two so short that their products are exact. */
    EACH_ANGLE r[k] -= turns[k] * 0x1.921fb54400000p+0;
    EACH_ANGLE r[k] -= turns[k] * 0x1.0b4611a600000p-34;
    EACH_ANGLE r[k] -= turns[k] * 0x1.3198a2e037073p-69;
    EACH_ANGLE z[k] = r[k] * r[k];
    EACH_ANGLE p[k] = odd[0] * z[k] + odd[1], q[k] = ALL(even[0]);
    _Pragma("GCC unroll 5") for (int n = 1; n < 6; n++) EACH_ANGLE p[k] = p[k] * z[k] + odd[n + 1], q[k] = q[k] * z[k] + even[n];
    EACH_ANGLE p[k] = r[k] + r[k] * z[k] * p[k], q[k] = 1 + z[k] * (z[k] * q[k] - 0.5);
    EACH_ANGLE {
        M s = (M)p[k] | ((M)r[k] & SIGN_BIT), quarter = (M)shifted[k], swap = (s ^ (M)q[k]) & -(quarter & 1);
        sine[k] = (V)(s ^ swap ^ ((quarter & 2) << 62));
        cosine[k] = (V)((M)q[k] ^ swap ^ (((quarter + 1) & 2) << 62));
    }
    I is_done = -1;
    _Pragma("GCC unroll 8") EACH_LANE is_done &= all_near[lane];
    for (int k = 0; !is_done && k < count; k++) {
        M is_near = v_fabs(x[k]) < ALL(1e5);
        sine[k] = BLEND(is_near, sine[k], far_sin(x[k]));
        cosine[k] = BLEND(is_near, cosine[k], far_cos(x[k]));
    }
}

/* Without the option, gcc puts each vector's steps back in a row. */
#define SINES_AND_COSINES(count) \
    APART __attribute__((optimize("no-tree-ter", "fp-contract=off"))) void sines_and_cosines##count(const V *x, V *sine, V *cosine) { \
        sines_and_cosines(count, x, sine, cosine); \
    }
