/* Bessel functions of any real order and argument. The equations' numbers are those of the DLMF, dlmf.nist.gov.

   Where the order or the argument is large, Debye's expansions hold, except for J and Y near x = order. Everywhere
   else a recurrence in the order starts from two known values. The time does not grow with x, and grows with the cube
   root of the order only near x = order. */

/* The sums of U_k(q) sign^floor(k/2) / w^k over even k (`re`) and over odd k (`im`). Debye's polynomial u_k(p) is
   p^k U_k(p^2) (10.41.9). */
static Complex debye_sums(double q, double w, double sign) {
    const double *coefficients = debye_polynomials + 1;
    const double *end = debye_polynomials + sizeof debye_polynomials / sizeof(double);
    double sums[2] = {0, 0}, factor = 1, last = 1;
    for (int k = 1; coefficients < end; k++) {
        factor *= (k % 2 ? 1 : sign) / w;
        double term = factor * polynomial(coefficients, k + 1, q);
        sums[k % 2] += term;
        /* One term may be small by chance. */
        if (fabs(term) + fabs(last) < negligible || fabs(factor) < 1e-60) break;
        last = term, coefficients += k + 1;
    }
    return (Complex){1 + sums[0], sums[1]};
}

/* I or K (10.41.3, 10.41.4) if `is_modified`; else J or -Y, for x well below the order (10.19.3). */
static Wide debye_monotonic(double order, double x, int is_modified, int is_second_kind) {
    /* Not even the exponent would be within range. */
    if (order > 1e300 && x < order / 2) return wide(is_second_kind ? INFINITY : 0, 0);
    double w = is_modified ? hypot(order, x) : sqrt(order - x) * sqrt(order + x);
    Complex sums = debye_sums(order / w * (order / w), w, 1);
    /* exp(w) (x / (order + w))^order, in the form that loses the fewest digits. */
    Wide growth;
    if (x < order / 2)
        growth = wide_product(wide_exp(w), wide_product(wide_power(x, order), wide_power(order + w, -order)));
    else if (is_modified) growth = wide_product(wide_exp(x), wide_exp(order * (order / (w + x) - asinh(order / x))));
    else growth = wide_exp(w - order * asinh(w / x));
    if (!is_second_kind) return wide_multiple((sums.re + sums.im) / sqrt(2 * pi) / sqrt(w), growth);
    return wide_multiple((sums.re - sums.im) * sqrt(is_modified ? pi / 2 : 2 / pi) / sqrt(w), wide_reciprocal(growth));
}

/* exp(i (x - order pi/2 - pi/4)). The angles are turned through one by one, since x may be huge. */
static Complex hankel_phase(double order, double x) {
    double half_turns = fmod(order, 4) / 2 + 0.25;
    return complex_product(rotation(x), (Complex){cos_pi(half_turns), -sin_pi(half_turns)});
}

/* J + iY, for x well above the order (10.19.6). */
static Complex debye_oscillating(double order, double x) {
    double w = sqrt(x - order) * sqrt(x + order), ratio = order / w, size = sqrt(2 / pi) / sqrt(w);
    Complex sums = debye_sums(-ratio * ratio, w, -1), phase;
    if (ratio > 1) phase = rotation(w - order * atan(w / order) - pi / 4);
    else phase = complex_product(hankel_phase(order, x), rotation(order * (atan(ratio) - ratio / (1 + x / w))));
    return complex_product(phase, (Complex){size * sums.re, -size * sums.im});
}

/* The power series of I (sign 1) or J (sign -1), for an order below 25 (10.25.2, 10.2.2). */
static Wide bessel_series(double order, double x, double sign) {
    double z = x < 1e-20 ? 0 : sign * x * x / 4, term = 1, sum = 0;
    for (double k = 1; fabs(term) > negligible * fabs(1 + sum) / 4; k++) sum += term *= z / (k * (order + k));
    double factorial = order < 1 ? tgamma(order + 1) : order * tgamma(order);
    return wide_multiple((1 + sum) / (factorial * exp2(order)), wide_power(x, order));
}

/* K (sign 1) or -Y pi/2 (sign -1), for x up to 2 and an order below 25. Temme's series (J. Comput. Phys. 19, 1975 and
   21, 1976) give the orders mu and mu + 1, where |mu| is at most 1/2. */
static Wide temme_series(double order, double x, double sign) {
    double steps = ceil(order - 0.5), mu = order - steps, z = x < 1e-100 ? 0 : sign * x * x / 4;
    double even = POLYNOMIAL(reciprocal_gamma_even, mu * mu), odd = POLYNOMIAL(reciprocal_gamma_odd, mu * mu);
    double logarithm = x < 1e-100 ? log(2.0) - log(x) : log(2 / x), angle = mu * logarithm;
    double power = pow(x, -mu) * exp2(mu), half_sine = sin_pi(mu / 2);
    double sinh_angle = fabs(angle) < 1 ? sinh(angle) : (power - 1 / power) / 2;
    double sinh_over_mu = fabs(angle) < 1e-9 ? logarithm : sinh_angle / mu;
    double f = (fabs(mu) < 1e-9 ? 1 : pi * mu / sin_pi(mu)) * (even * sinh_over_mu - odd * (power + 1 / power) / 2);
    double p = power / (2 * (even + mu * odd)), q = 1 / (2 * power * (even - mu * odd));
    double weight = sign > 0 || mu == 0 ? 0 : 2 * half_sine * (half_sine / mu);
    /* These are the function times (x/2)^n, at the orders mu + n and mu + n + 1. */
    double lower = f + weight * q, upper = p, factor = 1;
    for (double k = 1; fabs(factor) > negligible && k < 16; k++) {
        f = (k * f + p + q) / (k * k - mu * mu);
        p /= k - mu, q /= k + mu, factor *= z / k;
        lower += factor * (f + weight * q), upper += factor * (p - k * (f + weight * q));
    }
    for (double k = 1; k <= steps; k++) {
        double next = (mu + k) * upper + z * lower;
        lower = upper, upper = next;
    }
    return wide_product(wide(lower, steps), wide_power(x, -steps));
}

/* K(z) exp(z) sqrt(2z/pi) at the orders mu and mu + 1, for |mu| up to 1/2 and a real or imaginary z beyond 2. This is
   Temme's use of Miller's algorithm, on the confluent hypergeometric functions U(mu + 1/2 + k, 2 mu + 1, 2z). */
static void temme_recurrence(double mu, Complex z, Complex result[2]) {
    Complex above = {0, 0}, here = {1, 0}, sum = here;
    for (double k = fabs(mu) == 0.5 ? 0 : 14 + floor(200 / (z.re + fabs(z.im) / 2)), last = 0; k > 0; k--) {
        double inverse = 1 / k, weight = (k - 0.5 - mu) * (k - 0.5 + mu) * inverse;
        Complex below = complex_product((Complex){k + z.re, z.im}, here);
        below = complex_combination(2 * inverse, below, -last * inverse, above);
        sum = complex_combination(1, below, weight * inverse, sum);
        above = here, here = below, last = weight;
    }
    Complex upper = complex_combination(mu + 0.5, here, (mu - 0.5) * (mu + 0.5), above), scale = complex_ratio(1, sum);
    result[0] = complex_product(here, scale);
    result[1] = complex_product(complex_combination(1, complex_product(upper, complex_ratio(1, z)), 1, here), scale);
}

/* J or Y for x above 2, by the upward recurrence. For x below the order that is stable only for Y, so J comes from the
   Wronskian (10.5.2) and the continued fraction for J(order + 1)/J(order) (10.10.1). */
static double bessel_recurrence(double order, double x, int is_second_kind) {
    /* Such an order cannot be counted up to. */
    if (order > 1e15) return NAN;
    double steps = x < 32 ? ceil(order - 0.5) : ceil(order - x + 9 * cbrt(x)) + 1, first = order - steps, ratio = 0;
    Complex hankel[2];
    if (x < 32) {
        Complex phase = hankel_phase(first, x);
        double size = sqrt(2 / (pi * x));
        temme_recurrence(first, (Complex){0, -x}, hankel);
        hankel[0] = complex_product(hankel[0], (Complex){size * phase.re, size * phase.im});
        hankel[1] = complex_product(hankel[1], (Complex){size * phase.im, -size * phase.re});
    } else {
        hankel[0] = debye_oscillating(first, x), hankel[1] = debye_oscillating(first + 1, x);
        if (first > x / 3) {
            /* The two phases have unrelated rounding errors, which the recurrence would carry into the amplitude.
               The Wronskian gives the angle between them more exactly. */
            double lower = hypot(hankel[0].re, hankel[0].im), upper = hypot(hankel[1].re, hankel[1].im);
            double sine = 2 / (pi * x * lower * upper), growth = upper / lower;
            hankel[1] = complex_product(hankel[0], (Complex){growth * sqrt((1 - sine) * (1 + sine)), -growth * sine});
        }
    }
    for (double k = 1; k <= steps; k++) {
        Complex next = complex_combination(2 * (first + k) / x, hankel[1], -1, hankel[0]);
        hankel[0] = hankel[1], hankel[1] = next;
    }
    if (is_second_kind || order <= x) return is_second_kind ? hankel[0].im : hankel[0].re;
    for (double k = ceil(8 * cbrt(x)) + 4; k > 0; k--) ratio = x / (2 * (order + k) - x * ratio);
    return 2 / (pi * x * (ratio * hankel[0].im - hankel[1].im));
}

/* J or Y, where neither the order nor x is negative. */
static Wide bessel_jy(double order, double x, int is_second_kind) {
    if (x == 0) return wide(is_second_kind ? -INFINITY : order == 0, 0);
    if (x == INFINITY) return wide(0, 0);
    double transition = cbrt(x);
    if (order >= 25 && order - x >= 10 * transition)
        return wide_multiple(is_second_kind ? -1 : 1, debye_monotonic(order, x, 0, is_second_kind));
    if (x <= 2)
        return is_second_kind ? wide_multiple(-2 / pi, temme_series(order, x, -1)) : bessel_series(order, x, -1);
    if (x - order < 9 * transition) return wide(bessel_recurrence(order, x, is_second_kind), 0);
    Complex hankel = debye_oscillating(order, x);
    return wide(is_second_kind ? hankel.im : hankel.re, 0);
}

/* J or Y. A negative order is a combination of the two (10.4.7, 10.4.8). */
static Wide bessel_jy_reflected(double order, double x, int is_second_kind) {
    if (!isfinite(order) || !(x >= 0)) return wide(NAN, 0);
    if (order >= 0) return bessel_jy(order, x, is_second_kind);
    double own = cos_pi(order), other = is_second_kind ? -sin_pi(order) : sin_pi(order);
    /* SymPy's Y has a pole at 0 for every order. */
    if (x == 0 && is_second_kind && own == 0) return wide(-other * INFINITY, 0);
    Wide result = own == 0 ? wide(0, 0) : wide_multiple(own, bessel_jy(-order, x, is_second_kind));
    return other == 0 ? result : wide_sum(result, wide_multiple(other, bessel_jy(-order, x, !is_second_kind)));
}

static Wide wide_besselj(double order, double x) {
    int is_mirrored = x < 0 && is_whole(order);
    return wide_multiple(is_mirrored ? alternating(order) : 1, bessel_jy_reflected(order, is_mirrored ? -x : x, 0));
}

static Wide wide_bessely(double order, double x) { return bessel_jy_reflected(order, x, 1); }

static Wide wide_besselk(double order, double x) {
    if (!isfinite(order) || !(x >= 0)) return wide(NAN, 0);
    if (x == 0 || x == INFINITY) return wide(x == 0 ? INFINITY : 0, 0);
    order = fabs(order);
    if (hypot(order, x) >= 25) return debye_monotonic(order, x, 1, 1);
    if (x <= 2) return temme_series(order, x, 1);
    double steps = ceil(order - 0.5), mu = order - steps;
    Complex pair[2];
    temme_recurrence(mu, (Complex){x, 0}, pair);
    for (double k = 1; k <= steps; k++) {
        double next = 2 * (mu + k) / x * pair[1].re + pair[0].re;
        pair[0].re = pair[1].re, pair[1].re = next;
    }
    return wide(pair[0].re * exp(-x) * sqrt(pi / (2 * x)), 0);
}

/* A negative order adds a multiple of K (10.27.2). */
static Wide wide_besseli(double order, double x) {
    if (!isfinite(order) || isnan(x) || (x < 0 && !is_whole(order))) return wide(NAN, 0);
    double size = fabs(x), degree = fabs(order);
    Wide result;
    if (size == 0 || size == INFINITY) result = wide(size == 0 ? order == 0 : size, 0);
    else result = hypot(order, x) >= 25 ? debye_monotonic(degree, size, 1, 0) : bessel_series(degree, size, 1);
    if (order > 0 || is_whole(order)) return wide_multiple(x < 0 ? alternating(order) : 1, result);
    return wide_sum(result, wide_multiple(2 / pi * sin_pi(degree), wide_besselk(degree, x)));
}

/* sqrt(pi/2x) times J or Y of the order n + 1/2 (10.47.3, 10.47.4). For a whole n it is even or odd. */
static Wide wide_spherical(double n, double x, int is_second_kind) {
    if (x == 0 && isfinite(n)) return wide(n < 0 ? INFINITY : is_second_kind ? -INFINITY : n == 0, 0);
    int is_mirrored = x < 0 && is_whole(n);
    Wide cylindrical = bessel_jy_reflected(n + 0.5, is_mirrored ? -x : x, is_second_kind);
    double factor = is_mirrored ? alternating(n + is_second_kind) : 1, lost = n - ((n + 0.5) - 0.5);
    /* Near 0 it is a power of x, which magnifies what the order lost to rounding. */
    if (x > 0 && x < 0.1 && fabs(n) < 1e6) factor += (is_second_kind && n > -0.5 ? -lost : lost) * log(x);
    return wide_product(wide(factor * sqrt(pi / 2) / sqrt(fabs(x)), 0), cylindrical);
}

static double besselj(double order, double x) { return to_double(wide_besselj(order, x)); }

static double bessely(double order, double x) { return to_double(wide_bessely(order, x)); }

static double besseli(double order, double x) { return to_double(wide_besseli(order, x)); }

static double besselk(double order, double x) { return to_double(wide_besselk(order, x)); }

static double spherical_j(double n, double x) { return to_double(wide_spherical(n, x, 0)); }

static double spherical_y(double n, double x) { return to_double(wide_spherical(n, x, 1)); }

/* Ai, its derivative, Bi, or its derivative, for `which` from 0 to 3: Bessel functions of order 1/3 or 2/3 (9.6.2 to
   9.6.9). */
static Wide wide_airy(double x, int which) {
    int is_bi = which / 2, is_derivative = which % 2;
    double size = fabs(x), root3 = sqrt(3.0);
    if (size < 1e-6) {
        /* The Taylor series, from the value and the slope at 0 (9.2.3 to 9.2.6). */
        double value = (is_bi ? root3 : 1) * 0.35502805388781724, slope = (is_bi ? root3 : -1) * 0.25881940379280680;
        if (size < 1e-20) x = 0;
        return wide(is_derivative ? slope + value * x * x / 2 : value + slope * x, 0);
    }
    if (x == -INFINITY) return wide(is_derivative ? NAN : 0, 0);
    if (x == INFINITY) return wide(is_bi ? x : 0, 0);
    double order = (1 + is_derivative) / 3.0, zeta = 2 * size * sqrt(size) / 3;
    double factor = is_derivative ? size : sqrt(size);
    if (x > 0 && !is_bi)
        return wide_multiple((is_derivative ? -factor : factor) / (pi * root3), wide_besselk(order, zeta));
    if (x > 0) return wide_multiple(factor / root3, wide_sum(wide_besseli(-order, zeta), wide_besseli(order, zeta)));
    double j = besselj(order, zeta), y = is_derivative ? bessely(order, zeta) : -bessely(order, zeta);
    if (!is_bi) return wide(factor / 2 * (j + y / root3), 0);
    return wide((is_derivative ? factor : -factor) / 2 * (j / root3 - y), 0);
}

static double airy(double x, int which) { return to_double(wide_airy(x, which)); }
