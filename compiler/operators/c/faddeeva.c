/* The Faddeeva function w(z) = exp(-z^2) erfc(-iz), and from it the Voigt profile and the complex error functions. */

/* w(x + iy) for y from 0 up. Each part keeps its digits, however small it is beside the other.

   This is the trapezoidal rule on (i/pi) times the integral of exp(-t^2)/(z - t), with the term for its pole (Matta and
   Reichel, Math. Comp. 25, 1971). The nodes are 1/2 apart, on whichever of two grids keeps them farther from x. */
static Complex faddeeva(double x, double y) {
    double size = fmax(fabs(x), y);
    if (size == INFINITY) return (Complex){0, 0};
    if (size > 1e9) return complex_ratio(1 / sqrt(pi) / size, (Complex){y / size, -x / size});
    double place = 2 * x - round(2 * x);
    double height = y < 1e-100 ? 0 : y * y, square = (fabs(x) < 1e-100 ? 0 : x * x) + height;
    int is_staggered = !(fabs(place) > 0.25);
    double re = 0, im = 0;
    /* The nodes t and -t are taken together. */
    for (int k = 26 + is_staggered; k >= 0; k -= 2) {
        double t = k / 4.0, weight = gaussian_nodes[k] / (((x - t) * (x - t) + height) * ((x + t) * (x + t) + height));
        re += weight * (square + t * t), im += weight * (square - t * t);
    }
    Complex sum = {y * re / pi, x * im / pi};
    if (!(y < 2 * pi && fabs(x) < (y > 1e-3 ? 7.5 : 27.3))) return sum;
    /* The pole adds 2 exp(-z^2) q/(q - 1), where q is exp(4 pi i z), or its negative on the staggered grid. */
    double decay = (is_staggered ? -1 : 1) * exp(-4 * pi * y);
    Complex turn = rotation(2 * pi * place);
    double shared = 2 * decay / (1 + decay * (decay - 2 * turn.re));
    Complex share = {y == 0 ? 1 : shared * (decay - turn.re), -shared * turn.im};
    return complex_combination(1, sum, exp((y - x) * (y + x)), complex_product(share, rotation(-2 * x * y)));
}

/* The integral of t^order exp(-rate t - t^2/2) from 0 on, by the upward recurrence from the orders -1 and 0. */
static Complex raised_moment(int order, Complex rate, Complex previous, Complex present) {
    for (int k = 0; k < order; k++) {
        Complex next = complex_combination(k ? k : 1, previous, -1, complex_product(rate, present));
        previous = present, present = next;
    }
    return present;
}

/* The integral of t^order exp(-rate t - (sigma t)^2/2) from 0 on, for |rate| near 1 and sigma below 1/9. There the
   recurrence cancels upwards, and converges downwards as a continued fraction. */
static Complex distant_moment(int order, Complex rate, double sigma) {
    Complex ratio = {0, 0}, product = {1, 0};
    double variance = sigma < 1e-20 ? 0 : sigma * sigma;
    /* More terms would put a pole of the fraction beyond 9 sigmas. */
    int terms = 5 + (int)((order > 4 ? 200 + 10 * order : 140) * sigma);
    for (int k = order + terms; k >= 0; k--) {
        ratio = complex_ratio(k ? k : 1, complex_combination(1, rate, variance, ratio));
        if (k <= order) product = complex_product(product, ratio);
    }
    return product;
}

/* The real part of i^turns a / (pi scale^power). */
static Wide turned_part(Complex a, int turns, double scale, int power) {
    double part = turns % 2 ? -a.im : a.re;
    Wide result = wide((turns % 4 < 2 ? part : -part) / pi, 0), inverse = wide_reciprocal(wide(scale, 0));
    for (; power > 0; power--) result = wide_product(result, inverse);
    return result;
}

/* The Voigt profile, differentiated m times by x and n times by gamma. It is the real part of the integral of
   exp(-(|gamma| - ix) t - (sigma t)^2/2)/pi from 0 on, and each derivative brings down a factor of t. */
static double voigt(double x, double sigma, double gamma, double m, double n) {
    if (!(is_whole(m) && is_whole(n) && m >= 0 && n >= 0 && m + n <= 16)) return NAN;
    if (isnan(x) || isnan(sigma) || isnan(gamma)) return NAN;
    int order = (int)(m + n), turns = (int)m + (gamma >= 0 ? 2 * (int)n : 0);
    double width = fabs(sigma), damping = fabs(gamma), size = fmax(fabs(x), damping);
    if (size == INFINITY || width == INFINITY) return 0;
    if (size == 0 && width == 0) return order ? NAN : INFINITY;
    Wide result = wide(0, 0);
    int is_far = size / (order ? 9 : 100) > width;
    if (!is_far && order) is_far = (x / width) * (x / width) + (gamma / width) * (gamma / width) > 81;
    if (is_far) {
        Complex moment = distant_moment(order, (Complex){damping / size, -x / size}, width / size);
        result = turned_part(moment, turns, size, order + 1);
    }
    /* The continued fraction lacks the Gaussian's own wings, which count where the Lorentzian is faint. */
    if (!is_far || (damping < width / 1000 && size / 39 < width) || (damping < width && size / 11 < width)) {
        Complex rate = {damping / width, -x / width}, start;
        double height = sqrt(pi / 2);
        if (is_far) start = rotation(rate.re * rate.im), height *= exp((rate.re - rate.im) * (rate.re + rate.im) / 2);
        else start = faddeeva(-rate.im * sqrt(0.5), rate.re * sqrt(0.5));
        start = raised_moment(order, rate, (Complex){!is_far, 0}, (Complex){height * start.re, height * start.im});
        result = wide_sum(result, turned_part(start, turns, width, order + 1));
    }
    return to_double(result);
}

/* The real (0) or imaginary (1) part of erfc(x + iy), which is exp(-z^2) w(iz) for x from 0 up. */
static Wide wide_erfc_part(double x, double y, int part) {
    if (isnan(x) || isnan(y)) return wide(NAN, 0);
    if (y == 0 && (part || x < 26)) return wide(part ? 0 : erfc(x), 0);
    if (x == 0 && !part) return wide(1, 0);
    if (x == 0 && isinf(y)) return wide(-y, 0);
    double size = fabs(x), height = x < 0 ? -y : y;
    double gap = fabs(y) - size, span = fabs(y) + size, exponent = gap * span;
    /* What the exponent lost to rounding, which exp would magnify. */
    double lost = fabs(exponent) < 1e15 ? fma(gap, span, -exponent) : 0;
    Wide growth = wide_multiple(exp(lost), wide_exp(exponent)), result = wide(0, 0);
    if (growth.mantissa != 0) {
        Complex value = complex_product(faddeeva(-height, size), rotation(-2 * (size * height)));
        result = wide_product(growth, wide(part ? value.im : value.re, 0));
    }
    return x < 0 ? wide_sum(wide(part ? 0 : 2, 0), wide_multiple(-1, result)) : result;
}

/* The same for erf. Near 0, where 1 - erfc cancels, it is the Maclaurin series. */
static Wide wide_erf_part(double x, double y, int part) {
    if (y == 0 && !isnan(x)) return wide(part ? 0 : erf(x), 0);
    /* Beside the imaginary axis, the real part is the first term of its Taylor series in x. */
    if (!part && x != 0 && fabs(x) * (1 + fabs(y)) < 1e-8) return wide_multiple(2 / sqrt(pi) * x, wide_exp(y * y));
    if (!(hypot(x, y) < 1)) return wide_sum(wide(!part, 0), wide_multiple(-1, wide_erfc_part(x, y, part)));
    Complex z = {x, y}, square = fabs(x) + fabs(y) < 1e-20 ? (Complex){0, 0} : complex_product(z, z), sum = {0, 0};
    for (int k = 18; k >= 0; k--) {
        sum = complex_product(sum, square);
        sum = (Complex){1.0 / (2 * k + 1) - sum.re / (k + 1), -sum.im / (k + 1)};
    }
    sum = complex_product(z, sum);
    return wide(2 / sqrt(pi) * (part ? sum.im : sum.re), 0);
}

static double erfi(double x) { return to_double(wide_erf_part(0, x, 1)); }
