/* `voigt` of faddeeva.c on vectors of doubles, for one order of derivative and for widths and distances of ordinary
   size. It follows vector_math.h. Any other lane goes to the scalar function. */

typedef struct {
    V re, im;
} ComplexVector;

INLINE ComplexVector v_complex_product(ComplexVector a, ComplexVector b) {
    return (ComplexVector){v_fma(a.re, b.re, -(a.im * b.im)), v_fma(a.re, b.im, a.im * b.re)};
}

/* As `faddeeva`, for y above 0. */
INLINE ComplexVector vector_faddeeva(V x, V y) {
    V place = (x + x) - v_floor(x + x + ALL(0.5)), height = y * y, square = v_fma(x, x, height), re = ALL(0), im = re;
    M is_staggered = v_fabs(place) <= ALL(0.25);
    for (int k = 26; k >= 0; k -= 2) {
        V t = BLEND(is_staggered, ALL((k + 1) * (T)0.25), ALL(k * (T)0.25));
        V weight = BLEND(is_staggered, ALL(gaussian_nodes[k + 1]), ALL(gaussian_nodes[k]));
        weight /= v_fma(x - t, x - t, height) * v_fma(x + t, x + t, height);
        re = v_fma(weight, v_fma(t, t, square), re), im = v_fma(weight, v_fma(-t, t, square), im);
    }
    ComplexVector sum = {y * re * ALL(1 / pi), x * im * ALL(1 / pi)};
    M has_pole = (y < ALL(2 * pi)) & (v_fabs(x) < ALL(9));
    if (!any(has_pole)) return sum;
    x = (V)((M)x & has_pole), y = BLEND(has_pole, y, ALL(1));
    V angles[2] = {place * ALL(2 * pi), x * y * ALL(-2)}, sines[2], cosines[2];
    sines_and_cosines(2, angles, sines, cosines);
    V decay = v_exp(y * ALL(-4 * pi)) * BLEND(is_staggered, ALL(-1), ALL(1));
    V shared = (decay + decay) * v_exp((y - x) * (y + x)) / v_fma(decay, decay - (cosines[0] + cosines[0]), ALL(1));
    ComplexVector share = {decay - cosines[0], -sines[0]}, turn = {cosines[1], sines[1]};
    ComplexVector pole = v_complex_product(share, turn);
    shared = BLEND(has_pole, shared, ALL(0));
    return (ComplexVector){v_fma(shared, pole.re, sum.re), v_fma(shared, pole.im, sum.im)};
}

/* The integral of t^order exp(-rate t - t^2/2) from 0 on. Far from the centre it is the continued fraction of
   `distant_moment`, whose numerators and denominators are kept apart, in units of the powers of `rate`. */
INLINE ComplexVector vector_moment(int order, ComplexVector rate) {
    V size = v_fma(rate.re, rate.re, rate.im * rate.im);
    M is_far = order ? (M)(size > ALL(81)) : (M){0};
    /* The continued fraction lacks the Gaussian's own wings. */
    M has_wings = is_far & (size < ALL(200)) & (rate.re < ALL(1));
    ComplexVector near = {ALL(0), ALL(0)}, previous = {BLEND(is_far, ALL(0), ALL(1)), ALL(0)};
    if (!all(is_far)) {
        ComplexVector w = vector_faddeeva(rate.im * ALL(-sqrt(0.5)), rate.re * ALL(sqrt(0.5)));
        near = (ComplexVector){BLEND(is_far, near.re, w.re), BLEND(is_far, near.im, w.im)};
    }
    if (any(has_wings)) {
        V re = (V)((M)rate.re & has_wings), im = (V)((M)rate.im & has_wings), angle = re * im, sine, cosine;
        V height = v_exp((re - im) * (re + im) * ALL(0.5));
        sines_and_cosines(1, &angle, &sine, &cosine);
        near = (ComplexVector){BLEND(has_wings, height * cosine, near.re), BLEND(has_wings, height * sine, near.im)};
    }
    near.re *= ALL(sqrt(pi / 2)), near.im *= ALL(sqrt(pi / 2));
    for (int k = 0; k < order; k++) {
        ComplexVector step = v_complex_product(rate, near);
        V weight = ALL(k ? k : 1);
        step = (ComplexVector){v_fma(weight, previous.re, -step.re), v_fma(weight, previous.im, -step.im)};
        previous = near, near = step;
    }
    if (!any(is_far)) return near;
    V shrink = ALL(1) / BLEND(is_far, size, ALL(81));
    ComplexVector inverse = {rate.re * shrink, -rate.im * shrink}, square = v_complex_product(inverse, inverse);
    ComplexVector above = {ALL(1), ALL(0)}, here = above, far = above;
    for (int k = order + 20; k >= 1; k--) {
        if (k == order) far = above;
        ComplexVector step = v_complex_product(square, above);
        above = here, here = (ComplexVector){v_fma(ALL(k), step.re, here.re), v_fma(ALL(k), step.im, here.im)};
    }
    V scale = ALL(1) / v_fma(here.re, here.re, here.im * here.im);
    far = v_complex_product(v_complex_product(far, inverse), (ComplexVector){here.re * scale, -here.im * scale});
    for (int k = 1; k <= order; k++)
        far = v_complex_product(far, (ComplexVector){inverse.re * ALL(k), inverse.im * ALL(k)});
    return (ComplexVector){BLEND(is_far, far.re + near.re, near.re), BLEND(is_far, far.im + near.im, near.im)};
}

/* The orders are constants, so they are the same in every lane. */
APART V v_voigt(V x, V sigma, V gamma, V m, V n) {
    V width = v_fabs(sigma), damping = v_fabs(gamma), y = x;
    M is_ordinary = (width > ALL(1e-60)) & (width < ALL(1e60)) & (damping > width * ALL(1e-15));
    is_ordinary &= (v_fabs(x) + damping < width * ALL(1e9)) & (m + n <= ALL(3)) & (m == ALL(m[0])) & (n == ALL(n[0]));
    /* The recurrences cancel too much for floats. */
    if (sizeof(T) < 8) is_ordinary = (M){0};
    if (any(is_ordinary)) {
        int order = (int)(m[0] + n[0]);
        V inverse = ALL(1) / BLEND(is_ordinary, width, ALL(1));
        ComplexVector rate = {BLEND(is_ordinary, damping * inverse, ALL(1)), BLEND(is_ordinary, -x, ALL(0)) * inverse};
        ComplexVector moment = vector_moment(order, rate);
        y = ((int)m[0] % 2 ? -moment.im : moment.re) * ALL(((int)m[0] % 4 < 2 ? 1 : -1) / pi);
        if ((int)n[0] % 2) y = BLEND(gamma > ALL(0), -y, y);
        for (int k = 0; k <= order; k++) y *= inverse;
    }
    if (!all(is_ordinary))
        EACH_LANE if (!is_ordinary[lane]) y[lane] = (T)voigt(x[lane], sigma[lane], gamma[lane], m[lane], n[lane]);
    return y;
}
