/* Bessel functions of whole and half order on vectors. It follows vector_math.h.

   Polynomials give the orders 0 and 1, and elementary functions the orders -1/2 and 1/2. A recurrence leads from there
   to the others. Any lane that this does not cover goes to the scalar function, which takes every order and argument.
 */

typedef enum { BESSEL_J, BESSEL_Y, BESSEL_I, BESSEL_K, SPHERICAL_J, SPHERICAL_Y } BesselKind;

INLINE V first_kind_near_zero(int n, V x) {
    V y = v_polynomial(TABLE(besselj_near[n]), v_fma(x * x, ALL(1.0 / 32), ALL(-1)));
    return n ? x * y : y;
}

/* J or Y of order 0 or 1. From 8 on they are P cos(a) - Q sin(a) and P sin(a) + Q cos(a), times sqrt(2/(pi x)), where
   a is x - n pi/2 - pi/4. */
INLINE V lowest_jy(int n, V x, int is_second_kind) {
    M is_near = x < ALL(8);
    V y = x, two_over_pi = ALL(2 / pi);
    if (any(is_near)) {
        V near = BLEND(is_near, x, ALL(1));
        y = first_kind_near_zero(n, near);
        if (is_second_kind) {
            V rest = v_polynomial(TABLE(bessely_near[n]), v_fma(near * near, ALL(1.0 / 32), ALL(-1)));
            y *= v_log(near);
            y = n ? v_fma(two_over_pi, y - ALL(1) / near, near * rest) : v_fma(two_over_pi, y, rest);
        }
    }
    if (all(is_near)) return y;
    V far = BLEND(is_near, ALL(8), x), inverse = ALL(1) / far, square = inverse * inverse, sine, cosine;
    V p = v_horner(TABLE(hankel_p[n]), square), q = inverse * v_horner(TABLE(hankel_q[n]), square);
    sines_and_cosines(1, &far, &sine, &cosine);
    V along = cosine + sine, across = sine - cosine;
    /* Both the order and the kind turn the angle back by pi/2. */
    int turns = n + is_second_kind;
    V wave = turns == 1 ? v_fma(p, across, q * along) : v_fma(p, along, -(q * across));
    return BLEND(is_near, y, (turns == 2 ? -wave : wave) * v_sqrt(inverse * ALL(1 / pi)));
}

APART V lowest_j(int n, V x) { return lowest_jy(n, x, 0); }

APART V lowest_y(int n, V x) { return lowest_jy(n, x, 1); }

APART V lowest_i(int n, V x) {
    M is_near = x < ALL(8);
    V y = x;
    if (any(is_near)) {
        V near = BLEND(is_near, x, ALL(1));
        y = v_polynomial(TABLE(besseli_near[n]), near * near * ALL(1.0 / 64)) * (n ? near : ALL(1));
    }
    if (all(is_near)) return y;
    V inverse = ALL(1) / BLEND(is_near, ALL(8), x);
    V scaled = v_polynomial(TABLE(besseli_far[n]), v_fma(inverse, ALL(16), ALL(-1)));
    return BLEND(is_near, y, scaled * v_sqrt(inverse) * v_exp(x));
}

APART V lowest_k(int n, V x) {
    M is_near = x < ALL(2);
    V y = x;
    if (any(is_near)) {
        V near = BLEND(is_near, x, ALL(1)), rest = v_polynomial(TABLE(besselk_near[n]), near * near);
        y = v_log(near * ALL(0.5)) * lowest_i(n, near);
        y = n ? v_fma(near, rest, y) + ALL(1) / near : rest - y;
    }
    if (all(is_near)) return y;
    V inverse = ALL(1) / BLEND(is_near, ALL(2), x);
    V scaled = v_polynomial(TABLE(besselk_far[n]), v_fma(inverse, ALL(4), ALL(-1)));
    return BLEND(is_near, y, scaled * v_sqrt(inverse) * v_exp(-x));
}

/* From the orders `first` and `first` + 1 to `first` + `steps`, by f(k + 1) = rising (2k/x) f(k) + keeping f(k - 1). */
APART V recur_upwards(T first, int steps, V x, V lower, V upper, T rising, T keeping) {
    V factor = ALL(2 * rising) / x;
    for (int k = 1; k < steps; k++) {
        V next = v_fma(ALL(first + k) * factor, upper, ALL(keeping) * lower);
        lower = upper, upper = next;
    }
    return upper;
}

/* The same for J (sign -1) or I (sign 1) where that is unstable, by Miller's algorithm. It recurs downwards from `top`,
   on the function divided by (x/2)^k/k!, which stays within range. */
APART V recur_downwards(T first, int steps, int top, V x, V lower, V upper, T sign) {
    V half = x * ALL(0.5), square = half * half * ALL(sign), above = ALL(0), here = ALL(1), wanted = here;
    for (int k = top; k > 0; k--) {
        T order = first + k;
        if (k <= steps) wanted = (k == steps ? here : wanted) * (half * ALL(1 / order));
        V below = v_fma(square * ALL(1 / (order * (order + 1))), above, here);
        above = here, here = below;
    }
    if (sign > 0) return wanted * (lower / here);
    /* Either of the two known values may be near a zero, so both set the scale. */
    above *= half * ALL(1 / (first + 1));
    return wanted * (v_fma(lower, here, upper * above) / v_fma(here, here, above * above));
}

/* For one whole or half order from 0 up, and x above 0. */
INLINE V bessel_of_order(BesselKind kind, T order, V x) {
    int is_half = order != (int)order, steps = (int)(order + (T)0.5);
    int is_modified = kind == BESSEL_I || kind == BESSEL_K;
    int is_first_kind = kind == BESSEL_J || kind == BESSEL_I || kind == SPHERICAL_J;
    V (*lowest)(int, V) = kind == BESSEL_J   ? lowest_j
                          : kind == BESSEL_Y ? lowest_y
                          : kind == BESSEL_I ? lowest_i
                                             : lowest_k;
    T first = is_half ? -0.5 : 0;
    V lower, upper, scale = ALL(1);
    if (!is_half && kind < SPHERICAL_J) {
        if (steps < 2) return lowest(steps, x);
        lower = lowest(0, x), upper = lowest(1, x);
    } else {
        scale = kind >= SPHERICAL_J ? ALL(1) / x : v_sqrt(ALL(kind == BESSEL_K ? pi / 2 : 2 / pi) / x);
        if (is_modified) {
            V decay = v_exp(-x);
            lower = kind == BESSEL_K ? decay : ALL(0.5) * (ALL(1) / decay + decay);
            upper = kind == BESSEL_K ? decay : lower - decay;
        } else {
            V sine, cosine;
            sines_and_cosines(1, &x, &sine, &cosine);
            lower = is_first_kind ? cosine : sine, upper = is_first_kind ? sine : -cosine;
        }
    }
    V bound = ALL(is_modified ? order * order + 1 : order), y = x;
    M is_unstable = is_first_kind && (is_modified || steps > 1) ? (M)(x < bound) : (M){0};
    T rising = kind == BESSEL_I ? -1 : 1, sign = is_modified ? 1 : -1;
    if (!all(is_unstable)) y = recur_upwards(first, steps, BLEND(is_unstable, bound, x), lower, upper, rising, sign);
    if (is_first_kind && any(is_unstable)) {
        int top = !is_modified ? steps + steps / 3 + 14 : steps < 24 ? 6 * steps + 16 : 160;
        V stable = recur_downwards(first, steps, top, BLEND(is_unstable, x, ALL(order)), lower, upper, sign);
        y = BLEND(is_unstable, stable, y);
    }
    return y * scale;
}

INLINE V v_bessel(BesselKind kind, double scalar(double, double), V order, V x) {
    int is_spherical = kind >= SPHERICAL_J, is_modified = kind == BESSEL_I || kind == BESSEL_K;
    V size = v_fabs(x), y = ALL(0);
    M is_integer = order == v_floor(order), is_half = (order - ALL(0.5) == v_floor(order)) & (order > ALL(0));
    M waiting = (size > ALL(1e-6)) & (size < ALL(is_modified ? FOR_TYPE(512, 64) : 1e9)) & (v_fabs(order) <= ALL(64));
    waiting &= is_spherical ? is_integer & (order >= ALL(0)) : is_integer | is_half;
    waiting &= (x > ALL(0)) | (kind == BESSEL_Y || kind == BESSEL_K ? (M){0} : is_integer);
    /* The lanes of one order are computed together. */
    for (int lane = 0; any(waiting); lane++) {
        if (!waiting[lane]) continue;
        T own = order[lane], degree = own < 0 ? -own : own;
        M same = waiting & (order == ALL(own));
        V value = bessel_of_order(kind, is_spherical ? degree + (T)0.5 : degree, BLEND(same, size, ALL(size[lane])));
        int is_odd = ((int)degree + (kind == SPHERICAL_Y)) % 2;
        if (is_odd && own < 0 && !is_modified) value = -value;
        if (is_odd) value = BLEND(x < ALL(0), -value, value);
        y = BLEND(same, value, y);
        waiting &= ~same;
    }
    /* Near the ends of the range, a step on the way may have left it. */
    M is_done = (v_fabs(y) > ALL(FOR_TYPE(0x1p-900, 0x1p-100))) & (v_fabs(y) < ALL(__builtin_inf()));
    if (!all(is_done)) EACH_LANE if (!is_done[lane]) y[lane] = (T)scalar(order[lane], x[lane]);
    return y;
}

APART V v_besselj(V order, V x) { return v_bessel(BESSEL_J, besselj, order, x); }

APART V v_bessely(V order, V x) { return v_bessel(BESSEL_Y, bessely, order, x); }

APART V v_besseli(V order, V x) { return v_bessel(BESSEL_I, besseli, order, x); }

APART V v_besselk(V order, V x) { return v_bessel(BESSEL_K, besselk, order, x); }

APART V v_spherical_j(V n, V x) { return v_bessel(SPHERICAL_J, spherical_j, n, x); }

APART V v_spherical_y(V n, V x) { return v_bessel(SPHERICAL_Y, spherical_y, n, x); }
