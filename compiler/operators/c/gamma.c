/* The gamma function beyond the doubles' range, and its logarithmic derivatives. The equations' numbers are those of
   the DLMF, dlmf.nist.gov. */

/* Stirling's series (5.11.1), for x from 170 up. */
static Wide stirling(double x) {
    double inverse = 1 / x, square = x < 1e20 ? inverse * inverse : 0;
    double factor = sqrt(2 * pi * inverse) * exp(inverse * (1.0 / 12 - square * (1.0 / 360 - square / 1260)));
    return wide_multiple(factor, wide_product(wide_power(x, x), wide_exp(-x)));
}

/* It is infinite at every pole, so that its reciprocal is 0 there. */
static Wide wide_gamma(double x) {
    /* Above 1e300, not even the exponent is within range. */
    if (x > 1e300 || (x < 0 && is_whole(x))) return wide(INFINITY, 0);
    if (fabs(x) < 1e-20) return wide_reciprocal(wide(x, 0));
    if (!(fabs(x) > 170) || x == -INFINITY) return wide(tgamma(x), 0);
    return x > 0 ? stirling(x) : wide_multiple(-pi / (x * sin_pi(x)), wide_reciprocal(stirling(-x)));
}

/* Gamma(x + 1), without the rounding of x + 1. */
static Wide wide_gamma1p(double x) {
    return fabs(x) <= 1 || (x < 0 && is_whole(x)) ? wide_gamma(x + 1) : wide_product(wide(x, 0), wide_gamma(x));
}

static double gamma1p(double x) { return to_double(wide_gamma1p(x)); }

/* A polynomial from 2 to 3, which the recurrence (5.5.2) carries up to 12, where one in 1/x^2 takes over
   (5.11.2). Left of 0 it is reflected (5.5.4). */
static double digamma(double x) {
    if (x <= 0) return is_whole(x) ? -INFINITY : digamma(1 - x) - pi * cos_pi(x) / sin_pi(x);
    if (!(x < 12)) {
        double inverse = x < 1e20 ? 1 / x : 0;
        return log(x) - inverse * (0.5 + inverse * POLYNOMIAL(digamma_far, inverse * inverse));
    }
    double fraction = x - floor(x), sum = 0;
    for (double k = 1; x - k >= 2; k++) sum += 1 / (x - k);
    sum += POLYNOMIAL(digamma_from_two, fraction - 0.5);
    if (x < 2) sum -= 1 / (fraction + 1);
    return x < 1 ? sum - 1 / x : sum;
}

/* The Hurwitz zeta function, for a whole s above 1 and a finite x above 0. Terms are added until the Euler-Maclaurin
   formula (25.11.43) converges, or until the rest does not count. */
static Wide hurwitz_zeta(double s, double x) {
    /* All is in units of the first term. */
    double sum = 0, term = 1, k = 0;
    while (x + k < s + 14 && term > negligible) {
        if (k++ > 0) sum += term;
        double ratio = x < 1e-20 ? 0 : x / (x + k);
        term = s == 2 ? ratio * ratio : ratio < 0.5 && s > 60 ? 0 : pow(ratio, s);
    }
    if (term > negligible) {
        double end = x + k, factor = s / (2 * end), rest = 0;
        for (int j = 1; j <= (int)(sizeof bernoulli / sizeof *bernoulli) && factor > 1e-40; j++) {
            rest += bernoulli[j - 1] * factor;
            factor *= (s + 2 * j - 1) / end * ((s + 2 * j) / end) / ((2 * j + 1) * (2 * j + 2));
        }
        sum += term * (end / (s - 1) + (0.5 + rest));
    }
    return wide_multiple(sum + (k > 0), wide_power(x, -s));
}

/* For a whole n from 0 up (5.15.2, 25.11.12). */
static Wide wide_polygamma(double n, double x) {
    if (n == 0) return fabs(x) < 1e-20 && x != 0 ? wide_reciprocal(wide(-x, 0)) : wide(digamma(x), 0);
    double s = n + 1, sign = alternating(s);
    if (!isfinite(x)) return wide(x > 0 ? 0 : NAN, 0);
    if (x <= 0 && is_whole(x)) return wide(sign * INFINITY, 0);
    Wide sum = hurwitz_zeta(s, x > 0 ? x : x - floor(x));
    if (x < 0) {
        /* The terms left of 0 are a difference of two more such series, however many they are. */
        sum = wide_sum(sum, wide_multiple(sign, hurwitz_zeta(s, ceil(x) - x)));
        sum = wide_sum(sum, wide_multiple(-sign, hurwitz_zeta(s, 1 - x)));
    }
    return wide_multiple(sign, n == 1 ? sum : wide_product(wide_gamma(s), sum));
}

static double polygamma(double n, double x) { return to_double(wide_polygamma(n, x)); }
